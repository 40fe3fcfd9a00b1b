"""The window primitive, on which convolution and pooling are built: what a sliding window sees at each place."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_gpt.backend import Array, array_module, wide_dtype
from tinygrad_gpt.tensor import Rule, Tensor, op

Sizes = int | Sequence[int]  # one for all the spatial axes, or one for each


class Window(NamedTuple):
    """How a window slides. Each field has a number for each spatial axis. A **tap** is one element of the window."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]  # from one tap to the next
    before: tuple[int, ...]  # padding
    after: tuple[int, ...]

    @classmethod
    def of(cls, rank: int, size: Sizes, stride: Sizes, padding: Sizes | str, dilation: Sizes) -> "Window":
        size, stride = for_each_axis(size, rank, "kernel_size"), for_each_axis(stride, rank, "stride")
        window = cls(size, stride, for_each_axis(dilation, rank, "dilation"), (0,) * rank, (0,) * rank)
        if not isinstance(padding, str):
            padding = for_each_axis(padding, rank, "padding", least=0)
            return window._replace(before=padding, after=padding)
        if padding not in ("valid", "same", "causal"):
            raise ValueError(f"padding must be numbers, 'valid', 'same' or 'causal'; got {padding!r}")
        if padding == "same" and max(stride) > 1:
            raise ValueError(f"padding='same' needs a stride of 1, not {stride}; give the padding as numbers")
        total = [0 if padding == "valid" else span - 1 for span in window.spans]
        after = tuple(0 if padding == "causal" else (amount + 1) // 2 for amount in total)
        return window._replace(before=tuple(x - y for x, y in zip(total, after, strict=True)), after=after)

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation, strict=True))

    def padded(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(sum, zip(shape, self.before, self.after, strict=True)))

    def places(self, shape: Sequence[int]) -> tuple[int, ...]:
        """At how many places it stands along each axis of an input of this spatial shape."""
        room = [length - span for length, span in zip(self.padded(shape), self.spans, strict=True)]
        if min(room) < 0:
            raise ValueError(f"a window that spans {self.spans} does not fit in {self.padded(shape)}; add padding")
        return tuple(free // step + 1 for free, step in zip(room, self.stride, strict=True))

    def taps(self, shape: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        """For each tap, the index of all the elements of the padded input that it passes over."""
        along = zip(self.spans, self.dilation, self.stride, self.places(shape), strict=True)
        slices = [
            [slice(first, first + (count - 1) * step + 1, step) for first in range(0, span, gap)]
            for span, gap, step, count in along
        ]
        return itertools.product([...], *slices)

    def inside(self, shape: Sequence[int]) -> tuple[Any, ...]:
        """The index of the input within the padded input."""
        return ..., *(slice(first, first + length) for first, length in zip(self.before, shape, strict=True))


def for_each_axis(value: Sizes, rank: int, name: str, least: int = 1) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, rank) or not all(isinstance(x, int | np.integer) and x >= least for x in values):
        each = f", or {rank} of them" if rank > 1 else ""
        raise ValueError(f"{name} must be a whole number of {least} or more{each}; got {value!r}")
    return tuple(map(int, values)) * (rank // len(values))


@op
def windows(x: Array, *, window: Window, padding: float = 0.0) -> Rule:
    """(batch, channels, *shape) -> (batch, channels, taps, *places). Outside the input a tap sees `padding`."""
    shape = x.shape[2:]
    return _cut(x, window, padding), lambda grad: _add_up(grad, window, shape)


@op
def overlap_add(parts: Array, *, window: Window, shape: tuple[int, ...]) -> Rule:
    """The adjoint of `windows`: each element goes back to where it came from, and those that meet are added."""
    return _add_up(parts, window, shape), lambda grad: _cut(grad, window, 0.0)


def _cut(x: Array, window: Window, padding: float) -> Array:
    if isinstance(x, Tensor):  # under `grad`
        return windows(x, window=window, padding=padding)
    xp, leading, shape = array_module(x), x.shape[:2], x.shape[2:]
    parts = xp.empty((*leading, math.prod(window.size), *window.places(shape)), x.dtype)
    padded = xp.full((*leading, *window.padded(shape)), padding, x.dtype)
    padded[window.inside(shape)] = x
    for tap, seen in enumerate(window.taps(shape)):
        parts[:, :, tap] = padded[seen]
    return parts


def _add_up(parts: Array, window: Window, shape: tuple[int, ...]) -> Array:
    if isinstance(parts, Tensor):
        return overlap_add(parts, window=window, shape=shape)
    padded = array_module(parts).zeros((*parts.shape[:2], *window.padded(shape)), wide_dtype(parts.dtype))
    for tap, seen in enumerate(window.taps(shape)):
        padded[seen] += parts[:, :, tap]
    return padded[window.inside(shape)].astype(parts.dtype)
