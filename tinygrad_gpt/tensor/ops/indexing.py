"""`x[index]`, and the two ops that put values in the places that an index names.

To an op, an index is `at`, a tuple with the mark ARRAY in the place of each array, and those arrays as inputs.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array, array_module, bad_ids, device_module, is_array, is_float, scatter_add
from tinygrad_gpt.tensor.operation import VJP, Rule, op, routine
from tinygrad_gpt.tensor.ops.constructors import zeros_like
from tinygrad_gpt.tensor.ops.views import view
from tinygrad_gpt.tensor.tensor import Tensor, glimpse

ARRAY = "array"
At = tuple[Any, ...]


def getitem(x: Tensor, given: Any) -> Tensor:
    at, arrays = as_index(x, given)
    return take(x, *arrays, at=at) if arrays else index(x, at=at)


@view
def index(x: Array, *, at: At) -> Rule:
    """By numbers and slices, which gives a view."""
    return _picked(x, at)


@op
def take(x: Array, *arrays: Array, at: At) -> Rule:
    """By arrays too, which gives a copy."""
    return _picked(x, whole(at, arrays))


def _picked(x: Array, at: At) -> Rule:
    shape = x.shape

    def backward(grad: Array, _: Any, into: Sequence[Array | None]) -> list[Array]:
        total = array_module(grad).zeros(shape, grad.dtype) if into[0] is None else into[0]  # slices share one
        return [_add_into(total, at, grad)]

    return x[at], VJP(backward)


@op
def add_at(x: Array, values: Array, *arrays: Array, at: At) -> Rule:
    """A copy of `x` with `values` added to `x[at]`. It and indexing are each other's backward."""
    at, dtype = whole(at, arrays), x.dtype if is_float(x.dtype) else np.int64  # CuPy cannot add to small integers so
    y = _add_into(x.astype(dtype, order="C"), at, values.astype(dtype, copy=False))
    return y.astype(x.dtype, copy=False), lambda grad: grad, lambda grad: grad[at]


@op
def put(x: Array, values: Array, *arrays: Array, at: At) -> Rule:
    """A copy of `x` with `values` in `x[at]`."""

    def replaced(old: Array, new: Array) -> Array:
        (y := old.copy())[whole(at, arrays)] = new
        return y

    return replaced(x, values), lambda grad: replaced(grad, 0), lambda grad: grad[whole(at, arrays)]


@index.on_tensors
def _(x: Tensor, *, at: At) -> Rule:
    return index(x, at=at), lambda grad: add_at(zeros_like(x), grad, at=at)


@take.on_tensors
def _(x: Tensor, *arrays: Tensor, at: At) -> Rule:
    return take(x, *arrays, at=at), lambda grad: add_at(zeros_like(x), grad, *arrays, at=at)


@add_at.on_tensors
def _(x: Tensor, values: Tensor, *arrays: Tensor, at: At) -> Rule:
    return add_at(x, values, *arrays, at=at), lambda grad: grad, lambda grad: grad[whole(at, arrays)]


@put.on_tensors
def _(x: Tensor, values: Tensor, *arrays: Tensor, at: At) -> Rule:
    y = put(x, values, *arrays, at=at)
    return y, lambda grad: put(grad, 0, *arrays, at=at), lambda grad: grad[whole(at, arrays)]


def _add_into(total: Array, at: At, values: Array) -> Array:
    if any(map(is_array, at)):
        add_many(total, at, values)
    else:
        total[at] += values
    return total


@routine
def add_many(total: Array, at: At, values: Array) -> None:
    """`total[at] += values`, for an integer index, which may pick an element twice."""
    scatter_add(total, at, values)


def whole(at: At, arrays: Sequence[Array]) -> At:
    """The index with its arrays back in their places."""
    remaining = iter(arrays)
    return tuple([next(remaining) if part is ARRAY else part for part in at])


def as_index(x: Tensor, given: Any) -> tuple[At, list[Tensor]]:
    """Lists and masks become integer Tensors beside `x`, which are in range."""
    parts = [_as_part(part, x.device) for part in (given if isinstance(given, tuple) else (given,))]
    if not any([isinstance(part, Tensor) for part in parts]):
        return (*parts, *[...] * (... not in parts)), []  # with "...", one element is a view too
    widths = [_axes_covered(part) for part in parts]
    if sum(widths) > x.ndim:
        raise IndexError(f"an index for {sum(widths)} axes is too long for a Tensor of shape {x.shape}")
    at, arrays, axis = list[Any](), list[Tensor](), 0
    for part, width in zip(parts, widths, strict=True):
        if not isinstance(part, Tensor):
            at.append(part)
        elif part.dtype != bool:
            at.append(ARRAY)
            arrays.append(checked_ids(part, bad_ids.Check("index", x.shape[axis], least=-x.shape[axis])))
        elif part.shape == x.shape[axis : axis + width]:
            at += [ARRAY] * width
            arrays += true_places(part)
        else:
            raise IndexError(f"a mask of shape {part.shape} does not fit shape {x.shape} from axis {axis} on")
        axis += x.ndim - sum(widths) if part is ... else width
    return tuple(at), arrays


def _as_part(part: Any, device: str) -> Any:
    if isinstance(part, slice):
        return slice(*[end if end is None else operator.index(end) for end in (part.start, part.stop, part.step)])
    if not (isinstance(part, Tensor | Sequence) or is_array(part)) or isinstance(part, str):
        return part
    array = part.to(device) if isinstance(part, Tensor) else Tensor(part, device=device)
    if array.size and array.dtype.kind not in "biu":
        raise IndexError(f"an index must be whole numbers or a mask; got dtype {array.dtype}")
    if not array.ndim:  # as in PyTorch, a lone number picks a view, so that `grid[i][0] = 5` writes to the grid
        return array.item()
    return array if array.dtype == bool else array.to("int64")


def _axes_covered(part: Any) -> int:
    if isinstance(part, Tensor):
        return part.ndim if part.dtype == bool else 1
    return int(part is not None and part is not ... and not isinstance(part, bool | np.bool_))


def true_places(mask: Tensor) -> tuple[Tensor, ...]:
    """For each axis, the indices at which the mask is True."""
    flags = glimpse(mask)
    return tuple(map(Tensor.wrap, array_module(flags).nonzero(flags)))


def checked_ids(ids: Tensor, check: bad_ids.Check) -> Tensor:
    """int64 values that are safe to use as addresses. A bad one raises an error: on a GPU, at the next read."""
    if ids.device == "cpu":
        values = glimpse(ids)
        if (bad := _out_of_range(values, check)).any():
            raise check.error(int(values[bad][0]))
        return ids
    note, number = bad_ids.note_for(device_module(ids.device), check)
    return Tensor.wrap(note_bad_ids(ids, note, number=number, check=check)) if ids.size else ids


def _out_of_range(ids: Array, check: bad_ids.Check) -> Array:
    bad = (ids < check.least) | (ids >= check.limit)
    return bad if check.ignore is None else bad & (ids != check.ignore)


@routine
def note_bad_ids(ids: Array, note: Array, *, number: int, check: bad_ids.Check) -> Array:
    """Check ids with no host read. One bad id goes into the note, and each bad one becomes 0, a safe address."""
    xp, bad = array_module(ids), _out_of_range(ids, check)
    note[1] = xp.where(bad.any(), ids.reshape(-1)[bad.argmax()], note[1])
    note[0] = xp.where(bad.any(), number, note[0])
    return (ids * ~bad).astype(np.int64, order="C")
