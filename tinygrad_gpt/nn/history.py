"""State in the cache for layers that look back: a token shift, a short convolution, a recurrence."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tinygrad_gpt.backend import Array, array_module
from tinygrad_gpt.backend.context import context, switched
from tinygrad_gpt.nn.cache import PADDING, KVCache
from tinygrad_gpt.nn.module import Module
from tinygrad_gpt.tensor import Tensor, concatenate, zeros
from tinygrad_gpt.tensor.operation import routine


class History(Module):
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
        current.waiting.add(self)
        return Tensor.wrap(_read(current.state(self, like), current.positions, self.length))

    def last(self, like: Tensor) -> Tensor | None:
        """The newest of those, (batch, ...). None in a pass that has no cache, which spares a scan its zeros."""
        return None if context().history is None else self.before(like)[:, -1]

    def keep(self, values: Tensor) -> None:
        """Store a value for each token of this pass."""
        if (current := context().history) is not None:
            _write(current.state(self, values), current.positions, self.length, values)
            current.waiting.discard(self)
            current.calls[self] += 1

    def extra_repr(self) -> str:
        return str(self.length)


# A state is (batch, length + capacity + 1, ...): zeros, a place for each position, and a last one that padding writes
# to. Since it goes by position, as keys do, a row can be cut short, and a pass can be repeated.


@routine
def _read(state: Array, positions: Array, length: int) -> Array:
    xp = array_module(state)
    return state[xp.arange(len(state))[:, None], xp.maximum(positions[:, :1], 0) + xp.arange(length)]


@routine
def _write(state: Array, positions: Array, length: int, values: Array) -> None:
    xp = array_module(state)
    state[xp.arange(len(state))[:, None], xp.where(positions == PADDING, -1, positions + length)] = values


class _Pass:
    def __init__(self, cache: KVCache) -> None:
        self.cache, self.positions = cache, cache.positions
        self.calls: Counter[History] = Counter()  # a layer that runs twice in a pass has two states
        self.waiting: set[History] = set()  # those that have read, and not yet stored

    def state(self, layer: History, like: Tensor) -> Array:
        shape = (layer.length + self.cache.capacity + 1, *like.shape[2:])
        state = self.cache.state((layer, self.calls[layer]), shape, like.dtype)
        if like.shape != (expected := (*self.positions.shape, *state.shape[2:])):
            raise ValueError(f"History keeps a value for each token: (batch, time, ...) = {expected}; got {like.shape}")
        return state


@contextmanager
def kept_in(cache: KVCache | None) -> Iterator[None]:
    """Within the block, every History uses this cache, whose pass has begun."""
    current = None if cache is None else _Pass(cache)
    with switched(history=current):
        yield
    if current and current.waiting:
        raise RuntimeError(
            "a layer called History.before() and then no keep(), so the next pass would start from zeros"
        )
