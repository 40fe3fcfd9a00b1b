"""Trading time for memory: keep only what a function reads from outside, and run its ops again in the backward pass.

It is the ops that run again, and not the function's Python. So counters, hooks, Buffers and random draws are untouched.
"""

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from tinygrad_gpt.backend import Array
from tinygrad_gpt.backend.context import context, enable_grad, switched
from tinygrad_gpt.backend.trees import leaves
from tinygrad_gpt.nn.containers import ModuleList
from tinygrad_gpt.nn.module import Module
from tinygrad_gpt.tensor import Tensor, fused, graph, op
from tinygrad_gpt.tensor.derivatives import Tape, frozen
from tinygrad_gpt.tensor.operands import is_exposed
from tinygrad_gpt.tensor.tensor import Node, Sources, now

Result = TypeVar("Result")


def recompute(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """`function(*args, **kwargs)`, with the same values and gradients, but without keeping its activations."""
    if not context().grad_enabled or context().tape:  # `grad` keeps them anyway, and an outer call sees these ops
        return function(*args, **kwargs)
    with switched(tape=(tape := _Steps())):
        result = function(*args, **kwargs)
    tape.stand_in(leaves(result))
    return result


class _Value(NamedTuple):
    """What a step made. It is known by the birth of its node in the first run."""

    birth: int


class _Step(NamedTuple):
    primitive: op
    inputs: list[Any]
    options: dict[str, Any]
    values: list[_Value | None]
    formula: int  # the same for all steps of one call of a user's `@fused` function, and else 0


class _Steps(Tape):
    def __init__(self) -> None:
        super().__init__()
        self.steps, self.formula = list[_Step](), 0
        self.made: dict[_Value, tuple[weakref.ref[Tensor], Node]] = {}
        self.kept: list[Tensor] = []  # the inputs of ops that cannot run again

    def call(self, primitive: op, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
        if not (primitive.on_arrays or primitive.is_built_in or any(primitive.kernels.values())):
            return self._call_formula(functools.partial(primitive.definition, *inputs, **options))
        given, result = [self._as_input(x) for x in inputs], super().call(primitive, inputs, options)
        outputs = result if type(result) is tuple else (result,)
        # A user's op may draw random numbers, and a cache or an exposed array may have changed by then.
        is_unsteady = any(isinstance(x, tuple) or (isinstance(x, Tensor) and is_exposed(x)) for x in inputs)
        if is_unsteady or not primitive.is_built_in:
            self.kept += [x for x in inputs if isinstance(x, Tensor)]
        elif any(y.node for y in outputs):
            values = [y.node and _Value(y.node.birth) for y in outputs]
            self.steps.append(_Step(primitive, given, options, values, self.formula))
            self.made |= {value: (weakref.ref(y), y.node) for value, y in zip(values, outputs, strict=True) if value}
        return result

    def _call_formula(self, formula: Callable[[], Any]) -> Any:
        before, self.formula = self.formula, self.formula or now()
        try:
            return super().call(_as_one_formula, [switched(tape=self)(formula)], {})
        finally:
            self.formula = before

    def _as_input(self, x: Any) -> Any:
        if not isinstance(x, Tensor) or not x.node or (value := _Value(x.node.birth)) not in self.made:
            return frozen(x)
        if x.node.hooks or x.node.retained or _was_written(x, value):
            self.kept.append(same := frozen(x))
            return same
        return value

    def stand_in(self, results: Sequence[Any]) -> None:
        """Each value that is still in use gets a backward that runs its steps again, back to the other such values."""
        tensors = [*results, *self.kept, *(reference() for reference, _ in self.made.values())]
        nodes = {node for _, node in self.made.values()}
        in_use = {_Value(x.node.birth): frozen(x) for x in tensors if isinstance(x, Tensor) and x.node in nodes}
        unchanged = {value: x for value, x in in_use.items() if not _was_written(x, value)}
        if any(node.hooks or node.retained for value, (_, node) in self.made.items() if value not in unchanged):
            return  # the graph has to stay for that hook
        for value in in_use:
            steps, node = self._steps_for(value, unchanged), self.made[value][1]
            if len(steps) > 1 and node.backward:
                inputs = [x for step in steps for x in step.inputs if isinstance(x, Tensor)]
                graph.free(node)
                node.op, node.backward = "recompute", functools.partial(_backward, steps, value)
                node.inputs, node.versions = [x.node for x in inputs], [x.version for x in inputs]
                for version in node.versions:
                    version.readers += 1

    def _steps_for(self, target: _Value, in_use: dict[_Value, Tensor]) -> list[_Step]:
        needed, steps = {target}, []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.values):
                inputs = [in_use.get(x, x) if type(x) is _Value else x for x in step.inputs]
                needed.update(x for x in inputs if type(x) is _Value)
                steps.append(step._replace(inputs=inputs))
        return steps[::-1]


def _was_written(x: Tensor, value: _Value) -> bool:
    """Then it no longer holds what the steps before the write read."""
    return max(x.version.moved, x.version.replaced) > value.birth


@fused
def _as_one_formula(function: Callable[[], Any]) -> Any:
    return function()


def _backward(steps: Sequence[_Step], target: _Value, grad: Array, _: Sources) -> Any:
    last_use: dict[_Value | None, _Step] = {x: step for step in steps for x in step.inputs if type(x) is _Value}
    values: dict[_Value | None, Tensor] = {}

    def run(some: Sequence[_Step]) -> None:
        for step in some:
            # A Tensor that has had a view taken follows later writes, so the step's own stay out of the ops.
            inputs = [values[x] if type(x) is _Value else frozen(x) for x in step.inputs]
            result: Any = step.primitive(*inputs, **step.options)
            values.update(zip(step.values, result if type(result) is tuple else (result,), strict=True))
            for done in [value for value in values if last_use.get(value) is step]:
                del values[done]

    since = now()
    with enable_grad():
        for formula, some in itertools.groupby(steps, lambda step: step.formula):
            (_as_one_formula if formula else operator.call)(functools.partial(run, list(some)))
    root = values.pop(target).node
    assert root
    graph.walk(root, grad, since=since)  # it hands the gradients to the older nodes itself
    return ()


def blocks_of(model: Module) -> list[Module]:
    """The items of its outermost ModuleLists."""
    lists = {name: module for name, module in model.named_modules() if isinstance(module, ModuleList) and name}
    outermost = [module for name, module in lists.items() if not any(name.startswith(f"{other}.") for other in lists)]
    return list(dict.fromkeys(block for blocks in outermost for block in blocks))


@contextlib.contextmanager
def recomputing(model: Module) -> Iterator[None]:
    """Within the block, each of the model's blocks is called through `recompute`."""
    if not (blocks := blocks_of(model)):
        raise ValueError(f"{type(model).__name__} has no ModuleList of blocks to recompute; turn train.recompute off")
    for block in blocks:
        block._through = recompute
    try:
        yield
    finally:
        for block in blocks:
            del block._through
