"""Batch norm and group norm, of an input that is (batch, channels, ...)."""

import math

from tinygrad_gpt.backend import wide_dtype
from tinygrad_gpt.nn.functional.norms import layer_normalize
from tinygrad_gpt.tensor import Tensor, fused, no_grad
from tinygrad_gpt.tensor.ops.arithmetic import float_dtype


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Give each channel mean 0 and variance 1. Then scale and shift.

    In training the statistics are the batch's, and the running ones move towards them, in place, by `momentum`.
    Otherwise the running ones are used.
    """
    rows = _as_rows(x, running_mean, running_var, weight, bias)
    if training:
        if (count := len(x) * rows.shape[2]) < 2:
            raise ValueError(f"batch norm needs two values or more for each channel in training; got shape {x.shape}")
        mean, var = _batch_statistics(rows)
        with no_grad():
            for running, new in ((running_mean, mean), (running_var, var * (count / (count - 1)))):
                if running is not None:
                    running[...] = (1 - momentum) * running + momentum * new
    elif running_mean is None or running_var is None:
        raise ValueError("batch norm needs running_mean and running_var, or training=True")
    else:
        mean, var = running_mean, running_var
    scale = (var.to(wide_dtype(var.dtype)) + eps) ** -0.5
    return _by_channel(rows, mean, scale if weight is None else scale * weight, bias).reshape(x.shape)


def group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Give each group of channels, in each example, mean 0 and variance 1. Then scale and shift each channel."""
    rows = _as_rows(x, weight, bias)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"the {x.shape[1]} channels of shape {x.shape} do not split into {num_groups} equal groups")
    y = layer_normalize(rows.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups), None, None, eps=eps)
    return _by_channel(y.reshape(rows.shape), None, weight, bias).reshape(x.shape)


def _batch_statistics(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Kernels reduce along rows, and a channel's variance is that within its rows plus that between them."""
    if rows.shape[2] == 1:
        values = rows.to(wide_dtype(rows.dtype))
        return values.mean((0, 2)), values.var(axis=(0, 2))
    means, variances = row_moments(rows)
    return means.mean((0, 2)), variances.mean((0, 2)) + means.var(axis=(0, 2))


@fused
def row_moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    wide = rows.to(wide_dtype(rows.dtype))
    mean = wide.mean(-1, keepdims=True)
    return mean, ((wide - mean) ** 2).mean(-1, keepdims=True)


def _by_channel(rows: Tensor, *vectors: Tensor | None) -> Tensor:
    if rows.shape[2] == 1:  # a kernel is quicker along long rows
        return shift_and_scale(rows.reshape(rows.shape[:2]), *vectors)
    return shift_and_scale(rows, *(None if vector is None else vector.reshape(-1, 1) for vector in vectors))


@fused
def shift_and_scale(x: Tensor, mean: Tensor | None, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    y = x if mean is None else x - mean
    y = y if scale is None else y * scale
    return (y if bias is None else y + bias).to(x.dtype)


def _as_rows(x: Tensor, *vectors: Tensor | None) -> Tensor:
    """(batch, channels, ...) -> (batch, channels, all the rest)"""
    if x.ndim < 2:
        raise ValueError(f"the input must be (batch, channels, ...); got shape {x.shape}")
    for vector in vectors:
        if vector is not None and vector.shape != x.shape[1:2]:
            raise ValueError(f"a norm of {vector.size} channels got shape {x.shape}; channels lie on axis 1")
    return x.to(float_dtype(x)).reshape(*x.shape[:2], math.prod(x.shape[2:]))
