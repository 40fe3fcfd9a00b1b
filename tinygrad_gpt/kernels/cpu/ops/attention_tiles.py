"""Attention, a block of queries at a time. Scores never leave the cache, and keys that no query sees are skipped.

The backward pass computes the weights again, so memory grows with the length and not with its square.
A block lies transposed, a row for each key, so the softmax runs down its columns and all queries advance together.
"""

from typing import Annotated

import numpy as np
from numba import types
from numpy.typing import NDArray

from tinygrad_gpt.kernels.cpu.arena import empty
from tinygrad_gpt.kernels.cpu.ops.attention_masks import (
    At,
    Mask,
    Places,
    Relative,
    apply_masks,
    back_through_bias,
    bias_and_hide,
    keys_in_reach,
)
from tinygrad_gpt.kernels.cpu.products.gemm import multiply
from tinygrad_gpt.kernels.cpu.runtime.compiler import (
    Heads,
    HeadsOut,
    Matrix,
    MatrixOut,
    Strided,
    StridedOut,
    Task,
    Workspace,
    f32,
    helper,
    parallel,
    share,
)
from tinygrad_gpt.kernels.cpu.runtime.scalar import exp_of_negative, is_kept
from tinygrad_gpt.kernels.cpu.runtime.simd import LANES, if_above, itemsize, load, repeat, store

STRIP = 32  # queries that go through the softmax together, in registers
QUERY_BLOCK = 96
SHORT_BLOCK = 32  # in a short context, smaller blocks skip more of the masked half
Limits = Annotated[NDArray[np.int64], types.Array(types.int64, 2, "A", readonly=True)]  # keys that each query sees
Seed = Annotated[NDArray[np.uint32], types.Array(types.uint32, 1, "C", readonly=True)]
Dropout = tuple[int, int, float]  # the seed, the threshold and the scale


@helper
def _softmax_down(block: MatrixOut, begin: int, end: int, seen: Matrix, first_hidden: int) -> None:
    """Over the rows of column i from `begin` to `seen[0, i]`. The rest, and a column that is all -inf, become zeros."""
    zero, one, hidden = repeat(0, STRIP), repeat(1, STRIP), repeat(-np.inf, STRIP)
    for i in range(0, block.shape[1], STRIP):
        peak, mass, limit = hidden, zero, load(seen, 0, i, STRIP)
        for j in range(max(begin, first_hidden), end):
            store(block, j, i, if_above(limit, repeat(j, STRIP), load(block, j, i, STRIP), hidden))
        for j in range(begin, end):
            scores = load(block, j, i, STRIP)
            peak = if_above(scores, peak, scores, peak)
        peak = if_above(peak, hidden, peak, zero)
        for j in range(begin, end):
            powers = exp_of_negative(load(block, j, i, STRIP) - peak)
            store(block, j, i, powers)
            mass = mass + powers
        inverse = one / if_above(one, mass, one, mass)  # the peak's power is 1, so less means that nothing is seen
        for j in range(begin, end):
            store(block, j, i, load(block, j, i, STRIP) * inverse)


@helper
def _weights(
    q: Heads, k: Heads, masks: tuple[Limits, Mask, Heads], relative: Relative, scale: float, at: At, block: MatrixOut
) -> tuple[int, int]:
    """Fill `block` with the weights of some queries. Gives the range of the keys that they see."""
    (batch, head, top, count), (limits, mask, added) = at, masks
    seen, fewest, begin, end = block[-1:], k.shape[2], 0, 1
    for i in range(block.shape[1]):
        seen[0, i] = limit = limits[batch, top + min(i, count - 1)]
        fewest, end = min(fewest, limit), max(end, limit)
    if relative[0].size:
        begin, end = keys_in_reach(relative, at, end)
    keys = k[batch, head * k.shape[1] // q.shape[1], begin:end]
    multiply(keys, q[batch, head, top : top + count].T, block[begin:end, :count], scale, keys[:0], False)
    for j in range(begin, end):  # what an earlier block left beside these queries could be slow to compute with
        for i in range(count, block.shape[1]):
            block[j, i] = 0
    if relative[0].size:
        bias_and_hide(block, begin, end, relative, at)
    if mask.size or added.size:
        apply_masks(block, begin, end, mask, added, at)
    _softmax_down(block, begin, end, seen, fewest)
    return begin, end


@helper
def _drop_in_place(block: MatrixOut, begin: int, end: int, first_query: int, dropout: Dropout) -> None:
    seed, threshold, scale = dropout
    for j in range(begin, end if threshold else 0):
        for i in range(block.shape[1]):
            block[j, i] *= f32(scale) if is_kept((first_query + i) * (len(block) - 1) + j, seed, threshold) else f32(0)


@helper
def _back_through_softmax(weights: MatrixOut, slopes: MatrixOut, begin: int, end: int) -> None:
    for i in range(0, weights.shape[1], STRIP):
        average = repeat(0, STRIP)
        for j in range(begin, end):
            average = average + load(weights, j, i, STRIP) * load(slopes, j, i, STRIP)
        for j in range(begin, end):
            store(slopes, j, i, load(weights, j, i, STRIP) * (load(slopes, j, i, STRIP) - average))


@helper
def _copy(source: Strided, target: StridedOut) -> None:
    """As much as `target` holds, rounded if that is bfloat16. The values of a row are adjacent in both."""
    whole = target.shape[1] // LANES * LANES
    for j in range(len(target)):
        for i in range(0, whole, LANES):
            store(target, j, i, load(source, j, i, LANES))
        for i in range(whole, target.shape[1]):
            target[j, i] = source[j, i]


@helper
def _as_factor(block: MatrixOut, factor: MatrixOut, begin: int, end: int) -> None:
    """A product of two bfloat16 matrices takes half the time. In float32, `factor` is the block itself."""
    if itemsize(factor) == 2:
        _copy(block[begin:end], factor[begin:end])


def workspaces(tasks: int, q: Heads, keys: int) -> tuple[Workspace, Workspace]:
    """Two blocks a task, in float32 and in q's dtype. The row after the keys is for how many each query sees."""
    blocks = empty((2 * tasks, keys + 1, SHORT_BLOCK if q.shape[2] <= 4 * SHORT_BLOCK else QUERY_BLOCK))
    return blocks, blocks if q.dtype == blocks.dtype else empty(blocks.shape, q.dtype)


@parallel
def forward(
    task: Task,
    blocks: Workspace,
    factors: Workspace,
    q: Heads,
    k: Heads,
    v: Heads,
    limits: Limits,
    mask: Mask,
    added: Heads,
    of_queries: Places,
    of_keys: Places,
    bias: Matrix,
    window: int,
    scale: float,
    seed: Seed,
    threshold: int,
    rescale: float,
    out: HeadsOut,
) -> None:
    (batches, heads, queries, _), dropout = q.shape, (seed[0], threshold, rescale)
    masks, relative = (limits, mask, added), (of_queries, of_keys, bias, window)
    weights, factor = blocks[2 * task[0]], factors[2 * task[0]]
    for item in range(*share(task, batches * heads)):
        batch, head = divmod(item, heads)
        values = v[batch, head * v.shape[1] // heads]
        for top in range(0, queries, weights.shape[1]):
            count = min(weights.shape[1], queries - top)
            begin, end = _weights(q, k, masks, relative, scale, (batch, head, top, count), weights)
            _drop_in_place(weights, begin, end, item * queries + top, dropout)
            _as_factor(weights, factor, begin, end)
            result = out[batch, head, top : top + count]
            multiply(factor[begin:end, :count].T, values[begin:end], result, f32(1), values[:0], False)


@parallel
def backward(
    task: Task,
    blocks: Workspace,
    factors: Workspace,
    q: Heads,
    k: Heads,
    v: Heads,
    limits: Limits,
    mask: Mask,
    added: Heads,
    of_queries: Places,
    of_keys: Places,
    bias: Matrix,
    window: int,
    scale: float,
    seed: Seed,
    threshold: int,
    rescale: float,
    grad: Heads,
    grad_q: HeadsOut,
    grad_k: HeadsOut,
    grad_v: HeadsOut,
    grad_added: HeadsOut,
    grad_bias: Workspace,
    sums: Workspace,
) -> None:
    """A task takes whole heads of keys, with all the query heads that share them, and `sums` their gradients.

    The last two gradients are empty if they are not needed. They start as zeros, and have a part for every head.
    """
    (batches, heads, queries, _), dropout = q.shape, (seed[0], threshold, rescale)
    masks, relative = (limits, mask, added), (of_queries, of_keys, bias, window)
    group, none = heads // k.shape[1], q[0, 0, :0]
    weights, slopes = blocks[2 * task[0]], blocks[2 * task[0] + 1]
    of_weights, of_slopes = factors[2 * task[0]], factors[2 * task[0] + 1]
    sum_k, sum_v, width = sums[2 * task[0], :, : k.shape[3]], sums[2 * task[0] + 1, :, : v.shape[3]], weights.shape[1]
    start, stop = share(task, batches * k.shape[1])
    for item in range(start * group, stop * group):
        batch, head = divmod(item, heads)
        shared, written = head // group, head % group > 0
        # Last block first: under a causal mask it reaches every key, so it can overwrite and the others add.
        for top in range((queries - 1) // width * width, -1, -width):
            count = min(width, queries - top)
            at, rows = (batch, head, top, count), slice(top, top + count)
            begin, end = _weights(q, k, masks, relative, scale, at, weights)
            keys, upstream = slice(begin, end), grad[batch, head, rows]
            if not written:
                for index in range(2 * task[0], 2 * task[0] + 2):
                    sums[index, :begin].fill(0)
                    sums[index, end:].fill(0)
            multiply(v[batch, shared, keys], upstream.T, slopes[keys, :count], f32(1), none, False)
            _drop_in_place(slopes, begin, end, item * queries + top, dropout)
            _back_through_softmax(weights, slopes, begin, end)
            _drop_in_place(weights, begin, end, item * queries + top, dropout)
            _as_factor(weights, of_weights, begin, end)
            _as_factor(slopes, of_slopes, begin, end)
            multiply(of_weights[keys, :count], upstream, sum_v[keys], f32(1), none, written)
            multiply(of_slopes[keys, :count], q[batch, head, rows], sum_k[keys], scale, none, written)
            multiply(of_slopes[keys, :count].T, k[batch, shared, keys], grad_q[batch, head, rows], scale, none, False)
            written = True
            if grad_bias.size:
                back_through_bias(slopes, begin, end, relative, at, grad_bias[batch, head])
            for i in range(count if grad_added.size else 0):
                for j in range(begin, end):
                    grad_added[batch, head, top + i, j] = slopes[j, i]
        if head % group == group - 1:
            _copy(sum_k, grad_k[batch, shared])
            _copy(sum_v, grad_v[batch, shared])
