"""Linear layers with int8 weights. A few rows widen them as they are read, and many use integer dot products."""

from typing import Annotated

import numpy as np
from numba import types
from numpy.typing import NDArray

from tinygrad_gpt.backend import Array
from tinygrad_gpt.backend.host import thread_count
from tinygrad_gpt.kernels.cpu.arena import empty
from tinygrad_gpt.kernels.cpu.products import few_rows
from tinygrad_gpt.kernels.cpu.products.gemm import BLOCK_COLUMNS, block, multiply_blocks, tasks_for_product
from tinygrad_gpt.kernels.cpu.products.tiles import INT8_SHIFT
from tinygrad_gpt.kernels.cpu.runtime.arrays import absent, all_floats, as_rows
from tinygrad_gpt.kernels.cpu.runtime.compiler import (
    Matrix,
    MatrixOut,
    Strided,
    Task,
    Vector,
    Workspace,
    f32,
    parallel,
    share,
)
from tinygrad_gpt.kernels.cpu.runtime.scalar import largest_size
from tinygrad_gpt.kernels.cpu.runtime.threads import tasks_for
from tinygrad_gpt.models.quantized import INT8_GROUP, int8_linear, refuse_backward, rounded_int8_linear
from tinygrad_gpt.tensor.operation import VJP

Int8 = Annotated[NDArray[np.int8], types.Array(types.int8, 2, "C", readonly=True)]
Int8Out = Annotated[NDArray[np.int8], types.Array(types.int8, 2, "C")]
ROWS_AT_ONCE = 288  # their sums and a block of the weight share the L2 cache


@parallel
def _few_rows(
    task: Task,
    scratch: Workspace,
    x: Matrix,
    values: Int8,
    row_scale: Vector,
    column_scale: Vector,
    column_mean: Vector,
    bias: Strided,
    out: MatrixOut,
) -> None:
    """The scales move onto x and onto the result, which leaves the inner loop a plain product."""
    scaled = scratch[task[0]]
    for row in range(len(x)):
        for k in range(x.shape[1]):
            scaled[row, k] = x[row, k] * column_scale[k]
    few_rows.share_of_product(task, scaled, values, bias[:0], out)  # type: ignore[arg-type]
    start, stop = share(task, len(values))
    for row in range(len(x)):
        offset, results, scales = f32(0), out[row, start:stop], row_scale[start:stop]
        for k in range(x.shape[1]):
            offset += x[row, k] * column_mean[k]
        for j in range(len(results)):
            results[j] = results[j] * scales[j] + offset + (f32(bias[0, start + j]) if bias.size else f32(0))


@parallel
def _round_rows(
    task: Task,
    scratch: MatrixOut,
    x: Matrix,
    column_scale: Vector,
    column_mean: Vector,
    levels: Int8Out,
    steps: MatrixOut,
) -> None:
    """After a row's steps come two sums: what the tile's shift of the weights adds to it, and what their means do."""
    width = x.shape[1]
    scaled, means = scratch[2 * task[0]], scratch[2 * task[0] + 1]
    for k in range(width):
        means[k] = column_mean[k] / column_scale[k]
    for row in range(*share(task, len(x))):
        for k in range(width):
            scaled[k] = x[row, k] * column_scale[k]
        shifted = offset = f32(0)
        for first in range(0, width, INT8_GROUP):
            values, own = scaled[first : min(first + INT8_GROUP, width)], levels[row, first : first + INT8_GROUP]
            step = steps[row, first // INT8_GROUP] = largest_size(values) / f32(127) + f32(1e-30)
            own_means, total, weighted = means[first:], f32(0), f32(0)
            for k in range(len(values)):
                level = np.rint(values[k] / step)
                own[k] = np.int32(level)
                total, weighted = total + level, weighted + level * own_means[k]
            shifted, offset = shifted + step * total, offset + step * weighted
        steps[row, -2], steps[row, -1] = f32(INT8_SHIFT) * shifted, offset


@parallel
def _many_rows(
    task: Task,
    scratch: Workspace,
    levels: Int8,
    steps: Matrix,
    values: Int8,
    row_scale: Vector,
    bias: Strided,
    out: MatrixOut,
) -> None:
    start, stop = share(task, (len(values) + 63) // 64)
    stop, none = min(64 * stop, len(values)), block(steps[:0])
    for left in range(64 * start, stop, BLOCK_COLUMNS):
        right = min(left + BLOCK_COLUMNS, stop)
        weight, scales, sums = block(values[left:right].T), row_scale[left:right], scratch[task[0]]
        for top in range(0, len(levels), len(sums)):
            rows = levels[top : top + len(sums)]
            multiply_blocks(0, 1, block(rows), weight, block(sums), f32(1), block(steps[top:]), none, False)
            for i in range(len(rows)):
                shifted, offset, results = steps[top + i, -2], steps[top + i, -1], out[top + i, left:right]
                for j in range(len(results)):
                    added = offset + (f32(bias[0, left + j]) if bias.size else f32(0))
                    results[j] = (sums[i, j] - shifted) * scales[j] + added


def _accepts(x: Array, values: Array, row_scale: Array, column_scale: Array, column_mean: Array, bias: Array) -> bool:
    if not all_floats(x, row_scale, column_scale, column_mean, bias) or values.dtype != np.int8:
        return False
    if bias is not None and (bias.shape != row_scale.shape or not bias.flags.c_contiguous):
        return False
    return bool(
        values.shape == row_scale.shape + x.shape[-1:] and column_scale.shape == column_mean.shape == x.shape[-1:]
    )


@int8_linear.kernel("cpu", accepts=_accepts)
def int8_linear_kernel(
    x: Array, values: Array, row_scale: Array, column_scale: Array, column_mean: Array, bias: Array
) -> tuple[Array, VJP]:
    rows, y = as_rows(x), empty((*x.shape[:-1], len(values)), x.dtype)
    tasks, bias = tasks_for(values.size // 4), absent(x) if bias is None else bias[None]
    scratch, out = empty((tasks, *rows.shape)), y.reshape(len(rows), -1)
    _few_rows(tasks, scratch, rows, values, row_scale, column_scale, column_mean, bias, out)
    return y, VJP(refuse_backward)


@rounded_int8_linear.kernel("cpu", accepts=lambda x, *others: _accepts(x, *others) and x.shape[-1] % 4 == 0)
def rounded_int8_linear_kernel(
    x: Array, values: Array, row_scale: Array, column_scale: Array, column_mean: Array, bias: Array
) -> tuple[Array, VJP]:
    rows, y = as_rows(x), empty((*x.shape[:-1], len(values)), x.dtype)
    (count, width), tasks = rows.shape, tasks_for(rows.size)
    levels, steps = empty(rows.shape, values.dtype), empty((count, -(-width // INT8_GROUP) + 2))
    _round_rows(tasks, empty((2 * tasks, width + 16)), rows, column_scale, column_mean, levels, steps)
    tasks = min(thread_count(), tasks_for_product(count, width, len(values)))
    bias = absent(x) if bias is None else bias[None]
    passes = -(-count // ROWS_AT_ONCE)
    scratch = empty((tasks, -(-count // passes), BLOCK_COLUMNS + 16))
    _many_rows(tasks, scratch, levels, steps, values, row_scale, bias, y.reshape(count, -1))
    return y, VJP(refuse_backward)
