"""Attention over the KV cache: store the new keys and values, then read the cache where it lies."""

from typing import Annotated, Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from tinygrad_gpt.backend import Array
from tinygrad_gpt.kernels.cpu.arena import empty
from tinygrad_gpt.kernels.cpu.ops import attention_tiles
from tinygrad_gpt.kernels.cpu.ops.attention import (
    NO_DROPOUT,
    NO_HEADS,
    NO_MASK,
    NOT_RELATIVE,
    bias_and_window,
    places,
    run_tiles,
)
from tinygrad_gpt.kernels.cpu.ops.attention_tiles import Limits
from tinygrad_gpt.kernels.cpu.runtime.arrays import all_floats
from tinygrad_gpt.kernels.cpu.runtime.compiler import (
    Heads,
    HeadsOut,
    Matrix,
    MatrixOut,
    Task,
    Vector,
    VectorOut,
    Workspace,
    helper,
    parallel,
    share,
)
from tinygrad_gpt.kernels.cpu.runtime.scalar import softmax_in_place
from tinygrad_gpt.kernels.cpu.runtime.simd import add_product, itemsize, load, prefetch, repeat, store, total
from tinygrad_gpt.kernels.cpu.runtime.threads import tasks_for
from tinygrad_gpt.kernels.state import repeated
from tinygrad_gpt.nn.functional.attention import attend

Stored = Annotated[NDArray[np.float32], types.float32[:, :, :, ::1]]
MAX_SINGLE_QUERIES = 8  # a pass that checks guesses must give the bits of plain steps. With more, tiles are faster
SHORT_PROMPT = 64  # tokens. Tiles would save less than a millisecond, and take seconds to compile
ROWS_AHEAD = 8
STRIP = 32  # floats of a head that are worked on together, in registers


@helper
def _attend_one(
    query: Matrix, keys: Matrix, values: Matrix, first: int, bias: Vector, scores: VectorOut, result: MatrixOut
) -> None:
    """There is a score for each key from the slot `first` on, round the ring. `bias` goes by distance, or is empty."""
    size, count = query.shape[1], len(scores)
    whole = size - size % STRIP
    for t in range(count):
        slot, sums = first + t - len(keys) * (first + t >= len(keys)), repeat(0, STRIP)
        for d in range(0, whole, STRIP):
            for line in range(0, STRIP, 64 // itemsize(keys)):  # the values, as a second stream, come for free
                prefetch(keys, slot + ROWS_AHEAD, d + line)
                prefetch(values, slot, d + line)
            sums = add_product(sums, load(keys, slot, d, STRIP), load(query, 0, d, STRIP))
        score = total(sums)
        for d in range(whole, size):
            score += query[0, d] * keys[slot, d]
        scores[t] = score + bias[count - 1 - t] if len(bias) else score
    softmax_in_place(scores)
    for d in range(0, whole, STRIP):
        sums = repeat(0, STRIP)
        for t in range(count):
            slot = first + t - len(keys) * (first + t >= len(keys))
            sums = add_product(sums, load(values, slot, d, STRIP), scores[t])
        store(result, 0, d, sums)
    rest = result[0, whole:]
    rest.fill(0)
    for t in range(count if len(rest) else 0):
        value = values[first + t - len(keys) * (first + t >= len(keys)), whole:]
        for d in range(len(rest)):
            rest[d] += scores[t] * value[d]


@parallel
def _store_and_attend(
    task: Task,
    scratch: Workspace,
    q: Heads,
    k: Heads,
    v: Heads,
    keys: Stored,
    values: Stored,
    positions: Limits,
    bias: Matrix,
    window: int,
    scale: float,
    out: HeadsOut,
) -> None:
    """With an empty `out`, only store."""
    batches, heads, time, size = k.shape
    group, scores = q.shape[1] // heads, scratch[task[0], 2]
    query, result = scratch[task[0], 0, :size].reshape(1, size), scratch[task[0], 1, :size].reshape(1, size)
    # Tasks that share a head both store it. Round a ring, one might overwrite what the other has yet to read.
    unit = 1 if out.size and window > keys.shape[2] else group
    start, stop = share(task, batches * q.shape[1] // unit)
    for item in range(start * unit // group, -(-stop * unit // group)):
        batch, head = divmod(item, heads)
        own = range(max(start * unit - item * group, 0), min(stop * unit - item * group, group) if out.size else 0)
        for t in range(time):
            position = positions[batch, t]
            seen, slot = min(position + 1, window), position % keys.shape[2]
            first = (position + 1 - seen) % keys.shape[2]
            for d in range(size if position >= 0 else 0):
                keys[batch, head, slot, d] = k[batch, head, t, d]
                values[batch, head, slot, d] = v[batch, head, t, d]
            for member in own:
                query_head = head * group + member
                for d in range(size):
                    query[0, d] = q[batch, query_head, t, d] * scale
                table = bias[query_head % len(bias)]
                _attend_one(query, keys[batch, head], values[batch, head], first, table, scores[:seen], result)
                for d in range(size):
                    out[batch, query_head, t, d] = result[0, d]


def _places_of(positions: Array, end: int, documents: Array | None) -> tuple[Array, Array]:
    if documents is None:
        return places(positions, 0), places(np.arange(end)[None], 0)
    return places(positions, np.take_along_axis(documents, positions, 1)), places(np.arange(end), documents)


def _run(
    q: Array,
    k: Array,
    v: Array,
    cache: Any,
    scale: float,
    out: Array,
    bias: Array | None,
    documents: Array | None,
    window: int | None,
) -> None:
    (keys, values, positions, end), by_distance = cache, bias_and_window(bias, window)
    is_few = q.shape[2] <= MAX_SINGLE_QUERIES or end <= SHORT_PROMPT
    is_few = (is_few and documents is None) or end > keys.shape[2]  # tiles take no ring
    tasks = tasks_for(k.size * min(end, keys.shape[2]) if is_few else k.size)
    scratch = empty((tasks, 3, max(keys.shape[2:]) + 16))  # with a cache line between tasks
    _store_and_attend(tasks, scratch, q, k, v, keys, values, positions, *by_distance, scale, out if is_few else out[:0])
    if is_few:
        return
    relative: tuple[Any, ...] = NOT_RELATIVE
    if bias is not None or documents is not None or window:
        relative = (*repeated(_places_of, positions, end, documents), *by_distance)
    masks = repeated(np.add, positions, 1), NO_MASK, NO_HEADS
    keys, values = keys[:, :, :end], values[:, :, :end]
    run_tiles(attention_tiles.forward, q, keys, values, *masks, *relative, scale, *NO_DROPOUT, out)


def _cache_fits(cache: Any, like: Array, batch: int, heads: int, time: int, size: int) -> bool:
    keys, values, positions, _ = cache
    if not (all_floats(like, keys, values) and keys.flags.c_contiguous and values.flags.c_contiguous):
        return False
    return bool(keys.shape == values.shape == (batch, heads, keys.shape[2], size) and positions.shape == (batch, time))


def _accepts(q: Array, k: Array, v: Array, *others: Any, **_: Any) -> bool:
    if (cache := others[-1]) is None or cache.keys is None or not all_floats(q, k, v):
        return False
    if not (q.ndim == k.ndim == 4 and k.shape == v.shape and _cache_fits(cache, k, *k.shape)):
        return False
    return bool(q.shape == (len(k), q.shape[1], *k.shape[2:]) and q.shape[1] % k.shape[1] == 0)


@attend.kernel("cpu", accepts=_accepts, forward_only=True)
def attend_cached_kernel(
    q: Array, k: Array, v: Array, *others: Any, scale: float, window: int | None, **_: Any
) -> Array:
    _mask, bias, documents, _seed, cache = others
    y = empty(q.swapaxes(1, 2).shape, q.dtype).swapaxes(1, 2)  # laid out so that joining the heads copies nothing
    _run(q, k, v, cache, scale, y, bias, documents, window)
    return y
