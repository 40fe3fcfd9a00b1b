"""Generated kernels for the library's own work on raw arrays: copies, sums of gradients, and the like."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array, Shape, device_module, device_of, owner, wide_dtype
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.backend.memory import address, view_at
from tinygrad_gpt.kernels.cpu.arena import FLOAT32, empty
from tinygrad_gpt.kernels.generator.program import Program, array_symbol, writer_for
from tinygrad_gpt.kernels.generator.symbols import FLOAT64, OutOfScope, as_symbol
from tinygrad_gpt.kernels.state import repeated

LARGE = 1 << 14  # with fewer elements, numpy does one op sooner than a kernel is launched
FEW_PARTS = 16


def new_array(device: str, shape: Shape, dtype: Any) -> Array:
    return empty(shape, dtype) if device == "cpu" else device_module(device).empty(shape, dtype)


def can_generate(device: str) -> bool:
    return not context().reference and writer_for(device) is not None


def is_plain(array: Array) -> bool:
    """Can a kernel address its elements?"""
    return array.size > 0 and array.dtype.isnative and (type(array) is not np.ndarray or array.flags.aligned)


def fill(out: Array, function: Callable[..., Any], *arrays: Array) -> Array:
    """`out[...] = function(*arrays)`, element by element. `out` may be one of the arrays."""
    device, program = device_of(out), None
    if out.size >= LARGE and out.dtype != FLOAT64 and all(map(is_plain, arrays)) and can_generate(device):
        program = _program(function, device, *[(x.shape, x.dtype, x.strides) for x in (out, *arrays)])
    if program:
        program((out, *arrays))
    else:
        repeated(lambda out, *arrays: out.__setitem__(..., function(*arrays)), out, *arrays)
    return out


@functools.lru_cache(1024)
def _program(function: Callable[..., Any], device: str, *layouts: Any) -> Program | None:
    try:
        target, *inputs = (array_symbol(position, *layout) for position, layout in enumerate(layouts))
        return Program(
            target.shape, [(target, as_symbol(function(*inputs), wide_dtype(target.dtype)))], writer_for(device)
        )
    except OutOfScope:
        return None


def same(x: Any) -> Any:
    return x


def like(array: Array, shape: Shape | None = None) -> Array:
    return new_array(device_of(array), array.shape if shape is None else shape, array.dtype)


def copy(array: Array) -> Array:
    return fill(like(array), same, array)


def contiguous(array: Array) -> Array:
    return array if array.flags.c_contiguous else copy(array)


def are_packed(q: Array, k: Array, v: Array) -> bool:
    """Are they (batch, heads, time, size), laid out as the thirds of one (batch, time, 3 * width)?"""
    if q.ndim != 4 or not (q.shape == k.shape == v.shape and q.strides == k.strides == v.strides):
        return False
    _, heads, time, size = q.shape
    token = 3 * heads * size * q.itemsize
    wanted = zip(q.shape, q.strides, (time * token, size * q.itemsize, token, q.itemsize), strict=True)
    return all([length == 1 or stride == step for length, stride, step in wanted])


def _zero() -> int:
    return 0


def zeros(beside: Array, shape: Shape) -> Array:
    return fill(like(beside, shape), _zero)


def reshaped(array: Array, *shape: int) -> Array:
    """A view where there can be one."""
    if type(array) is np.ndarray and not array.flags.c_contiguous:
        try:
            return array.reshape(shape, copy=False)
        except ValueError:
            array = copy(array)
    return array.reshape(shape)


def joined(parts: Sequence[Array], axis: int, may_be_view: bool = False) -> Array:
    """`concatenate`. Parts that already lie side by side need no copy."""
    first, edges = parts[0], [0, *itertools.accumulate([x.shape[axis] for x in parts])]
    shape = (*first.shape[:axis], edges[-1], *first.shape[axis + 1 :])
    are_alike = may_be_view and all([owner(x) is owner(first) and x.strides == first.strides for x in parts])
    if are_alike and [address(x) - address(first) for x in parts] == [at * first.strides[axis] for at in edges[:-1]]:
        return view_at(first, 0, shape, first.dtype, first.strides)
    out = like(first, shape)
    for span, part in zip(itertools.pairwise(edges), parts, strict=True):
        fill(out[(*[slice(None)] * axis, slice(*span))], same, part)
    return out


@functools.lru_cache(1024)
def parts_summer(device: str, count: int, pitch: int, shape: Shape, dtype: Any) -> Program:
    """A program of (out, parts), which adds up the rows of `parts` in a fixed order."""
    size = math.prod(shape)
    if count <= FEW_PARTS:
        first, *others = (array_symbol(1 + part, (size,), FLOAT32) for part in range(count))
        return Program((size,), [(array_symbol(0, (size,), dtype), sum(others, first))], writer_for(device))
    total = array_symbol(1, (size, count), FLOAT32, (4, 4 * pitch)).sum(-1, FLOAT64, keepdims=True)
    return Program((size, count), [(array_symbol(0, (size, 1), dtype), total)], writer_for(device))


def sum_parts(parts: Array, shape: Shape, dtype: Any) -> Array:
    """Each row of `parts` begins with one task's share of an array of this shape."""
    device, (count, pitch), size = device_of(parts), parts.shape, math.prod(shape)
    out = new_array(device, shape, dtype)
    if count <= FEW_PARTS:
        values = [out.reshape(size), *[parts[part, :size] for part in range(count)]]
    else:
        values = [out.reshape(size, 1), parts[:, :size].T]
    parts_summer(device, count, pitch, shape, dtype)(values)
    return out
