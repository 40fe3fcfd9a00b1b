"""Inside a `@fused` function, primitives are not run but collected. They then run together, as one generated kernel.

Each collected op gives a Tensor whose values are pending. They are computed when the function returns, or sooner if
something reads one. Only the pending values that still exist by then are written to memory.

So the function's Python runs on every call, and nothing about it is remembered. What is remembered is a tree of
steps: from one step, the same op on the same kind of operands leads to the same next step, and so to the same kernel.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tinygrad_gpt.backend import Array, Shape, is_array, is_float
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.backend.memory import is_lent, loans
from tinygrad_gpt.backend.profiling import watched
from tinygrad_gpt.kernels.capture.calls import perform
from tinygrad_gpt.kernels.capture.segments import held
from tinygrad_gpt.kernels.generator.arrays import can_generate, is_plain
from tinygrad_gpt.kernels.generator.steps import MOST_STEPS, Step, first_step
from tinygrad_gpt.kernels.generator.symbols import is_simple_exponent
from tinygrad_gpt.kernels.state import this_thread
from tinygrad_gpt.tensor.operation import as_arrays, op
from tinygrad_gpt.tensor.ops.arithmetic import copy
from tinygrad_gpt.tensor.pending import Pending, unfinished
from tinygrad_gpt.tensor.tensor import Node, Sources, Tensor

SMALL = 64  # a formula on fewer elements is left to numpy
EXACT = ("add", "subtract", "multiply", "divide")  # a kernel gives numpy's very bits


def run(formula: op, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    function = functools.partial(_collecting, formula)
    return (watched(formula.name, "definition", function) if context().watchers else function)(*inputs, **options)


def _collecting(function: op, /, *inputs: Any, **options: Any) -> Any:
    formula = this_thread.formula = Formula(function.name)
    unfinished.append(formula)
    try:
        return function.definition(*inputs, **options)
    finally:
        this_thread.formula = None
        unfinished.remove(formula)
        formula.run_pending()


def run_alone(primitive: op, inputs: Sequence[Any], options: dict[str, Any]) -> Tensor | None:
    """A formula of one op."""
    output = (formula := Formula(primitive.name)).add(primitive, inputs, options)
    formula.run_pending()
    return output


def must_run_now(primitive: op, inputs: Sequence[Any]) -> bool:
    """Somebody may write to lent memory at any time, and a gradient is copied since it may grow before it is read."""
    if primitive is copy and inputs[0].version.is_gradient:
        return True
    return bool(loans) and any(isinstance(x, Tensor) and is_array(x._data) and is_lent(x._data) for x in inputs)


class Collected(Pending):
    """The value of an op that a formula has collected."""

    __slots__ = ("node", "position", "trace", "value")
    node: Node | None  # it gets its backward when the trace runs
    position: int
    trace: "Trace | None"  # None once that has run
    value: Array

    def result(self, briefly: bool = False) -> Array:
        if self.trace:
            self.trace.run()
        return self.value


class Formula:
    """One call of a `@fused` function. Ops on each shape go to a trace of their own, and so to a kernel."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.traces: dict[tuple[Shape, str], Trace] = {}

    def add(self, primitive: op, inputs: Sequence[Any], options: dict[str, Any]) -> Tensor | None:
        """The op's result, pending. None if it is out of scope, and must be run."""
        if options and options.get("keepdims") is False and isinstance(inputs[0], Tensor):
            kept = self.add(primitive, inputs, options | {"keepdims": True})
            return None if kept is None else kept.reshape(kept.shape[:-1])
        trace: Trace | None = None  # the usual case: it goes on from where its largest operand was made
        for x in inputs:
            if isinstance(x, Tensor) and type(x._data) is Collected and (own := x._data.trace):
                trace = own if own.formula is self and (not trace or own.size > trace.size) else trace
        if trace and (result := trace.add(primitive, inputs, options)) is not None:
            return result
        shape, device = options.get("shape"), ""
        for x in inputs:
            if isinstance(x, Tensor):
                own_shape, device = x._data.shape, device or x.device
                shape = own_shape if shape is None or shape == own_shape else _broadcast([shape, own_shape])
        least = 1 if context().history else SMALL  # under a cache, a token's bits must not depend on how many there are
        if shape is None or math.prod(shape) < least or not can_generate(device):
            return None
        if (trace := self.traces.get((shape, device))) is None:
            trace = self.traces[shape, device] = Trace(self, shape, device)
        return trace.add(primitive, inputs, options)

    def run_pending(self) -> None:
        traces, self.traces = self.traces, {}
        for trace in traces.values():
            trace.run()

    def finish_with(self, array: Array, to_write: bool) -> None:
        if to_write:
            self.finish_nodes()

    def finish_nodes(self) -> None:
        if this_thread.formula is self:
            self.run_pending()


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    """Shapes that do not fit give one that the op will refuse, with its own message."""
    rank = max(map(len, shapes))
    return tuple(map(max, *[(1,) * (rank - len(shape)) + shape for shape in shapes]))


class Trace:
    """Ops that go over one shape. Each input, each number and each op has a position, in the order that they came."""

    def __init__(self, formula: Formula, shape: Shape, device: str) -> None:
        self.formula, self.device, self.size, self.first = formula, device, math.prod(shape), first_step(shape, device)
        self.clear()

    def clear(self) -> None:
        self.step: Step = self.first
        self.values: list[Any] = []  # the inputs and the numbers
        self.inputs: dict[tuple[int, Node | None], tuple[int, Any]] = {}  # by array and node: position and version
        self.results: list[weakref.ref[Collected]] = []

    def add(self, primitive: op, inputs: Sequence[Any], options: dict[str, Any]) -> Tensor | None:
        if len(self.results) >= MOST_STEPS:
            self.run()
        count = len(self.step.symbols)
        operands: list[Any] = []  # the position of each, or a description of one that is new
        values: list[Any] = []
        new: dict[Any, Any] = {}
        for x in inputs:
            if type(x) is float or (type(x) is int and abs(x) < 2**63):
                if operands and primitive.name == "power" and is_simple_exponent(x):
                    operands.append((x,))
                    continue
                if type(x) is int and any(isinstance(y, Tensor) and is_float(y.dtype) for y in inputs[-2:]):
                    x = float(x)
                operands.append(type(x))  # its value is an argument of the kernel
                values.append(x)
            elif not isinstance(x, Tensor):
                return None
            elif type(data := x._data) is Collected and data.trace is self:
                if x.node is not data.node and x.node:  # it has been made a leaf
                    self.run()
                    return self.add(primitive, inputs, options)
                operands.append(data.position if x.node is data.node else ~data.position)  # the latter is detached
            elif known := self.inputs.get(key := (id(data := held(x)), x.node)) or new.get(key):
                operands.append(known[0])
            elif is_plain(data):
                operands.append((data.shape, data.dtype, data.strides, x.node is not None))
                new[key] = count + len(values), x.version
                values.append(data)
            else:
                return None
        if (step := self.step.followed_by(primitive, tuple(operands), options, context().grad_enabled)) is None:
            return None
        self.step = step
        self.values += values
        self.inputs |= new
        value, output = Collected(), Tensor.wrap(None)
        value.trace, value.position, value.device = self, count + len(values), self.device
        value.shape, value.dtype, value.size = step.layout
        value.node = output.node = Node(value, self.formula.name) if value.position in step.needs_grad else None
        output._data = value
        self.results.append(weakref.ref(value))
        return output

    def run(self) -> None:
        """Give every pending value its array, and its node a backward."""
        step, values, inputs, name = self.step, self.values, self.inputs, self.formula.name
        results = [x for reference in self.results if (x := reference()) is not None]
        self.clear()
        if not results:
            return
        positions, ran_as = tuple([x.position for x in results]), f"generated {self.device} kernel"
        forward = step.kernel_for(positions)
        done = perform(watched(name, ran_as, forward), values, {}, False, floats_vary=True, name=name)
        nodes = {position: node for (_, node), (position, _) in inputs.items()} | {x.position: x.node for x in results}
        versions = dict(inputs.values())
        for result, backward, (array, rule) in zip(results, forward.backwards, done, strict=True):
            result.value, result.trace = array, None
            if (node := result.node) and backward:
                node.backward, node.ran_as = functools.partial(_backward, rule), ran_as
                node.inputs = [nodes[position] for position in backward.inputs]
                node.versions = [versions[at] for at in {*backward.reads, *backward.inputs} if at in versions]
                for version in node.versions:
                    version.readers += 1


def _backward(rule: Callable[..., Any], grad: Array, sources: Sources) -> Iterator[tuple[Node, Array, bool]]:
    """The kernel computes the forward pass again, and adds in the gradients that its inputs have so far."""
    nodes = [node for node in sources if node]
    so_far = [node.grad if nodes.count(node) == 1 else None for node in nodes]
    if not isinstance(rule, Pending) and (unfinished or any([isinstance(x, Pending) for x in (grad, *so_far)])):
        grad, so_far = as_arrays((grad, so_far))
    for node, (part, is_new, is_total) in zip(nodes, rule(grad, so_far), strict=True):
        node.grad = None if is_total else node.grad
        yield node, part, is_new
