"""Rotary positions."""

from collections.abc import Iterator, Sequence
from typing import Any

from tinygrad_gpt.backend import Array
from tinygrad_gpt.kernels.cuda.arrays import all_real, dense, empty_like
from tinygrad_gpt.kernels.cuda.launch import FLOAT32, Launcher
from tinygrad_gpt.kernels.cuda.ops.first_use import Example, Numbers, checked_kernel
from tinygrad_gpt.nn.functional.positions import rotary
from tinygrad_gpt.tensor.operation import VJP

_rotary = Launcher("rotary.cu", "rotary")


def _accepts_rotary(x: Array, cos: Array, sin: Array) -> bool:
    if not (all_real(x) and x.ndim == 4 and all_real(cos, sin) and cos.dtype == FLOAT32 and cos.shape == sin.shape):
        return False
    return len(cos) in (1, len(x)) and cos.shape[1:] == (x.shape[1], x.shape[3] / 2)


def _rotary_examples(numbers: Numbers) -> Iterator[Example]:
    for batch, half in ((1, 8), (2, 3)):
        yield (numbers(2, 3, 2, 2 * half), *(numbers(batch, 3, half).astype(FLOAT32) for _ in range(2))), {}


@checked_kernel(rotary, _accepts_rotary, examples=_rotary_examples)
def rotary_kernel(x: Array, cos: Array, sin: Array) -> tuple[Array, VJP]:
    cos, sin, heads, half = dense(cos), dense(sin), x.shape[2], cos.shape[2]

    def turned(values: Array, direction: int) -> Array:
        y = empty_like(values)
        sizes = y.size // 2, heads, half, cos.size // half
        _rotary.per_pack(y[..., :half], dense(values), cos, sin, y, *sizes, direction, width=half)
        return y

    def backward(grad: Array, needed: Sequence[bool], *_: Any) -> list[Array]:
        if not any(needed[1:]):
            return [turned(grad, -1)]
        # Angles that are learned are too rare for a kernel.
        a, b, grad_a, grad_b = (z.astype(FLOAT32)[..., at : at + half] for z in (x, grad) for at in (0, half))
        return [turned(grad, -1), (grad_a * a + grad_b * b).sum(2), (grad_b * a - grad_a * b).sum(2)]

    return turned(x, 1), VJP(backward)
