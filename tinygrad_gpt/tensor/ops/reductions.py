"""Ops that combine many elements into one: sums, extremes and the matrix product."""

import builtins
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from tinygrad_gpt.backend import Array, DType, Shape, array_module, is_float, product, wide_dtype, widened
from tinygrad_gpt.tensor.operation import Rule, op
from tinygrad_gpt.tensor.ops.arithmetic import float_dtype, maximum, minimum, promote
from tinygrad_gpt.tensor.spellings import takes_dim, two_meanings
from tinygrad_gpt.tensor.tensor import Tensor

Axis: TypeAlias = int | tuple[int, ...] | None


class Chosen(NamedTuple):
    values: Tensor
    indices: Tensor


def axes_of(x: Array, axis: Axis) -> tuple[int, ...]:
    if axis is None or (not x.ndim and axis in (0, -1)):  # numpy lets a lone number have one axis here
        return tuple(range(x.ndim))
    return np.lib.array_utils.normalize_axis_tuple(axis, x.ndim)


def _spread(grad: Array, shape: Shape, axes: tuple[int, ...]) -> Array:
    """Copy a reduced value back along the axes that were reduced."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return array_module(grad).broadcast_to(grad.reshape(kept), shape)


@op
def sum(x: Array, *, axis: Axis, keepdims: bool) -> Rule:
    shape, axes = x.shape, axes_of(x, axis)
    if is_float(x.dtype):  # float64, because numpy adds row after row, and a long float32 sum drifts
        y = x.sum(axes, dtype=np.float64, keepdims=keepdims).astype(x.dtype)
    else:
        y = x.sum(axes, keepdims=keepdims)
    return y, lambda grad: _spread(grad, shape, axes)


@op
def mean(x: Array, *, axis: Axis, keepdims: bool) -> Rule:
    shape, axes = x.shape, axes_of(x, axis)
    count = math.prod(shape[axis] for axis in axes)
    y = x.mean(axes, dtype=np.float64, keepdims=keepdims).astype(float_dtype(x))
    return y, lambda grad: _spread(widened(grad) / count, shape, axes)


@op
def var(x: Array, *, axis: Axis, keepdims: bool, ddof: int) -> Rule:
    axes = axes_of(x, axis)
    count = builtins.max(math.prod(x.shape[axis] for axis in axes) - ddof, 0)
    centred = x.astype(np.float64) - x.mean(axes, dtype=np.float64, keepdims=True)  # float32 squares cancel or overflow
    y = ((centred * centred).sum(axes, keepdims=keepdims) / count).astype(float_dtype(x))
    return y, lambda grad: _spread(grad, centred.shape, axes) * centred * 2 / count


@op
def extreme(x: Array, *, which: str, axis: Axis, keepdims: bool) -> Rule:
    """The "max" or the "min". Equal extremes share the gradient."""
    axes = axes_of(x, axis)
    y = getattr(x, which)(axes, keepdims=keepdims)

    def backward(grad: Array) -> Array:
        hit = x == _spread(y, x.shape, axes)
        ties = hit.sum(axes, keepdims=True).clip(1, None).astype(wide_dtype(x.dtype))
        return _spread(grad, x.shape, axes) * hit / ties

    return y, backward


@op
def query(x: Array, *, which: str, axis: Axis, keepdims: bool) -> Rule:
    """A reduction that has no gradient: "any", "all", "argmax" or "argmin"."""
    return getattr(x, which)(axis=axis, keepdims=keepdims), None


@op
def matmul(a: Array, b: Array) -> Rule:
    """`a @ b`, by numpy's rules: leading axes broadcast, and a vector is a row on the left, a column on the right."""
    a, b = promote(a, b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-builtins.min(2, b.ndim)]:
        raise ValueError(f"cannot multiply shapes {a.shape} @ {b.shape}: the left's columns must be the right's rows")
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    shape = (*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])

    def backward_b(grad: Array) -> Array:
        result = product(left.swapaxes(-1, -2), grad.reshape(shape))
        return result[..., 0] if b.ndim == 1 else result

    return product(a, b), lambda grad: product(grad.reshape(shape), right.swapaxes(-1, -2)), backward_b


# An op's options are keywords, so these give them their places and their defaults.


@takes_dim
def sum_of(x: Tensor, axis: Axis = None, keepdims: bool = False, *, dtype: DType | None = None) -> Tensor:
    return sum(x if dtype is None else x.to(dtype), axis=axis, keepdims=keepdims)


@takes_dim
def mean_of(x: Tensor, axis: Axis = None, keepdims: bool = False, *, dtype: DType | None = None) -> Tensor:
    return mean(x if dtype is None else x.to(dtype), axis=axis, keepdims=keepdims)


def chosen(x: Tensor, indices: Tensor, axis: int, keepdims: bool) -> Chosen:
    values = x.gather(axis, indices) if x.ndim else x.copy()
    return Chosen(*(part if keepdims or not x.ndim else part.squeeze(axis) for part in (values, indices)))


def _extreme(which: str) -> Callable[..., Tensor]:
    def with_indices(x: Tensor, axis: int, keepdims: bool = False) -> Chosen:
        return chosen(x, query(x, which=f"arg{which}", axis=axis, keepdims=True), axis, keepdims)

    def values(x: Tensor, axis: Axis | Tensor = None, keepdims: bool = False) -> Tensor:
        """Equal extremes share the gradient. With `dim=` it gives (values, indices), and the first gets it all."""
        if isinstance(axis, Tensor):
            return (maximum if which == "max" else minimum)(x, axis)
        return extreme(x, which=which, axis=axis, keepdims=keepdims)

    values.__name__ = with_indices.__name__ = which
    difference = f"{which}(axis=1) gives the values, and {which}(dim=1) gives (values, indices)"
    return two_meanings(with_indices, difference, lambda axis=None, *_: isinstance(axis, int | np.integer))(values)


max, min = _extreme("max"), _extreme("min")


@takes_dim
def argmax(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return query(x, which="argmax", axis=axis, keepdims=keepdims)


@takes_dim
def argmin(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return query(x, which="argmin", axis=axis, keepdims=keepdims)


@takes_dim
def any(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    return query(x, which="any", axis=axes_of(x, axis), keepdims=keepdims)


@takes_dim
def all(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    return query(x, which="all", axis=axes_of(x, axis), keepdims=keepdims)
