"""Rotary positions. The backward pass is the same turn, the other way."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array, widened
from tinygrad_gpt.kernels.cpu.arena import empty
from tinygrad_gpt.kernels.cpu.runtime.arrays import all_floats, as_rows
from tinygrad_gpt.kernels.cpu.runtime.compiler import Matrix, MatrixOut, Task, parallel, share
from tinygrad_gpt.kernels.cpu.runtime.threads import tasks_for
from tinygrad_gpt.kernels.state import repeated
from tinygrad_gpt.nn.functional.positions import rotary
from tinygrad_gpt.tensor.operation import VJP


@parallel
def _turn(task: Task, x: Matrix, cos: Matrix, sin: Matrix, heads: int, direction: float, out: MatrixOut) -> None:
    half = cos.shape[1]
    for token in range(*share(task, len(x) // heads)):
        cosines, sines = cos[token % len(cos)], sin[token % len(cos)]
        for row in range(token * heads, (token + 1) * heads):
            first, second, out_first, out_second = x[row, :half], x[row, half:], out[row, :half], out[row, half:]
            for i in range(half):
                out_first[i] = first[i] * cosines[i] - second[i] * sines[i] * direction
            for i in range(half):
                out_second[i] = second[i] * cosines[i] + first[i] * sines[i] * direction


def _angle_gradients(x: Array, grad: Array) -> tuple[Array, Array]:
    (x1, x2), (grad1, grad2) = (np.split(widened(each), 2, axis=-1) for each in (x, grad))  # too rare for a kernel
    return (grad1 * x1 + grad2 * x2).sum(axis=2), (grad2 * x1 - grad1 * x2).sum(axis=2)


def _accepts(x: Array, cos: Array, sin: Array) -> bool:
    if not (all_floats(x) and all_floats(cos, sin)) or x.ndim != 4 or cos.shape != sin.shape:
        return False
    return bool(cos.shape[1:] == (x.shape[1], x.shape[3] / 2) and len(cos) in (1, len(x)))


@rotary.kernel("cpu", accepts=_accepts)
def rotary_kernel(x: Array, cos: Array, sin: Array) -> tuple[Array, VJP]:
    def turn(values: Array, direction: float) -> Array:
        out = empty(values.shape, values.dtype)
        _turn(tasks_for(out.size), as_rows(values), as_rows(cos), as_rows(sin), out.shape[2], direction, as_rows(out))
        return out

    def backward(grad: Array, needed: Sequence[bool], *_: Any) -> list[Array | None]:
        if not any(needed[1:]):
            return [turn(grad, -1)]
        return [turn(grad, -1), *repeated(_angle_gradients, x, grad)]

    return turn(x, 1), VJP(backward)
