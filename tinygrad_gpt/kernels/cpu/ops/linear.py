"""Linear layers and the `@` operator, on our matrix product."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.kernels.cpu.arena import empty
from tinygrad_gpt.kernels.cpu.products import blas, few_rows
from tinygrad_gpt.kernels.cpu.products.gemm import gemm, gemm_batch, goes_to_blas, multiply_share, tasks_for_product
from tinygrad_gpt.kernels.cpu.runtime.arrays import absent, all_floats, as_rows, destination
from tinygrad_gpt.kernels.cpu.runtime.compiler import (
    Matrix,
    MatrixOut,
    Strided,
    Task,
    Vector,
    VectorOut,
    Workspace,
    f32,
    parallel,
    share,
)
from tinygrad_gpt.kernels.cpu.runtime.simd import LANES, load, repeat, store
from tinygrad_gpt.kernels.cpu.runtime.threads import tasks_for
from tinygrad_gpt.kernels.generator.arrays import contiguous, reshaped
from tinygrad_gpt.kernels.state import repeated
from tinygrad_gpt.nn.functional.layers import linear
from tinygrad_gpt.tensor.operation import VJP
from tinygrad_gpt.tensor.ops.reductions import matmul

STRIP = 4 * LANES  # columns that are summed together, in registers
ONE = np.ones(1, np.float32)


@parallel
def _gradients(
    task: Task,
    grad: Matrix,
    x: Matrix,
    weight: Strided,
    scales: Vector,
    grad_x: MatrixOut,
    add_to_x: bool,
    grad_weight: MatrixOut,
    add_to_weight: bool,
    spare: Workspace,
    bias_sums: MatrixOut,
) -> None:
    """The rows are cut into one part for each row of `bias_sums`, and the tasks of a part share its products.

    The first part's gradient of the weight goes to `grad_weight`, and the others' to `spare`.
    """
    count, scale = task[1] // len(bias_sums), scales[0]
    part, index = divmod(task[0], count)
    top, bottom = share((part, len(bias_sums)), len(grad))
    grad, x, none = grad[top:bottom], x[top:bottom], x[:0]
    if grad_x.size:
        multiply_share(index, count, grad, weight, grad_x[top:bottom], scale, none, add_to_x)
    if grad_weight.size:
        if part:
            multiply_share(index, count, grad.T, x, spare[part - 1], scale, none, False)
        else:
            multiply_share(index, count, grad.T, x, grad_weight, scale, none, add_to_weight)
    start, stop = share((index, count), bias_sums.shape[1])
    whole = stop - (stop - start) % STRIP
    for j in range(start, whole, STRIP):
        sums = repeat(0, STRIP)
        for row in range(len(grad)):
            sums = sums + load(grad, row, j, STRIP)
        store(bias_sums, part, j, sums * repeat(scale, STRIP))
    for j in range(whole, stop):
        total = f32(0)
        for row in range(len(grad)):
            total += grad[row, j]
        bias_sums[part, j] = total * scale


@parallel
def _add_parts(task: Task, spare: Matrix, grad_weight: VectorOut, bias_sums: MatrixOut) -> None:
    start, stop = share(task, len(grad_weight))
    for part in range(1, len(bias_sums)):
        total, values = grad_weight[start:stop], spare[part - 1, start:stop]
        for i in range(len(total)):
            total[i] += values[i]
        for j in range(bias_sums.shape[1] if task[0] == 0 else 0):
            bias_sums[0, j] += bias_sums[part, j]


@parallel
def _few_rows(task: Task, x: Matrix, weight: Matrix, bias: Strided, out: MatrixOut) -> None:
    few_rows.share_of_product(task, x, weight, bias, out)


def project(x: Array, weight: Array, bias: Array | None, out: Array) -> Array:
    """`out = x @ weight.T + bias`, for contiguous rows x."""
    if context().grad_enabled:
        _ = _gradients.addresses, _add_parts.addresses
    bias_row = absent(x) if bias is None else contiguous(bias)[None]
    if len(x) > few_rows.MAX_ROWS or not weight.flags.c_contiguous:
        return gemm(x, weight.T, out, bias_row)
    _few_rows(tasks_for(weight.size // 4), x, weight, bias_row, out)
    return out


def project_backward(
    grad: Array, x: Array, weight: Array, needed: Sequence[bool], into: Sequence[Array | None], scale: Array = ONE
) -> list[Array | None]:
    """The gradients of x, the weight and the bias, times `scale[0]`. `grad` is contiguous rows, and x is contiguous."""
    (rows, outer), inner = grad.shape, weight.shape[1]
    grad_x, add_to_x = destination(into[0], x.shape, x.dtype) if needed[0] else (absent(x), False)
    grad_weight, add_to_weight = destination(into[1], weight.shape, x.dtype) if needed[1] else (absent(x), False)
    x, rows_of_grad_x = x.reshape(rows, inner), grad_x.reshape(-1, inner)
    if goes_to_blas(grad, weight):
        grad = grad if scale is ONE else repeated(np.multiply, grad, scale)
        for a, b, out, adds in ((grad, weight, rows_of_grad_x, add_to_x), (grad.T, x, grad_weight, add_to_weight)):
            if out.size:
                repeated(blas.multiply, a, b, out, None, adds)
        return [grad_x if needed[0] else None, grad_weight if needed[1] else None, repeated(np.sum, grad, 0)]
    tasks = tasks_for_product(rows, outer, inner)
    # Rows that stay on the core that made them are faster, if adding up a weight's gradient from each is cheap.
    parts = tasks if tasks * weight.size <= grad.size + x.size and tasks <= rows else 1
    spare = empty((parts - 1, *grad_weight.shape))
    bias_sums = np.empty((parts, outer if len(needed) > 2 and needed[2] else 0), np.float32)
    _gradients(tasks, grad, x, weight, scale, rows_of_grad_x, add_to_x, grad_weight, add_to_weight, spare, bias_sums)
    if parts > 1:
        _add_parts(tasks_for(spare.size), spare.reshape(parts - 1, grad_weight.size), grad_weight.ravel(), bias_sums)
    return [grad_x if needed[0] else None, grad_weight if needed[1] else None, bias_sums[0]]


def accepts_linear(x: Array, weight: Array, bias: Array | None = None) -> bool:
    """The weight may be narrower than the others."""
    if not (all_floats(x, bias) and all_floats(weight)) or weight.itemsize > x.itemsize or weight.ndim != 2:
        return False
    return x.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])


@linear.kernel("cpu", accepts=accepts_linear)
def linear_kernel(x: Array, weight: Array, bias: Array | None = None) -> tuple[Array, VJP]:
    rows, y = as_rows(x), empty((*x.shape[:-1], len(weight)), x.dtype)
    project(rows, weight, bias, y.reshape(len(rows), -1))
    return y, VJP(
        lambda grad, needed, into: project_backward(as_rows(grad), rows.reshape(x.shape), weight, needed, into)
    )


def _product(a: Array, b: Array) -> Array:
    """`a @ b`, where both have two axes or more."""
    if b.ndim == 2:
        out = empty((*a.shape[:-1], b.shape[1]), a.dtype)
        gemm(reshaped(a, -1, a.shape[-1]), b, as_rows(out))
        return out
    batch = a.shape[:-2] if a.shape[:-2] == b.shape[:-2] else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = empty((*batch, a.shape[-2], b.shape[-1]), a.dtype)
    a, b = (reshaped(_stretched(x, batch), -1, batch[-1], *x.shape[-2:]) for x in (a, b))
    gemm_batch(a, b, out)
    return out


def _stretched(x: Array, batch: tuple[int, ...]) -> Array:
    return x if x.shape[:-2] == batch else np.broadcast_to(x, (*batch, *x.shape[-2:]))


def _accepts_matmul(a: Array, b: Array) -> bool:
    if not all_floats(a, b) or b is None or min(a.ndim, b.ndim) < 2:
        return False
    return bool(a.shape[-1] == b.shape[-2])


@matmul.kernel("cpu", accepts=_accepts_matmul)
def matmul_kernel(a: Array, b: Array) -> tuple[Array, VJP]:
    """A user's own `a @ b` runs on our threads too. numpy's would be a second pool, fighting for the cores."""

    def backward(grad: Array, needed: Sequence[bool], *_: Any) -> list[Array | None]:
        left, right = (reshaped(a, -1, a.shape[-1]), as_rows(grad)) if b.ndim == 2 else (a, grad)
        return [
            _product(grad, b.swapaxes(-1, -2)) if needed[0] else None,
            _product(left.swapaxes(-1, -2), right) if needed[1] else None,
        ]

    return _product(a, b), VJP(backward)
