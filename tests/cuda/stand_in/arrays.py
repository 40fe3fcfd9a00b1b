"""`cupy.ndarray` and CuPy's functions, on numpy. It refuses what CuPy refuses, and also what CuPy gets wrong."""

import functools
import math
import operator
from types import SimpleNamespace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.cuda.stand_in.device import card

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
UFUNCS = """add subtract multiply divide power negative absolute exp log log1p logaddexp sqrt square tanh sin cos sign
    rint maximum minimum isfinite isnan less less_equal greater greater_equal equal not_equal bitwise_and bitwise_or
    bitwise_xor left_shift right_shift expm1 log2 log10 exp2 tan arcsin arccos arctan arctan2 sinh cosh arcsinh arccosh
    arctanh floor ceil trunc floor_divide remainder"""
FUNCTIONS = "where concatenate split flip expand_dims broadcast_to argsort partition searchsorted take_along_axis"
METHODS = """reshape transpose swapaxes squeeze ravel view take repeat sum mean max min argmax any all cumsum clip prod
    cumprod argmin"""
BINARY_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul"
OTHER_OPERATORS = "lt le gt ge eq ne neg abs invert"


class MemoryPointer(NamedTuple):
    ptr: int
    mem: SimpleNamespace  # keeps it alive

    def __add__(self, offset):
        return self._replace(ptr=self.ptr + offset)


class ndarray:
    __array_priority__ = 100
    __hash__ = None
    device = SimpleNamespace(id=0)

    def __init__(self, shape, dtype, memptr, strides):
        layout = {"version": 3, "data": (memptr.ptr, False), "shape": shape, "strides": strides}
        source = SimpleNamespace(mem=memptr.mem, __array_interface__=layout | {"typestr": f"<u{dtype.itemsize}"})
        self._values, self.base = np.asarray(source).view(dtype), None

    shape, ndim, size, dtype, itemsize, nbytes, strides = (
        property(operator.attrgetter(f"_values.{name}"))
        for name in ("shape", "ndim", "size", "dtype", "itemsize", "nbytes", "strides")
    )
    data = property(lambda self: MemoryPointer(self._values.ctypes.data, SimpleNamespace(pool=self._values)))
    flags = property(lambda self: SimpleNamespace(c_contiguous=self._values.flags.c_contiguous))
    T = property(lambda self: self.transpose())

    def get(self):
        card.wait()
        return self._values.copy()

    def item(self):
        return self.get().item()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return compute(getattr(ufunc, method), *inputs, **options)

    def __dlpack__(self, **options):
        return self._values.__dlpack__()

    def __dlpack_device__(self):
        return 2, 0

    def astype(self, dtype, order="K", copy=True):
        if not copy and dtype == self.dtype and (order == "K" or self.flags.c_contiguous):
            return self
        return _new(lambda: self._values.astype(dtype, order), keep_order=True)

    def copy(self):
        return _new(self._values.copy)

    def fill(self, value):
        self[...] = value

    def __getitem__(self, index):
        index = _index(index)
        index = index if any(part is ... for part in index) else (*index, ...)
        return compute(lambda values: values[_wrapped(values, index)], self)

    def __setitem__(self, index, value):
        _write_at(operator.setitem, self, index, value)

    def __repr__(self):
        return f"stand-in {self._values!r}"


def _on(values, base=None):
    result = object.__new__(ndarray)
    result._values, result.base = values, base
    return result


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    return value._values if isinstance(value, ndarray) else value


def _index(index):
    parts = index if isinstance(index, tuple) else (index,)
    parts = [asarray(part) if isinstance(part, np.ndarray | list) else part for part in parts]
    if any(isinstance(part, ndarray) and part.dtype == bool for part in parts):
        card.wait()  # the size of the result depends on the values
    return _unwrap(tuple(parts))


def _wrapped(values, index):
    """Where an array of indices goes out of range, CuPy counts on from the other end."""
    widths = [np.ndim(part) if getattr(part, "dtype", None) == np.bool_ else part is not None for part in index]
    axis, parts = 0, []
    for part, width in zip(index, widths, strict=True):
        wraps = isinstance(part, np.ndarray) and part.dtype.kind in "iu" and axis < values.ndim and values.size
        parts.append(np.asarray(part.astype(np.int64) % values.shape[axis]) if wraps else part)
        axis += values.ndim - sum(widths) + 1 if part is ... else width
    return tuple(parts)


def _write_at(function, target, index, values):
    index, values = _index(index), _unwrap(values)
    _in_place(lambda array: function(array, _wrapped(array, index), values), target)


def _quietly(function, *arguments, **options):
    with np.errstate(all="ignore"):
        return function(*arguments, **options)


def _in_place(function, target, *arguments, **options):
    card.enqueue(lambda: _quietly(function, target._values, *arguments, **options))
    return target


def _new(produce, first=None, keep_order=False):
    """An array of what `produce` gives. During capture it holds nothing until the graph runs."""
    values = np.asarray(_quietly(produce) if first is None else first)
    result = empty(values.shape, values.dtype)
    if keep_order and values.size:
        result._values = np.lib.stride_tricks.as_strided(
            result._values.view(f"u{values.itemsize}"), strides=values.strides
        )
        result._values = result._values.view(values.dtype)
    if card.recorded is None:
        result._values[...] = values
        return result
    return _in_place(lambda target: np.copyto(target, produce()), result)


def compute(function, *inputs, out=None, **options):
    """Call a numpy function. A view stays a view, and any other result moves to the card, even a scalar."""
    arguments, options = _unwrap(inputs), {name: _unwrap(value) for name, value in options.items()}
    if out is not None:
        return _in_place(
            lambda target: function(*arguments, out=target, **options), *([out] if type(out) is ndarray else out)
        )
    produce = functools.partial(function, *arguments, **options)
    result, source = _quietly(produce), inputs[0]

    def wrap(values):
        if (
            isinstance(source, ndarray)
            and isinstance(values, np.ndarray)
            and (np.may_share_memory(values, source._values) or (isinstance(result, list) and not values.size))
        ):
            return _on(values, source if source.base is None else source.base)
        return _new(produce, values)

    return [wrap(part) for part in result] if isinstance(result, list) else wrap(result)


def _with_gaps(name, function):
    """Where CuPy's bfloat16 differs from numpy's."""

    def call(*inputs, **options):
        narrow = [x for x in inputs if getattr(x, "dtype", None) == BFLOAT16]
        if narrow and "matmul" in name and max(x.ndim for x in narrow) > 2:
            raise TypeError("cupy.matmul is wrong for bfloat16 above two axes")
        if narrow and name == "cumsum":
            raise TypeError("cupy.cumsum lacks bfloat16")
        if "matmul" in name and all(x.size for x in inputs):  # an empty product is only filled with zeros
            card.refuse_in_capture("cuBLAS calls")
        result = compute(function, *inputs, **options)
        return result.astype(np.float32) if name in ("where", "clip") and result.dtype == BFLOAT16 else result

    return call


def _add_at(target, index, values):
    if target.dtype == BFLOAT16:
        raise TypeError("cupy.add.at only supports int32, int64, float16, float32, float64, uint32, uint64")
    _write_at(np.add.at, target, index, values)


def empty(shape, dtype=float):
    shape, dtype = tuple(shape) if np.iterable(shape) else (shape,), np.dtype(dtype)
    return _on(card.allocate(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape))


def array(values, dtype=None, order="K"):
    if isinstance(values, ndarray):
        return values.astype(values.dtype if dtype is None else dtype, order)
    if np.ndim(values):
        card.refuse_in_capture("H2D transfers")
        card.launched["upload"] += 1
    on_host = np.array(values, dtype, order="F" if order == "K" and np.asarray(values).flags.fnc else "C")
    return _new(lambda: on_host, keep_order=True)


def asarray(values, dtype=None, order="K"):
    if isinstance(values, ndarray):
        return values.astype(values.dtype if dtype is None else dtype, order, copy=False)
    return array(values, dtype, order)


def nonzero(values):
    return tuple(map(array, np.nonzero(values.get())))


def copyto(target, source, where=True):
    _in_place(np.copyto, target, _unwrap(source), where=_unwrap(where))


def from_dlpack(source):
    return _on(source._values, source) if isinstance(source, ndarray) else from_dlpack(source.data)


def _define_methods():
    for name in METHODS.split():
        setattr(ndarray, name, _with_gaps(name, getattr(np.ndarray, name)))
    for name in f"{BINARY_OPERATORS} {OTHER_OPERATORS}".split():
        setattr(ndarray, f"__{name}__", _operator(name, getattr(operator, f"__{name}__")))
    for name in BINARY_OPERATORS.split():
        plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
        setattr(ndarray, f"__r{name}__", _operator(name, lambda a, b, plain=plain: plain(b, a)))
        setattr(ndarray, f"__i{name}__", lambda a, b, in_place=in_place: _in_place(in_place, a, _unwrap(b)))


def _operator(name, function):
    call = _with_gaps(name, function)
    # A Tensor on the right gets its turn, as it asks for by setting __array_ufunc__ to None.
    return lambda *both: NotImplemented if getattr(both[-1], "__array_ufunc__", 0) is None else call(*both)


def _creator(name):
    return lambda *arguments, **options: compute(getattr(np, name), *arguments, **options)


_define_methods()
NAMES = {
    **{name: _with_gaps(name, getattr(np, name)) for name in f"{UFUNCS} {FUNCTIONS}".split()},
    **{name: _creator(name) for name in ("zeros", "ones", "full", "arange", "zeros_like", "ones_like")},
    **{each.__name__: each for each in (ndarray, empty, array, asarray, nonzero, copyto, from_dlpack)},
}
NAMES["add"].at = _add_at
NAMES["maximum"].at = functools.partial(_write_at, np.maximum.at)
