"""A formula as a chain of steps, each a primitive run on symbols; and its forward and backward programs."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from tinygrad_gpt.backend import Array, Shape, is_float, wide_dtype
from tinygrad_gpt.kernels.generator.arrays import new_array, sum_parts
from tinygrad_gpt.kernels.generator.program import Program, array_symbol, reached_from, writer_for
from tinygrad_gpt.kernels.generator.symbols import BOOL, FLOAT32, FLOAT64, INT64, OutOfScope, Symbol

MOST_STEPS = 100  # in one kernel, which bounds the time to compile it
PART_MULTIPLE = 32  # floats from one task's partial sums to the next, so that they share no cache line
MOST_VARIANTS = 64  # of what follows one step
Value = TypeVar("Value")
Derive = Callable[[Symbol], Symbol]


@functools.lru_cache(256)
def first_step(shape: Shape, device: str) -> "Step":
    return Step(shape, device, [], frozenset(), [])


class Step:
    """The formula so far. Its `symbols` are its inputs, its numbers and its ops' values, in the order they came."""

    def __init__(
        self,
        shape: Shape,
        device: str,
        symbols: list[Symbol],
        needs_grad: frozenset[int],
        rules: list[tuple[int, int, Derive]],  # an op's position, an operand's, and the derivative between them
    ) -> None:
        self.shape, self.device, self.symbols, self.needs_grad, self.rules = shape, device, symbols, needs_grad, rules
        self.layout: Any = symbols and (symbols[-1].shape, symbols[-1].dtype, math.prod(symbols[-1].shape))
        self._next: dict[Any, Step | None] = {}
        self._kernels: dict[tuple[int, ...], Forward] = {}

    def followed_by(self, op: Any, operands: tuple[Any, ...], options: dict[str, Any], grad: bool) -> "Step | None":
        key = op, operands, grad, *options.items()
        try:
            return self._next[key]
        except TypeError:  # an option that is no key
            return None
        except KeyError:
            try:
                step = self._run_on_symbols(op, operands, options, grad)
            except Exception:  # if the fault is the caller's, the definition will raise it again
                step = None
            return _remember(self._next, key, step)

    def _run_on_symbols(self, op: Any, operands: tuple[Any, ...], options: dict[str, Any], grad: bool) -> "Step":
        """An operand is a position, or its complement if it is detached; a type of number; an exponent; or a layout."""
        symbols, needs_grad, inputs, positions = list(self.symbols), set(self.needs_grad), [], []
        for operand in operands:
            positions.append(operand if type(operand) is int else len(symbols))
            if type(operand) is int:
                inputs.append(symbols[operand if operand >= 0 else ~operand])
            elif operand is float or operand is int:
                symbols.append(Symbol("number", (), FLOAT64 if operand is float else INT64, (), len(symbols)))
                inputs.append(symbols[-1])
            elif len(operand) == 1:
                inputs.append(operand[0])
                positions[-1] = -1
            elif operand[1] == FLOAT64:  # it is for checking, which had better not use kernels
                raise OutOfScope
            else:
                needs_grad |= {len(symbols)} if operand[3] else set()
                symbols.append(array_symbol(len(symbols), *operand[:3]))
                inputs.append(symbols[-1])
        value, *backward = op.definition(*_with_typed_numbers(op.name, inputs), **options)
        # A value is either one for each element or one for each row, and a reduction is over whole rows.
        if value.shape not in (self.shape, (*self.shape[:-1], 1)) or options.get("shape", self.shape) != self.shape:
            raise OutOfScope
        if "axis" in options and inputs[0].shape not in (self.shape, value.shape):
            raise OutOfScope
        rules = [(len(symbols), at, derive) for at, derive in zip(positions, backward, strict=True) if derive]
        rules = [rule for rule in rules if grad and rule[1] in needs_grad and is_float(value.dtype)]
        for *_, derive in rules:  # what is out of scope must show now, while the op can still be run
            derive(array_symbol(0, value.shape, value.dtype))
        needs_grad |= {len(symbols)} if rules else set()
        return Step(self.shape, self.device, [*symbols, value.labelled()], frozenset(needs_grad), self.rules + rules)

    def kernel_for(self, positions: tuple[int, ...]) -> "Forward":
        return self._kernels.get(positions) or _remember(self._kernels, positions, Forward(self, positions))


def _remember(known: dict[Any, Value], key: Any, value: Value) -> Value:
    """Strides that are new on each call must not fill the memory."""
    if len(known) >= MOST_VARIANTS:
        known.pop(next(iter(known)), None)
    known[key] = value
    return value


class Forward:
    """From a formula's inputs and numbers to the values of the ops at some positions, each with its backward."""

    def __init__(self, step: Step, positions: tuple[int, ...]) -> None:
        self.device, self.results = step.device, [step.symbols[position] for position in positions]
        self.given = [at for at, symbol in enumerate(step.symbols) if symbol.op in ("array", "number")]
        self.first_free = len(step.symbols)
        stores = [(array_symbol(at, x.shape, x.dtype), x) for at, x in enumerate(self.results, self.first_free)]
        self.program = Program(step.shape, stores, writer_for(step.device))
        self.backwards = [Backward(step, at, positions) if at in step.needs_grad else None for at in positions]

    def __call__(self, *given: Any) -> list[tuple[Array, Any]]:
        values = dict(zip(self.given, given, strict=True))
        outputs = [new_array(self.device, x.shape, x.dtype) for x in self.results]
        self.program(values | dict(enumerate(outputs, self.first_free)))
        return [
            (output, backward and functools.partial(backward.run, {at: values[at] for at in backward.reads}))
            for output, backward in zip(outputs, self.backwards, strict=True)  # all that it does not read may be freed
        ]


def _with_typed_numbers(name: str, inputs: Sequence[Any]) -> Iterator[Any]:
    """A Python number has no dtype. It takes that of the operand beside it, as it does in the definitions."""
    operands = [x for x in inputs[name == "where" :] if isinstance(x, Symbol)]
    beside = [x.dtype for x in operands if x.op != "number"]
    for x in inputs:
        if not isinstance(x, Symbol) or x.op != "number":
            yield x
        elif name == "compare":
            yield x.astype(beside[0]) if is_float(beside[0]) else x
        elif beside and is_float(beside[0]):
            yield x.astype(wide_dtype(beside[0])).labelled(beside[0])
        elif x.dtype == FLOAT64 or beside in ([], [INT64], [BOOL]):
            yield x.astype(FLOAT32) if x.dtype == FLOAT64 else x
        else:  # numpy checks that it fits a narrower integer
            raise OutOfScope


class Backward:
    """From the gradient of one op of a formula to those of the formula's inputs, by the primitives' own rules.

    It stops at the other ops whose values are `stored`, since those have nodes of their own.
    """

    def __init__(self, step: Step, position: int, stored: Sequence[int]) -> None:
        self.step, self.position, self.first_free = step, position, len(step.symbols)
        self.stored = set(stored) - {position}
        value = step.symbols[position]
        grads = self._gradients(array_symbol(self.first_free, value.shape, value.dtype))
        self.inputs = list(grads)
        found = reached_from(list(grads.values()), ["array", "number"])
        self.reads = {x.detail.position if x.op == "array" else x.detail for x in found} - {self.first_free}
        self._plans: dict[Any, tuple[Program | None, list[tuple[str, Shape, Any]]]] = {}

    def _gradients(self, grad: Symbol) -> dict[int, Symbol]:
        """The chain rule, as in tensor/graph.py. Sums over the leading axes are left to the end."""
        symbols, grads = self.step.symbols, {self.position: grad}
        for position, operand, derive in reversed(self.step.rules):
            if position in grads and position not in self.stored:
                part, value = derive(grads[position]), symbols[operand]
                if value.shape[-1:] in ((), (1,)):  # one value served the whole row
                    part = part.sum(-1, keepdims=True)
                part = part.astype(wide_dtype(value.dtype)).labelled(value.dtype)
                grads[operand] = grads[operand] + part if operand in grads else part
        return {
            position: grad
            for position, grad in grads.items()
            if symbols[position].op == "array" or position in self.stored
        }

    def _plan(self, strides: Shape, so_far: Sequence[Shape | None]) -> tuple[Program | None, list[Any]]:
        """The program, and for each input how it gets its gradient and what array that takes."""
        step, writer, value = self.step, writer_for(self.step.device), self.step.symbols[self.position]
        upstream = array_symbol(self.first_free, value.shape, value.dtype, strides)
        rows, stores, ways = math.prod(step.shape[:-1]), [], list[Any]()
        tasks = writer.tasks_for_rows(rows, math.prod(step.shape), True)
        for index, (position, grad) in enumerate(self._gradients(upstream).items()):
            x, at = step.symbols[position], self.first_free + 1 + 2 * index
            size, full = math.prod(x.shape), math.prod(grad.shape)
            while grad.op == "same" and grad.operands[0].shape == grad.shape:
                grad = grad.operands[0]
            if grad is upstream and (x.shape, x.dtype) == (grad.shape, grad.dtype):  # as for both sides of a sum
                ways.append(("same", (), None))
            elif size == full:
                total = grad if so_far[index] is None else grad + array_symbol(at + 1, x.shape, x.dtype, so_far[index])
                stores.append((array_symbol(at, x.shape, x.dtype), total))
                ways.append(("new" if total is grad else "total", x.shape, x.dtype))
            elif tasks * size <= max(full, 1 << 16):  # each task sums its own rows, and then the tasks are summed
                pitch = size + -size % PART_MULTIPLE
                stores.append((array_symbol(at, x.shape, FLOAT32, per_task=pitch), grad.astype(FLOAT32)))
                ways.append(("parts", (tasks, pitch), FLOAT32))
            else:  # the parts would be larger than the whole, which the engine can sum
                stores.append((array_symbol(at, grad.shape, x.dtype), grad))
                ways.append(("new", grad.shape, x.dtype))
        summing = any(way == "parts" for way, *_ in ways)
        return Program(step.shape, stores, writer, tasks * summing, upstream) if stores else None, ways

    def run(self, saved: dict[int, Any], grad: Array, so_far: Sequence[Array | None]) -> list[tuple[Array, bool, bool]]:
        """For each input: a gradient, whether it is a new array, and whether it includes the gradient so far."""
        key = grad.strides, tuple([None if x is None else x.strides for x in so_far])
        if (plan := self._plans.get(key)) is None:
            plan = _remember(self._plans, key, self._plan(*key))
        (program, ways), device, values = plan, self.step.device, saved | {self.first_free: grad}
        outputs = [grad if way == "same" else new_array(device, shape, dtype) for way, shape, dtype in ways]
        for index, output in enumerate(outputs):
            values[self.first_free + 1 + 2 * index], values[self.first_free + 2 + 2 * index] = output, so_far[index]
        if program:
            program(values)
        inputs = [self.step.symbols[position] for position in self.inputs]
        return [
            (sum_parts(output, x.shape, x.dtype) if way == "parts" else output, way != "same", way == "total")
            for output, x, (way, *_) in zip(outputs, inputs, ways, strict=True)
        ]
