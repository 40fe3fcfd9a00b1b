"""Primitives that work element by element. Each returns its value, then the derivative for each input.

The fast half runs these very definitions on symbols, which is how it generates kernels from them.
"""

import math
import operator
from typing import Any

import numpy as np

from tinygrad_gpt import backend
from tinygrad_gpt.backend import Array, DType, array_module
from tinygrad_gpt.tensor.operation import Rule, op
from tinygrad_gpt.tensor.spellings import device_and_dtype
from tinygrad_gpt.tensor.tensor import Operand, Tensor

COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")


def float_dtype(x: Array) -> Any:
    return x.dtype if backend.is_float(x.dtype) else np.dtype(np.float32)


def as_float(x: Array) -> Array:
    """Integers enter float math as float32, where numpy would make them float64."""
    return x if x.dtype.kind == "f" else x.astype(float_dtype(x), copy=False)


def widest_float(dtypes: list[Any]) -> Any:
    """The type that holds all the floats among these, or None. For float16 with bfloat16 it is float32."""
    floats = set(filter(backend.is_float, dtypes))
    if len(floats) > 1:
        return max(map(backend.wide_dtype, floats), key=lambda x: x.itemsize)
    return next(iter(floats), None)


def promote(a: Array, b: Array, to_float: bool = False) -> tuple[Array, Array]:
    """Two operands as arrays of one dtype. Neither a scalar nor an integer ever widens a float array."""
    dtype = getattr(a, "dtype", None)
    if dtype is not None and dtype.kind == "f" and (type(b) is float or getattr(b, "dtype", None) is dtype):
        return a, b  # the usual case
    arrays = [x for x in (a, b) if hasattr(x, "dtype")]
    for x in (a, b):
        if not hasattr(x, "dtype") and not isinstance(x, int | float):
            raise TypeError(f"an operand must be a Tensor, an array, a list or a number; got {type(x).__name__}")
    if (widest := widest_float([x.dtype for x in arrays])) is not None:
        dtype = widest
    elif to_float or isinstance(a, float) or isinstance(b, float):
        dtype = np.dtype(np.float32)
    else:
        dtype = np.result_type(*(getattr(x, "dtype", x) for x in (a, b)))
    a, b = (x.astype(dtype, copy=False) if hasattr(x, "dtype") else dtype.type(x) for x in (a, b))
    return a, b


def module_of(*operands: Array) -> Any:
    return array_module(next(filter(backend.is_array, operands), None))


@op
def add(a: Array, b: Array) -> Rule:
    a, b = promote(a, b)
    return a + b, lambda grad: grad, lambda grad: grad


@op
def subtract(a: Array, b: Array) -> Rule:
    a, b = promote(a, b)
    return a - b, lambda grad: grad, lambda grad: -grad


@op
def multiply(a: Array, b: Array) -> Rule:
    a, b = promote(a, b)
    return a * b, lambda grad: grad * b, lambda grad: grad * a


@op
def divide(a: Array, b: Array) -> Rule:
    a, b = promote(a, b, to_float=True)
    y = a / b
    return y, lambda grad: grad / b, lambda grad: -grad * y / b


@op
def power(a: Array, b: Array) -> Rule:
    a, b = promote(a, b)
    y = a**b
    # The comparisons keep 0 ** -1 and log(0) out of derivatives that are simply zero there.
    return (
        y,
        lambda grad: grad * b * a ** (b - ((b != 0) | (a != 0) if isinstance(b, Tensor) else b != 0)),
        lambda grad: grad * y * array_module(a).log(a + (a == 0)),
    )


@op
def negative(x: Array) -> Rule:
    return -x, lambda grad: -grad


@op
def absolute(x: Array) -> Rule:
    return abs(x), lambda grad: grad * array_module(x).sign(x)


@op
def compare(a: Array, b: Array, *, how: str) -> Rule:
    """A comparison, by numpy's name for it. Its result has no gradient."""
    return getattr(module_of(a, b), how)(a, b), None, None


@op
def bitwise(a: Array, b: Array, *, how: str) -> Rule:
    return getattr(module_of(a, b), how)(a, b), None, None


@op
def invert(x: Array) -> Rule:
    return ~x, None


@op
def where(condition: Array, a: Array, b: Array) -> Rule:
    """`a` where the condition holds, and `b` elsewhere."""
    xp = module_of(condition, a, b)
    a, b = promote(a, b)
    condition = condition if hasattr(condition, "dtype") else np.bool_(condition)  # CuPy takes no Python number there
    y = xp.where(condition, a, b).astype(a.dtype, copy=False)  # CuPy widens bfloat16 here
    return y, None, lambda grad: xp.where(condition, grad, 0), lambda grad: xp.where(condition, 0, grad)


def _winners_share(grad: Array, wins: Array, ties: Array) -> Array:
    return grad * wins + grad * ties / 2


@op
def maximum(a: Array, b: Array) -> Rule:
    """The larger of each pair. Equals share the gradient."""
    a, b = promote(a, b)
    y = module_of(a, b).maximum(a, b)
    return y, lambda grad: _winners_share(grad, a > b, a == b), lambda grad: _winners_share(grad, b > a, a == b)


@op
def minimum(a: Array, b: Array) -> Rule:
    """The smaller of each pair. Equals share the gradient."""
    a, b = promote(a, b)
    y = module_of(a, b).minimum(a, b)
    return y, lambda grad: _winners_share(grad, a < b, a == b), lambda grad: _winners_share(grad, b < a, a == b)


def clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """A value on a bound keeps its whole gradient. A bound that is NaN gives NaN."""
    given = x
    for bound, beyond, limit in ((min, operator.lt, "min"), (max, operator.gt, "max")):
        if x.dtype.kind in "iu" and type(bound) is int and not beyond(getattr(np.iinfo(x.dtype), limit), bound):
            continue  # no value of this dtype is beyond it, and it may not fit
        if isinstance(bound, int | float) and not math.isnan(bound):
            x = where(beyond(x, bound), bound, x)
        elif bound is not None:
            x = where(beyond(x, bound) | compare(bound, bound, how="not_equal").to(x.device), bound, x)
    return x.copy() if x is given else x


# Devices, dtypes and copies


@op
def cast(x: Array, *, dtype: np.dtype[Any]) -> Rule:
    return x.astype(dtype), lambda grad: grad


@op
def copy(x: Array) -> Rule:
    """The same values in memory of their own, and in the graph."""
    return x.copy(), lambda grad: grad


@op
def transfer(x: Array, *, device: str) -> Rule:
    home = backend.device_of(x)
    return backend.to_device(x, device), lambda grad: backend.to_device(grad, home)


@transfer.on_tensors
def _(x: Tensor, *, device: str) -> Rule:
    return x.to(device), lambda grad: grad.to(x.device)


cast.keeps_inputs = copy.keeps_inputs = False


def to(x: Tensor, device: str | DType | Tensor | None = None, dtype: DType | None = None) -> Tensor:
    """On another device, in another dtype, or both, which another Tensor may give. It is `x` if nothing changes."""
    if isinstance(device, Tensor):
        dtype, device = device.dtype if dtype is None else dtype, device.device
    device, dtype = device_and_dtype(device, dtype)
    moved = x if device is None or device == x.device else transfer(x, device=device)
    return moved if dtype is None or (dtype := backend.as_dtype(dtype)) == x.dtype else cast(moved, dtype=dtype)


def astype(x: Tensor, dtype: DType, copy: bool = True) -> Tensor:
    """As in numpy, it is a copy even if the dtype stays."""
    return cast(x, dtype=backend.as_dtype(dtype)) if copy else to(x, dtype=dtype)


def detach(x: Tensor) -> Tensor:
    """The same memory, outside the graph."""
    x.share(same := Tensor.wrap(x._data), detached=True)
    return same
