"""The linear scan. Time must go in order, so a task takes a strip of columns, and vectors run across the strip."""

from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array, wide_dtype
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.kernels.cpu.arena import FLOAT32, empty
from tinygrad_gpt.kernels.cpu.runtime.arrays import as_rows
from tinygrad_gpt.kernels.cpu.runtime.compiler import Matrix, MatrixOut, Task, inlined, parallel, share
from tinygrad_gpt.kernels.cpu.runtime.threads import tasks_for
from tinygrad_gpt.kernels.generator.arrays import fill, same
from tinygrad_gpt.nn.functional.scan import scan
from tinygrad_gpt.tensor.operation import VJP

LINE = 16  # floats in a cache line, which two tasks had better not share


@inlined
def _strip(task: Task, sequence: int, sequences: int, width: int) -> tuple[int, int]:
    """The columns of one sequence that are this task's. All the sequences' columns, end to end, are shared evenly."""
    lines = (width + LINE - 1) // LINE
    start, stop = share(task, sequences * lines)
    return max(start - sequence * lines, 0) * LINE, min((stop - sequence * lines) * LINE, width)


@parallel
def _forward(task: Task, a: Matrix, b: Matrix, time: int, h: MatrixOut) -> None:
    """Each array is (sequences * time, width)."""
    for first in range(0, len(h), time):
        left, right = _strip(task, first // time, len(h) // time, h.shape[1])
        if left < right:
            for j in range(left, right):
                h[first, j] = b[first, j]
            for t in range(first + 1, first + time):
                gate, new, old, out = a[t, left:right], b[t, left:right], h[t - 1, left:right], h[t, left:right]
                for j in range(len(out)):
                    out[j] = gate[j] * old[j] + new[j]


@parallel
def _backward(task: Task, a: Matrix, h: Matrix, grad: Matrix, time: int, grad_a: MatrixOut, grad_b: MatrixOut) -> None:
    for first in range(0, len(h), time):
        left, right = _strip(task, first // time, len(h) // time, h.shape[1])
        if left < right:
            for j in range(left, right):
                grad_b[first + time - 1, j], grad_a[first, j] = grad[first + time - 1, j], 0
            for t in range(first + time - 1, first, -1):
                total, gate, old = grad_b[t, left:right], a[t, left:right], h[t - 1, left:right]
                own, of_gate, of_old = grad[t - 1, left:right], grad_a[t, left:right], grad_b[t - 1, left:right]
                for j in range(len(total)):
                    value = total[j]
                    of_gate[j], of_old[j] = value * old[j], value * gate[j] + own[j]


def _converted(array: Array, dtype: Any = FLOAT32) -> Array:
    return array if array.dtype == dtype else fill(empty(array.shape, dtype), same, array)


def _accepts(a: Array, b: Array) -> bool:
    return bool(isinstance(b, np.ndarray) and b.size and b.ndim == 3 and a.shape == b.shape) and all(
        wide_dtype(x.dtype) == FLOAT32 for x in (a, b)
    )


@scan.kernel("cpu", accepts=_accepts)
def scan_kernel(a: Array, b: Array) -> tuple[Array, VJP]:
    gates, h, time, tasks = as_rows(_converted(a)), empty(b.shape), b.shape[1], tasks_for(b.size)
    _forward(tasks, gates, as_rows(_converted(b)), time, as_rows(h))

    def backward(grad: Array, *_: Any) -> list[Array]:
        grads = [empty(h.shape), empty(h.shape)]
        _backward(tasks, gates, as_rows(h), as_rows(_converted(grad)), time, *map(as_rows, grads))
        return [_converted(each, grad.dtype) for each in grads]

    if context().grad_enabled:
        _ = _backward.addresses
    return _converted(h, b.dtype), VJP(backward)
