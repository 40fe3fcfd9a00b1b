"""Muon's Newton-Schulz iteration. Each task takes whole matrices through all the steps, while they are in its cache."""

from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array
from tinygrad_gpt.backend.host import thread_count
from tinygrad_gpt.kernels.cpu.arena import empty
from tinygrad_gpt.kernels.cpu.products.gemm import multiply
from tinygrad_gpt.kernels.cpu.runtime.arrays import all_float32
from tinygrad_gpt.kernels.cpu.runtime.compiler import (
    Heads,
    HeadsOut,
    Matrix,
    MatrixOut,
    Task,
    Vector,
    Workspace,
    f32,
    helper,
    parallel,
    share,
)
from tinygrad_gpt.optim.muon import orthogonalize

SMALL_MATRIX = 1 << 16  # larger ones, if there are fewer than threads, are better shared out by the definition


@parallel
def _iterate(
    task: Task,
    wide: Workspace,
    squares: Workspace,
    matrices: Heads,
    coefficients: Vector,
    steps: int,
    eps: float,
    out: HeadsOut,
) -> None:
    for index in range(*share(task, matrices.shape[1])):
        own = 2 * task[0]
        _iterate_one(
            matrices[0, index], wide[own : own + 2], squares[own : own + 2], coefficients, steps, eps, out[0, index]
        )


@helper
def _iterate_one(
    source: Matrix, wide: Workspace, squares: Workspace, coefficients: Vector, steps: int, eps: float, target: MatrixOut
) -> None:
    a, b, c = coefficients
    rows, columns = source.shape
    x, following = wide[0], wide[1]
    square, factor = squares[0], squares[1]
    none, total = source[:0], 0.0
    for i in range(rows):
        for j in range(columns):
            total += np.float64(source[i, j]) ** 2
    scale = f32(1 / max(np.sqrt(total), eps))
    for i in range(rows):
        for j in range(columns):
            x[i, j] = source[i, j] * scale
    for _ in range(steps):  # x = (a + b * square + c * square @ square) @ x
        multiply(x, x.T, square, f32(1), none, False)
        for i in range(rows):
            for j in range(rows):
                factor[i, j] = b * square[i, j]
            factor[i, i] += a
        multiply(square, square, factor, c, none, True)
        multiply(factor, x, following, f32(1), none, False)
        x, following = following, x
    for i in range(rows):
        for j in range(columns):
            target[i, j] = x[i, j]


def _accepts(x: Array, **_: Any) -> bool:
    return all_float32(x) and x.ndim == 3 and (len(x) >= thread_count() or x[0].size <= SMALL_MATRIX)


@orthogonalize.kernel("cpu", accepts=_accepts, forward_only=True)
def orthogonalize_kernel(x: Array, *, coefficients: tuple[float, float, float], steps: int, eps: float) -> Array:
    y = empty(x.shape)
    source, target = (each.swapaxes(1, 2) if x.shape[1] > x.shape[2] else each for each in (x, y))
    tasks, (rows, columns) = min(len(x), thread_count()), source.shape[1:]
    scratch = empty((2 * tasks, rows, columns)), empty((2 * tasks, rows, rows))
    _iterate(tasks, *scratch, source[None], np.array(coefficients, np.float32), steps, eps, target[None])
    return y
