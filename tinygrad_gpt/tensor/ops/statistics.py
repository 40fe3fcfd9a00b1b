"""Formulas that sum up an axis, over the primitives of reductions.py."""

import math

import numpy as np

from tinygrad_gpt.backend import is_float, wide_dtype
from tinygrad_gpt.tensor.operation import fused
from tinygrad_gpt.tensor.ops import reductions
from tinygrad_gpt.tensor.ops.arithmetic import float_dtype, where
from tinygrad_gpt.tensor.ops.reductions import Axis, Chosen, axes_of, chosen
from tinygrad_gpt.tensor.ops.selecting import sort
from tinygrad_gpt.tensor.ops.views import along, concatenate
from tinygrad_gpt.tensor.spellings import takes_dim, two_meanings
from tinygrad_gpt.tensor.tensor import Tensor

DIVISORS = "(axis=1) divides by n, and (dim=1) by n - 1"


def _sample_var(x: Tensor, axis: Axis = None, keepdims: bool = False, *, ddof: int = 1) -> Tensor:
    return var(x, axis=axis, keepdims=keepdims, ddof=ddof)


def _sample_std(x: Tensor, axis: Axis = None, keepdims: bool = False, *, ddof: int = 1) -> Tensor:
    return std(x, axis=axis, keepdims=keepdims, ddof=ddof)


@two_meanings(_sample_var, f"var{DIVISORS}")
def var(x: Tensor, axis: Axis = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """The sum of the squared deviations, over their number less `ddof`."""
    return reductions.var(x, axis=axis, keepdims=keepdims, ddof=ddof)


@two_meanings(_sample_std, f"std{DIVISORS}")
def std(x: Tensor, axis: Axis = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    return _root(var(x.to("float64"), axis=axis, keepdims=keepdims, ddof=ddof), 2).to(float_dtype(x))


def _root(x: Tensor, degree: float) -> Tensor:
    flat: Tensor = x == 0  # the slope is infinite there, and the gradient is taken to be 0
    lifted = where(flat, 1, x)
    return where(flat, 0, lifted.sqrt() if degree == 2 else lifted ** (1 / degree))


def _as_last_axis(x: Tensor, axis: Axis, keepdims: bool) -> tuple[Tensor, list[int]]:
    """`x` with these axes joined into its last one, and the shape that reducing them gives."""
    axes = axes_of(x, axis)
    others = [at for at in range(x.ndim) if at not in axes]
    rows = x.transpose([*others, *axes]).reshape(*(x.shape[at] for at in others), math.prod(x.shape[at] for at in axes))
    return rows, [1 if at in axes else size for at, size in enumerate(x.shape) if keepdims or at in others]


@takes_dim
def prod(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    rows, shape = _as_last_axis(x, axis, keepdims)
    rows = rows.to(wide_dtype(x.dtype) if is_float(x.dtype) else np.zeros(0, x.dtype).prod().dtype)
    rows = rows if rows.shape[-1] else rows.sum(-1, keepdims=True) + 1
    while (size := rows.shape[-1]) > 1:  # halves are multiplied, and nothing is divided, so zeros are fine
        first, second, odd = rows.split([size // 2, size - size % 2], axis=-1)
        rows = concatenate([first * second, odd], -1) if size % 2 else first * second
    return rows.reshape(shape).astype(x.dtype if is_float(x.dtype) else rows.dtype, copy=True)


def _lower_median(x: Tensor, axis: int, keepdims: bool = False) -> Chosen:
    middle = x.argsort(axis).index_select(axis, [(x.shape[axis] - 1) // 2])
    first_nan = x.isnan().argmax(axis, keepdims=True)
    return chosen(x, where(x.isnan().any(axis, keepdims=True), first_nan, middle), axis, keepdims)


@two_meanings(_lower_median, "median(axis=1) gives the values, and median(dim=1) (values, indices)", lambda *_: False)
def median(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The middle value, or the mean of the two in the middle, as in numpy."""
    rows, shape = _as_last_axis(x, axis, keepdims)
    size = rows.shape[-1]
    middle = sort(rows, axis=-1)[along(rows.ndim - 1, slice((size - 1) // 2, size // 2 + 1))].mean(-1)
    return where(rows.isnan().any(-1), math.nan, middle).reshape(shape)


@fused
def logsumexp(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), which does not overflow. Where it is infinite, its gradient is 0."""
    wide = x.to(wide_dtype(float_dtype(x)))
    if not x.size:
        return (wide.sum(axis, keepdims) - math.inf).to(float_dtype(x))
    peak = wide.detach().max(axis=axis, keepdims=True)  # the shift changes nothing
    shifted = where(peak.isinf(), 0, wide) - where(peak.isinf(), 0, peak)
    y = (shifted.exp().sum(axis, keepdims=True).log() + peak).to(float_dtype(x))
    del wide, peak, shifted  # or the kernel would have to store them
    return y if keepdims else y.squeeze(axes_of(x, axis))


@fused
def norm(x: Tensor, ord: float = 2, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """sum(|x| ** ord) ** (1 / ord), with all these axes taken as one vector. At zero its gradient is 0."""
    if isinstance(ord, str):
        raise ValueError(f"ord must be a number, and 2 gives a matrix's Frobenius norm; got {ord!r}")
    if ord == 0:
        return (x != 0).sum(axis, keepdims).to(float_dtype(x))
    extreme = reductions.max if ord > 0 else reductions.min
    if abs(ord) == math.inf and x.size:
        return extreme(abs(x.to(float_dtype(x))), axis=axis, keepdims=keepdims)
    wide = x.to("float64")  # the powers of large float32 values overflow
    if ord in (1, 2) or not x.size:
        y = _root((wide * wide).sum(axis, keepdims), 2) if ord == 2 else abs(wide).sum(axis, keepdims)
        return y.to(float_dtype(x))
    unit = extreme(abs(wide.detach()), axis, keepdims=True)  # so that no power is above 1
    is_plain = (unit != 0) & (unit != math.inf)
    ratios = where(is_plain, abs(wide), 1) / where(is_plain, unit, 1)
    powers = where(ratios == 0, 0, where(ratios == 0, 1, ratios) ** ord)
    y = (unit * _root(powers.sum(axis, keepdims=True), ord)).to(float_dtype(x))
    return y if keepdims else y.squeeze(axes_of(x, axis))


@fused
def normalize(x: Tensor, p: float = 2, axis: Axis = None, eps: float = 1e-12) -> Tensor:
    """Divide by the `p`-norm along an axis, or by `eps` if that is larger. A vector or a matrix takes its last axis."""
    if axis is None and x.ndim > 2:  # PyTorch would take axis 1, and most people mean the last
        raise ValueError(f"say along which axis of shape {x.shape} to normalize, as in axis=-1")
    wide = x.to("float64")
    y = wide / norm(wide, p, -1 if axis is None else axis, True).clip(eps)
    return y.to(x.dtype if is_float(x.dtype) else "float32")
