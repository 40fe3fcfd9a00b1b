"""Program: expressions over arrays of known shapes and strides, as one launch. Here the addresses are worked out."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_gpt import backend
from tinygrad_gpt.backend import Array, Shape
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.backend.profiling import KernelWarning
from tinygrad_gpt.kernels.generator.schedule import REDUCTIONS, schedule
from tinygrad_gpt.kernels.generator.symbols import (
    FLOAT64,
    INT64,
    UINT32,
    Symbol,
    as_symbol,
    from_storage,
    storage_dtype,
    to_storage,
)
from tinygrad_gpt.kernels.loading import SLOWER, CompileError, load
from tinygrad_gpt.kernels.state import repeated

Launch = Callable[[Sequence[Array], Sequence[Any]], None]  # takes a program's arrays and its numbers
FLAT_WIDTH = 2048  # arrays that are all one run of memory are cut into rows of this length
ROW, TASK, COLUMN = Symbol("row", (), INT64), Symbol("task", (), INT64), Symbol("column", (), np.dtype("i4"))


@functools.cache
def writer_for(device: str) -> Any:
    """The module that writes and launches this device's code, or None if it cannot."""
    writer = load(f"tinygrad_gpt.kernels.{device}.writer", "llvmlite" if device == "cpu" else "cupy")
    return writer if writer and writer.is_sound() else None


class Place(NamedTuple):
    """Where a launch finds an array: `values[index]`. Strides count elements."""

    position: int
    strides: Shape
    per_task: int = 0  # if not 0, each task has a copy of its own, this far after the last


def array_symbol(position: int, shape: Shape, dtype: Any, strides: Shape | None = None, per_task: int = 0) -> Symbol:
    """`strides` count bytes, as an array's do. Without them the array is contiguous."""
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    steps = dense if strides is None else [stride // dtype.itemsize for stride in strides]
    steps = [step if size > 1 else 0 for step, size in zip(steps, shape, strict=True)]
    return Symbol("array", (), dtype, shape, Place(position, tuple(steps), per_task))


def reached_from(roots: Sequence[Symbol], ops: Sequence[str] = ()) -> list[Symbol]:
    """All the symbols that these are made of, or those of some kinds."""
    found, seen = list(dict.fromkeys(roots)), set(roots)
    for symbol in found:  # the list grows as it is read
        found += (new := [x for x in dict.fromkeys(symbol.operands) if x not in seen])
        seen.update(new)
    return [symbol for symbol in found if not ops or symbol.op in ops]


def _made_from(source: Symbol, roots: Sequence[Symbol]) -> set[Symbol]:
    found = {source}
    for symbol in sorted(reached_from(roots), key=lambda symbol: symbol.birth):
        found |= {symbol} if not found.isdisjoint(symbol.operands) else set()
    return found


class Program:
    """Writes each value to its target, going over `shape`. A target that is `per_task` is zeroed, then added to."""

    def __init__(
        self, shape: Shape, stores: Sequence[tuple[Symbol, Symbol]], writer: Any, tasks: int = 0, grad: Any = None
    ) -> None:
        self.stores, self.writer = stores, writer
        self._gradients = _made_from(grad, [value for _, value in stores]) if grad is not None else set()
        roots = [symbol for store in stores for symbol in store]
        arrays, numbers = reached_from(roots, ["array"]), reached_from(roots, ["number"])
        self.arrays, self.numbers = [x.detail.position for x in arrays], [x.detail for x in numbers]
        strides = {x: (0,) * (len(shape) - x.ndim) + x.detail.strides for x in arrays}
        total, dense = math.prod(shape), array_symbol(0, shape, INT64).detail.strides
        is_flat = not reached_from(roots, REDUCTIONS) and all(strides[target] == dense for target, _ in stores)
        if is_flat and all(steps == dense or not any(steps) for steps in strides.values()):
            shape = (-(-total // FLAT_WIDTH), FLAT_WIDTH)
            strides = {x: (FLAT_WIDTH, 1) if any(steps) else (0, 0) for x, steps in strides.items()}
        self.rows, self.width = math.prod(shape[:-1]), shape[-1]
        self.tasks = tasks or self.writer.tasks_for_rows(self.rows, total, False)
        self.multiple = math.gcd(self.width, total)  # of every row's length
        self.stride_multiple = math.gcd(*(step for steps in strides.values() if steps[-1] for step in steps[:-1]))

        # A kernel's arguments are its arrays, its numbers and these sizes, in that order.
        self.sizes = [self.rows, self.width, total]
        self.first_size = len(arrays) + len(numbers)
        self._arguments = {x: Symbol("argument", (), INT64, (), at) for at, x in enumerate(arrays)}
        self._arguments |= {x: Symbol("argument", (), x.dtype, (), at) for at, x in enumerate(numbers, len(arrays))}
        offsets = self._row_offsets(shape[:-1], strides)
        self._addresses = {x: self._address(x, offsets[x], strides[x][-1]) for x in arrays}
        writes = [self._store(target, value + target if target.detail.per_task else value) for target, value in stores]
        zeroed = tuple(
            (self._arguments[x].detail, self._size(x.detail.per_task).detail) for x, _ in stores if x.detail.per_task
        )
        kinds = "p" * len(arrays) + "".join("d" if x.dtype == FLOAT64 else "q" for x in numbers)
        self.schedule = schedule(writes, self._lower)
        self._launch: Launch | None
        try:
            self._launch, self.source = self.writer.launcher(self, kinds, zeroed)
        except CompileError as error:
            self._launch = None
            warnings.warn(f"{error}, so a formula runs op by op: {SLOWER}", KernelWarning, stacklevel=2)

    def __call__(self, values: Any) -> None:
        if self._launch:
            for watcher in context().watchers:
                watcher.see_source(self.source())
            self._launch([*map(values.__getitem__, self.arrays)], [*map(values.__getitem__, self.numbers)])
        else:
            repeated(lambda *_: evaluate(self.stores, values), *[values[at] for at in self.arrays])

    def _size(self, value: int) -> Symbol:
        self.sizes.append(value)
        return Symbol("argument", (), INT64, (), self.first_size + len(self.sizes) - 1)

    def _row_offsets(self, axes: Shape, strides: dict[Symbol, Shape]) -> dict[Symbol, Symbol]:
        """Axes that follow on from each other in every array count as one, which saves a division a row."""
        merged: list[tuple[int, list[int]]] = []  # innermost first: the size, and each array's stride
        for axis in reversed([axis for axis, size in enumerate(axes) if size > 1]):
            steps = [each[axis] for each in strides.values()]
            if merged and steps == [merged[-1][0] * step for step in merged[-1][1]]:
                merged[-1] = merged[-1][0] * axes[axis], merged[-1][1]
            else:
                merged.append((axes[axis], steps))
        offsets, rest = {x: TASK * (self._size(x.detail.per_task) if x.detail.per_task else 0) for x in strides}, ROW
        for at, (size, steps) in enumerate(merged or [(1, [0] * len(strides))]):
            index = rest
            if at < len(merged) - 1:
                rest = Symbol("floor_divide", (index, count := self._size(size)), INT64)
                index = index - rest * count
            offsets = {
                x: offset + index * self._size(step) for (x, offset), step in zip(offsets.items(), steps, strict=True)
            }
        return offsets

    def _address(self, array: Symbol, offset: Symbol, step: int) -> tuple[Symbol, ...]:
        """The array and the row's offset in it; then, unless the row shares one value, the column and its stride."""
        return (
            self._arguments[array],
            offset if array.shape or array.detail.per_task else as_symbol(0, INT64),
            *([COLUMN] if step else []),
            *([] if step in (0, 1) else [self._size(step)]),
        )

    def _store(self, target: Symbol, value: Symbol) -> Symbol:
        stored = to_storage(value, target.dtype)
        return Symbol("store", (stored, *self._addresses[target]), stored.dtype)

    def _lower(self, symbol: Symbol) -> Symbol | None:
        if symbol.op == "array":
            return from_storage(Symbol("load", self._addresses[symbol], storage_dtype(symbol.dtype)), symbol.dtype)
        if symbol.op == "flat_index":
            width = Symbol("argument", (), INT64, (), self.first_size + 1)
            index: Symbol = (ROW * width).astype(UINT32) + COLUMN.astype(UINT32)
            return index
        if symbol.op in ("number", "size"):
            return self._arguments[symbol] if symbol.op == "number" else self._size(symbol.detail)
        if symbol.op == "divide" and symbol in self._gradients and symbol.operands[1].shape[-1:] in ((), (1,)):
            quotient: Symbol = symbol.operands[0] * (1 / symbol.operands[1])  # one division a row; only bits differ
            return quotient
        function = self.writer.FUNCTIONS.get(symbol.op) if symbol.dtype != FLOAT64 else None
        return function(*(x.labelled(np.dtype("f4")) for x in symbol.operands)) if function else None


@np.errstate(all="ignore")
def evaluate(stores: Sequence[tuple[Symbol, Symbol]], values: Any) -> None:
    """What a program does, by numpy or CuPy. It is for a kernel that could not be compiled."""
    xp = backend.array_module(values[stores[0][0].detail.position])

    @functools.cache
    def value_of(x: Symbol) -> Array:
        operands, dtype = list(map(value_of, x.operands)), backend.wide_dtype(x.dtype)
        ways: dict[str, Callable[[], Array]] = {
            "array": lambda: values[x.detail.position],
            "number": lambda: values[x.detail],
            "size": lambda: x.detail,
            "constant": lambda: np.frombuffer(x.detail, dtype)[0],
            "flat_index": lambda: xp.arange(math.prod(x.shape)).reshape(x.shape),
            "view": lambda: operands[0].view(dtype),
            "erf": lambda: backend.erf(*operands),
            **dict.fromkeys(("same", "cast"), lambda: xp.broadcast_to(operands[0], x.shape)),
            **dict.fromkeys(REDUCTIONS, lambda: getattr(operands[0], x.op)(-1, keepdims=True)),
        }
        return xp.asarray(ways[x.op]() if x.op in ways else getattr(xp, x.op)(*operands)).astype(dtype, copy=False)

    for target, value in stores:
        out, result = values[target.detail.position], value_of(value)
        if target.detail.per_task:  # all goes to the first task's part
            out[...], result = 0, backend.sum_to_shape(result, target.shape)
            out = out[0, : result.size].reshape(target.shape)
        out[...] = result
