"""The one way from a call, such as `x * y`, to its value and its node in the graph."""

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tinygrad_gpt.backend import Array, Shape, device_module, is_array, is_float, owner
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.backend.memory import loans
from tinygrad_gpt.backend.profiling import watched
from tinygrad_gpt.tensor import mistakes, operands
from tinygrad_gpt.tensor.pending import Pending, computed, unfinished
from tinygrad_gpt.tensor.spellings import respelled_for
from tinygrad_gpt.tensor.tensor import Backward, Node, Sources, Tensor

Rule = tuple[Any, ...]  # what a definition returns: its value, then its backward functions
Function = TypeVar("Function", bound=Callable[..., Any])
PLAIN = {float, int, bool, str, type(None)}


def fast_half(operation: Any, inputs: Sequence[Any], options: dict[str, Any], device: str | None) -> Any:
    """The seam. It may give what the call is to give, or decline. `kernels/` puts its own function in this place."""
    return NotImplemented


class op:
    """Make a differentiable op from a function on arrays.

    The function returns its value, then for each positional input a function from the value's gradient to that
    input's, or None. Several values are a tuple, and so is their gradient then. Options are keyword-only.

        @op
        def exp(x):
            y = array_module(x).exp(x)
            return y, lambda grad: grad * y
    """

    on_arrays = True
    keeps_inputs = True  # may its backward read them?
    waits = False  # do its shapes or its errors depend on values? Then `capture` cannot put it off
    tensor_rule: Callable[..., Rule] | None = None  # what `grad` runs in place of the definition

    def __init__(self, definition: Callable[..., Any]) -> None:
        functools.update_wrapper(self, definition, updated=())
        self.definition, self.is_built_in = definition, is_ours(definition)
        self.name: str = getattr(definition, "__name__", "op")
        self.respelled = respelled_for(definition) if self.is_built_in and not self.on_arrays else set()
        self.kernels: dict[str, list[Kernel]] = {"cpu": [], "cuda": []}
        self.has_users_kernel = False
        self.plan: Any = None  # the fast half's notes on it
        self.least_size: float = 0  # it has said that it declines smaller inputs on the CPU

    def __call__(self, *inputs: Any, **options: Any) -> Tensor:
        """Unwrap the Tensors, run the definition on their arrays, and record the result."""
        state, definition = context(), self.definition
        if options or unfinished or state.tape or state.watchers or (arrays := self._small_arrays(inputs)) is None:
            inputs, options, device = self._checked(inputs, options)
            if state.tape:
                return state.tape.call(self, inputs, options)  # type: ignore[no-any-return]
            if not state.reference and (output := fast_half(self, inputs, options, device)) is not NotImplemented:
                return output  # type: ignore[no-any-return]
            definition = watched(self.name, "definition", definition) if state.watchers else definition
            if not self.on_arrays:
                return definition(*inputs, **options)  # type: ignore[no-any-return]
            arrays = as_arrays(inputs, to_write=not self.is_built_in)
        return record(self, inputs, definition(*arrays, **options))  # type: ignore[no-any-return]

    def _small_arrays(self, inputs: Sequence[Any]) -> list[Any] | None:
        """None unless all are Python's numbers or small Tensors on the CPU, about which nobody need be asked."""
        arrays = []
        for x in inputs:
            if type(x) not in PLAIN:
                if not isinstance(x, Tensor) or x.version.is_gradient:
                    return None
                if type(x := x._data) is not np.ndarray or x.size >= self.least_size or loans:
                    return None
            arrays.append(x)
        return arrays if self.least_size else None

    def _checked(self, inputs: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, dict[str, Any], str]:
        """The inputs, the options and the device. Tensors on the CPU and Python's numbers are taken as they are."""
        for x in inputs:
            if type(x) not in PLAIN and (not isinstance(x, Tensor) or x._data.device != "cpu" or x.version.is_gradient):
                return operands.prepared(self, inputs, options)
        for name in options:
            if name in self.respelled or isinstance(options[name], Tensor):
                return operands.prepared(self, inputs, options)
        return operands.prepared(self, inputs, options) if loans else (inputs, options, "cpu")

    def kernel(
        self, device: str, *, accepts: Callable[..., Any] | None = None, forward_only: bool = False
    ) -> Callable[[Function], Function]:
        """Attach a kernel. It gets raw arrays, and runs where `accepts` allows. The newest is tried first."""
        if device not in self.kernels:
            raise ValueError(f"a kernel's device is 'cpu' or 'cuda'; got {device!r}")

        def attach(run: Function) -> Function:
            kernel, kernels = Kernel(run, accepts, forward_only, is_ours(run)), self.kernels[device]
            kernels.insert(len(kernels) if kernel.is_built_in else 0, kernel)
            if not kernel.is_built_in:
                self.has_users_kernel, self.least_size = True, 0
            return run

        return attach

    def on_tensors(self, rule: Callable[..., Rule]) -> None:
        """Decorates the op's rule written with ops, for `grad`, where the definition cannot run on Tensors."""
        self.tensor_rule = rule

    def method(self, **options: Any) -> Callable[..., Tensor]:
        """For a Tensor's table of methods."""

        def method(*inputs: Any) -> Tensor:
            return self(*inputs, **options)

        method.__name__, method.__doc__ = self.name, self.__doc__
        return method

    def reflected(self) -> Callable[[Any, Any], Tensor]:
        """The same, for an operator that has the Tensor on its right."""
        return lambda right, left: self(left, right)

    def __repr__(self) -> str:
        return f"<op {self.name}>"


class waiting(op):
    waits = True


class fused(op):
    """Make an op from a function on Tensors. Its elementwise ops and last-axis reductions become one kernel.

    Its Python runs on every call, and it needs no backward of its own. A hand-written kernel can replace it whole.
    """

    on_arrays = False

    def __get__(self, instance: Any, _: Any = None) -> Any:
        """So that it can decorate a method."""
        return self if instance is None else types.MethodType(self, instance)


class routine(op):
    """Work on arrays that has no gradient, and may write to them. It is given Tensors or arrays, also in lists."""

    is_watched = False  # does it get a row in a profile?

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        for x in inputs:
            if unfinished or type(x) is not np.ndarray or x.size >= self.least_size or self.is_watched:
                break
        else:
            if inputs:
                return self.definition(*inputs, **options)
        if not context().reference and (result := fast_half(self, inputs, options, None)) is not NotImplemented:
            return result
        definition = watched(self.name, "definition", self.definition) if self.is_watched else self.definition
        return definition(*(as_arrays(inputs, to_write=True) if self.on_arrays else inputs), **options)


class shortcut(routine):
    """Any Python, which the fast half may replace by its own while that gives the same."""

    on_arrays = False


class Kernel(NamedTuple):
    run: Callable[..., Any]
    accepts: Callable[..., Any] | None  # takes the same arguments as `run`
    forward_only: bool  # returns just the value, and is passed over when a gradient is needed
    is_built_in: bool


class VJP(NamedTuple):
    """A vector-Jacobian product: one backward function for all of an op's inputs, in place of one for each.

    `backward(grad, needed, into)` returns a gradient or None for each input. Where `into[i]` is an array, it may
    add the gradient to it and return that array. Any other array it returns becomes the engine's to overwrite.
    """

    backward: Callable[[Any, Sequence[bool], Sequence[Array | None]], Sequence[Array | None]]


def record(primitive: op, inputs: Sequence[Any], result: Rule, ran_as: str = "definition") -> Any:
    """From what a definition or a kernel returned to a Tensor, which gets a node if any input needs a gradient."""
    if not primitive.is_built_in:
        result = operands.checked_result(primitive.name, inputs, result)
    value, rules = result[0], result[1:]
    output: Any = tuple([_wrapped(part, inputs) for part in value]) if type(value) is tuple else _wrapped(value, inputs)
    if not context().grad_enabled:
        return output

    sources, versions = [], []
    for x in inputs:
        if isinstance(x, Tensor):
            sources.append(x.node)
            versions.append(x.version)
        else:
            sources.append(None)
    backward: Backward = rules
    if type(rules[0]) is VJP:
        backward = functools.partial(all_at_once, rules[0].backward)
    elif len(rules) < len(sources) or None in rules:
        if any(sources[len(rules) :]):
            raise mistakes.too_few_rules(primitive.name, len(sources), len(rules))
        sources = [source if rule else None for source, rule in zip(sources, rules)]
    if any(sources):
        if type(output) is tuple:
            _join(output, primitive.name, backward, sources, versions, ran_as)
        elif (array := output._data).dtype.kind == "f" or is_float(array.dtype):
            output.node = Node(array, primitive.name, backward, sources, versions, ran_as)
            output.version.readers += not output.version.views  # its backward may read its value, as that of exp does
    return output


def all_at_once(rule: Callable[..., Any], grad: Array, sources: Sources) -> Iterator[tuple[Node, Array, bool]]:
    """A VJP's backward. An input that is given twice gets no array to add to, as two threads might add at once."""
    into = [node.grad if node and node.owns_grad and sources.count(node) == 1 else None for node in sources]
    if not isinstance(rule, Pending):
        grad, into = as_arrays(grad), [x if x is None else as_arrays(x, to_write=True) for x in into]
    for source, so_far, part in zip(sources, into, rule(grad, [node is not None for node in sources], into)):
        if source and part is not None and part is not so_far:
            yield source, part, True


def _join(outputs: Sequence[Tensor], name: str, backward: Backward, *history: Any) -> None:
    """An op that has several values gets one node. Others hand it the values' gradients, with zeros for the unused."""
    likes = [{"shape": y.shape, "dtype": y.dtype, "device": y.device} for y in outputs]

    def hand_on(index: int, grad: Array, sources: Any) -> Any:
        sources[0].grad = sources[0].grad or [None] * len(likes)
        sources[0].grad[index] = grad
        return ()

    def complete(grads: Sequence[Array | None], sources: Any) -> Any:
        sources[0].grad = tuple([filled(**like, value=0) if x is None else x for x, like in zip(grads, likes)])
        return ()

    whole = Node(outputs[0]._data, name, backward, *history)
    parts = Node(outputs[0]._data, name, complete, [whole], (), whole.ran_as)
    for index, y in enumerate(outputs):
        if is_float(y.dtype):
            y.node = Node(y._data, name, functools.partial(hand_on, index), [parts], (), whole.ran_as)
            y.version.readers += not y.version.views


def _wrapped(value: Any, inputs: Sequence[Any]) -> Tensor:
    if type(value) is not np.ndarray and not isinstance(value, Pending) and not is_array(value):
        value = np.asarray(value)  # numpy gives scalars for 0-d results
    output, source = Tensor.wrap(value), inputs[0] if inputs else None
    if isinstance(source, Tensor) and (value.base is not None or value is source._data):  # noqa: SIM102
        if isinstance(value, Pending) or owner(value) is owner(source._data):  # a view
            source.share(output, detached=source.node is not None and not context().grad_enabled)
    return output


def as_arrays(x: Any, to_write: bool = False) -> Any:
    """With an array that holds its values in the place of each Tensor, and of all that is pending. Also in lists."""
    if type(x) is np.ndarray and not unfinished:
        return x
    if isinstance(x, Tensor):
        x._data = as_arrays(x._data, to_write)
        return x._data
    if isinstance(x, (list, tuple)):
        return getattr(x, "_make", type(x))([as_arrays(item, to_write) for item in x])
    return computed(x, to_write=to_write) if isinstance(x, Pending) or (unfinished and is_array(x)) else x


def is_ours(function: Any) -> bool:
    """Is it the library's own code? Its globals tell, since a wrapper may have copied its name."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("tinygrad_gpt.")


@routine
def filled(*, shape: Shape, dtype: Any, device: str, value: float) -> Array:
    return device_module(device).full(shape, value, dtype)
