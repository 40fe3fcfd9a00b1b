"""Attention over the KV cache: store the new keys and values, and read the cache where it lies."""

from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from tinygrad_gpt.backend import Array
from tinygrad_gpt.kernels.cuda.arrays import all_real, dense, is_dense
from tinygrad_gpt.kernels.cuda.launch import Launcher, Strided, pack_for, threads_for
from tinygrad_gpt.kernels.cuda.ops.first_use import Example, Numbers, checked_kernel
from tinygrad_gpt.kernels.loading import Declined
from tinygrad_gpt.nn.cache import Slots
from tinygrad_gpt.nn.functional.attention import attend

_store_and_attend = Launcher("decode.cu", "store_and_attend")
PREFILL_THREADS = 128  # many tokens fill the card with small blocks; a single one needs its few blocks large
MAX_GRID = 65535


def _with_strides(heads: Array, pack: int) -> tuple[Any, ...]:
    """(batch, heads, time, size) as the kernel takes it, copied only if its rows cannot be read in packs."""
    unit = pack * heads.itemsize
    if heads.strides[3] != heads.itemsize or any(offset % unit for offset in (heads.data.ptr, *heads.strides[:3])):
        heads = heads.copy()
    return Strided(heads), *(stride // heads.itemsize for stride in heads.strides[:3])


def _run(q: Array, k: Array, v: Array, cache: Any, scale: float, window: int | None) -> Array:
    """Gives (batch, time, heads, size)."""
    (batch, heads, time, size), (keys, values, positions, end) = q.shape, cache
    pack = pack_for(q.dtype, size)
    lanes = 1 << (size // pack - 1).bit_length()
    y = cupy.empty((batch, time, heads, size), q.dtype)
    inputs = (*(part for x in (q, k, v) for part in _with_strides(x, pack)), keys, values, dense(positions))
    seen = min(window or keys.shape[2], keys.shape[2])
    sizes = (keys.shape[2], seen, size, heads // k.shape[1], lanes, scale)
    if time > 1:
        _store_and_attend((time, heads, batch), 32, *inputs, None, *sizes, pack=pack, real=q.dtype)
    threads = threads_for(min(end, seen) * lanes if time == 1 else min(end * lanes, PREFILL_THREADS))
    _store_and_attend((time, heads, batch), threads, *inputs, y, *sizes, pack=pack, real=q.dtype)
    return y


def _cache_fits(cache: Any, like: Array, batch: int, heads: int, time: int, size: int) -> bool:
    keys, values, positions, _ = cache
    if not all_real(like, keys, values) or size // pack_for(like.dtype, size) > 32 or batch > MAX_GRID:
        return False
    aligned = pack_for(like.dtype, size) == 1 or (is_dense(keys) and is_dense(values))
    if not (aligned and keys.flags.c_contiguous and values.flags.c_contiguous):
        return False
    return bool(keys.shape == values.shape == (batch, heads, keys.shape[2], size) and positions.shape == (batch, time))


def _example_caches(numbers: Numbers) -> Iterator[tuple[Any, int, int, int | None]]:
    """A cache with one head, the time, the head size and the window: a step, a prefill with padding, and a ring."""
    for positions, size, window in (([[37], [0]], 24, None), ([[3, -1, 4], [0, 1, 2]], 5, None), ([[83], [2]], 24, 9)):
        stored = numbers(2, 1, 40, size), numbers(2, 1, 40, size)
        places: Array = np.array(positions)
        yield Slots(*stored, places, 84 if window else 38), len(positions[0]), size, window


def _accepts(q: Array, k: Array, v: Array, *others: Any, **_: Any) -> Any:
    _mask, bias, documents, _seed, cache = others
    if cache is None or cache.keys is None or not all_real(q, k, v):
        return Declined()
    if bias is not None or documents is not None:
        return Declined("it has a bias or documents, which the cache's kernel does not take")
    if not q.ndim == k.ndim == 4 or k.shape != v.shape or q.shape[1] % k.shape[1]:
        return False
    return len(q) == len(k) and q.shape[2:] == k.shape[2:] and _cache_fits(cache, q, *k.shape)


def _examples(numbers: Numbers) -> Iterator[Example]:
    for cache, time, size, window in _example_caches(numbers):
        qkv = [numbers(2, heads, time, size) for heads in (2, 1, 1)]
        yield (*qkv, None, None, None, None, cache), {"scale": 0.3, "is_causal": True, "window": window, "p": 0.0}


@checked_kernel(attend, _accepts, forward_only=True, examples=_examples)
def attend_cached_kernel(q: Array, k: Array, v: Array, *others: Any, scale: float, **options: Any) -> Array:
    return _run(q, k, v, others[-1], scale, options["window"]).swapaxes(1, 2)
