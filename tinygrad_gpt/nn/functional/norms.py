"""Normalisation."""

import math
from collections.abc import Sequence

from tinygrad_gpt.tensor import Tensor, fused
from tinygrad_gpt.tensor.operation import shortcut
from tinygrad_gpt.tensor.ops.arithmetic import float_dtype
from tinygrad_gpt.tensor.spellings import as_shape

Shape = int | Sequence[int]
RMS_EPS = 2.0**-23  # float32's precision


def layer_norm(
    x: Tensor, normalized_shape: Shape, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Give the last axes, which have `normalized_shape`, mean 0 and variance 1. Then scale and shift."""
    return _over_last_axes(layer_normalize, x, normalized_shape, weight, bias, eps=eps)


def rms_norm(x: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """Divide the last axes by their root mean square. Then scale. `eps` is float32's precision by default."""
    return _over_last_axes(rms_normalize, x, normalized_shape, weight, eps=RMS_EPS if eps is None else eps)


@fused
def layer_normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, *, eps: float) -> Tensor:
    y: Tensor = standardized(x, eps=eps, centred=True)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@fused
def rms_normalize(x: Tensor, weight: Tensor | None, *, eps: float) -> Tensor:
    y: Tensor = standardized(x, eps=eps, centred=False)
    return y if weight is None else y * weight


@shortcut
def standardized(x: Tensor, *, eps: float, centred: bool) -> Tensor:
    y = x.to("float64")  # large float32 values would cancel, and their squares overflow
    y = y - y.mean(-1, keepdims=True) if centred else y
    return (y * ((y * y).mean(-1, keepdims=True) + eps) ** -0.5).to(float_dtype(x))


def _over_last_axes(norm: fused, x: Tensor, normalized_shape: Shape, *affine: Tensor | None, eps: float) -> Tensor:
    if isinstance(normalized_shape, Tensor):
        raise TypeError("a norm is called as (x, normalized_shape, weight, ...); got a Tensor as normalized_shape")
    shape = normalized_shape if type(normalized_shape) is tuple else as_shape([normalized_shape])
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"a norm over {shape} got an input of shape {x.shape}; its last axes must match")
    if len(shape) > 1:
        flat = (None if part is None else part.flatten() for part in affine)
        return _over_last_axes(norm, x.reshape(-1, math.prod(shape)), math.prod(shape), *flat, eps=eps).reshape(x.shape)
    return norm(x, *affine, eps=eps)
