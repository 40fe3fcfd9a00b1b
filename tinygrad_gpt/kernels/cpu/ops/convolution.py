"""Convolution and max pooling. A task takes whole examples, so what a window sees never leaves the cache.

Each channel is first **staged**: padded, and regrouped by the remainders of its coordinates under the stride. There
all that one tap sees is a single run of memory, whatever the stride, and vectors can move it. A run also passes over
a few places between the end of one row and the start of the next. Their results are dropped, and their gradient is 0.
"""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from tinygrad_gpt.backend import Array
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.kernels.cpu.arena import empty
from tinygrad_gpt.kernels.cpu.products.gemm import BLOCK_COLUMNS, multiply
from tinygrad_gpt.kernels.cpu.runtime.arrays import ABSENT, all_float32
from tinygrad_gpt.kernels.cpu.runtime.compiler import Matrix, MatrixOut, Task, Workspace, f32, helper, parallel, share
from tinygrad_gpt.kernels.cpu.runtime.simd import LANES, load, store
from tinygrad_gpt.kernels.cpu.runtime.threads import tasks_for
from tinygrad_gpt.kernels.generator.arrays import contiguous, sum_parts
from tinygrad_gpt.nn.functional.convolution import convolve, window_max
from tinygrad_gpt.nn.functional.windows import Window
from tinygrad_gpt.tensor.operation import VJP

Table = Annotated[NDArray[np.uint32], types.Array(types.uint32, 1, "C", readonly=True)]  # unsigned needs no wrapping
Tables = Annotated[NDArray[np.uint32], types.Array(types.uint32, 2, "C")]
UINT32 = np.dtype(np.uint32)


class Layout(NamedTuple):
    """Where things are in one staged channel."""

    size: int  # with room for a vector that starts at the last element
    run: int  # the length of a tap's run
    pixels: Table  # where each element of the input goes
    taps: Table  # where each tap's run starts
    places: Table  # where each element of the output is, along a run


@functools.lru_cache(64)
def _layout(shape: tuple[int, ...], window: Window) -> Layout:
    padded, counts = window.padded(shape), window.places(shape)
    stride = [min(step, length) for step, length in zip(window.stride, padded, strict=True)]
    reduced = [-(-length // step) for length, step in zip(padded, stride, strict=True)]

    def staged(coordinates: Any) -> Any:
        quotients, remainders = zip(*map(divmod, np.ix_(*coordinates), stride), strict=True)
        return np.ravel_multi_index((*remainders, *quotients), (*stride, *reduced)).ravel().astype(UINT32)

    pixels = staged(np.arange(length) + first for length, first in zip(shape, window.before, strict=True))
    taps = staged(np.arange(size) * gap for size, gap in zip(window.size, window.dilation, strict=True))
    places = staged(np.arange(count) * step for count, step in zip(counts, stride, strict=True))
    return Layout(math.prod(stride + reduced) + LANES, int(places[-1]) + 1, pixels, taps, places)


@helper
def _scatter(source: Any, table: Any, target: Any) -> None:
    for row in range(len(target)):
        values, out = source[row], target[row]
        for i in range(len(table)):
            out[table[i]] = values[i]


@helper
def _gather(source: Any, table: Any, shift: Any, out: Any) -> None:
    for i in range(len(table)):
        out[i] = source[table[i]] + shift


@helper
def _copy_runs(staged: Any, taps: Any, start: int, count: int, seen: Any) -> None:
    """A row of `seen` for each channel and tap: `count` elements of its run."""
    for channel in range(len(staged)):
        for tap in range(len(taps)):
            row, first = channel * len(taps) + tap, start + taps[tap]
            for i in range(0, count, LANES):
                store(seen, row, i, load(staged, channel, first + i, LANES))


@helper
def _add_runs(seen: Any, taps: Any, start: int, count: int, staged: Any) -> None:
    for tap in range(len(taps)):
        for channel in range(len(staged)):
            values, out = seen[channel * len(taps) + tap], staged[channel, start + taps[tap] :]
            for i in range(count):
                out[i] += values[i]


@parallel
def _forward(
    task: Task,
    x: Matrix,  # a row for each channel of each example
    weight: Matrix,  # (out, in / groups * taps)
    bias: Matrix,
    pixels: Table,
    taps: Table,
    places: Table,
    all_staged: Workspace,
    all_seen: Workspace,
    all_runs: Workspace,
    y: MatrixOut,
) -> None:
    staged, seen, runs = all_staged[task[0]], all_seen[task[0]], all_runs[task[0]]
    staged.fill(0)
    for item in range(*share(task, len(x) // len(staged))):  # one group of one example
        first = item * len(runs) % len(weight)
        _scatter(x[item * len(staged) :], pixels, staged)
        for start in range(0, runs.shape[1], BLOCK_COLUMNS):
            count = min(BLOCK_COLUMNS, runs.shape[1] - start)
            _copy_runs(staged, taps, start, count, seen)
            filters, out = weight[first : first + len(runs)], runs[:, start : start + count]
            multiply(filters, seen[:, :count], out, f32(1), x[:0], False)
        for row in range(len(runs)):
            _gather(runs[row], places, bias[0, first + row] if bias.size else f32(0), y[item * len(runs) + row])


@parallel
def _backward(
    task: Task,
    x: Matrix,
    turned: Matrix,  # the weight as (groups * in / groups * taps, out / groups)
    grad: Matrix,
    pixels: Table,
    taps: Table,
    places: Table,
    all_staged: Workspace,
    all_seen: Workspace,
    all_runs: Workspace,
    grad_x: MatrixOut,
    all_turned_sums: Workspace,  # each task's share of the gradient of `turned`
    bias_sums: MatrixOut,
) -> None:
    staged, staged_grad = all_staged[2 * task[0]], all_staged[2 * task[0] + 1]
    seen, runs, turned_sums = all_seen[task[0]], all_runs[task[0]], all_turned_sums[task[0]]
    for array in (staged, runs, turned_sums, bias_sums[task[0] : task[0] + 1]):
        array.fill(0)
    for item in range(*share(task, len(x) // len(staged))):
        group = item % (len(turned) // len(seen))
        rows = slice(group * len(seen), (group + 1) * len(seen))
        _scatter(grad[item * len(runs) :], places, runs)
        _scatter(x[item * len(staged) :], pixels, staged)
        staged_grad.fill(0)
        for start in range(0, runs.shape[1], BLOCK_COLUMNS):
            count = min(BLOCK_COLUMNS, runs.shape[1] - start)
            part = runs[:, start : start + count]
            if turned_sums.size:
                _copy_runs(staged, taps, start, count, seen)
                multiply(seen[:, :count], part.T, turned_sums[rows], f32(1), x[:0], True)
            if grad_x.size:
                multiply(turned[rows], part, seen[:, :count], f32(1), x[:0], False)
                _add_runs(seen, taps, start, count, staged_grad)
        for row in range(len(staged) if grad_x.size else 0):
            _gather(staged_grad[row], pixels, f32(0), grad_x[item * len(staged) + row])
        for row in range(len(runs) if bias_sums.size else 0):
            total = f32(0)
            for i in range(grad.shape[1]):
                total += grad[item * len(runs) + row, i]
            bias_sums[task[0], group * len(runs) + row] += total


def _by_channel(array: Array) -> Array:
    return contiguous(array).reshape(array.shape[0] * array.shape[1], -1)


def _accepts(x: Array, *others: Array, window: Window, groups: int = 1) -> bool:
    return all_float32(x, *others) and math.prod(window.padded(x.shape[2:])) < 2**29  # staged, it fits a Table


@convolve.kernel("cpu", accepts=_accepts)
def convolve_kernel(x: Array, weight: Array, bias: Array | None, *, window: Window, groups: int) -> tuple[Array, VJP]:
    layout, rows, (outputs, inputs) = _layout(x.shape[2:], window), _by_channel(x), weight.shape[:2]
    filters, y = contiguous(weight).reshape(outputs, -1), empty((len(x), outputs, *window.places(x.shape[2:])))
    shape, depth, tasks = x.shape, filters.shape[1], min(len(x) * groups, tasks_for(y.size * filters.shape[1] // 8))

    def tables_and_workspaces(stages: int) -> tuple[Array, Array, Array, Array, Array, Array]:
        seen, runs = empty((tasks, depth, BLOCK_COLUMNS + LANES)), empty((tasks, outputs // groups, layout.run))
        return layout.pixels, layout.taps, layout.places, empty((stages * tasks, inputs, layout.size)), seen, runs

    def backward(grad: Array, needed: Sequence[bool], *_: Any) -> list[Array | None]:
        turned = contiguous(filters.reshape(groups, -1, depth).swapaxes(1, 2)).reshape(groups * depth, -1)
        grad_x, sums = (
            empty(rows.shape) if needed[0] else ABSENT,
            empty((tasks, len(turned) * needed[1], turned.shape[1])),
        )
        bias_sums = empty((tasks, outputs * needed[2]))
        _backward(tasks, rows, turned, _by_channel(grad), *tables_and_workspaces(2), grad_x, sums, bias_sums)
        grads = [grad_x.reshape(shape) if needed[0] else None, None, None]
        if needed[1]:
            total = sum_parts(sums.reshape(tasks, -1), (groups, depth, outputs // groups), sums.dtype)
            grads[1] = contiguous(total.swapaxes(1, 2)).reshape(weight.shape)
        if needed[2]:
            grads[2] = sum_parts(bias_sums, (outputs,), sums.dtype)
        return grads

    if context().grad_enabled:
        _ = _backward.addresses
    bias_row = ABSENT if bias is None else contiguous(bias)[None]
    _forward(tasks, rows, filters, bias_row, *tables_and_workspaces(1), _by_channel(y))
    return y, VJP(backward)


@parallel
def _maxima(
    task: Task,
    x: Matrix,
    pixels: Table,
    taps: Table,
    places: Table,
    first_inside: Table,
    all_staged: Workspace,
    all_best: MatrixOut,
    all_firsts: Tables,
    y: MatrixOut,
    winners: Tables,  # where in the staged channel each element of y came from
) -> None:
    staged, best, firsts = all_staged[task[0]], all_best[task[0]], all_firsts[task[0]]
    staged.fill(-np.inf)
    for row in range(*share(task, len(x))):
        _scatter(x[row:], pixels, staged)
        best.fill(-np.inf)
        for i in range(len(firsts)):  # where all values are -inf, this one stays the winner
            firsts[i] = first_inside[i]
        for first in taps:
            values = staged[0, first:]
            for i in range(len(best)):
                wins = (values[i] > best[i]) | ((values[i] != values[i]) & (best[i] == best[i]))  # NaN comes through
                best[i], firsts[i] = values[i] if wins else best[i], first if wins else firsts[i]
        for i in range(len(places)):
            y[row, i], winners[row, i] = best[places[i]], firsts[places[i]] + places[i]


@parallel
def _to_winners(
    task: Task, grad: Matrix, winners: Tables, pixels: Table, all_staged: MatrixOut, out: MatrixOut
) -> None:
    staged = all_staged[task[0]]
    for row in range(*share(task, len(grad))):
        staged.fill(0)
        for i in range(grad.shape[1]):
            staged[winners[row, i]] += grad[row, i]
        _gather(staged, pixels, f32(0), out[row])


@functools.lru_cache(64)
def _first_inside(shape: tuple[int, ...], window: Window) -> Table:
    """For each element of a run, the first tap that is not on the padding."""
    size, run, pixels, taps, _ = _layout(shape, window)
    first: Table = taps[np.isin(np.arange(size), pixels)[taps[:, None] + np.arange(run)].argmax(0)]
    return first


@window_max.kernel("cpu", accepts=_accepts)
def window_max_kernel(x: Array, *, window: Window) -> tuple[Array, VJP]:
    shape, layout, tasks = x.shape, _layout(x.shape[2:], window), tasks_for(x.size)
    y = empty((*shape[:2], *window.places(shape[2:])))
    winners = empty(_by_channel(y).shape, UINT32)
    workspaces = empty((tasks, 1, layout.size)), empty((tasks, layout.run)), empty((tasks, layout.run), UINT32)
    tables = layout.pixels, layout.taps, layout.places, _first_inside(shape[2:], window)
    _maxima(tasks, _by_channel(x), *tables, *workspaces, _by_channel(y), winners)

    def backward(grad: Array, *_: Any) -> list[Array]:
        grad_x = empty(shape)
        _to_winners(tasks, _by_channel(grad), winners, layout.pixels, empty((tasks, layout.size)), _by_channel(grad_x))
        return [grad_x]

    if context().grad_enabled:
        _ = _to_winners.addresses
    return y, VJP(backward)
