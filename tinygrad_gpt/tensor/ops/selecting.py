"""Choosing elements by their rank, by an index or by a mask, and putting elements in the places that an index names.

An index has no gradient. So each of these finds its index outside the graph, and then indexes.
"""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tinygrad_gpt.backend import Array, DType, array_module, is_float, widened
from tinygrad_gpt.tensor.operation import Rule, op, waiting
from tinygrad_gpt.tensor.ops.arithmetic import where
from tinygrad_gpt.tensor.ops.constructors import arange, as_tensors, rand
from tinygrad_gpt.tensor.ops.indexing import add_at, as_index, true_places
from tinygrad_gpt.tensor.ops.reductions import Chosen
from tinygrad_gpt.tensor.ops.views import along, stack
from tinygrad_gpt.tensor.spellings import takes_dim, two_meanings
from tinygrad_gpt.tensor.tensor import Operand, Tensor

# By rank


@waiting
def ranking(x: Array, *, axis: int, descending: bool, count: int) -> Rule:
    """The first `count` of the indices that sort an axis. Equals keep their order, and NaN is the largest."""
    xp, rows, size = array_module(x), widened(x).swapaxes(axis, -1), x.shape[axis]
    if size > 256 and 0 < 4 * count < size:  # find the last one that is wanted, and sort only those up to it
        place = size - count if descending else count - 1
        last = xp.partition(rows, place, -1)[..., place, None]
        wanted = ~(rows < last) if descending else rows <= last
        if (wanted.sum(-1) == count).all():  # no ties with that last one
            found = xp.nonzero(wanted.ravel())[0].reshape(*rows.shape[:-1], count)
            order = _order(rows.ravel()[found], descending) + xp.arange(0, found.size, count).reshape(last.shape)
            return (found.ravel()[order] % size).swapaxes(axis, -1), None
    return _order(rows, descending)[..., :count].swapaxes(axis, -1), None


def _order(rows: Array, descending: bool) -> Array:
    if descending:
        return rows.shape[-1] - 1 - _order(rows[..., ::-1], False)[..., ::-1]
    return array_module(rows).argsort(rows, -1, kind="stable")


@takes_dim
def argsort(x: Tensor, axis: int | None = -1, descending: bool = False) -> Tensor:
    """The indices that sort. Equals keep their order, and NaN is the largest."""
    x = x.flatten() if axis is None else x
    axis = normalize_axis_index(axis or 0, x.ndim)
    return ranking(x, axis=axis, descending=descending, count=x.shape[axis])


def _sort_with_indices(x: Tensor, axis: int = -1, descending: bool = False) -> Chosen:
    indices = argsort(x, axis, descending)
    return Chosen(x[_places(indices, axis)], indices)


@two_meanings(_sort_with_indices, "sort(axis=-1) gives the values, and sort(dim=-1) (values, indices)", lambda *_: True)
def sort(x: Tensor, axis: int | None = -1, descending: bool = False) -> Tensor:
    """With `axis=`, the sorted values. With `dim=`, those and their indices."""
    x = x.flatten() if axis is None else x
    return x[_places(argsort(x, axis or 0, descending), axis or 0)]


@takes_dim
def topk(x: Tensor, k: int, axis: int = -1, largest: bool = True, sorted: bool = True) -> Chosen:
    """The `k` largest or smallest values along an axis, and their indices. They always come sorted."""
    axis = normalize_axis_index(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k must be from 0 to {x.shape[axis]}, the size of axis {axis} of shape {x.shape}; got {k}")
    indices = ranking(x, axis=axis, descending=largest, count=k)
    return Chosen(x[_places(indices, axis)], indices)


# By index


def _places(index: Tensor, axis: int) -> tuple[Tensor, ...]:
    """For each element of `index`: its own coordinates, but for the one along `axis`, which is its value."""
    return tuple(
        index if at == axis % index.ndim else arange(size, device=index.device)[:, *[None] * (index.ndim - at - 1)]
        for at, size in enumerate(index.shape)
    )


def _whole(index: Operand, *beside: Tensor) -> Tensor:
    given = as_tensors(index, *beside)[0]
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"an index must be whole numbers; got dtype {given.dtype}")
    return given.to("int64")


def _checked_places(index: Operand, x: Tensor, axis: int) -> tuple[Tensor, ...]:
    index, axis = _whole(index, x), normalize_axis_index(axis, x.ndim)
    if index.ndim != x.ndim or any(index.shape[at] > x.shape[at] for at in range(x.ndim) if at != axis):
        raise ValueError(
            f"an index of shape {index.shape} does not fit shape {x.shape}; it needs as many axes, "
            f"and may be longer only along axis {axis}"
        )
    return _places(index, axis)


def _source(src: Operand, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """One value for each element of an index of this shape."""
    values = Tensor(src, dtype=x.dtype, device=x.device) if isinstance(src, int | float) else as_tensors(x, src)[1]
    if values.ndim and (values.ndim != len(shape) or any(np.less(values.shape, shape))):
        raise ValueError(f"src of shape {values.shape} must be a number, or cover the index, of shape {shape}")
    if is_float(values.dtype) and not is_float(x.dtype):
        raise TypeError(f"a Tensor of {x.dtype} cannot take src of {values.dtype}; change one with astype")
    if values.shape != shape:
        values = values[tuple(map(slice, shape))] if values.ndim else values.broadcast_to(shape)
    return values.to(x.dtype)


def _added(x: Tensor, index: Any, values: Tensor) -> Tensor:
    at, arrays = as_index(x, index)
    return add_at(x, values, *arrays, at=at)


@takes_dim
def gather(x: Tensor, axis: int, index: Operand) -> Tensor:
    """With axis 1, `result[i, j] = x[i, index[i, j]]`."""
    return x[_checked_places(index, x, axis)]


@takes_dim
def scatter_add(x: Tensor, axis: int, index: Operand, src: Operand) -> Tensor:
    """A copy of `x` to which, with axis 1, each `src[i, j]` is added at `[i, index[i, j]]`."""
    places = _checked_places(index, x, axis)
    return _added(x, places, _source(src, x, places[axis].shape))


@takes_dim
def scatter(x: Tensor, axis: int, index: Operand, src: Operand) -> Tensor:
    """A copy of `x` in which, with axis 1, each `src[i, j]` is put at `[i, index[i, j]]`. The last for a place wins."""
    places = _checked_places(index, x, axis)
    shape, zero = places[axis].shape, False if x.dtype == bool else 0
    turns = arange(shape[axis], dtype="int32", device=x.device)[:, *[None] * (x.ndim - axis % x.ndim - 1)]
    last = last_turn(turns.broadcast_to(shape), *as_index(x, places)[1], shape=x.shape)
    winners = where(last[places] == turns, _source(src, x, shape), zero)
    return _added(where(last < 0, x, zero), places, winners)


@op
def last_turn(turns: Array, *at: Array, shape: tuple[int, ...]) -> Rule:
    """For each place, the largest of the turns that name it, or -1. A plain write on a GPU would let any one win."""
    xp = array_module(turns)
    xp.maximum.at(last := xp.full(shape, -1, turns.dtype), at, turns)
    return last, None


@takes_dim
def index_select(x: Tensor, axis: int, index: Operand) -> Tensor:
    """With axis 1, `x[:, index]`."""
    return x[along(normalize_axis_index(axis, x.ndim), _whole(index, x))]


@takes_dim
def index_add(x: Tensor, axis: int, index: Operand, src: Operand) -> Tensor:
    """A copy of `x` to which, with axis 0, each `src[i]` is added at `[index[i]]`."""
    index, axis = _whole(index, x), normalize_axis_index(axis, x.ndim)
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    if np.shape(src) not in (shape, ()):
        raise ValueError(
            f"index_add needs src of shape {shape} for an index of shape {index.shape}; got {np.shape(src)}"
        )
    return _added(x, along(axis, index), _source(src, x, shape))


def one_hot(ids: Operand, num_classes: int = -1, dtype: DType = "int64") -> Tensor:
    """(...) -> (..., num_classes): 1 at each id, and 0 elsewhere. By default the largest id is the last class."""
    given = _whole(ids)
    count = given.max().item() + 1 if num_classes == -1 else num_classes
    return matches(given, count=count).to(dtype)


@waiting
def matches(ids: Array, *, count: int) -> Rule:
    if (bad := (ids < 0) | (ids >= count)).any():
        raise ValueError(f"class {int(ids[bad][0])} is out of range: there are {count}, so use 0 to {count - 1}")
    return ids[..., None] == array_module(ids).arange(count), None


# By mask


def _mask(mask: Operand, x: Tensor) -> Tensor:
    if (flags := as_tensors(x, mask)[1]).dtype != bool:
        raise TypeError(f"a mask must be bool; got {flags.dtype}. Compare it with something, as in `mask != 0`")
    return flags


def masked_fill(x: Tensor, mask: Operand, value: Any) -> Tensor:
    """`value` where the mask is True, and `x` elsewhere. A number that `x`'s dtype can hold leaves the dtype alone."""
    if isinstance(value, int | float) and not is_float(x.dtype) and value % 1 == 0:
        value = bool(value) if x.dtype == bool and value in (0, 1) else int(value)
    return where(_mask(mask, x), value, x)


def masked_select(x: Tensor, mask: Operand) -> Tensor:
    """A vector of the elements where the mask is True."""
    flags = _mask(mask, x)
    shape = np.broadcast_shapes(x.shape, flags.shape) or (1,)
    return x.broadcast_to(shape)[flags.broadcast_to(shape)]


def nonzero(x: Tensor, *, as_tuple: bool | None = None) -> Any:
    """The indices of the elements that are not zero: a tuple with those of each axis, or a matrix with a row each."""
    if as_tuple is None:
        raise TypeError(
            "nonzero differs between numpy and PyTorch, so say which: as_tuple=True gives numpy's tuple, with the "
            "indices of each axis, and as_tuple=False gives PyTorch's matrix, with a row for each element"
        )
    places = true_places(x.to(bool))
    return places if as_tuple else stack(places, -1)


# By chance


def multinomial(weights: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """(..., classes) -> (..., num_samples): indices, each drawn with a chance in proportion to its weight."""
    if not weights.ndim or num_samples < 1:
        raise ValueError(f"multinomial needs an axis and 1 sample or more; got shape {weights.shape} and {num_samples}")
    uniform = rand(*weights.shape[:-1], num_samples if replacement else weights.shape[-1], device=weights.device)
    return draw_classes(weights, uniform, count=num_samples, replacement=replacement)


@waiting
def draw_classes(weights: Array, uniform: Array, *, count: int, replacement: bool) -> Rule:
    xp, weights, needed = array_module(weights), weights.astype(np.float64), 1 if replacement else count
    if (~xp.isfinite(weights) | (weights < 0)).any():
        raise ValueError("multinomial needs finite weights, 0 or more; take the softmax of logits first")
    if ((weights > 0).sum(-1) < needed).any():
        raise ValueError(f"each row needs at least {needed} weights above 0, to draw {count} with {replacement=}")
    weights = weights / weights.max(-1, keepdims=True)
    if not replacement:  # a race: each class waits an exponential time, divided by its weight
        times = -xp.log1p(-uniform.astype(np.float64)) / xp.maximum(weights, 1e-300)
        return xp.argsort(xp.where(weights > 0, times, math.inf), -1, kind="stable")[..., :count], None
    # Row r's running totals are scaled to lie between r and r + 1, so one search serves all rows.
    totals, rows = weights.cumsum(-1), xp.arange(math.prod(weights.shape[:-1])).reshape(*weights.shape[:-1], 1)
    found = xp.searchsorted((totals / totals[..., -1:] + rows).ravel(), uniform + rows, side="right")
    return found - rows * weights.shape[-1], None
