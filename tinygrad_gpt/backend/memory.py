"""Where an array lies in memory, and whether anyone outside the library can write there."""

import sys
import weakref
from types import SimpleNamespace

import numpy as np

from tinygrad_gpt.backend.arrays import Array, Shape, array_module, bases, owner

# The views that were handed out: by the id of their memory's owner, and then by that of the array that they stand for.
loans: dict[int, dict[int, "weakref.ref[Array]"]] = {}
BORROWED = 0  # in the place of such an id: the memory came from outside


def address(array: Array) -> int:
    return int(array.__array_interface__["data"][0] if isinstance(array, np.ndarray) else array.data.ptr)


def view_at(array: Array, offset: int, shape: Shape, dtype: np.dtype[np.generic], strides: Shape) -> Array:
    """Another array on the same memory, which begins `offset` bytes after this one. Its own views keep it alive."""
    if not isinstance(array, np.ndarray):
        view = array_module(array).ndarray(shape, dtype, array.data + offset, strides)
        bases[id(view)] = array
        weakref.finalize(view, bases.pop, id(view))
        return view
    place = address(array) + offset, not array.flags.writeable
    layout = {"version": 3, "data": place, "shape": shape, "strides": strides, "typestr": dtype.str}
    view = np.asarray(SimpleNamespace(base=array, __array_interface__=layout))
    return view if view.dtype == dtype else view.view(dtype)  # the interface has no name for bfloat16


def moved(view: Array, old: Array, new: Array) -> Array:
    """What is to `new` as `view` is to `old`. Those two have the same strides."""
    return new if view is old else view_at(new, address(view) - address(old), view.shape, view.dtype, view.strides)


def twin(array: Array) -> Array:
    """A copy with the same strides, of an array that owns its memory."""
    return array.astype(array.dtype)


def is_same_memory(a: Array, b: Array) -> bool:
    return a is b or ((a.shape, a.dtype, a.strides) == (b.shape, b.dtype, b.strides) and address(a) == address(b))


def lend(array: Array) -> Array:
    """A view to hand out. The memory counts as lent until that view, and every view of it, has gone."""
    views = loans.setdefault(id(owner(array)), {})

    def give_back(_: object) -> None:
        views.pop(id(array), None)
        if not views:
            loans.pop(id(owner(array)), None)

    if (known := views.get(id(array))) is None or (view := known()) is None:
        view = view_at(array, 0, array.shape, array.dtype, array.strides)
        view = view.base if isinstance(view.base, np.ndarray) else view
        views[id(array)] = weakref.ref(view, give_back)
    return view if view.dtype == array.dtype else view.view(array.dtype)


def borrow(array: Array) -> Array:
    """A view of somebody else's array. The memory counts as lent until that view is all that refers to it."""
    memory = id(owner(array))
    loans.setdefault(memory, {})[BORROWED] = weakref.ref(owner(array), lambda _: loans.pop(memory, None))
    return array[...]


def _has_own_memory(array: Array) -> bool:
    """CuPy gives no base to an array on another library's memory, but only its own is from a pool."""
    return array.base is None and (isinstance(array, np.ndarray) or hasattr(array.data.mem, "pool"))


def is_lent(array: Array) -> bool:
    if (views := loans.get(memory := id(owner(array)))) is None:
        return False
    if BORROWED in views and _has_own_memory(owner(array)) and sys.getrefcount(owner(array)) <= 2:
        del views[BORROWED]  # those two are the view and the argument
    if not views:
        loans.pop(memory, None)
    return bool(views)
