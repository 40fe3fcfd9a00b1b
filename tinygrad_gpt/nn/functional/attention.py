"""Attention: each query scores the keys, and takes the values in those proportions. `attend` is the formula."""

import math
import numbers
from collections.abc import Callable
from typing import NamedTuple

from tinygrad_gpt.backend import Array, Shape, wide_dtype
from tinygrad_gpt.nn.cache import PADDING, SPARE, LayerCache, Slots
from tinygrad_gpt.nn.functional.activations import softmax
from tinygrad_gpt.nn.functional.layers import check_probability, new_seed, seeded_dropout
from tinygrad_gpt.tensor import Operand, Tensor, arange, fused, where
from tinygrad_gpt.tensor.pending import unfinished

DistanceBias = Tensor | Callable[[Tensor], Tensor]  # (heads, distances), or a function that makes it from 0, 1, 2, ...


class Documents(NamedTuple):
    """A mask for texts that are packed into one row: a token sees only those that have its id."""

    ids: Operand  # (batch, time) integers. With a cache, they cover the earlier passes too
    mask: Operand | None = None  # any other mask, such as that of the padding


@fused
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    documents: Tensor | None,
    seed: Tensor | None,
    cache: Slots | None,
    *,
    scale: float,
    is_causal: bool,
    window: int | None,
    p: float,
) -> Tensor:
    """Scores, softmax and values. `p` and `seed` are those of the dropout of the weights."""
    if cache is not None:
        k, v = cache.extend(k, v)  # with those of the earlier tokens
    scores = dot_products(q, _for_each_head(k, q)) * scale  # (..., queries, keys)

    at_query, at_key = _positions(q, k, cache)
    if mask is not None:
        _check_mask(mask, scores.shape)
        scores = where(mask, scores, -math.inf) if mask.dtype == bool else scores + mask.to(scores.dtype)
    if is_causal or cache is not None:
        scores = where(at_key <= at_query, scores, -math.inf)
    if bias is not None or window is not None:
        scores = scores + _by_distance(at_query, at_key, mask, bias, window).to(scores.dtype)
    if documents is not None:
        scores = where(_in_same_document(at_query, documents), scores, -math.inf)

    sees_a_key: Tensor = (scores != -math.inf).any(-1, keepdims=True)
    weights = softmax(where(sees_a_key, scores, 0)) * sees_a_key
    weights = weights.to(q.dtype) if q.dtype.itemsize == 2 else weights
    weights = seeded_dropout(weights, seed, p=p) if p else weights
    del scores, sees_a_key  # or a generated kernel would have to store them
    return weights @ _for_each_head(v, q)


@fused
def dot_products(q: Tensor, k: Tensor) -> Tensor:
    """Of each query with each key. They are float32 at least, since bfloat16 would blur large scores."""
    return q.to(wide_dtype(q.dtype)) @ k.to(wide_dtype(k.dtype)).swapaxes(-1, -2)


def _for_each_head(shared: Tensor, q: Tensor) -> Tensor:
    """Repeat each head of keys or values for the query heads of its group."""
    if min(q.ndim, shared.ndim) < 3 or not 1 < shared.shape[-3] < q.shape[-3]:
        return shared
    *batch, heads, keys, size = shared.shape
    repeated = shared[..., None, :, :].broadcast_to(*batch, heads, q.shape[-3] // heads, keys, size)
    return repeated.reshape(*batch, q.shape[-3], keys, size)


def _positions(q: Tensor, k: Tensor, cache: Slots | None) -> tuple[Tensor, Tensor]:
    """Where each query and each key stands, in shapes that broadcast to the scores."""
    queries, keys = q.shape[-2], k.shape[-2]
    at_query = arange(keys - queries, keys, device=q.device) if cache is None else cache.positions[:, None]
    at_query, at_key = at_query[..., None], arange(keys, device=q.device)
    if cache is not None and cache.end > keys:  # a slot of a ring stands for its latest position up to the query
        at_key = at_key + (at_query - at_key).maximum(0) // keys * keys
    return at_query, at_key


def _by_distance(
    at_query: Tensor, at_key: Tensor, mask: Tensor | None, bias: Tensor | None, window: int | None
) -> Tensor:
    """What the bias and the window add to the scores: (batch or 1, heads or 1, queries, keys)."""
    queries, keys = at_query.shape[-2], at_key.shape[-1]
    if mask is not None and marks_padding(mask, queries, keys):  # padding takes no position, as in the cache
        at_key = mask.cumsum(-1)
        at_query = at_key[..., -queries:].swapaxes(-1, -2)
    distance = abs(at_query - at_key).reshape(-1, queries, keys)
    if bias is None:
        added = (distance * 0).to("float32")[:, None]
    else:  # a key beyond the table is outside the window
        table = bias.to(wide_dtype(bias.dtype))  # its gradient sums over many pairs
        added = table[:, distance.minimum(bias.shape[1] - 1)].swapaxes(0, 1)
    return added if window is None else where(distance[:, None] < window, added, -math.inf)


def _in_same_document(at_query: Tensor, documents: Tensor) -> Tensor:
    ids = documents[:, None, None]  # (batch, 1, 1, keys)
    own = documents[arange(len(documents), device=documents.device)[:, None, None, None], at_query]
    return own == ids


def marks_padding(mask: Array, queries: int, keys: int) -> bool:
    """Does it hide the same keys from every head and every query of a row?"""
    return bool(mask.dtype == bool and mask.shape[1:] == (1, 1, keys) and queries <= keys)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Operand | Documents | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    distance_bias: DistanceBias | None = None,
    window: int | None = None,
    cache: LayerCache | None = None,
) -> Tensor:
    """query (..., queries, size), key (..., keys, size), value (..., keys, width) -> (..., queries, width)

    True in a boolean mask means attend; a float mask is added to the scores. `is_causal` aligns the last query with
    the last key, and may be combined with a mask. A query that sees no key gives zeros.
    With `enable_gqa`, groups of query heads share a head of keys and values.

    `distance_bias[head, d]` is added to the score of a key that is d tokens from its query, and `window` hides the
    keys that are that far or further. With a `cache`, attention is causal, drops nothing, and sees earlier passes too.
    It stores the keys and values there, unless they were made from what `cache.extend` gave.
    """
    _check_shapes(query.shape, key.shape, value.shape, enable_gqa)
    documents, mask = attn_mask if isinstance(attn_mask, Documents) else (None, attn_mask)
    if cache is not None and mask is not None:
        raise ValueError(
            "attention takes a mask or a cache, not both; give the padding to cache.advance(), "
            "and a bias or a window as distance_bias or window"
        )
    bias = None
    if distance_bias is not None or window is not None or documents is not None:
        if query.ndim != 4 or key.ndim != 4:
            raise ValueError(f"a bias, a window or documents need (batch, heads, time, size); got {query.shape}")
        keys = key.shape[2] if cache is None else cache.end
        reach = min(max(query.shape[2], keys) if cache is None else keys, check_window(window) or math.inf)
        bias = None if distance_bias is None else _bias_table(distance_bias, query, int(reach))
        documents = None if documents is None else _document_ids(documents, query, keys, cache is not None)
    p = dropout_p if check_probability(dropout_p) and cache is None else 0.0
    slots = None if cache is None else cache.slots(key, value, window)
    if slots and cache and unfinished and documents is None and not cache.extended:
        slots = slots._replace(end=cache.whole.capacity)  # so that each captured pass asks for the same work
    if slots and slots.wraps and (query.shape[2] > SPARE + 1 or documents is not None):
        key, value, at = slots.unrolled(key, value)
        if documents is not None:
            documents = documents.broadcast_to(len(at), documents.shape[1]).gather(1, at.maximum(0))
        mask, is_causal, slots = (at != PADDING)[:, None, None], True, None
    seed, scale = new_seed(query.device) if p else None, query.shape[-1] ** -0.5 if scale is None else scale
    options = {"scale": scale, "is_causal": is_causal, "window": window, "p": p}
    return attend(query, key, value, mask, bias, documents, seed, slots, **options)


def check_window(window: int | None) -> int | None:
    if window is not None and (isinstance(window, bool) or not isinstance(window, numbers.Integral) or window < 1):
        raise ValueError(f"window is how many tokens a query sees, itself included, so 1 or more; got {window!r}")
    return window


def _check_shapes(query: Shape, key: Shape, value: Shape, enable_gqa: bool) -> None:
    if min(len(query), len(key), len(value)) < 2 or query[-1] != key[-1] or key[-2] != value[-2]:
        raise ValueError(
            f"attention got query {query}, key {key} and value {value}; "
            "they must be (..., queries, size), (..., keys, size) and (..., keys, width)"
        )
    heads, shared = query[-3] if len(query) > 2 else 1, key[-3] if len(key) > 2 else 1
    if heads != shared and 1 not in (heads, shared) and (not enable_gqa or heads % shared):
        raise ValueError(f"{heads} query heads need as many key heads, or with enable_gqa a divisor; got {shared}")


def _check_mask(mask: Tensor, shape: Shape) -> None:
    if mask.dtype.kind in "iu":
        raise TypeError(f"a mask must be bool (True means attend) or float (added to the scores); got {mask.dtype}")
    sizes = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.ndim > len(shape) or any(have not in (1, need) for have, need in sizes):
        raise ValueError(
            f"a mask of shape {mask.shape} does not broadcast to the scores, (..., queries, keys) = {shape}"
        )


def _bias_table(bias: DistanceBias, query: Tensor, reach: int) -> Tensor:
    """(1 or heads, reach or more)"""
    table = bias(arange(reach, device=query.device)) if callable(bias) else bias
    table = table if isinstance(table, Tensor) else Tensor(table, device=query.device)
    if table.shape[:-1] not in ((), (1,), query.shape[1:2]) or not table.ndim or table.shape[-1] < reach:
        raise ValueError(
            f"distance_bias must be (heads, distances) = ({query.shape[1]}, {reach} or more), or one such row for all "
            f"heads; got {table.shape}. A bias for each pair of tokens is a float mask"
        )
    return (table if table.ndim == 2 else table[None]).to(wide_dtype(query.dtype))


def _document_ids(documents: Operand, query: Tensor, keys: int, is_cached: bool) -> Tensor:
    """(1 or batch, keys)"""
    ids = documents if isinstance(documents, Tensor) else Tensor(documents, device=query.device)
    ids, (batch, _, queries, _) = ids[None] if ids.ndim == 1 else ids, query.shape
    fits = ids.ndim == 2 and (ids.shape[1] >= keys if is_cached else ids.shape[1] == keys >= queries)
    if not fits or len(ids) not in (1, batch) or ids.dtype.kind not in "iu":
        raise ValueError(
            f"documents must be integers of shape (batch, keys) = ({batch}, {keys}), in which a cache's earlier tokens "
            f"count too; got {ids.dtype} of {ids.shape}"
        )
    return ids[:, :keys]
