"""Embedding. Its backward adds a few rows into the table's gradient, where the definition makes a whole table."""

from collections.abc import Sequence

import numpy as np

from tinygrad_gpt.backend import Array
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.kernels.cpu.arena import empty
from tinygrad_gpt.kernels.cpu.runtime.arrays import all_floats, as_rows, destination
from tinygrad_gpt.kernels.cpu.runtime.compiler import Indices, Matrix, MatrixOut, Task, parallel
from tinygrad_gpt.kernels.cpu.runtime.threads import tasks_for
from tinygrad_gpt.kernels.generator.arrays import contiguous
from tinygrad_gpt.kernels.state import repeated
from tinygrad_gpt.nn.functional.layers import embedding_lookup
from tinygrad_gpt.tensor.operation import VJP


@parallel
def _add_rows(task: Task, ids: Indices, order: Indices, grad: Matrix, sums: MatrixOut, table: MatrixOut) -> None:
    """`order` sorts the ids. The rows of one id are summed in float32 by one task, so bfloat16 is rounded once."""
    total, at = sums[task[0]], 0
    while at < len(ids):
        token, first = ids[order[at]], at
        while at < len(ids) and ids[order[at]] == token:
            at += 1
        if token % task[1] == task[0]:
            for j in range(table.shape[1]):
                total[j] = table[token, j]
            for row in order[first:at]:
                for j in range(table.shape[1]):
                    total[j] += grad[row, j]
            for j in range(table.shape[1]):
                table[token, j] = total[j]


@embedding_lookup.kernel("cpu", accepts=lambda weight, ids: all_floats(weight) and weight.ndim == 2)
def embedding_lookup_kernel(weight: Array, ids: Array) -> tuple[Array, VJP]:
    def backward(grad: Array, needed: Sequence[bool], into: Sequence[Array | None]) -> list[Array]:
        table, adding = destination(into[0], weight.shape, weight.dtype)
        if not adding:
            repeated(table.view(np.uint8).fill, 0)
        flat, tasks = contiguous(ids).reshape(-1), tasks_for(grad.size)
        sums = empty((tasks, weight.shape[1] + 16))  # with a cache line between tasks
        _add_rows(tasks, flat, repeated(flat.argsort, -1, "stable"), as_rows(grad), sums, table)
        return [table]

    if context().grad_enabled:
        _ = _add_rows.addresses
    y = empty((*ids.shape, weight.shape[1]), weight.dtype)
    repeated(weight.take, ids, 0, y, "wrap")  # the ids have been checked, and another mode would go through a buffer
    return y, VJP(backward)
