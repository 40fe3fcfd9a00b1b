"""Running totals: each element is combined with all those before it along an axis."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tinygrad_gpt.backend import Array, array_module, is_float, wide_dtype, widened
from tinygrad_gpt.tensor.operation import Rule, op
from tinygrad_gpt.tensor.ops.arithmetic import float_dtype, to, where
from tinygrad_gpt.tensor.ops.constructors import arange
from tinygrad_gpt.tensor.ops.functions import logaddexp
from tinygrad_gpt.tensor.ops.reductions import Chosen
from tinygrad_gpt.tensor.spellings import takes_dim
from tinygrad_gpt.tensor.tensor import Tensor

Parts = Sequence[Any]  # arrays or Tensors of one shape


def scan(combine: Callable[[Parts, Parts], Parts], parts: Parts) -> Parts:
    """The running totals along the first axis, for any associative `combine(earlier, later)`.

    Neighbours are combined in pairs, the pairs are scanned, and the gaps are filled. So it takes log(n) rounds.
    """
    size, xp = len(parts[0]), array_module(parts[0])
    if size < 2:
        return parts
    odd = scan(combine, combine([x[:-1:2] for x in parts], [x[1::2] for x in parts]))
    even = combine([x[: (size - 1) // 2] for x in odd], [x[2::2] for x in parts])
    results = []
    for x, at_odd, at_even in zip(parts, odd, even, strict=True):
        pairs = xp.concatenate([at_odd[: len(at_even), None], at_even[:, None]], 1)
        results.append(xp.concatenate([x[:1], pairs.reshape(2 * len(pairs), *x.shape[1:]), at_odd[len(at_even) :]]))
    return results


@op
def running_sum(x: Array, *, axis: int) -> Rule:
    flip = array_module(x).flip
    y = widened(x).cumsum(axis)
    return _like(y, x), lambda grad: flip(flip(widened(grad), axis).cumsum(axis), axis)


@op
def running_product(x: Array, *, axis: int) -> Rule:
    xp, y = array_module(x), widened(x).cumprod(axis)

    def backward(grad: Array) -> Array:
        """The product before x[i], times s[i] = grad[i] + x[i + 1] * s[i + 1]. Zeros are fine: nothing divides."""
        factors, before, grads = (each.astype(np.float64).swapaxes(0, axis) for each in (x, y, grad))
        following = xp.concatenate([factors[1:], factors[:1]])  # the last is never used
        sums = scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (following[::-1], grads[::-1]))[1][::-1]
        return xp.concatenate([sums[:1], before[:-1] * sums[1:]]).swapaxes(0, axis)

    return _like(y, x), backward


def _like(y: Array, x: Array) -> Array:
    return y.astype(x.dtype, copy=False) if is_float(x.dtype) else y


def _with_axis(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    x = x.flatten() if axis is None or not x.ndim else x
    return x, normalize_axis_index(axis or 0, x.ndim)


@takes_dim
def cumsum(x: Tensor, axis: int | None = None) -> Tensor:
    x, axis = _with_axis(x, axis)
    return running_sum(x, axis=axis)


@takes_dim
def cumprod(x: Tensor, axis: int | None = None) -> Tensor:
    x, axis = _with_axis(x, axis)
    return running_product(x, axis=axis)


@takes_dim
def logcumsumexp(x: Tensor, axis: int | None = None) -> Tensor:
    """log(cumsum(exp(x))), which neither overflows nor underflows."""
    x, axis = _with_axis(x, axis)
    (y,) = scan(lambda a, b: [logaddexp(a[0], b[0])], [x.to(wide_dtype(float_dtype(x))).swapaxes(0, axis)])
    return to(y.swapaxes(0, axis), float_dtype(x))


@takes_dim
def cummax(x: Tensor, axis: int | None = None) -> Chosen:
    """The largest value so far, and its index. Of equals the last is taken, and NaN is the largest."""
    x, axis = _with_axis(x, axis)

    def larger(earlier: Parts, later: Parts) -> Parts:
        wins = (later[0] >= earlier[0]) | later[0].isnan()
        return [where(wins, new, old) for old, new in zip(earlier, later, strict=True)]

    values = x.swapaxes(0, axis)
    indices = arange(len(values), device=x.device)[:, *[None] * (x.ndim - 1)].broadcast_to(values.shape)
    return Chosen(*(part.swapaxes(0, axis) for part in scan(larger, [values, indices])))
