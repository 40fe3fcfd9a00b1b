"""Symbol: a stand-in for an array. numpy code that is run on symbols computes nothing, and builds an expression.

Many of numpy's functions are written here in terms of a few, and only those few reach a device's code writer.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_gpt.backend import is_float, wide_dtype

BOOL, UINT16, UINT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, ("?", "u2", "u4", "i8", "f4", "f8"))
ARITHMETIC = ("add", "subtract", "multiply", "divide", "negative", "absolute", "sqrt")  # of integers, the first three
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift")
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
FUNCTIONS = ("exp", "log", "tanh", "erf", "sin", "cos", "power")  # of float32 alone
_births = itertools.count()


class OutOfScope(Exception):
    """No kernel can be generated for this, so it runs as defined."""


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """`op` applied to `operands`. A leaf is an "array", a "number" or a "constant", and `detail` says which."""

    def __init__(self, op: str, operands: tuple["Symbol", ...], dtype: Any, shape: Any = (), detail: Any = None):
        self.op, self.operands, self.dtype, self.shape, self.detail = op, operands, dtype, tuple(shape), detail
        self.ndim, self.itemsize, self.birth = len(shape), dtype.itemsize, next(_births)
        if dtype == np.float16:
            raise OutOfScope

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise OutOfScope

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> "Symbol":
        if method != "__call__" or options:
            raise OutOfScope
        return DERIVED[ufunc.__name__](*inputs) if ufunc.__name__ in DERIVED else apply(ufunc.__name__, *inputs)

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> "Symbol":
        if function.__name__ not in DERIVED:
            raise OutOfScope
        return DERIVED[function.__name__](*arguments, **options)

    def astype(self, dtype: Any, copy: bool = False) -> "Symbol":
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return apply("not_equal", self, 0)
        if dtype.kind in "iu" and is_float(self.dtype):  # what NaN becomes differs between machines
            raise OutOfScope
        if dtype != wide_dtype(dtype):
            return from_storage(to_storage(self.astype(FLOAT32), dtype), dtype)
        return self.labelled(dtype) if dtype == wide_dtype(self.dtype) else Symbol("cast", (self,), dtype, self.shape)

    def labelled(self, dtype: Any = None, shape: Any = None) -> "Symbol":
        """The same values under another dtype or shape. A bfloat16 symbol is a float32 with a label."""
        return Symbol("same", (self,), self.dtype if dtype is None else dtype, self.shape if shape is None else shape)

    def copy(self) -> "Symbol":
        return self

    def view(self, dtype: Any) -> "Symbol":
        return Symbol("view", (self,), np.dtype(dtype), self.shape)

    def reshape(self, shape: tuple[int, ...]) -> "Symbol":
        if tuple(shape) != self.shape:
            raise OutOfScope
        return self

    def flat_index(self, shape: tuple[int, ...]) -> "Symbol":
        return Symbol("flat_index", (), UINT32, shape)

    def clip(self, low: Any, high: Any) -> "Symbol":
        above = self if low is None else where(self < low, low, self)
        return above if high is None else where(above > high, high, above)

    def erf(self) -> "Symbol":
        return apply("erf", self)

    def _reduce(self, op: str, axis: Any, keepdims: bool, dtype: Any) -> "Symbol":
        if not keepdims or not self.ndim or axis not in (-1, self.ndim - 1, (self.ndim - 1,)):
            raise OutOfScope
        if self.shape[-1] == 1:  # a value that the whole row shares
            return self.astype(dtype)
        return Symbol(op, (self.astype(dtype),), np.dtype(dtype), (*self.shape[:-1], 1))

    def sum(self, axis: Any, dtype: Any = None, keepdims: bool = False) -> "Symbol":
        usual = wide_dtype(self.dtype) if is_float(self.dtype) else np.zeros(0, self.dtype).sum().dtype
        return self._reduce("sum", axis, keepdims, dtype or usual)

    def mean(self, axis: Any, dtype: Any, keepdims: bool = False) -> "Symbol":
        return apply("divide", self.sum(axis, dtype, keepdims), self.shape[-1])

    def max(self, axis: Any, keepdims: bool = False) -> "Symbol":
        if not is_float(self.dtype):
            raise OutOfScope
        return self._reduce("max", axis, keepdims, self.dtype)

    def min(self, axis: Any, keepdims: bool = False) -> "Symbol":
        return apply("negative", apply("negative", self).max(axis, keepdims))

    def any(self, axis: Any, keepdims: bool = False) -> "Symbol":
        return self.astype(BOOL).astype(FLOAT32).max(axis, keepdims).astype(BOOL)

    def all(self, axis: Any, keepdims: bool = False) -> "Symbol":
        return self.astype(BOOL).astype(FLOAT32).min(axis, keepdims).astype(BOOL)


def as_symbol(value: Any, dtype: Any) -> Symbol:
    if isinstance(value, Symbol):
        return value.astype(dtype)
    if np.ndim(value):
        raise OutOfScope
    if type(value) is int and abs(value) > 2:  # it may be a size, and a new size must not need a new kernel
        return Symbol("size", (), INT64, (), value).astype(wide_dtype(dtype)).labelled(dtype)
    return Symbol("constant", (), wide_dtype(dtype), (), wide_dtype(dtype).type(value).tobytes()).labelled(dtype)


def _common(*values: Any) -> tuple[list[Symbol], Any, tuple[int, ...]]:
    """Operands of one dtype, by numpy's rules; that dtype; and the shape that they broadcast to."""
    typed = [x.dtype for x in values if isinstance(x, Symbol)]
    if len(set(typed)) > 1:  # a lone float64, such as a learning rate, is as weak as a Python number
        typed = [x.dtype for x in values if isinstance(x, Symbol) and (x.shape or x.dtype != FLOAT64)]
    if len(set(typed)) == 1 and is_float(typed[0]):
        dtype = typed[0]
    else:
        dtype = np.result_type(*(wide_dtype(x.dtype) if hasattr(x, "dtype") else x for x in values))
    symbols = [as_symbol(x, dtype) for x in values]
    return symbols, dtype, np.broadcast_shapes(*(x.shape for x in symbols))


def apply(op: str, *values: Any) -> Symbol:
    operands, dtype, shape = _common(*values)
    if op in FUNCTIONS or op == "multiply_add":
        fits = wide_dtype(dtype) == FLOAT32 or (op == "power" and dtype == FLOAT64 and not shape)
    elif op in ARITHMETIC:
        fits = is_float(dtype) or (dtype != BOOL and op in ARITHMETIC[:3])
    else:
        fits = op in COMPARISONS or (op in BITWISE and not is_float(dtype))
    if not fits:
        raise OutOfScope
    return Symbol(op, tuple(operands), BOOL if op in COMPARISONS else dtype, shape)


def where(condition: Any, a: Any, b: Any) -> Symbol:
    operands, dtype, shape = _common(a, b)
    condition = as_symbol(condition, BOOL)
    return Symbol("where", (condition, *operands), dtype, np.broadcast_shapes(condition.shape, shape))


def is_simple_exponent(value: float, most: int = 4) -> bool:
    """Whole numbers and halves, which need only products and a square root."""
    return abs(value) <= most and 2 * value == int(2 * value)


def _power(base: Any, exponent: Any) -> Symbol:
    if isinstance(exponent, Symbol) or not is_float(base.dtype) or not is_simple_exponent(float(exponent), 5):
        return apply("power", base, exponent)
    count, half = divmod(abs(float(exponent)), 1)
    if half and float(exponent) != 0.5:  # unlike the square root, a power takes -0 and -inf as positive
        base = where((base == 0) | (base == -math.inf), abs(base), base)
    factors = [base] * int(count) + [apply("sqrt", base)] * bool(half) or [as_symbol(1, base.dtype)]
    result: Symbol = math.prod(factors[1:], start=factors[0])
    return (1 / result if float(exponent) < 0 else result).labelled(shape=base.shape)


DERIVED: dict[str, Callable[..., Symbol]] = {
    "where": where,
    "power": _power,
    "maximum": lambda a, b: where((a > b) | (a != a), a, b),  # NaN wins
    "minimum": lambda a, b: where((a < b) | (a != a), a, b),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "invert": lambda x: apply("bitwise_xor", x, ~x.dtype.type(0)),
    "broadcast_to": lambda x, shape: x.labelled(shape=shape),
}


# Storage: how a dtype lies in memory, apart from the type that its arithmetic is done in.


def storage_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype("u1") if dtype == BOOL else UINT16 if dtype != wide_dtype(dtype) else dtype


def from_storage(stored: Symbol, dtype: np.dtype[Any]) -> Symbol:
    if dtype != wide_dtype(dtype):  # bfloat16 is the upper half of a float32
        return apply("left_shift", stored.astype(UINT32), np.uint32(16)).view(FLOAT32).labelled(dtype)
    return stored.astype(dtype)


def to_storage(value: Symbol, dtype: np.dtype[Any]) -> Symbol:
    if dtype == wide_dtype(dtype):
        return value.astype(dtype).astype(storage_dtype(dtype))
    bits, shift = value.astype(FLOAT32).view(UINT32), np.uint32(16)
    rounded = (bits + np.uint32(0x7FFF) + ((bits >> shift) & 1)) >> shift  # to the nearest, and a tie to the even one
    return where(value != value, np.uint32(0x7FC0), rounded).astype(UINT16)
