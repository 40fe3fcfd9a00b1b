"""The KV cache: the keys and values of earlier tokens, so that a new token costs one step and not a whole pass."""

import copy
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tinygrad_gpt.backend import Array, DType, Shape, array_module, as_dtype, device_module, device_of
from tinygrad_gpt.tensor import Rule, Tensor, where
from tinygrad_gpt.tensor.operation import waiting
from tinygrad_gpt.tensor.pending import computed

PADDING = -1  # the position of a token that is not there


def positions_of(real: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Number each row's real tokens from 0. Padding may be anywhere."""
    return np.where(real, real.cumsum(axis=1) - 1, PADDING)


def positions_in(documents: NDArray[np.integer], real: NDArray[np.bool_] | None) -> NDArray[np.int64]:
    """Number each document's real tokens from 0."""
    order = documents.argsort(axis=1, kind="stable")
    ids = np.take_along_axis(documents, order, 1)
    counted = np.ones(ids.shape, bool) if real is None else np.take_along_axis(real, order, 1)
    before = counted.cumsum(axis=1) - counted
    is_first = np.concatenate([np.ones_like(counted[:, :1]), ids[:, 1:] != ids[:, :-1]], axis=1)
    positions = np.empty(ids.shape, np.int64)
    np.put_along_axis(positions, order, before - np.maximum.accumulate(before * is_first, axis=1), 1)
    return positions


class LayerCache(NamedTuple):
    """One layer's part of the cache, during one forward pass."""

    keys: Array  # (batch, heads, capacity, head size)
    values: Array
    positions: Tensor  # (batch, time): where this pass's tokens go
    end: int  # no row has tokens past this

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store (batch, heads, time, head size) of each. Gives all so far."""
        batch, heads, _, size = self.keys.shape
        expected = (batch, heads, self.positions.shape[1], size)
        if (keys.shape, values.shape, keys.dtype) != (expected, expected, self.keys.dtype):
            raise ValueError(
                f"the cache expects {self.keys.dtype} keys and values of shape {expected}; got {keys.dtype} of "
                f"{keys.shape} and {values.shape}. Make it with this model's new_cache()"
            )
        stored = Tensor.wrap(self.keys[:, :, : self.end]), Tensor.wrap(self.values[:, :, : self.end])
        return store(keys, stored[0], self.positions), store(values, stored[1], self.positions)


@waiting
def store(new: Array, stored: Array, positions: Array) -> Rule:
    """Write `new` into `stored`. Gradients reach this pass's tokens; those of earlier passes are constants."""
    xp, shape = array_module(new), new.shape
    rows, times = xp.nonzero(positions != PADDING)
    slots = positions[rows, times]
    stored[rows, :, slots] = new[rows, :, times]

    def backward(grad: Array) -> Array:
        result = xp.zeros(shape, grad.dtype)
        result[rows, :, times] = grad[rows, :, slots]
        return result

    return stored.copy(), backward, None, None


@store.on_tensors
def _(new: Tensor, stored: Tensor, positions: Tensor) -> Rule:
    """Only the gradient is used, since the cache must not be written again."""
    slots = positions[:, None, :, None]
    return stored, lambda grad: where(slots != PADDING, grad.gather(2, slots.clip(0).broadcast_to(new.shape)), 0), None


class KVCache:
    """Allocated once, and owned by the caller. Each row has its own length."""

    def __init__(
        self,
        num_layers: int,
        batch_size: int,
        num_heads: int,
        capacity: int,
        head_dim: int,
        *,
        dtype: DType = "float32",
        device: str = "cpu",
    ) -> None:
        shape = (num_layers, batch_size, num_heads, capacity, head_dim)
        if min(shape if num_layers else (batch_size, capacity)) < 1:  # a model may have no attention at all
            raise ValueError(f"a cache needs (layers, batch_size, heads, capacity, head_dim) above 0; got {shape}")
        self.keys, self.values = (device_module(device).zeros(shape, as_dtype(dtype)) for _ in range(2))
        self.lengths = np.zeros(batch_size, np.int64)
        self.capacity = capacity
        self.missed_by: set[str] = set()  # the kinds of attention layer that ran in one of its passes without it
        self._states: dict[tuple[Hashable, int], Array] = {}  # of `History` layers, shared with every view
        self._batch_size, self._first_row = batch_size, 0
        self._pass: tuple[Tensor, int] | None = None
        self._pinned: Tensor | None = None

    def advance(self, time: int, mask: NDArray[np.bool_] | None = None) -> Array:
        """Begin a forward pass of `time` tokens a row, real where `mask` is True. Gives their positions."""
        if self._pinned is not None:
            self._pass = self._pinned, self.capacity
            return self._pinned
        if mask is None:
            positions, lengths = self.lengths[:, None] + np.arange(time), self.lengths + time
        else:
            positions = np.where(mask, self.lengths[:, None] + positions_of(mask), PADDING)
            lengths = self.lengths + mask.sum(axis=1)
        if (end := int(lengths.max())) > self.capacity:
            raise ValueError(
                f"the cache holds {self.capacity} tokens a row, and this pass would make it {end}; "
                "reset() it and feed a shorter window, as generate() does"
            )
        self.lengths[:] = lengths
        self._pass = Tensor(positions, device=device_of(self.keys)), max(end, 1)
        return positions

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """A pass that fails has filled only some layers, so its tokens must not count."""
        before = self.lengths.copy()
        try:
            yield
        except BaseException:
            self.lengths[:] = before
            raise

    def _this_pass(self) -> tuple[Tensor, int]:
        if self._pass is None:
            raise RuntimeError("call cache.advance(time) at the start of each forward pass")
        return self._pass

    @property
    def positions(self) -> Tensor:
        """(batch, time): where this pass's tokens go."""
        return self._this_pass()[0]

    def __getitem__(self, layer: int) -> LayerCache:
        positions, end = self._this_pass()
        return LayerCache(self.keys[layer], self.values[layer], positions, end)

    def state(self, owner: tuple[Hashable, int], shape: Shape, dtype: DType) -> Array:
        """An array of this shape for each row, which starts as zeros. `owner` is a layer, and which call of it."""
        if owner not in self._states:
            if int(self.positions[:, 0].max()) > 0:
                raise ValueError("a History did not see the tokens that this cache holds; start from a new cache")
            self._states[owner] = array_module(self.keys).zeros((self._batch_size, *shape), dtype)
        return self._states[owner][self._first_row : self._first_row + len(self.lengths)]

    def has_state(self, layer: Hashable) -> bool:
        return (layer, 0) in self._states

    def can_take_back(self, count: int) -> bool:
        """Can the last `count` tokens of a pass be removed again, exactly?"""
        return True

    def take_back(self, counts: ArrayLike) -> None:
        """Remove this many tokens from the end of each row."""
        lengths = self.lengths - np.asarray(counts)
        if (lengths < 0).any() or (lengths > self.lengths).any():
            raise ValueError(f"cannot take {counts} tokens back from rows of {self.lengths.tolist()}")
        self.lengths[:] = lengths

    def reset(self) -> None:
        self.lengths.fill(0)

    def row(self, index: int) -> Self:
        """A cache of one row that shares this one's memory."""
        view, rows = copy.copy(self), slice(index, index + 1)
        view.keys, view.values, view.lengths = self.keys[:, rows], self.values[:, rows], self.lengths[rows]
        view._first_row += index
        return view

    def at(self, positions: Tensor) -> Self:
        """A view whose every pass is at these (batch, 1) positions, which the caller keeps on the device."""
        view = copy.copy(self)
        view._pinned = positions
        return view

    def copy_row(self, source: int, target: int) -> None:
        length = self.lengths[target] = self.lengths[source]
        for stored in (self.keys, self.values):
            computed(stored, to_write=True)[:, target, :, :length] = stored[:, source, :, :length]
        for state in self._states.values():
            computed(state, to_write=True)[self._first_row + target] = state[self._first_row + source]

    def __repr__(self) -> str:
        return f"KVCache(layers={len(self.keys)}, capacity={self.capacity}, lengths={self.lengths.tolist()})"
