"""The KV cache: what layers keep of earlier tokens, so that a new token costs one step and not a whole pass.

The token at position p lies in slot `p % slots`. A layer that sees only its last few tokens has only a few slots, which
thus form a ring: a new token overwrites the oldest.
"""

import copy
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tinygrad_gpt.backend import Array, DType, Shape, array_module, as_dtype, device_module, device_of
from tinygrad_gpt.tensor import Rule, Tensor, arange, concatenate, where
from tinygrad_gpt.tensor.operation import routine, waiting
from tinygrad_gpt.tensor.pending import computed

PADDING = -1  # the position of a token that is not there
SPARE = 16  # slots of a ring beyond those that its layer looks at, so that as many tokens can be taken back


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


def slots_of(positions: Array, slots: int) -> Array:
    """Where each token of a pass is stored. PADDING for one that the same pass would overwrite."""
    is_kept = (positions != PADDING) & (positions > positions.max(axis=1, keepdims=True) - slots)
    return array_module(positions).where(is_kept, positions % slots, PADDING)


@routine
def write(new: Array, stored: Array, positions: Array) -> None:
    """From (batch, heads, time, size) into (batch, heads, slots, size)."""
    rows, times = array_module(new).nonzero((slots := slots_of(positions, stored.shape[2])) != PADDING)
    stored[rows, :, slots[rows, times]] = new[rows, :, times]


write.waits = True


@waiting
def store(new: Array, stored: Array, positions: Array) -> Rule:
    """Write `new` into `stored`. Gradients reach this pass's tokens; those of earlier passes are constants."""
    write.definition(new, stored, positions)
    xp, slots = array_module(new), slots_of(positions, stored.shape[2])[:, None, :, None]
    return stored.copy(), lambda grad: xp.where(slots != PADDING, xp.take_along_axis(grad, slots, 2), 0), None, None


@store.on_tensors
def _(new: Tensor, stored: Tensor, positions: Tensor) -> Rule:
    """Only the gradient is used, since the cache must not be written again."""
    at = positions[:, None, :, None]
    slots = (at % stored.shape[2]).broadcast_to(new.shape)
    return stored, lambda grad: where(at != PADDING, grad.gather(2, slots), 0), None


class Slots(NamedTuple):
    """A layer's keys and values as attention takes them, during one forward pass."""

    keys: Array  # (batch, heads, slots, head size), or None if the layer has stored its tokens itself
    values: Array
    positions: Tensor  # (batch, time): where this pass's tokens go
    end: int  # no row has tokens past this

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store this pass's tokens. Gives what each slot then holds."""
        if self.keys is None:
            return keys, values
        stored = Tensor.wrap(self.keys[:, :, : self.end]), Tensor.wrap(self.values[:, :, : self.end])
        return store(keys, stored[0], self.positions), store(values, stored[1], self.positions)

    @property
    def wraps(self) -> bool:
        return self.keys is not None and self.end > self.keys.shape[2]

    def unrolled(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `extend`, for a pass that is too long for a ring. Gives the window before it, the pass, and positions."""
        at, (batch, _, slots, _) = self.positions, self.keys.shape
        start = at.max(axis=1, keepdims=True) + 1 - (at != PADDING).sum(axis=1, keepdims=True)
        earlier, joined = start + arange(SPARE - slots, 0, device=at.device), []
        for new, ring in ((keys, self.keys), (values, self.values)):
            window = Tensor.wrap(ring)[arange(batch, device=at.device)[:, None], :, earlier % slots]
            joined.append(concatenate([window.swapaxes(1, 2), new], axis=2))
            write(new, ring, at)
        return joined[0], joined[1], concatenate([earlier.maximum(PADDING), at], axis=1)


class LayerCache:
    """`cache[layer]`: one layer's part of the cache, during one forward pass."""

    def __init__(self, cache: "KVCache", layer: int, positions: Tensor, end: int) -> None:
        self.whole, self.layer, self.positions, self.end = cache, layer, positions, end
        self.keys, self.values = (x[layer] if len(x) else x for x in (cache.keys, cache.values))
        self.extended = 0  # how many Tensors the layer has stored itself

    def extend(self, *new: Tensor) -> tuple[Tensor, ...]:
        """Store Tensors of any shapes (batch, ..., time, size). Gives each with the earlier tokens in front."""
        heads = [x.reshape(len(x), -1, *x.shape[-2:]) for x in new]
        stored = [Tensor.wrap(array[:, :, : self.end]) for array in self._arrays_for(heads, None)]
        self.extended += len(new)
        whole = (store(x, earlier, self.positions) for x, earlier in zip(heads, stored, strict=True))
        return tuple(y.reshape(*x.shape[:-2], *y.shape[2:]) for x, y in zip(new, whole, strict=True))

    def slots(self, keys: Tensor, values: Tensor, window: int | None = None) -> Slots:
        if self.extended and keys.shape[-2] != self.end:
            raise ValueError(f"after cache.extend(), attention needs keys of all {self.end} tokens; got {keys.shape}")
        arrays = (None, None) if self.extended else self._arrays_for([keys, values], window)
        return Slots(arrays[0], arrays[1], self.positions, self.end)

    def _arrays_for(self, new: list[Tensor], window: int | None) -> list[Array]:
        """Those that the cache was made with, if they fit, and else the layer's own."""
        batch, time = self.positions.shape
        if wrong := [x.shape for x in new if x.ndim != 4 or x.shape[::2] != (batch, time)]:
            raise ValueError(f"the cache takes (batch, heads, time, size) = ({batch}, *, {time}, *); got {wrong[0]}")
        usual = (self.keys.shape[1::2], self.keys.dtype)
        if not self.extended and [(x.shape[1::2], x.dtype) for x in new] == [usual, usual] and self.keys.ndim == 4:
            return [self.keys, self.values]
        slots = min(self.whole.capacity, window + SPARE) if window else self.whole.capacity
        return [
            self.whole.state((self.layer, index), (x.shape[1], slots, x.shape[3]), x.dtype, slots)
            for index, x in enumerate(new, self.extended)
        ]


class KVCache:
    """Owned by the caller. Each row has its own length.

    `keys` and `values` have room for layers of the given sizes, which may be 0. A layer that they do not fit gets
    arrays of its own in its first pass.
    """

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
        if min(shape) < 0 or min(batch_size, capacity) < 1:
            raise ValueError(f"a cache needs a batch_size and a capacity above 0, and no negative size; got {shape}")
        self.keys, self.values = (device_module(device).zeros(shape, as_dtype(dtype)) for _ in range(2))
        self.lengths = np.zeros(batch_size, np.int64)
        self.capacity = capacity
        self.missed_by: set[str] = set()  # the kinds of attention layer that ran in one of its passes without it
        # These are shared with every view.
        self.rings: set[tuple[int, int]] = set()  # each kind's slots, and how many of them are spare
        self._states: dict[tuple[Hashable, int], Array] = {}
        self._written = np.zeros(batch_size, np.int64)  # the most tokens that each row has held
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
        if self.rings and not self.can_cut_to(self.lengths):
            raise ValueError("a pass that failed or was cut off has overwritten earlier tokens; reset() the cache")
        self._written[:] = np.maximum(self._written * (self.lengths > 0), lengths)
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

    @property
    def nbytes(self) -> int:
        return int(sum(array.nbytes for array in (self.keys, self.values, *self._states.values())))

    def __getitem__(self, layer: int) -> LayerCache:
        return LayerCache(self, layer, *self._this_pass())

    def state(self, owner: tuple[Hashable, int], shape: Shape, dtype: DType, slots: int, spare: int = SPARE) -> Array:
        """An array of this shape for each row, which holds `slots` tokens. `owner` is a layer, and which of its own."""
        if owner not in self._states:
            if int(self.positions[:, 0].max()) > 0:
                raise ValueError("a layer did not see the tokens that this cache holds; start from a new cache")
            self._states[owner] = array_module(self.keys).zeros((self._batch_size, *shape), dtype)
            self.rings.update([(slots, spare)] if slots < self.capacity else [])
        if ((state := self._states[owner]).shape[1:], state.dtype) != (shape, dtype):
            raise ValueError(
                f"a layer has kept {state.dtype} of {state.shape[1:]} for each row, and now brings {dtype} of {shape}; "
                "give it the same each time, and start from a new cache when its sizes or its window change"
            )
        return state[self._first_row : self._first_row + len(self.lengths)]

    def has_state(self, layer: Hashable) -> bool:
        return (layer, 0) in self._states

    def can_take_back(self, count: int) -> bool:
        """Can the last `count` tokens of a pass be removed again, exactly?"""
        return all(count <= spare for _, spare in self.rings)

    def can_cut_to(self, lengths: NDArray[np.int64]) -> bool:
        """Does it still hold all that rows of these lengths would look back at?"""
        written = np.maximum(self._written, self.lengths) * (lengths > 0)
        return all(((written <= slots) | (written - lengths <= spare)).all() for slots, spare in self.rings)

    def take_back(self, counts: ArrayLike) -> None:
        """Remove this many tokens from the end of each row."""
        lengths = self.lengths - np.asarray(counts)
        if (lengths < 0).any() or (lengths > self.lengths).any():
            raise ValueError(f"cannot take {counts!r} tokens back from rows of {self.lengths.tolist()}")
        if not self.can_cut_to(lengths):
            raise ValueError(f"cannot take {counts!r} tokens back, as they have overwritten others; reset() the cache")
        self._written[:], self.lengths[:] = np.maximum(self._written, self.lengths), lengths

    def reset(self) -> None:
        self.lengths.fill(0)

    def row(self, index: int) -> Self:
        """A cache of one row that shares this one's memory."""
        view, rows = copy.copy(self), slice(index, index + 1)
        view.keys, view.values, view.lengths = self.keys[:, rows], self.values[:, rows], self.lengths[rows]
        view._written, view._first_row = self._written[rows], self._first_row + index
        return view

    def at(self, positions: Tensor) -> Self:
        """A view whose every pass is at these (batch, 1) positions, which the caller keeps on the device."""
        view = copy.copy(self)
        view._pinned = positions
        return view

    def copy_row(self, source: int, target: int) -> None:
        length = self.lengths[target] = self.lengths[source]
        self._written[target] = self._written[source]
        for stored in (self.keys, self.values):
            computed(stored, to_write=True)[:, target, :, :length] = stored[:, source, :, :length]
        for state in self._states.values():
            computed(state, to_write=True)[self._first_row + target] = state[self._first_row + source]

    def __repr__(self) -> str:
        return f"KVCache(layers={len(self.keys)}, capacity={self.capacity}, lengths={self.lengths.tolist()})"
