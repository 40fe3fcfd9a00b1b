"""The heart of the norms as one primitive, in float32, which joins the kernel that is generated for its formula.

The definition is nine ops in float64, which a T4 or a GeForce does 32 or 64 times as slowly.
"""

from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array, array_module, wide_dtype, widened
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.tensor import Rule, Tensor, op


def standardized(x: Tensor, *, eps: float, centred: bool) -> Any:
    fits = 0 not in x.shape and wide_dtype(x.dtype) == np.float32 and not context().tape
    return standardize(x, eps=eps, centred=centred) if fits else NotImplemented


@op
def standardize(x: Array, *, eps: float, centred: bool) -> Rule:
    """Each row is shifted and scaled to about [-1, 1] first, so that its squares neither cancel nor overflow."""
    half = widened(x) * 0.5  # a difference of halves is finite
    half = half - _mean(half) if centred else half
    scale = 1 / (abs(half).max(-1, keepdims=True) + abs(eps) ** 0.5).clip(None, 2.0**100)
    unit = half * scale
    rest = _mean(unit) if centred else 0.0  # what rounding the mean has left
    factor = 1 / array_module(x).sqrt(_mean(unit * unit) - rest * rest + eps / 4 * scale * scale)
    y = (unit - rest) * factor

    def backward(grad: Array) -> Array:
        grad = widened(grad)
        return (grad - (_mean(grad) if centred else 0.0) - y * _mean(grad * y)) * (factor * scale * 0.5)

    return y.astype(x.dtype), backward


def _mean(x: Array) -> Array:
    return x.mean(-1, dtype=np.float64, keepdims=True).astype(np.float32)  # see FloatSum in common.cuh
