"""Attention without a cache: which inputs the tiled kernel takes, and how they are laid out for it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.backend.host import thread_count
from tinygrad_gpt.backend.random import drop_threshold
from tinygrad_gpt.kernels.cpu.arena import FLOAT32, empty
from tinygrad_gpt.kernels.cpu.ops import attention_tiles
from tinygrad_gpt.kernels.cpu.runtime.arrays import all_floats
from tinygrad_gpt.kernels.generator.arrays import are_packed, contiguous, fill, same, zeros
from tinygrad_gpt.kernels.state import repeated
from tinygrad_gpt.nn.functional.attention import attend, marks_padding
from tinygrad_gpt.tensor.operation import VJP

NO_MASK, NO_HEADS = np.empty((0, 0, 0, 0), bool), np.empty((0, 0, 0, 0), FLOAT32)
NO_PLACES, NO_BIAS, NO_WINDOW = np.empty((0, 2, 0), np.int64), np.empty((1, 0), FLOAT32), 2**62
NOT_RELATIVE = (NO_PLACES, NO_PLACES, NO_BIAS, NO_WINDOW)
NO_SEED = np.zeros(1, np.uint32)
NO_DROPOUT = (NO_SEED, 0, 1.0)


def _as_float32(x: Array) -> Array:
    """For a mask or a bias, so that the kernels are not compiled again for its dtype."""
    return x if x.dtype == FLOAT32 else fill(empty(x.shape), same, x)


def _laid_out_like(x: Array, width: int) -> Array:
    """Heads that are a view of (batch, time, heads, size) give such a view, so that joining them copies nothing."""
    if x.ndim == 4 and x.strides[1] < x.strides[2]:
        return empty((len(x), x.shape[2], x.shape[1], width), x.dtype).swapaxes(1, 2)
    return empty((*x.shape[:-1], width), x.dtype)


def _gradients_like(q: Array, k: Array, v: Array) -> Sequence[Array]:
    """If one product made all three, their gradients lie side by side too, so that joining them copies nothing."""
    if not are_packed(q, k, v):
        return [_laid_out_like(x, x.shape[-1]) for x in (q, k, v)]
    batch, heads, time, size = q.shape
    packed = empty((batch, time, 3, heads, size), q.dtype).transpose(2, 0, 3, 1, 4)
    return packed[0], packed[1], packed[2]


def _tasks_for(q: Array, k: Array) -> int:
    """More tasks than threads where heads are large, so that a slow core holds nobody up."""
    return max(1, min(q.shape[0] * k.shape[1], 4 * thread_count(), q.size * k.shape[2] >> 16))


def run_tiles(kernel: Callable[..., None], q: Array, k: Array, *arguments: Any) -> None:
    tasks = _tasks_for(q, k)
    kernel(tasks, *attention_tiles.workspaces(tasks, q, k.shape[2]), q, k, *arguments)


def places(positions: Array, documents: Array | int) -> Array:
    """Each token's position and document, as the kernel takes them: (batch or 1, 2, tokens)."""
    return np.ascontiguousarray(
        np.stack(np.broadcast_arrays(positions, documents), 1, dtype=np.int64, casting="unsafe")
    )


def _places_of(queries: int, keys: int, padding: Array | None, documents: Array | None) -> tuple[Array, Array]:
    positions = np.arange(min(0, keys - queries), keys)[None] if padding is None else padding[:, 0, 0].cumsum(-1)
    both = places(positions, 0 if documents is None else documents)
    return both[..., -queries:].copy(), both[..., -keys:].copy()


def bias_and_window(bias: Array | None, window: int | None) -> tuple[Array, int]:
    return NO_BIAS if bias is None else contiguous(_as_float32(bias)), min(window or NO_WINDOW, NO_WINDOW)


def _mask_fits(mask: Array | None, shape: tuple[int, ...]) -> bool:
    if mask is None:
        return True
    if not isinstance(mask, np.ndarray) or mask.dtype.kind in "iu" or mask.ndim > len(shape):
        return False
    return all(a in (1, b) for a, b in zip(mask.shape[::-1], shape[::-1], strict=False))


@functools.lru_cache(maxsize=8)
def _keys_seen(batch: int, queries: int, keys: int, is_causal: bool) -> Array:
    return np.broadcast_to(np.arange(keys - queries + 1, keys + 1).clip(0) if is_causal else keys, (batch, queries))


def _run(
    heads: Sequence[Array],
    mask: Array | None,
    relative: tuple[Any, ...],
    out: Array,
    is_causal: bool,
    scale: float,
    p: float,
    seed: Array,
) -> Callable[..., list[Array | None]]:
    """Fill `out`. Gives a function that fills the gradients of q, k and v, and gives the mask's and the bias's."""
    q, k, v = heads
    shape, masks = (*q.shape[:3], k.shape[2]), (NO_MASK, NO_HEADS)
    if mask is not None and mask.dtype == bool:
        masks = np.broadcast_to(mask, shape), NO_HEADS
    elif mask is not None:
        masks = NO_MASK, np.broadcast_to(_as_float32(mask), shape)
    dropout = (seed.reshape(1), drop_threshold(p), 1 / (1 - p)) if p else NO_DROPOUT
    arguments = (q, k, v, _keys_seen(shape[0], *shape[2:], bool(is_causal)), *masks, *relative, scale, *dropout)
    if context().grad_enabled and q.dtype == FLOAT32:
        _ = attention_tiles.backward.addresses
    run_tiles(attention_tiles.forward, *arguments, out)

    def fill_gradients(*grads: Array, of_mask: bool, of_bias: bool) -> list[Array | None]:
        grad_mask = zeros(NO_HEADS, shape) if of_mask else NO_HEADS
        grad_bias = zeros(NO_HEADS, (*shape[:2], relative[2].shape[1])) if of_bias else NO_HEADS.reshape(0, 0, 0)
        sums = empty((2 * _tasks_for(q, k), k.shape[2], max(k.shape[3], v.shape[3])))
        run_tiles(attention_tiles.backward, *arguments, *grads, grad_mask, grad_bias, sums)
        return [grad_mask if of_mask else None, grad_bias if of_bias else None]  # the engine sums what was broadcast

    return fill_gradients


def _accepts(q: Array, k: Array, v: Array, mask: Array | None, *others: Any, p: float, **_: Any) -> bool:
    *_relative, cache = others
    if cache is not None or not all_floats(q, k, v) or not q.ndim == k.ndim == v.ndim <= 4 or p == 1:
        return False
    if k.shape[:-2] != v.shape[:-2] or q.shape[:-3] != k.shape[:-3] or (q.ndim > 2 and q.shape[-3] % k.shape[-3]):
        return False
    return _mask_fits(mask, (*q.shape[:-1], k.shape[-2]))


@attend.kernel("cpu", accepts=_accepts)
def attend_kernel(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    bias: Array | None,
    documents: Array | None,
    seed: Array | None,
    cache: None,
    *,
    window: int | None,
    **options: Any,
) -> tuple[Array, VJP]:
    relative: tuple[Any, ...] = NOT_RELATIVE
    if bias is not None or documents is not None or window:
        queries, keys = q.shape[2], k.shape[2]
        padding = mask if mask is not None and marks_padding(mask, queries, keys) else None
        relative = (*repeated(_places_of, queries, keys, padding, documents), *bias_and_window(bias, window))
    lift, y = (None,) * (4 - q.ndim), _laid_out_like(q, v.shape[-1])
    fill_gradients = _run([q[lift], k[lift], v[lift]], mask, relative, y[lift], seed=seed, **options)

    def backward(grad: Array, needed: Sequence[bool], *_: Any) -> list[Array | None]:
        results = _gradients_like(q, k, v)
        return [*results, *fill_gradients(*[x[lift] for x in (grad, *results)], of_mask=needed[3], of_bias=needed[4])]

    return y, VJP(backward)
