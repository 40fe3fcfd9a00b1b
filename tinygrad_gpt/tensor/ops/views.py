"""Ops that move elements without changing them. Each backward moves the gradient the other way.

Where it can be, the result is a **view**: a Tensor on the same memory.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tinygrad_gpt.backend import Array, Shape, array_module
from tinygrad_gpt.tensor.operation import Rule, op
from tinygrad_gpt.tensor.ops.arithmetic import widest_float
from tinygrad_gpt.tensor.ops.constructors import as_tensors
from tinygrad_gpt.tensor.spellings import as_shape, takes_dim, two_meanings
from tinygrad_gpt.tensor.tensor import Operand, Tensor

Ints = int | Sequence[int]


class view(op):
    keeps_inputs = False


@view
def reshape(x: Array, *, shape: Shape) -> Rule:
    before = x.shape
    return x.reshape(shape), lambda grad: grad.reshape(before)


@view
def permute(x: Array, *, axes: tuple[int, ...]) -> Rule:
    return x.transpose(axes), lambda grad: grad.transpose(np.argsort([axis % len(axes) for axis in axes]).tolist())


@view
def swapaxes(x: Array, *, axes: tuple[int, int]) -> Rule:
    return x.swapaxes(*axes), lambda grad: grad.swapaxes(*axes)


@view
def broadcast_to(x: Array, *, shape: Shape) -> Rule:
    return array_module(x).broadcast_to(x, shape), lambda grad: grad


@view
def split_at(x: Array, *, edges: tuple[int, ...], axis: int) -> Rule:
    parts = [x[along(axis, slice(*span))] for span in itertools.pairwise((0, *edges, None))]
    return tuple(parts), lambda grads: _joined(grads, axis)


@view
def concat(*parts: Array, axis: int) -> Rule:
    y = _joined(parts, axis, widest_float([part.dtype for part in parts]))
    edges = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    places = [along(axis % y.ndim, slice(*span)) for span in itertools.pairwise(edges)]
    return y, *(lambda grad, at=at: grad[at] for at in places)


def _joined(parts: Sequence[Array], axis: int, dtype: Any = None) -> Array:
    if isinstance(parts[0], Tensor):  # under `grad`
        return concat(*parts, axis=axis)
    return array_module(parts[0]).concatenate(parts, axis, dtype=dtype)


def along(axis: int, part: Any) -> tuple[Any, ...]:
    """An index that has `part` at this axis, counted from the first."""
    return (*[slice(None)] * axis, part)


# The same with the arguments that users give


def reshaped(x: Tensor, *shape: Ints) -> Tensor:
    return reshape(x, shape=as_shape(shape))


def swapped(x: Tensor, axis1: int, axis2: int) -> Tensor:
    return swapaxes(x, axes=(axis1, axis2))


def transpose(x: Tensor, *axes: Any, dim0: int | None = None, dim1: int | None = None) -> Tensor:
    """Two axes are exchanged. A list of all the axes gives their new order, and with no argument they are reversed."""
    if len(axes := (*axes, *(dim for dim in (dim0, dim1) if dim is not None))) == 2:
        return swapped(x, *axes)
    order = as_shape(axes) or tuple(reversed(range(x.ndim)))
    if len(order) != x.ndim:
        raise ValueError(
            f"transpose needs two axes to exchange, or a list of all those of shape {x.shape}; got {order}"
        )
    return permute(x, axes=order)


def broadcast(x: Tensor, *shape: Ints) -> Tensor:
    return broadcast_to(x, shape=as_shape(shape))


@takes_dim
def concatenate(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join along an axis that exists."""
    if not len(tensors):
        raise ValueError("concatenate needs at least one Tensor")
    return concat(*tensors, axis=axis)


@takes_dim
def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join along a new axis."""
    parts = as_tensors(*tensors)
    if len(shapes := {part.shape for part in parts}) != 1:
        raise ValueError(f"stack needs one or more Tensors of one shape; got {sorted(shapes)}")
    shape = np.expand_dims(np.broadcast_to(0, parts[0].shape), axis).shape
    return concatenate([part.reshape(shape) for part in parts], axis)


def _split_by_size(x: Tensor, split_size_or_sections: Any = None, axis: int = 0, *, split_size: Any = None) -> Any:
    sizes, length = split_size_or_sections if split_size is None else split_size, x.shape[axis]
    if isinstance(sizes, int | np.integer) and sizes > 0:
        return split(x, range(sizes, length, sizes), axis=axis)
    if not isinstance(sizes, Sequence) or min(sizes, default=-1) < 0 or sum(sizes) != length:
        raise ValueError(f"split with dim= needs a size above 0, or sizes that add up to {length}; got {sizes}")
    return split(x, list(itertools.accumulate(sizes[:-1])), axis=axis)


@two_meanings(_split_by_size, "split(2, axis=0) makes 2 parts, and split(2, dim=0) parts of size 2", lambda *_: True)
def split(x: Tensor, indices_or_sections: Ints, axis: int = 0) -> tuple[Tensor, ...]:
    """With `axis=`, cut into that many equal parts, or at those indices. With `dim=`, into parts of those sizes."""
    size = x.shape[axis := normalize_axis_index(axis, x.ndim)]
    if isinstance(count := indices_or_sections, int | np.integer):
        if count < 1 or size % count:
            raise ValueError(f"axis {axis} of shape {x.shape} does not split into {count} equal parts")
        edges = [int(size // count * part) for part in range(1, count)]
    elif (edges := [slice(edge).indices(size)[1] for edge in count]) != sorted(edges):
        raise ValueError(f"split needs indices in rising order; got {list(count)}")
    return tuple(split_at(x, edges=tuple(edges), axis=axis))
