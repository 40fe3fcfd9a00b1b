"""State in the cache for layers that look back: a token shift, a short convolution, a recurrence."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tinygrad_gpt.backend import Array, DType, Shape, array_module
from tinygrad_gpt.backend.context import context, switched
from tinygrad_gpt.nn.cache import PADDING, SPARE, KVCache, slots_of
from tinygrad_gpt.nn.module import Module
from tinygrad_gpt.tensor import Tensor, concatenate, where, zeros
from tinygrad_gpt.tensor.operation import routine


class LooksBack(Module):
    """It finds the cache by itself, anywhere inside a model's `features`."""


class History(LooksBack):
    """Gives a layer the values of the `length` tokens before those of this pass.

    They are zeros at the start of a text, and so in every pass that has no cache. Tensors are (batch, time, ...).
    """

    def __init__(self, length: int = 1) -> None:
        if isinstance(length, bool) or not isinstance(length, int) or length < 1:
            raise ValueError(f"History takes the number of earlier tokens to give, 1 or more; got {length!r}")
        self.length = length

    def forward(self, x: Tensor) -> Tensor:
        """`x` with the earlier tokens in front: (batch, length + time, ...)."""
        earlier = self.before(x)
        self.keep(x)
        return concatenate([earlier, x], axis=1)

    def before(self, like: Tensor) -> Tensor:
        """What `keep` was given for the earlier tokens: (batch, length, ...). `like` has the shape of what it gets."""
        if like.ndim < 2:
            raise ValueError(f"History needs a Tensor of shape (batch, time, ...); got {like.shape}")
        if (current := context().history) is None:
            return zeros(len(like), self.length, *like.shape[2:], dtype=like.dtype, device=like.device)
        current.waiting[self] = like.dtype
        return Tensor.wrap(_read(self._ring(current, like, like.dtype), current.positions, self.length))

    def last(self, like: Tensor) -> Tensor | None:
        """The newest of those, (batch, ...). None in a pass that has no cache, which spares a scan its zeros."""
        return None if context().history is None else self.before(like)[:, -1]

    def keep(self, values: Tensor) -> None:
        """Store a value for each token of this pass."""
        if (current := context().history) is not None:
            _write(self._ring(current, values, current.waiting.pop(self, values.dtype)), current.positions, values)
            current.calls[self] += 1

    def _ring(self, current: "_Pass", like: Tensor, dtype: DType) -> Array:
        """(batch, slots + 2, ...). The last but one stays zero, and the last takes what is not to be kept."""
        if like.shape[:2] != (expected := current.positions.shape):
            raise ValueError(f"History keeps a value for each token: (batch, time) = {expected}; got {like.shape}")
        slots = min(self.length + SPARE, current.cache.capacity)
        return current.state(self, (slots + 2, *like.shape[2:]), dtype, slots, SPARE)


@routine
def _read(ring: Array, positions: Array, length: int) -> Array:
    xp = array_module(ring)
    earlier = positions[:, :1] + xp.arange(-length, 0)
    return ring[xp.arange(len(ring))[:, None], xp.where(earlier < 0, -2, earlier % (ring.shape[1] - 2))]


@routine
def _write(ring: Array, positions: Array, values: Array) -> None:
    ring[array_module(ring).arange(len(ring))[:, None], slots_of(positions, ring.shape[1] - 2)] = values


class RecurrentState(LooksBack):
    """Carries one state of any shape (batch, ...) from a pass to the next, as linear attention needs.

    The cache holds no earlier copy of it, so no token can be taken back.
    """

    def before(self, initial: Tensor) -> Tensor:
        """The state after the earlier tokens. It is `initial` at the start of a text, and in a pass with no cache."""
        if (current := context().history) is None:
            return initial
        current.waiting[self] = initial.dtype
        has_begun = (current.positions[:, 0] > 0).reshape(-1, *[1] * (initial.ndim - 1))
        return where(has_begun, Tensor.wrap(self._stored(current, initial)), initial)

    def keep(self, state: Tensor) -> None:
        """Store the state after the last token of this pass."""
        if (current := context().history) is not None:
            _replace(self._stored(current, state), current.positions, state)
            current.waiting.pop(self, None)
            current.calls[self] += 1

    def _stored(self, current: "_Pass", like: Tensor) -> Array:
        if like.shape[:1] != current.positions.shape[:1]:
            raise ValueError(
                f"a RecurrentState has a state for each of {len(current.positions)} rows; got {like.shape}"
            )
        return current.state(self, like.shape[1:], like.dtype, 0, 0)


@routine
def _replace(stored: Array, positions: Array, state: Array) -> None:
    is_real = (positions[:, 0] != PADDING).reshape(-1, *[1] * (state.ndim - 1))
    stored[...] = array_module(stored).where(is_real, state, stored)


class _Pass:
    def __init__(self, cache: KVCache) -> None:
        self.cache, self.positions = cache, cache.positions
        self.calls: Counter[LooksBack] = Counter()  # a layer that runs twice in a pass has two states
        self.waiting: dict[LooksBack, DType] = {}  # those that have read, and not yet stored

    def state(self, layer: LooksBack, shape: Shape, dtype: DType, slots: int, spare: int) -> Array:
        return self.cache.state((layer, self.calls[layer]), shape, dtype, slots, spare)


@contextmanager
def kept_in(cache: KVCache | None) -> Iterator[None]:
    """Within the block, every layer that looks back uses this cache, whose pass has begun."""
    current = None if cache is None else _Pass(cache)
    with switched(history=current):
        yield
    if current and current.waiting:
        kind = type(next(iter(current.waiting))).__name__
        raise RuntimeError(f"a layer called {kind}.before() and then no keep(), so the next pass would start afresh")
