"""Cross-entropy. One pass turns a row of logits into its loss and, in the same memory, its gradient."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array
from tinygrad_gpt.kernels.cpu.arena import empty
from tinygrad_gpt.kernels.cpu.ops.linear import accepts_linear, project, project_backward
from tinygrad_gpt.kernels.cpu.runtime.arrays import all_floats, as_rows
from tinygrad_gpt.kernels.cpu.runtime.compiler import Indices, MatrixOut, Task, VectorOut, f32, parallel, share
from tinygrad_gpt.kernels.cpu.runtime.scalar import softmax
from tinygrad_gpt.kernels.cpu.runtime.threads import tasks_for
from tinygrad_gpt.kernels.generator.arrays import contiguous, copy, fill, like
from tinygrad_gpt.kernels.state import repeated
from tinygrad_gpt.nn.functional.losses import fused_linear_cross_entropy, softmax_cross_entropy
from tinygrad_gpt.tensor.operation import VJP


@parallel
def _losses_and_gradients(
    task: Task, logits: MatrixOut, targets: Indices, ignore: int, powers: MatrixOut, losses: VectorOut
) -> None:
    for index in range(*share(task, len(logits))):
        row, target = logits[index], targets[index]
        if target == ignore:
            losses[index] = 0
            row.fill(0)
            continue
        chosen = row[target]
        peak, mass = softmax(row, powers[task[0]])
        losses[index] = np.log(np.float64(mass)) - f32(chosen - peak)
        row[target] = powers[task[0], target] / mass - f32(1)  # the gradient is the probabilities, less one here


def _consume(logits: Array, ids: Array, ignore_index: int, reduction: str) -> tuple[Array, Array]:
    """The loss, and the share that each target has in it. `logits` becomes the gradient of each target's loss."""
    losses, targets = np.empty(ids.shape, np.float32), contiguous(ids).reshape(-1)
    tasks = tasks_for(logits.size)
    powers = empty((tasks, logits.shape[1] + 16))  # with a cache line between tasks
    _losses_and_gradients(tasks, logits, targets, ignore_index, powers, losses.reshape(-1))

    def reduced() -> tuple[Array, Array]:
        count = max(1, int(np.count_nonzero(targets != ignore_index))) if reduction == "mean" else 1
        return np.array(losses.sum(dtype=np.float64) / count, np.float32), np.array(1 / count)

    return (losses, np.array(1.0)) if reduction == "none" else repeated(reduced)


def _times(grad: Array, share: Array) -> Array:
    return (grad * share).astype(np.float32)[..., None]


@softmax_cross_entropy.kernel(
    "cpu",
    accepts=lambda logits, ids, ignore_index, reduction: all_floats(logits) and reduction in ("mean", "sum", "none"),
)
def softmax_cross_entropy_kernel(logits: Array, ids: Array, *, ignore_index: int, reduction: str) -> tuple[Array, VJP]:
    slopes = copy(logits)
    loss, share = _consume(as_rows(slopes), ids, ignore_index, reduction)

    def backward(grad: Array, *_: Any) -> list[Array]:
        return [fill(like(slopes), operator.mul, slopes, repeated(_times, grad, share))]

    return loss, VJP(backward)


@fused_linear_cross_entropy.kernel(
    "cpu", accepts=lambda x, weight, bias, ids, ignore_index: accepts_linear(x, weight, bias)
)
def fused_linear_cross_entropy_kernel(
    x: Array, weight: Array, bias: Array | None, ids: Array, *, ignore_index: int
) -> tuple[Any, VJP]:
    x = contiguous(x)
    slopes = project(as_rows(x), weight, bias, empty((ids.size, len(weight)), x.dtype))
    loss, share = _consume(slopes, ids, ignore_index, "mean")

    def backward(grad: Array, needed: Sequence[bool], into: Sequence[Array | None]) -> list[Array | None]:
        return project_backward(slopes, x, weight, needed, into, scale=repeated(_times, grad, share))

    return loss, VJP(backward)
