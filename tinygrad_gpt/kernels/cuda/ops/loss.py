"""Cross-entropy, alone and behind the head. The logits are held once: their gradient takes their place."""

from collections.abc import Iterator, Sequence
from typing import Any

import cupy

from tinygrad_gpt.backend import Array
from tinygrad_gpt.kernels.cuda.arrays import all_real, as_rows, dense
from tinygrad_gpt.kernels.cuda.columns import column_sums
from tinygrad_gpt.kernels.cuda.gemm import gemm
from tinygrad_gpt.kernels.cuda.launch import FLOAT32, Launcher, pack_for, threads_for
from tinygrad_gpt.kernels.cuda.ops.first_use import Example, Numbers, checked_kernel
from tinygrad_gpt.kernels.cuda.ops.linear import accepts_linear, padded, product
from tinygrad_gpt.kernels.generator.arrays import fill, like
from tinygrad_gpt.nn.functional.losses import fused_linear_cross_entropy, softmax_cross_entropy
from tinygrad_gpt.tensor.operation import VJP

_losses_and_gradients = Launcher("loss.cu", "losses_and_gradients")
_reduce_losses = Launcher("loss.cu", "reduce_losses")


def _consume(logits: Array, ids: Array, classes: int, ignore_index: int, reduction: str) -> tuple[Array, Array | None]:
    """The loss, and the share that each target has in it. `logits` becomes the gradient of each target's loss."""
    (rows, width), ids = logits.shape, dense(ids)
    variant: dict[str, Any] = {"pack": pack_for(logits.dtype, width), "real": logits.dtype}
    losses, threads = cupy.empty(ids.shape, FLOAT32), threads_for(width // variant["pack"])
    _losses_and_gradients(rows, threads, logits, ids, losses, classes, width, ignore_index, **variant)
    if reduction == "none":
        return losses, None
    out = cupy.empty(2, FLOAT32)
    _reduce_losses(1, threads_for(rows), losses, ids, out, rows, ignore_index, reduction == "mean", **variant)
    return out[0], out[1]


def _times(x: Array, factor: Array, *base: Array) -> Array:
    return sum((each.astype(FLOAT32) for each in base), x.astype(FLOAT32) * factor)


def _targets(numbers: Numbers, classes: int) -> Array:
    ids = numbers.ids(classes, 2, 4)
    ids[0, 1] = -100
    return ids


def _examples(numbers: Numbers) -> Iterator[Example]:
    for classes, reduction in ((520, "mean"), (7, "none"), (7, "sum")):
        yield (numbers(2, 4, classes), _targets(numbers, classes)), {"ignore_index": -100, "reduction": reduction}


@checked_kernel(
    softmax_cross_entropy,
    lambda logits, ids, ignore_index, reduction: all_real(logits) and reduction in ("mean", "sum", "none"),
    examples=_examples,
)
def softmax_cross_entropy_kernel(logits: Array, ids: Array, *, ignore_index: int, reduction: str) -> tuple[Array, VJP]:
    slopes = logits.copy()
    loss, share = _consume(as_rows(slopes), ids, logits.shape[-1], ignore_index, reduction)
    return loss, VJP(
        lambda grad, *_: [fill(like(slopes), _times, slopes, (grad if share is None else grad * share)[..., None])]
    )


def _head_examples(numbers: Numbers) -> Iterator[Example]:
    for bias in (numbers(70), None):
        yield (numbers(2, 4, 8), numbers(70, 8), bias, _targets(numbers, 70)), {"ignore_index": -100}


@checked_kernel(
    fused_linear_cross_entropy,
    lambda x, weight, bias, ids, ignore_index: accepts_linear(x, weight, bias),
    examples=_head_examples,
)
def fused_linear_cross_entropy_kernel(
    x: Array, weight: Array, bias: Array | None, ids: Array, *, ignore_index: int
) -> tuple[Array, VJP]:
    rows, shape, classes, weight, bias = as_rows(x), x.shape, len(weight), padded(weight), padded(bias)
    slopes = cupy.empty((len(rows), len(weight)), x.dtype)
    gemm(rows, weight.T, slopes, bias)
    loss, share = _consume(slopes, ids, classes, ignore_index, "mean")

    def backward(grad: Array, needed: Sequence[bool], into: Sequence[Array | None]) -> list[Array | None]:
        factor = grad * share  # it stays on the device, and scales the results, which are far smaller than the logits

        def scaled(result: Array, buffer: Array | None) -> Array:
            return (
                fill(result, _times, result, factor) if buffer is None else fill(buffer, _times, result, factor, buffer)
            )

        return [
            scaled(product(slopes, weight).reshape(shape), into[0]) if needed[0] else None,
            scaled(product(slopes.T, rows)[:classes], into[1]) if needed[1] else None,
            scaled(column_sums(slopes, bias, None)[:classes], into[2]) if needed[2] else None,
        ]

    return loss, VJP(backward)
