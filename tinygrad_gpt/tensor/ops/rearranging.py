"""Formulas that rearrange a Tensor, over the ops of views.py."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tinygrad_gpt.backend import Array, array_module
from tinygrad_gpt.backend.memory import view_at
from tinygrad_gpt.tensor.operation import Rule
from tinygrad_gpt.tensor.ops.arithmetic import where
from tinygrad_gpt.tensor.ops.constructors import arange, as_tensors, zeros_like
from tinygrad_gpt.tensor.ops.indexing import ARRAY, add_at
from tinygrad_gpt.tensor.ops.reductions import Axis
from tinygrad_gpt.tensor.ops.views import Ints, along, concatenate, permute, split, view
from tinygrad_gpt.tensor.spellings import as_shape, takes_dim, two_meanings
from tinygrad_gpt.tensor.tensor import Operand, Tensor


def moveaxis(x: Tensor, source: Ints, destination: Ints) -> Tensor:
    """Put these axes in those places. The others keep their order."""
    numbered = np.broadcast_to(0, range(x.ndim))  # each axis is as long as its number
    return permute(x, axes=np.moveaxis(numbered, source, destination).shape)


def _squeeze_if_one(x: Tensor, axis: Ints) -> Tensor:
    axes = normalize_axis_tuple(axis, max(x.ndim, 1))
    return x.reshape([size for at, size in enumerate(x.shape) if size != 1 or at not in axes])


@two_meanings(_squeeze_if_one, "squeeze(axis=1) needs an axis of size 1, and squeeze(dim=1) does not", lambda *_: False)
def squeeze(x: Tensor, axis: Axis = None) -> Tensor:
    return x.reshape(np.broadcast_to(0, x.shape).squeeze(axis).shape)


@takes_dim
def unsqueeze(x: Tensor, axis: Ints) -> Tensor:
    """Insert an axis of size 1."""
    return x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), axis).shape)


@takes_dim
def flatten(x: Tensor, start_axis: int = 0, end_axis: int = -1) -> Tensor:
    """Join the axes from `start_axis` to `end_axis`, both included, into one."""
    shape = x.shape or (1,)
    start, end = normalize_axis_index(start_axis, len(shape)), normalize_axis_index(end_axis, len(shape)) + 1
    if start >= end:
        raise ValueError(f"flatten got start_axis {start_axis}, which comes after end_axis {end_axis} in {x.shape}")
    return x.reshape(*shape[:start], math.prod(shape[start:end]), *shape[end:])


@takes_dim
def unflatten(x: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
    """Cut one axis into several. One of the sizes may be -1."""
    axis = normalize_axis_index(axis, x.ndim)
    sizes = np.broadcast_to(0, x.shape[axis]).reshape(sizes).shape
    return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


@takes_dim
def chunk(x: Tensor, chunks: int, axis: int = 0) -> tuple[Tensor, ...]:
    """Cut into at most that many parts, all of one size but the last, which may be smaller."""
    if chunks < 1:
        raise ValueError(f"chunks must be 1 or more; got {chunks}")
    size = x.shape[normalize_axis_index(axis, x.ndim)]
    step = -(-size // chunks)
    return split(x, range(step, size, step) if size % chunks else chunks, axis=axis)


@takes_dim
def flip(x: Tensor, axis: Ints | None = None) -> Tensor:
    """Reverse these axes, or all of them."""
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if each in axes else 1) for each in range(x.ndim))].copy()


@takes_dim
def roll(x: Tensor, shift: Ints, axis: Ints | None = None) -> Tensor:
    """Move the elements on, and those that fall off the end to the start. With no axis, as if it were flat."""
    if axis is None:
        return roll(x.flatten(), shift, 0).reshape(x.shape)
    for steps, each in np.broadcast(shift, axis):
        size = max(1, x.shape[normalize_axis_index(each, x.ndim)])
        x = concatenate(split(x, [-steps % size], axis=each)[::-1], int(each))
    return x


def tile(x: Tensor, *reps: Ints) -> Tensor:
    """Lay copies side by side, that many along each of the last axes."""
    counts = as_shape(reps)
    rank = max(x.ndim, len(counts))
    pairs = list(zip((1,) * (rank - len(counts)) + counts, (1,) * (rank - x.ndim) + x.shape, strict=True))
    apart = x.reshape([length for _, size in pairs for length in (1, size)])
    return apart.broadcast_to([length for pair in pairs for length in pair]).copy().reshape([a * b for a, b in pairs])


@takes_dim
def repeat_interleave(x: Tensor, repeats: Operand, axis: int | None = None) -> Tensor:
    """Repeat each element, as numpy's `repeat` does. `repeats` is one count, or a count for each element."""
    x, axis = (x.flatten(), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    if not isinstance(repeats, int) or repeats < 0:
        return x[along(axis, np.repeat(np.arange(x.shape[axis]), np.asarray(repeats)))]
    copies = unsqueeze(x, axis + 1).broadcast_to(*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :])
    return flatten(copies.copy(), axis, axis + 1)


@takes_dim
def tril(x: Tensor, k: int = 0) -> Tensor:
    """Zero all that is above the k-th diagonal of the last two axes."""
    return where(_diagonal_numbers(x) <= k, x, False if x.dtype == bool else 0)


@takes_dim
def triu(x: Tensor, k: int = 0) -> Tensor:
    """Zero all that is below the k-th diagonal of the last two axes."""
    return where(_diagonal_numbers(x) >= k, x, False if x.dtype == bool else 0)


def _diagonal_numbers(x: Tensor) -> Tensor:
    if not x.ndim:
        raise ValueError("a triangle needs a matrix; got a Tensor of shape ()")
    return arange(x.shape[-1], device=x.device) - arange(x.shape[-2:][0], device=x.device)[:, None]


@view
def main_diagonal(x: Array) -> Rule:
    shape, xp = x.shape, array_module(x)

    def backward(grad: Array) -> Array:
        places, spread = xp.arange(grad.shape[-1]), xp.zeros(shape, grad.dtype)
        spread[..., places, places] = grad
        return spread

    return view_at(x, 0, (*shape[:-2], min(shape[-2:])), x.dtype, (*x.strides[:-2], sum(x.strides[-2:]))), backward


@main_diagonal.on_tensors
def _(x: Tensor) -> Rule:
    places = arange(min(x.shape[-2:]), device=x.device)
    return main_diagonal(x), lambda grad: add_at(zeros_like(x), grad, places, places, at=(..., ARRAY, ARRAY))


@takes_dim
def diagonal(x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The two axes go, and their diagonal becomes the last axis. A positive offset is above the main one."""
    corner = moveaxis(x, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    return main_diagonal(corner)


@takes_dim
def diag(x: Tensor, k: int = 0) -> Tensor:
    """The k-th diagonal of a matrix, or the matrix that has this vector as its k-th diagonal."""
    if x.ndim not in (1, 2):
        raise ValueError(f"diag needs a vector or a matrix; got shape {x.shape}")
    if x.ndim == 2:
        return diagonal(x, k).copy()
    square = x.pad((max(k, 0), max(-k, 0))).broadcast_to(len(x) + abs(k), len(x) + abs(k))
    return triu(tril(square, k), k)


def meshgrid(*vectors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Each vector, repeated over the grid of all. "ij" keeps their order, and "xy" exchanges the first two axes."""
    if indexing not in ("xy", "ij") and (indexing is not None or len(vectors) > 1):
        raise ValueError(
            f"meshgrid needs indexing='xy', as in numpy, or indexing='ij', as in PyTorch; got {indexing!r}"
        )
    flat = [x.flatten() for x in as_tensors(*vectors)]
    shape = [len(x) for x in flat]
    grids = [x.reshape(len(x), *[1] * (len(flat) - at - 1)).broadcast_to(shape) for at, x in enumerate(flat)]
    return tuple(grid.swapaxes(0, 1) if indexing == "xy" and len(flat) > 1 else grid for grid in grids)
