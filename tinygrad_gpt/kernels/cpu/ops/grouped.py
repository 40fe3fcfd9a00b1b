"""A linear layer for each group of rows, in one launch. The tasks share the rows evenly, however uneven the groups."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.backend.host import thread_count
from tinygrad_gpt.kernels.cpu.arena import empty
from tinygrad_gpt.kernels.cpu.products.gemm import multiply, multiply_share, tasks_for_product
from tinygrad_gpt.kernels.cpu.runtime.arrays import absent, all_floats, as_rows
from tinygrad_gpt.kernels.cpu.runtime.compiler import Indices, Matrix, MatrixOut, Task, f32, parallel, share
from tinygrad_gpt.kernels.state import repeated
from tinygrad_gpt.nn.functional.layers import linear_by_group
from tinygrad_gpt.tensor.operation import VJP


@parallel
def _forward(task: Task, x: Matrix, weights: Matrix, edges: Indices, y: MatrixOut) -> None:
    """`weights` is (groups * out, in). A group's rows go from one of the `edges` to the next."""
    (start, stop), outputs = share(task, len(x)), y.shape[1]
    for group in range(len(edges) - 1):
        top, bottom = max(start, edges[group]), min(stop, edges[group + 1])
        if top < bottom:
            weight = weights[group * outputs : (group + 1) * outputs]
            multiply(x[top:bottom], weight.T, y[top:bottom], f32(1), x[:0], False)


@parallel
def _backward(
    task: Task, grad: Matrix, x: Matrix, weights: Matrix, edges: Indices, grad_x: MatrixOut, grad_weights: MatrixOut
) -> None:
    (start, stop), outputs = share(task, len(x)), grad.shape[1]
    for group in range(len(edges) - 1):
        own, first, end = slice(group * outputs, (group + 1) * outputs), edges[group], edges[group + 1]
        top, bottom = max(start, first), min(stop, end)
        if top < bottom and grad_x.size:
            multiply(grad[top:bottom], weights[own], grad_x[top:bottom], f32(1), x[:0], False)
        low, high = first * task[1] // len(x), (end - 1) * task[1] // len(x)  # the tasks that have its rows share it
        if first < end and low <= task[0] <= high and grad_weights.size:
            grads, rows = grad[first:end].T, x[first:end]
            multiply_share(task[0] - low, high + 1 - low, grads, rows, grad_weights[own], f32(1), x[:0], False)


@linear_by_group.kernel("cpu", accepts=lambda x, weight, sizes: all_floats(x, weight))
def linear_by_group_kernel(x: Array, weight: Array, *, sizes: tuple[int, ...]) -> tuple[Array, VJP]:
    rows, weights, edges = as_rows(x), as_rows(weight), np.cumsum((0, *sizes), dtype=np.int64)
    y = empty((len(x), weight.shape[1]), x.dtype)
    tasks = min(thread_count(), tasks_for_product(len(x), x.shape[1], y.shape[1]))
    _forward(tasks, rows, weights, edges, y)

    def backward(grad: Array, needed: Sequence[bool], *_: Any) -> list[Array | None]:
        grads = [empty(a.shape, a.dtype) if need else None for a, need in zip((rows, weight), needed, strict=True)]
        targets = [absent(rows) if each is None else as_rows(each) for each in grads]
        _backward(tasks, as_rows(grad), rows, weights, edges, targets[0], targets[1])
        if grads[1] is not None and not all(sizes):
            repeated(grads[1].__setitem__, np.diff(edges) == 0, 0)
        return grads

    if context().grad_enabled:
        _ = _backward.addresses
    return y, VJP(backward)
