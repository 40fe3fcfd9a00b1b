"""Writes: `x += y`, `x[index] = y`, `assign` and `.data`. One rule keeps them from spoiling a gradient:

Memory that a graph may yet read is never overwritten. The Tensor and its views move to a copy first.

A write that needs a gradient itself is an ordinary op, whose result the Tensor takes over.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array, device_of, is_array, is_float, owner
from tinygrad_gpt.backend.bad_ids import Check
from tinygrad_gpt.backend.context import context, no_grad
from tinygrad_gpt.backend.memory import address, borrow, is_lent, is_same_memory, lend, moved, twin
from tinygrad_gpt.tensor.operands import is_exposed
from tinygrad_gpt.tensor.operation import routine
from tinygrad_gpt.tensor.ops.arithmetic import where
from tinygrad_gpt.tensor.ops.constructors import arange, zeros
from tinygrad_gpt.tensor.ops.indexing import At, as_index, checked_ids, put, whole
from tinygrad_gpt.tensor.pending import Pending, computed, finish_nodes
from tinygrad_gpt.tensor.tensor import Node, Operand, Tensor, Version, holds_tensors, like, now


def in_place(operation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """From `add` to `+=`."""

    def write(x: Tensor, *others: Any, **options: Any) -> Tensor:
        new = operation(x, *others, **options)
        if new.shape != x.shape:
            raise ValueError(f"a result of shape {new.shape} does not fit into shape {x.shape}; write `x = x + y`")
        if is_float(new.dtype) > is_float(x.dtype) or (x.dtype == bool != new.dtype):
            raise TypeError(f"a result of {new.dtype} does not fit into a Tensor of {x.dtype}; write `x = x + y`")
        new = new.to(x.dtype)
        if new.node or (isinstance(x._data, Pending) and not x.node and _is_alone(x)):
            _take_over(x, new)
        else:
            overwrite(x, new)
        return x

    return write


def setitem(x: Tensor, index: Any, given: Operand) -> None:
    is_tensor = isinstance(given, Tensor) or holds_tensors(given)
    values = (given if isinstance(given, Tensor) else Tensor(given, dtype=x.dtype, device=x.device)).to(x.dtype)
    if is_tensor and values.device != x.device:
        values = values.to(x.device)
    while values.ndim and len(values) == 1:  # numpy lets it have more axes than its place
        values = values[0]
    at, arrays = as_index(x, index)
    if not (context().grad_enabled and (x.node or values.node)):
        overwrite(x, values, *arrays, at=at)
        return
    if values.node and arrays:
        checked_ids(_repeats(x, at, arrays), _NoRepeats("repeats", 1))  # as for a bad id, a GPU is not waited for
    _take_over(x, put(x, values, *arrays, at=at))


def assign(x: Tensor, values: Operand) -> None:
    """Overwrite the values, outside the graph. Graphs that used the old ones then refuse backward()."""
    overwrite(x, like(x, values, "new values"))
    x.version.replaced = now()


def overwrite(x: Tensor, values: Tensor, *arrays: Tensor, at: At = (...,)) -> None:
    """Write to the memory, and leave the node as it is."""
    with no_grad():
        values = values.copy() if values.version is x.version else values  # they may overlap
    _leave_to_the_graph(x)
    store(x, values, *arrays, at=at)
    x.version.changed = now()


@routine
def store(x: Array, values: Array, *arrays: Array, at: At) -> None:
    if any(size > 1 and not stride for size, stride in zip(x.shape, x.strides, strict=True)) and x.size:
        raise ValueError("a broadcast Tensor has one place in memory for many elements; write to a copy() of it")
    x[whole(at, arrays)] = values


def get_data(x: Tensor) -> Array:
    """The raw array, to read or to write. Setting it, as `weight.data -= step` does, counts as `assign` does."""
    if x.node and (tape := context().tape) and tape.forbids_reading:
        raise TypeError("it takes a Tensor's values out of the graph, as np.asarray and compiled code do")
    _leave_to_the_graph(x)
    x._data, x.version.lent = computed(x._data, to_write=True), now()
    return lend(x._data)


def set_data(x: Tensor, new: Any) -> None:
    if x.version.is_gradient:  # `.grad` is made anew each time, so the leaf's own array must get the values
        return assign(x, new)
    if not is_array(new):  # arithmetic on a 0-d array gives a scalar
        new = get_data(new if isinstance(new, Tensor) else Tensor(new, dtype=x.dtype, device=x.device))
    old = computed(x._data, to_write=True)
    x.version.changed = x.version.replaced = now()
    if device_of(new) != device_of(old) or not is_same_memory(new, old):
        rebind(x, new[...] if is_lent(new) else borrow(new))  # another Tensor's `.data` is lent while this lives
    return None


def rebind(x: Tensor, array: Array) -> None:
    """Put the Tensor on other memory. Its views stay where they are."""
    if x.node and not is_float(array.dtype):
        raise TypeError(f"a Tensor that requires a gradient must stay a float; got data of dtype {array.dtype}")
    before, version = (x.shape, x.dtype, x.device), Version()
    x.version.replaced = version.changed = now()
    x._data, x.version = array, version
    if x.node and (x.shape, x.dtype, x.device) != before:
        hooks, x.node = x.node.hooks, Node(array)
        x.node.hooks = hooks


def _relatives(x: Tensor) -> list[tuple[Tensor, int]]:
    """Every Tensor on its memory, itself included. Those that share a graph have the same number."""
    views = [(reference(), group) for reference, group in (x.version.views or {}).values()]
    found = [(view, group) for view, group in views if view is not None and view.version is x.version]
    return found if any(view is x for view, _ in found) else [*found, (x, 0)]


def _is_alone(x: Tensor) -> bool:
    return len(_relatives(x)) == 1 and not is_exposed(x)


def _settled(x: Tensor) -> list[tuple[Tensor, int]]:
    """Its relatives, with arrays, so that their places in memory are known."""
    for view, _ in (relatives := _relatives(x)):
        view._data = computed(view._data)
    return [(view, group) for view, group in relatives if owner(view._data) is owner(x._data)]


def _leave_to_the_graph(x: Tensor) -> None:
    finish_nodes()
    if x.version.readers and not is_exposed(x):  # a graph keeps copies of what is exposed
        relatives, old = _settled(x), computed(owner(x._data))
        new = twin(old)
        for view, _ in relatives:
            view._data = moved(view._data, old, new)
        x.version.readers, x.version.moved = 0, now()


def _take_over(x: Tensor, new: Tensor) -> None:
    own = next(group for view, group in _relatives(x) if view is x)
    if any(view.node and not view.node.op for view, group in _relatives(x) if group == own):
        raise RuntimeError(
            "this would write to a leaf that needs a gradient, such as a weight. To change it, write under no_grad(); "
            "for a new Tensor, write `x = x + y` or start from x.copy()"
        )
    if x.node and new.node:
        new.node.retained, x.node.retained = x.node.retained, None
    if _is_alone(x):
        x._data, x.node, x.version = new._data, new.node, new.version
        x.version.changed = now()
        return
    others = [view for view, group in _settled(x) if group == own and view is not x]
    nodes = [_after_write(view, x, new).node for view in others]
    overwrite(x, new)
    for view, node in zip([x, *others], [new.node, *nodes], strict=True):
        view.node = node


def _after_write(view: Tensor, x: Tensor, new: Tensor) -> Tensor:
    """What another view of the memory becomes once `x` holds `new`: the same op, as seen from there."""
    memory = owner(x._data)

    def places(array: Array) -> Array:
        grids = np.indices(array.shape, sparse=True)
        start = np.full(array.shape, address(array) - address(memory))
        return sum((grid * stride for grid, stride in zip(grids, array.strides, strict=True)), start) // x.itemsize

    written, seen = places(x._data), places(view._data)
    source = np.full(max(written.max(initial=0), seen.max(initial=0)) + 1, -1)
    source[written] = np.arange(written.size).reshape(written.shape)
    return where(np.asarray(source[seen] >= 0), new.reshape(-1)[np.asarray(source[seen])], view) if x.size else view


class _NoRepeats(Check):
    def error(self, bad_id: int) -> Exception:
        return ValueError("the index names a place twice, so a value is lost; use scatter() or scatter_add()")


def _repeats(x: Tensor, at: At, arrays: list[Tensor]) -> Tensor:
    count = math.prod(x.shape)
    picked = arange(count, device=x.device).reshape(x.shape)[whole(at, arrays)]
    marks = zeros(count, dtype=bool, device=x.device)
    marks[picked] = True
    return picked.size - marks.sum()
