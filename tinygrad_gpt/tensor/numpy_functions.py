"""numpy's functions on Tensors. One that we have runs as our op. Others run on copies, unless a gradient is lost."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_gpt.backend import is_float
from tinygrad_gpt.backend.trees import leaves, tree_map
from tinygrad_gpt.tensor.operation import as_arrays, op
from tinygrad_gpt.tensor.ops import arithmetic, einsum, functions, padding, rearranging, reductions, views
from tinygrad_gpt.tensor.ops.constructors import as_tensors
from tinygrad_gpt.tensor.tensor import Operand, Tensor, can_get_gradient, extend_tensor


def _truths(how: str) -> Callable[..., Any]:
    return lambda *operands: arithmetic.bitwise(*(x != 0 for x in as_tensors(*operands)), how=how)


UFUNCS: dict[str, Callable[..., Any]] = {
    **{x.name: x for module in (arithmetic, functions) for x in vars(module).values() if isinstance(x, op)},
    **{name: functools.partial(arithmetic.compare, how=name) for name in arithmetic.COMPARISONS},
    **{name: functools.partial(arithmetic.bitwise, how=name) for name in arithmetic.BITWISE},
    **{f"logical_{name}": _truths(f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{name: getattr(functions, name) for name in ("floor", "ceil", "trunc", "square", "reciprocal")},
    **{name: getattr(functions, name) for name in ("isnan", "isinf", "isfinite")},
    "matmul": reductions.matmul,
    "rint": functions.round,
    "fabs": arithmetic.absolute,
    "expit": functions.sigmoid,
    "positive": arithmetic.copy,
    "logical_not": lambda x: x == 0,
}


def _dot(a: Operand, b: Operand) -> Tensor:
    left, right = as_tensors(a, b)
    return _tensordot(left, right, ([-1], [-min(2, right.ndim)])) if left.ndim and right.ndim else left * right


def _tensordot(a: Operand, b: Operand, axes: Any = 2) -> Tensor:
    left, right = as_tensors(a, b)
    ours, theirs = (
        (range(-axes, 0), range(axes)) if isinstance(axes, int) else (np.atleast_1d(x).tolist() for x in axes)
    )
    first, second = list("abcdefghijklm"[: left.ndim]), list("nopqrstuvwxyz"[: right.ndim])
    for at, other in zip(ours, theirs, strict=True):
        if left.shape[at] != right.shape[other]:
            raise ValueError(f"cannot sum axis {at} of shape {left.shape} with axis {other} of shape {right.shape}")
        second[other] = first[at]
    kept = [letter for letter in first + second if (letter in first) != (letter in second)]
    return einsum.einsum(f"{''.join(first)},{''.join(second)}->{''.join(kept)}", left, right)


def _norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord in (None, "fro"):
        return x.norm(2, axis, keepdims)
    return x.norm(ord, axis, keepdims) if (x.ndim if axis is None else np.size(axis)) == 1 else NotImplemented


def _take_along_axis(arr: Operand, indices: Operand, axis: int | None = -1) -> Tensor:
    x, index = as_tensors(arr, indices)
    x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    shape = [size if at == axis % x.ndim or size != 1 else x.shape[at] for at, size in enumerate(index.shape)]
    whole = [*shape[: axis % x.ndim], x.shape[axis], *shape[axis % x.ndim + 1 :]]
    return x.broadcast_to(whole).gather(axis, index.broadcast_to(shape))


def _diff(a: Tensor, n: int = 1, axis: int = -1) -> Any:
    for _ in range(n):
        a = a[views.along(axis % a.ndim, slice(1, None))] - a[views.along(axis % a.ndim, slice(-1))]
    return a


def _at_least(ndim: int, arrays: Any) -> list[Tensor]:
    return [x.reshape((1,) * (ndim - x.ndim) + x.shape) for x in as_tensors(*arrays)]


def _reduction(name: str) -> Callable[..., Any]:
    return lambda a, axis=None, *, keepdims=False: getattr(a, name)(axis=axis, keepdims=keepdims)


# Each has numpy's names for its parameters, and leaves out those that it does not support.
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    **{getattr(np, name): _reduction(name) for name in ("max", "min", "prod", "median")},
    np.amax: _reduction("max"),
    np.amin: _reduction("min"),
    np.sum: lambda a, axis=None, dtype=None, *, keepdims=False: a.sum(axis, keepdims, dtype=dtype),
    np.mean: lambda a, axis=None, dtype=None, *, keepdims=False: a.mean(axis, keepdims, dtype=dtype),
    np.var: lambda a, axis=None, *, ddof=0, keepdims=False: a.var(axis, keepdims, ddof=ddof),
    np.std: lambda a, axis=None, *, ddof=0, keepdims=False: a.std(axis, keepdims, ddof=ddof),
    np.cumsum: lambda a, axis=None: a.cumsum(axis),
    np.cumprod: lambda a, axis=None: a.cumprod(axis),
    np.linalg.norm: _norm,
    np.diff: _diff,
    np.trace: lambda a, offset=0, axis1=0, axis2=1: a.diagonal(offset, axis1, axis2).sum(-1),
    np.where: lambda condition, x, y: arithmetic.where(condition, x, y),
    np.clip: lambda a, a_min=None, a_max=None, *, min=None, max=None: arithmetic.clip(
        arithmetic.clip(as_tensors(a)[0], a_min, a_max), min, max
    ),
    np.round: lambda a, decimals=0: a.round(decimals),
    np.around: lambda a, decimals=0: a.round(decimals),
    np.nan_to_num: functions.nan_to_num,
    np.dot: _dot,
    np.tensordot: _tensordot,
    np.outer: einsum.outer,
    np.einsum: lambda *operands, optimize=False: (
        einsum.einsum(*operands) if isinstance(operands[0], str) else NotImplemented
    ),
    np.sort: lambda a, axis=-1, kind=None, *, stable=None: a.sort(axis=axis),
    np.take: lambda a, indices, axis=None: (
        a.flatten().index_select(0, indices) if axis is None else a.index_select(axis, indices)
    ),
    np.take_along_axis: _take_along_axis,
    np.copy: lambda a: a.copy(),
    np.astype: lambda x, dtype, *, copy=True: x.astype(dtype, copy),
    np.reshape: lambda a, shape: a.reshape(shape),
    np.ravel: lambda a: a.flatten(),
    np.transpose: lambda a, axes=None: a.T if axes is None else a.transpose(axes),
    np.swapaxes: lambda a, axis1, axis2: a.swapaxes(axis1, axis2),
    np.moveaxis: lambda a, source, destination: a.moveaxis(source, destination),
    np.squeeze: lambda a, axis=None: a.squeeze(axis),
    np.expand_dims: lambda a, axis: a.unsqueeze(axis),
    np.broadcast_to: lambda array, shape: array.broadcast_to(shape),
    np.concatenate: lambda arrays, axis=0: (
        views.concatenate(list(arrays), axis) if axis is not None else NotImplemented
    ),
    np.stack: lambda arrays, axis=0: views.stack(as_tensors(*arrays), axis),
    np.vstack: lambda tup: views.concatenate(_at_least(2, tup)),
    np.hstack: lambda tup: views.concatenate(parts := _at_least(1, tup), min(1, parts[0].ndim - 1)),
    np.split: lambda ary, indices_or_sections, axis=0: list(ary.split(indices_or_sections, axis=axis)),
    np.flip: lambda m, axis=None: m.flip(axis),
    np.roll: lambda a, shift, axis=None: a.roll(shift, axis),
    np.tile: lambda A, reps: A.tile(reps),
    np.repeat: lambda a, repeats, axis=None: a.repeat_interleave(repeats, axis),
    np.pad: lambda array, pad_width, mode="constant", *, constant_values=0, end_values=0: padding.pad(
        array, pad_width, mode, constant_values=constant_values, end_values=end_values
    ),
    np.tril: lambda m, k=0: m.tril(k),
    np.triu: lambda m, k=0: m.triu(k),
    np.diag: lambda v, k=0: v.diag(k),
    np.diagonal: lambda a, offset=0, axis1=0, axis2=1: a.diagonal(offset, axis1, axis2),
    np.meshgrid: lambda *xi, indexing="xy": rearranging.meshgrid(*xi, indexing=indexing),
}
OF_SHAPES = (np.shape, np.ndim, np.size, np.zeros_like, np.ones_like, np.empty_like)  # they read no values
FOR_LOOKING = (np.histogram, np.histogram2d, np.histogramdd, np.histogram_bin_edges)  # floats, but no gradient
WRITING = (np.copyto, np.put, np.putmask, np.place, np.put_along_axis, np.fill_diagonal)


@extend_tensor
class NumpyProtocols:
    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """`array * tensor` comes here, and so does `np.exp(tensor)`."""
        name = ufunc.__name__
        if targets := inputs[:1] if method == "at" else options.get("out"):  # as in `weight.data -= lr * weight.grad`
            if any(isinstance(x, Tensor) for x in targets) or _needs_gradient(inputs):
                raise _refusal(name)
            return getattr(ufunc, method)(*as_arrays(inputs), **options)
        if method != "__call__" or options or name not in UFUNCS:
            return _on_copies(getattr(ufunc, method), name, inputs, options)
        if name in arithmetic.COMPARISONS + arithmetic.BITWISE:
            # numpy has made a scalar into an array, which would promote
            inputs = tuple(x[()] if type(x) is np.ndarray else x for x in inputs)
        return UFUNCS[name](*inputs)

    def __array_function__(self, function: Any, _: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if function in OF_SHAPES:
            inputs, options = _replaced(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), (inputs, options))
            return function(*inputs, **options)
        ours = FUNCTIONS.get(function)
        if ours and _fits(ours, inputs, options) and (result := ours(*inputs, **options)) is not NotImplemented:
            return result
        target = inputs[0] if function in WRITING and inputs else options.get("out")
        if isinstance(target, Tensor) or (target is not None and _needs_gradient((inputs, options))):
            raise _refusal(function.__name__)
        return _on_copies(function, function.__name__, inputs, options)


_signature = functools.cache(inspect.signature)


def _fits(function: Callable[..., Any], inputs: Any, options: Any) -> bool:
    try:
        _signature(function).bind(*inputs, **options)
    except TypeError:
        return False
    return True


def _on_copies(function: Callable[..., Any], name: str, inputs: Any, options: Any) -> Any:
    arrays, plain_options = _replaced(lambda x: x.detach().numpy(), (inputs, options))
    result = function(*arrays, **plain_options)
    parts = result if isinstance(result, tuple | list) else [result]
    floats = [
        x for x in parts if isinstance(x, float) or (hasattr(x, "dtype") and (is_float(x.dtype) or x.dtype.kind == "c"))
    ]
    given = (inputs[1:], options) if function is np.full_like else (inputs, options)
    if floats and function not in FOR_LOOKING and _needs_gradient(given):
        raise TypeError(
            f"numpy's {name} has no op here for these arguments, so it would drop the gradient. "
            "Use the Tensor's own methods, or give it `x.detach()` or the raw array if no gradient is wanted"
        )
    return result


def _replaced(change: Callable[[Tensor], Any], value: Any) -> Any:
    return tree_map(lambda x: change(x) if isinstance(x, Tensor) else x, value)


def _needs_gradient(value: Any) -> bool:
    return any(isinstance(x, Tensor) and can_get_gradient(x) for x in leaves(value))


def _refusal(name: str) -> Exception:
    return TypeError(
        f"numpy's {name} cannot write to a Tensor, nor put one that needs a gradient into an array. "
        "Give it the raw array, `x.data`, or write `array = array + x` for a new Tensor"
    )
