"""The table of a Tensor's operators and methods. Each is an op, or a formula, of a module in ops/."""

from collections.abc import Callable
from typing import Any

from tinygrad_gpt.tensor import graph, hooks, writing
from tinygrad_gpt.tensor.operation import op
from tinygrad_gpt.tensor.ops import (
    arithmetic,
    cumulative,
    einsum,
    functions,
    indexing,
    padding,
    rearranging,
    reductions,
    selecting,
    statistics,
    views,
)
from tinygrad_gpt.tensor.tensor import Tensor, extend_tensor
from tinygrad_gpt.tensor.writing import in_place


def operators(primitive: op) -> tuple[Callable[..., Tensor], Callable[..., Tensor], Callable[..., Tensor]]:
    """For `x + y`, for `2 + x` and for `x += y`."""
    return primitive.method(), primitive.reflected(), in_place(primitive)


def named(how: str) -> Callable[..., Tensor]:
    return (arithmetic.bitwise if how in arithmetic.BITWISE else arithmetic.compare).method(how=how)


@extend_tensor
class Methods:
    __slots__ = ()

    # Operators

    __add__, __radd__, __iadd__ = operators(arithmetic.add)
    __sub__, __rsub__, __isub__ = operators(arithmetic.subtract)
    __mul__, __rmul__, __imul__ = operators(arithmetic.multiply)
    __truediv__, __rtruediv__, __itruediv__ = operators(arithmetic.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = operators(functions.floor_divide)
    __mod__, __rmod__, __imod__ = operators(functions.remainder)
    __pow__, __rpow__, __ipow__ = operators(arithmetic.power)
    __matmul__, __rmatmul__, __imatmul__ = operators(reductions.matmul)
    __neg__, __abs__ = arithmetic.negative.method(), arithmetic.absolute.method()
    __invert__ = arithmetic.invert.method()
    __eq__, __ne__ = named("equal"), named("not_equal")  # type: ignore[assignment]
    __lt__, __le__ = named("less"), named("less_equal")
    __gt__, __ge__ = named("greater"), named("greater_equal")
    __and__ = __rand__ = named("bitwise_and")
    __or__ = __ror__ = named("bitwise_or")
    __xor__ = __rxor__ = named("bitwise_xor")
    __iand__, __ior__, __ixor__ = in_place(__and__), in_place(__or__), in_place(__xor__)

    def __pos__(self: Any) -> Tensor:
        return self  # type: ignore[no-any-return]

    __hash__ = object.__hash__  # by identity, so that a Parameter can key a dict

    __getitem__, __setitem__ = indexing.getitem, writing.setitem

    # Element by element

    abs, sign, sqrt = arithmetic.absolute.method(), functions.sign.method(), functions.sqrt.method()
    exp, exp2, expm1 = functions.exp.method(), functions.exp2.method(), functions.expm1.method()
    log, log1p = functions.log.method(), functions.log1p.method()
    log2, log10 = functions.log2.method(), functions.log10.method()
    sigmoid, erf = functions.sigmoid.method(), functions.erf.method()
    sin, cos, tan = functions.sin.method(), functions.cos.method(), functions.tan.method()
    sinh, cosh, tanh = functions.sinh.method(), functions.cosh.method(), functions.tanh.method()
    arcsin, arccos, arctan = functions.arcsin.method(), functions.arccos.method(), functions.arctan.method()
    arcsinh, arccosh, arctanh = functions.arcsinh.method(), functions.arccosh.method(), functions.arctanh.method()
    maximum, minimum = arithmetic.maximum.method(), arithmetic.minimum.method()
    logaddexp, arctan2 = functions.logaddexp.method(), functions.arctan2.method()
    floor_divide, remainder = __floordiv__, __mod__
    floor, ceil, trunc, round = functions.floor, functions.ceil, functions.trunc, functions.round
    square, reciprocal, rsqrt = functions.square, functions.reciprocal, functions.rsqrt
    isnan, isinf, isfinite = functions.isnan, functions.isinf, functions.isfinite
    isposinf, isneginf, nan_to_num = functions.isposinf, functions.isneginf, functions.nan_to_num
    clip, lerp = arithmetic.clip, functions.lerp

    # Along axes

    sum, mean, var, std = reductions.sum_of, reductions.mean_of, statistics.var, statistics.std
    max, min, argmax, argmin = reductions.max, reductions.min, reductions.argmax, reductions.argmin
    any, all, prod, median = reductions.any, reductions.all, statistics.prod, statistics.median
    logsumexp, norm, normalize = statistics.logsumexp, statistics.norm, statistics.normalize
    cumsum, cumprod = cumulative.cumsum, cumulative.cumprod
    cummax, logcumsumexp = cumulative.cummax, cumulative.logcumsumexp
    outer = einsum.outer

    # Selecting

    sort, argsort, topk = selecting.sort, selecting.argsort, selecting.topk
    gather, scatter, scatter_add = selecting.gather, selecting.scatter, selecting.scatter_add
    index_select, index_add, one_hot = selecting.index_select, selecting.index_add, selecting.one_hot
    masked_fill, masked_select = selecting.masked_fill, selecting.masked_select
    nonzero, multinomial = selecting.nonzero, selecting.multinomial

    # Shapes

    reshape, broadcast_to = views.reshaped, views.broadcast
    transpose, swapaxes, moveaxis = views.transpose, views.swapped, rearranging.moveaxis
    squeeze, unsqueeze = rearranging.squeeze, rearranging.unsqueeze
    flatten, unflatten = rearranging.flatten, rearranging.unflatten
    split, chunk = views.split, rearranging.chunk
    tile, repeat_interleave = rearranging.tile, rearranging.repeat_interleave
    flip, roll, pad = rearranging.flip, rearranging.roll, padding.pad
    tril, triu, diagonal, diag = rearranging.tril, rearranging.triu, rearranging.diagonal, rearranging.diag

    T = property(views.transpose)

    @property
    def mT(self: Any) -> Tensor:
        """With the last two axes exchanged."""
        return views.swapped(self, -1, -2)

    # Devices, dtypes, writes and the graph

    to, astype, copy, detach = arithmetic.to, arithmetic.astype, arithmetic.copy.method(), arithmetic.detach
    assign, data = writing.assign, property(writing.get_data, writing.set_data)
    backward, retain_grad, register_hook = graph.backward, hooks.retain_grad, hooks.register_hook

    def __dlpack__(self: Any, **options: Any) -> Any:
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self: Any) -> Any:
        return self.data.__dlpack_device__()
