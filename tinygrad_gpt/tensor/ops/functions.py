"""The functions of mathematics, element by element: primitives as in arithmetic.py, then formulas over them."""

import math

from tinygrad_gpt import backend
from tinygrad_gpt.backend import Array, array_module, is_float
from tinygrad_gpt.tensor.operation import Rule, op
from tinygrad_gpt.tensor.ops.arithmetic import as_float, module_of, promote, where
from tinygrad_gpt.tensor.tensor import Operand, Tensor

# Logarithms and powers


@op
def exp(x: Array) -> Rule:
    y = array_module(x).exp(as_float(x))
    return y, lambda grad: grad * y


@op
def log(x: Array) -> Rule:
    return array_module(x).log(as_float(x)), lambda grad: grad / x


@op
def sqrt(x: Array) -> Rule:
    y = array_module(x).sqrt(as_float(x))
    return y, lambda grad: grad / (y + y)


@op
def tanh(x: Array) -> Rule:
    y = array_module(x).tanh(as_float(x))
    return y, lambda grad: grad * (1 - y * y)


@op
def sigmoid(x: Array) -> Rule:
    xp, x = array_module(x), as_float(x)
    small = xp.exp(xp.where(x >= 0, -x, x))  # at most 1, so it cannot overflow; abs would put a kink at 0
    y = xp.where(x >= 0, 1, small) / (1 + small)
    return y.astype(x.dtype, copy=False), lambda grad: grad * small / (1 + small) ** 2


@op
def erf(x: Array) -> Rule:
    x = as_float(x)
    slope = 2 / math.sqrt(math.pi)
    return backend.erf(x).astype(x.dtype), lambda grad: grad * slope * array_module(x).exp(-(x.clip(-30, 30) ** 2))


@op
def log1p(x: Array) -> Rule:
    """log(1 + x), with all its digits where x is tiny."""
    return array_module(x).log1p(as_float(x)), lambda grad: grad / (1 + x)


@op
def expm1(x: Array) -> Rule:
    """exp(x) - 1, with all its digits where x is tiny."""
    xp = array_module(x)
    return xp.expm1(as_float(x)), lambda grad: grad * xp.exp(x)


@op
def log2(x: Array) -> Rule:
    return array_module(x).log2(as_float(x)), lambda grad: grad / x / math.log(2)


@op
def log10(x: Array) -> Rule:
    return array_module(x).log10(as_float(x)), lambda grad: grad / x / math.log(10)


@op
def exp2(x: Array) -> Rule:
    y = array_module(x).exp2(as_float(x))
    return y, lambda grad: grad * y * math.log(2)


@op
def logaddexp(a: Array, b: Array) -> Rule:
    """log(exp(a) + exp(b)), which does not overflow."""
    xp = module_of(a, b)
    a, b = promote(a, b, to_float=True)

    def share(own: Array, other: Array) -> Array:
        """sigmoid(own - other). Equal infinities have no difference, and get half each."""
        tied = (own == other) & (abs(own) == math.inf)
        lead = xp.where(tied, 0, own) - xp.where(tied, 0, other)
        small = xp.exp(xp.where(lead >= 0, -lead, lead))
        return xp.where(lead >= 0, 1, small) / (1 + small)

    return xp.logaddexp(a, b), lambda grad: grad * share(a, b), lambda grad: grad * share(b, a)


# Angles


@op
def sin(x: Array) -> Rule:
    xp = array_module(x)
    return xp.sin(as_float(x)), lambda grad: grad * xp.cos(x)


@op
def cos(x: Array) -> Rule:
    xp = array_module(x)
    return xp.cos(as_float(x)), lambda grad: -grad * xp.sin(x)


@op
def tan(x: Array) -> Rule:
    y = array_module(x).tan(as_float(x))
    return y, lambda grad: grad * (1 + y * y)


@op
def arcsin(x: Array) -> Rule:
    xp = array_module(x)
    return xp.arcsin(as_float(x)), lambda grad: grad / xp.sqrt((1 - x) * (1 + x))


@op
def arccos(x: Array) -> Rule:
    xp = array_module(x)
    return xp.arccos(as_float(x)), lambda grad: -grad / xp.sqrt((1 - x) * (1 + x))


@op
def arctan(x: Array) -> Rule:
    return array_module(x).arctan(as_float(x)), lambda grad: grad * _inverse_length(x, 1) ** 2


@op
def arctan2(y: Array, x: Array) -> Rule:
    """The angle of the point (x, y). At the origin its gradient is 0."""
    y, x = promote(y, x, to_float=True)
    return (
        module_of(y, x).arctan2(y, x),
        lambda grad: grad * x * (inverse := _inverse_length(x, y)) * inverse,
        lambda grad: -grad * y * (inverse := _inverse_length(x, y)) * inverse,
    )


@op
def sinh(x: Array) -> Rule:
    xp = array_module(x)
    return xp.sinh(as_float(x)), lambda grad: grad * xp.cosh(x)


@op
def cosh(x: Array) -> Rule:
    xp = array_module(x)
    return xp.cosh(as_float(x)), lambda grad: grad * xp.sinh(x)


@op
def arcsinh(x: Array) -> Rule:
    return array_module(x).arcsinh(as_float(x)), lambda grad: grad * _inverse_length(x, 1)


@op
def arccosh(x: Array) -> Rule:
    xp = array_module(x)
    return xp.arccosh(as_float(x)), lambda grad: grad / xp.sqrt(x - 1) / xp.sqrt(x + 1)


@op
def arctanh(x: Array) -> Rule:
    return array_module(x).arctanh(as_float(x)), lambda grad: grad / ((1 - x) * (1 + x))


def _inverse_length(a: Array, b: Array) -> Array:
    """1 / sqrt(a * a + b * b), where the squares might overflow. It is 0 at the origin and at infinity."""
    xp = module_of(a, b)
    scale = xp.maximum(abs(a), abs(b))
    plain = (scale != 0) & (scale != math.inf)
    scale = xp.where(plain, scale, 1)
    a, b = xp.where(plain, a / scale, 1), xp.where(plain, b / scale, 1)
    return plain / xp.sqrt(a * a + b * b) / scale


# Steps, whose gradient is zero


def _flat(grad: Array) -> Array:
    return array_module(grad).where(grad < grad, grad, 0)  # never true; grad * 0 would make NaN of an infinity


@op
def sign(x: Array) -> Rule:
    return x.astype(bool) if x.dtype == bool else array_module(x).sign(x), _flat


@op
def to_whole(x: Array, *, how: str) -> Rule:
    """Rounding, by numpy's name for it."""
    return getattr(array_module(x), how)(x) if is_float(x.dtype) else x.copy(), _flat


@op
def floor_divide(a: Array, b: Array) -> Rule:
    a, b = promote(a, b)
    return module_of(a, b).floor_divide(a, b), _flat, _flat


@op
def remainder(a: Array, b: Array) -> Rule:
    """It has the sign of `b`, as Python's has."""
    xp = module_of(a, b)
    a, b = promote(a, b)
    return xp.remainder(a, b), lambda grad: grad, lambda grad: -grad * xp.floor_divide(a, b)


# Formulas


def floor(x: Tensor) -> Tensor:
    return to_whole(x, how="floor")


def ceil(x: Tensor) -> Tensor:
    return to_whole(x, how="ceil")


def trunc(x: Tensor) -> Tensor:
    return to_whole(x, how="trunc")


def round(x: Tensor, decimals: int = 0) -> Tensor:
    """To the nearest, and a tie to the even one."""
    if decimals < 0:
        wide = x if is_float(x.dtype) else x.to("float64")
        return (round(wide / 10.0**-decimals) * 10.0**-decimals).to(x.dtype)
    if decimals and is_float(x.dtype):
        return round(x * 10.0**decimals) / 10.0**decimals
    return to_whole(x, how="rint")


def square(x: Tensor) -> Tensor:
    return x * x


def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


def rsqrt(x: Tensor) -> Tensor:
    """1 / sqrt(x)"""
    return x**-0.5


def lerp(start: Tensor, end: Operand, weight: Operand) -> Tensor:
    """`start + weight * (end - start)`, taken from the nearer end so that both ends are exact."""
    step = end - start
    if isinstance(weight, int | float):
        result: Tensor = start + weight * step if weight < 0.5 else end - (1 - weight) * step
        return result
    return where(weight < 0.5, start + weight * step, end - (1 - weight) * step)


def isnan(x: Tensor) -> Tensor:
    return x != x


def isinf(x: Tensor) -> Tensor:
    return abs(x) >= math.inf


def isposinf(x: Tensor) -> Tensor:
    return x >= math.inf


def isneginf(x: Tensor) -> Tensor:
    return x <= -math.inf


def isfinite(x: Tensor) -> Tensor:
    return abs(x) < math.inf


def nan_to_num(x: Tensor, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    """Replace NaN and the infinities, these by default with the largest finite values."""
    if not is_float(x.dtype):
        return x.copy()
    import ml_dtypes  # numpy's finfo lacks bfloat16

    largest = float(ml_dtypes.finfo(x.dtype).max)  # type: ignore[no-untyped-call]
    finite = where(isposinf(x), largest if posinf is None else posinf, x)
    return where(isnan(x), nan, where(isneginf(x), -largest if neginf is None else neginf, finite))
