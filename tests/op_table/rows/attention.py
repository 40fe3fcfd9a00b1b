"""Attention and the cache."""

import numpy as np

from tests.op_table.draw import EDGES
from tests.op_table.inputs import (
    attended,
    attention_options,
    cached,
    packed,
)
from tests.op_table.references import (
    np_attend,
    np_cached,
    np_packed,
    np_store,
)
from tests.op_table.row import Row
from tinygrad_gpt import Tensor, nn
from tinygrad_gpt.nn.cache import Slots, store
from tinygrad_gpt.nn.functional.attention import attend, dot_products


def call(q, k, v, mask, bias=None, documents=None, *, seed, window=None, **options):
    seed = Tensor(seed, dtype="uint32", device=q.device)
    return attend(q, k, v, mask, bias, documents, seed, None, window=window, **options)


def call_packed(qkv, mask, num_heads, **options):
    """As in a layer, where the three are views of one product."""
    q, k, v = qkv.reshape(*qkv.shape[:2], 3 * num_heads, -1).swapaxes(1, 2).split(3, axis=1)
    return call(q, k, v, mask, scale=q.shape[-1] ** -0.5, **options).swapaxes(1, 2).reshape(*qkv.shape[:2], -1)


def queries_and_keys(d):
    batch, size = d.few(), d.size()
    return [d.array(batch, d.size(), size), d.array(batch, d.size(), size)], {}


def layer_cache(like, earlier, lengths, real):
    _, batch, heads, past, size = earlier.shape
    cache = nn.KVCache(1, batch, heads, past + real.shape[1], size, dtype=like.dtype, device=like.device)
    cache.keys[0, :, :, :past], cache.values[0, :, :, :past] = (
        Tensor(x).to(like.device, like.dtype).data for x in earlier
    )
    cache.lengths[:] = lengths
    cache.advance(real.shape[1], real)
    return Slots(cache.keys[0], cache.values[0], cache.positions, cache[0].end)


def call_cached(q, k, v, bias=None, documents=None, window=None, **state):
    options = {"scale": q.shape[-1] ** -0.5, "is_causal": True, "window": window, "p": 0.0}
    return attend(q, k, v, None, bias, documents, None, layer_cache(q, **state), **options)


def call_store(q, k, v, **state):
    cache = layer_cache(k, **state)
    return store(k, Tensor.wrap(cache.keys), cache.positions)


def np_added(at_query, at_key, bias, own, documents, window):
    """(heads, queries, keys) for one row, a pair of tokens at a time."""
    added = np.zeros((1 if bias is None else len(bias), len(at_query), len(at_key)))
    for i, j in np.ndindex(added.shape[1:]):
        distance = abs(at_query[i] - at_key[j])
        if distance >= (window or np.inf) or (documents is not None and own[i] != documents[j]):
            added[:, i, j] = -np.inf
        elif bias is not None:
            added[:, i, j] = bias[:, distance]
    return added


def np_relative(q, k, v, mask, bias, documents, window, **options):
    queries, keys, rows = q.shape[2], k.shape[2], []
    is_padding = mask is not None and mask.dtype == bool and mask.shape[1:] == (1, 1, keys) and queries <= keys
    for row in range(len(q)):
        at_key = mask[row % len(mask), 0, 0].cumsum() if is_padding else np.arange(keys)
        at_query = at_key[-queries:] if is_padding else np.arange(keys - queries, keys)
        ids = None if documents is None else documents[row % len(documents)]
        rows.append(np_added(at_query, at_key, bias, None if ids is None else ids[-queries:], ids, window))
    added = np.stack(rows)
    if mask is not None:
        added = np.where(mask, added, -np.inf) if mask.dtype == bool else added + mask
    return np_attend(q, k, v, added, **options)


def np_relative_cached(q, k, v, bias, documents, window, earlier, lengths, real):
    result = np.zeros(q.shape)
    for row, (length, kept) in enumerate(zip(lengths, real, strict=True)):
        keys, values = (
            np.concatenate([old[row, :, :length], new[row][:, kept]], 1)
            for old, new in zip(earlier, (k, v), strict=True)
        )
        at_key, ids = np.arange(keys.shape[1]), None if documents is None else documents[row % len(documents)]
        added = np_added(at_key[length:], at_key, bias, None if ids is None else ids[length:], ids, window)
        result[row][:, kept] = np_attend(q[row][:, kept], keys, values, added, True, q.shape[-1] ** -0.5, 0, 0)
    return result


def pattern(d, batch, heads, keys, reach):
    """A bias that is no longer than it must be, documents in runs or scattered, and a window."""
    window = d.choice(None, 1, 2, max(1, keys // 3), keys + 5)
    bias = d.maybe(d.array(d.choice(heads, 1), min(reach, window or reach)))
    rows = d.choice(batch, 1)
    documents = d.choice(None, d.flags(rows, keys, true=3 / (keys + 3)).cumsum(1), d.rng.integers(-1, 2, (rows, keys)))
    return bias, documents, window


def relative(d):
    batch, shared, size, keys = d.few(2), d.few(2), d.size(EDGES[:16]), d.size()
    heads, queries = shared * d.few(2), d.choice(keys, keys, d.size())
    scores = d.narrowed((batch, heads, queries, keys))
    mask = d.choice(None, d.flags(batch, 1, 1, keys, true=0.7), d.flags(*scores, true=0.7), d.array(*scores))
    bias, documents, window = pattern(d, batch, heads, keys, max(queries, keys))
    qkv = [d.array(batch, heads, queries, size), *(d.array(batch, shared, keys, size) for _ in range(2))]
    options = {"scale": size**-0.5, "window": window, **attention_options(d)}
    return [*qkv, mask, bias, documents if queries <= keys else None], options


def relative_cached(d):
    (q, k, v), state = cached(d)
    end = max(1, int((state["lengths"] + state["real"].sum(1)).max()))
    bias, documents, window = pattern(d, len(q), q.shape[1], end, end)
    return [q, k, v, bias, documents], {"window": window, **state}


RELATIVE_CACHED = ("attend", call_cached, np_relative_cached, relative_cached)
ROWS = [
    Row("attend", call, np_attend, attended),
    Row("attend", call_packed, np_packed, packed, variant="packed"),
    Row("attend", call, np_relative, relative, variant="relative"),
    Row("attend", call_cached, np_cached, cached, variant="cached", has_kernel=False),
    Row("attend", call_cached, np_cached, cached, differentiable=False, variant="cached-inference"),
    Row(*RELATIVE_CACHED, variant="relative-cached", has_kernel=False),
    Row(*RELATIVE_CACHED, differentiable=False, variant="relative-cached-inference"),
    Row("dot_products", dot_products, lambda q, k: q @ k.swapaxes(1, 2), queries_and_keys),
    Row("store", call_store, np_store, cached),
]
