"""`grad`: derivatives that are themselves in the graph, and so have derivatives.

While `f` runs, a tape lists the primitives that depend on its argument, and fused ops run as their formulas. The tape
is then read backwards. Each primitive's definition runs again, with Tensors in the place of its arrays, so its backward
functions compute with ops. There is no second set of derivatives.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_gpt.backend import is_float, wide_dtype, widened
from tinygrad_gpt.backend.context import context, switched
from tinygrad_gpt.backend.trees import tree_map
from tinygrad_gpt.tensor import mistakes
from tinygrad_gpt.tensor.graph import check_gradient, hooked
from tinygrad_gpt.tensor.operation import VJP, op
from tinygrad_gpt.tensor.ops.constructors import as_tensors, ones_like, zeros_like
from tinygrad_gpt.tensor.tensor import Node, Tensor, now


def grad(f: Callable[..., Tensor], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The function that gives the gradient of `f`, which must give one number, by its first argument or by `argnums`.

    The gradient has the form of the argument: a Tensor, or a list, tuple or dict of them. For a Module it is a dict
    by parameter name. It is in the graph, so `grad` nests and `backward()` goes through it. No `.grad` is changed.
    """
    if not callable(f):
        raise TypeError(f"grad takes a function, as in `grad(f)(x)`; got {type(f).__name__}")
    places = list(argnums) if isinstance(argnums, Sequence) else [argnums]

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        if not all(isinstance(at, int) and -len(args) <= at < len(args) for at in places):
            raise TypeError(f"argnums={argnums!r} must count among the positional arguments, and there are {len(args)}")
        inputs, variables = list(args), dict[Tensor, Any]()
        for at in {at % len(args) for at in places}:
            inputs[at] = _mapped(lambda x: _variable(x, variables), args[at])
        with switched(grad_enabled=True, tape=(tape := Derivatives(list(variables)))):
            y = f(*inputs, **kwargs)
        found = tape.gradients(_one_number(y))

        def of_tensor(x: Tensor) -> Tensor:
            if tape.starts[x] in found:
                return found[tape.starts[x]]
            _check_unused(variables[x], y, tape)
            return zeros_like(x)

        def result(x: Any) -> Any:
            if isinstance(x, Tensor):
                return of_tensor(x)
            return {name: of_tensor(weight) for name, weight in x.named_parameters() if weight in variables}

        results = tuple(_mapped(result, inputs[at]) for at in places)
        return results if isinstance(argnums, Sequence) else results[0]

    return gradient


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    return change(value) if _is_numbers(value) else tree_map(change, value)  # a list of numbers is one value


def _is_numbers(value: Any) -> bool:
    return all(map(_is_numbers, value)) and bool(value) if isinstance(value, list) else isinstance(value, int | float)


def _variable(given: Any, variables: dict[Tensor, Any]) -> Any:
    """The same values under a new node, so that `f`'s other uses of them count as constants."""
    if hasattr(given, "named_parameters"):
        variables |= {weight: None for _, weight in given.named_parameters() if weight.requires_grad}
        return given
    (x,) = as_tensors(given)
    if not is_float(x.dtype):
        raise TypeError(f"only floats have gradients, and grad got {x.dtype}; write 2.0 for 2, or use astype")
    variable = x.copy()
    if not variable.node:  # no leaf, since nobody could read or clear its `.grad`
        variable.node = Node(variable._data, "grad", backward=lambda *_: ())
    variables[variable] = given
    return variable


def _check_unused(given: Any, y: Tensor, tape: "Derivatives") -> None:
    """`y` does not depend on this argument. That is rarely meant if `f` got at the same Tensor in another way."""
    if not isinstance(given, Tensor) or not given.node:
        return
    if given.node in tape.read and type(given) is not Tensor:
        raise ValueError(
            "f uses a Parameter through its Module, and not through the argument; "
            "pass the Module itself, as in `grad(loss)(model)`"
        )
    if given.node in tape.read or (y.node and given.node.birth < y.node.birth < tape.birth):
        message = "the gradient is zero, as f ignores its argument; compute its result inside f, from the argument"
        warnings.warn(message, stacklevel=2)


def _one_number(y: Any) -> Tensor:
    if not isinstance(y, Tensor):
        raise TypeError(
            f"grad needs a function that gives a Tensor; got {type(y).__name__}, which is outside the graph"
        )
    if y.size != 1:
        raise ValueError(f"grad needs a function that gives one number, not shape {y.shape}; sum it first")
    return y


class Entry(NamedTuple):
    primitive: op
    inputs: Sequence[Any]
    options: dict[str, Any]
    result: Any  # a Tensor, or a tuple of them
    birth: int

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.result if type(self.result) is tuple else (self.result,)


class Tape:
    """While it is in the context, every op is called through it. It hands the call on to the tape around it."""

    forbids_reading = False  # a primitive is running on Tensors, which it must not take out of the graph

    def __init__(self) -> None:
        self.outer = context().tape

    def call(self, primitive: op, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
        with switched(tape=self.outer):
            return primitive(*inputs, **options)


class Derivatives(Tape):
    def __init__(self, variables: Sequence[Tensor]) -> None:
        super().__init__()
        self.birth, self.entries = now(), list[Entry]()
        self.starts = {x: x.node for x in variables}  # a write gives a Tensor another node
        self.reached = set(self.starts.values())  # the nodes that depend on them
        self.made: set[Node | None] = set()
        self.read: set[Node] = set()

    def call(self, primitive: op, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
        if not primitive.on_arrays:  # it has to see each primitive
            return primitive.definition(*inputs, **options)
        result = super().call(primitive, inputs, options)
        entry = Entry(primitive, list(map(frozen, inputs)), options, tree_map(frozen, result), now())
        if made := [y.node for y in entry.outputs if y.node]:
            sources = [x.node for x in inputs if isinstance(x, Tensor) and x.node]
            self._check_known(sources)
            self.made.update(made)
            self.read.update(sources)
            if not self.reached.isdisjoint(sources):
                self.reached.update(made)
                self.entries.append(entry)
        return result

    def _check_known(self, nodes: Sequence[Node | None]) -> None:
        for node in nodes:
            if node and node.op not in ("", "grad") and node.birth > self.birth and node not in self.made:
                raise RuntimeError(f"grad cannot follow '{node.op}', which ran in another thread or task than f")

    def gradients(self, y: Tensor) -> dict[Node | None, Tensor]:
        """The chain rule, as in graph.py."""
        self._check_known([y.node])
        grads = {y.node: ones_like(y)}
        while self.entries:
            entry = self.entries.pop()
            if not any(y.node and y.node in grads for y in entry.outputs):
                continue
            upstream = [
                hooked(y.node, grads.pop(y.node)) if y.node and y.node in grads else zeros_like(y)
                for y in entry.outputs
            ]
            needed = [isinstance(x, Tensor) and x.node in self.reached for x in entry.inputs]
            for x, part in zip(entry.inputs, _backward(entry, upstream, needed), strict=False):
                if part is not None:
                    grads[x.node] = grads[x.node] + part if x.node in grads else part
        return grads


def frozen(x: Any) -> Any:
    """With the values and the node that it has now, whatever is written to it later."""
    if not isinstance(x, Tensor):
        return x
    same = Tensor.wrap(x._data)
    same.node, same.version = x.node, x.version
    return same


def _backward(entry: Entry, upstream: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor | None]:
    """For each input its gradient, or None."""
    primitive, inputs = entry.primitive, entry.inputs
    if any(isinstance(x, Tensor) and x.version.replaced > entry.birth for x in inputs):
        raise mistakes.input_was_changed(primitive.name)
    grad = tuple(upstream) if type(entry.result) is tuple else upstream[0]
    (guard := Tape()).forbids_reading = True
    try:
        with switched(tape=guard):
            value, *rules = (primitive.tensor_rule or primitive.definition)(*inputs, **entry.options)
            if type(rules[0]) is VJP:
                parts = rules[0].backward(grad, needed, [None] * len(needed))
            else:
                parts = [rule(grad) if rule and need else None for rule, need in zip(rules, needed, strict=False)]
        if not primitive.is_built_in and not primitive.tensor_rule:
            _check_same(value if type(value) is tuple else (value,), entry.outputs)
        return [
            _fit(part, x, primitive.name) if need and part is not None else None
            for part, x, need in zip(parts, inputs, needed, strict=False)
        ]
    except MemoryError:
        raise
    except Exception as error:
        raise mistakes.cannot_run_on_tensors(primitive.name, error) from error


def _check_same(values: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    """An op that draws random numbers, or keeps state, would now give the gradient of another value."""
    for value, y in zip(values, outputs, strict=True):
        again, first = (
            widened(np.asarray(x.detach() if isinstance(x, Tensor) else x)).astype(np.float64) for x in (value, y)
        )
        slack = (1e-2 if y.itemsize == 2 else 1e-4) * np.abs(first[np.isfinite(first)]).max(initial=0)
        if not np.allclose(again, first, 0, slack, equal_nan=True):
            raise ValueError("it gave another value when it ran again")


def _fit(part: Any, x: Tensor, name: str) -> Tensor:
    """Give a gradient the shape and the dtype of its value. What broadcasting copied, this sums."""
    grad = as_tensors(part, x)[0]
    if grad.shape != x.shape:
        check_gradient(name, grad._data, x.shape)
        added = grad.ndim - x.ndim
        axes = (*range(added), *(added + axis for axis, size in enumerate(x.shape) if size == 1))
        grad = grad.to(wide_dtype(grad.dtype)).sum(axes).reshape(x.shape)
    return grad.to(x.dtype)
