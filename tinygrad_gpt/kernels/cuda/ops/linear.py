"""Linear layers, with float or int8 weights, and the `@` operator."""

from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from tinygrad_gpt.backend import Array
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.kernels.cuda.arrays import all_real, as_rows, dense, destination, extended
from tinygrad_gpt.kernels.cuda.columns import column_sums
from tinygrad_gpt.kernels.cuda.gemm import gemm
from tinygrad_gpt.kernels.cuda.launch import FLOAT32, THREADS, Launcher, blocks_for, pack_for
from tinygrad_gpt.kernels.cuda.ops.first_use import Example, Numbers, checked_kernel
from tinygrad_gpt.kernels.loading import Declined
from tinygrad_gpt.models.quantized import int8_linear
from tinygrad_gpt.nn.functional.attention import dot_products
from tinygrad_gpt.nn.functional.layers import linear
from tinygrad_gpt.tensor.operation import VJP
from tinygrad_gpt.tensor.ops.reductions import matmul

_few_rows = Launcher("linear.cu", "few_rows")
_few_rows_int8 = Launcher("linear.cu", "few_rows_int8")
_dequantize = Launcher("linear.cu", "dequantize")
OUTPUT_MULTIPLE = 64  # the tensor cores want aligned rows, so 50,257 outputs are worked on as 50,304
WORTH_PADDING = 256  # rows and outputs; with fewer, the copy of the weight costs more than it saves
FEW_ROWS = 2  # our kernel reads the weights once for each row, and cuBLAS once for all


def _launch_few_rows(kernel: Launcher, rows: Array, parameters: list[Array | None], y: Array) -> None:
    outputs, width = y.shape[-1], rows.shape[1]
    grid, pack = (blocks_for(outputs * 32), len(rows)), pack_for(y.dtype, width)
    kernel(grid, THREADS, rows, *parameters, y, outputs, width, pack=pack, real=y.dtype)


def accepts_linear(x: Array, weight: Array, bias: Array | None = None) -> bool:
    if not all_real(x, weight, bias) or weight is None or weight.ndim != 2:
        return False
    return x.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])


def _examples(numbers: Numbers) -> Iterator[Example]:
    yield (numbers(2, 8, 16), numbers(24, 16), numbers(24)), {}
    yield (numbers(2, 264), numbers(8, 264), numbers(8)), {}
    yield (numbers(1, 7), numbers(5, 7), None), {}
    yield (numbers(WORTH_PADDING, 8), numbers(WORTH_PADDING + 1, 8), numbers(WORTH_PADDING + 1)), {}


@checked_kernel(linear, accepts_linear, examples=_examples)
def linear_kernel(x: Array, weight: Array, bias: Array | None = None) -> tuple[Array, VJP]:
    x, (outputs, width) = dense(x), weight.shape
    if outputs % 8 and outputs >= WORTH_PADDING and x.size >= WORTH_PADDING * width and uses_tensor_cores(x):
        return _padded_linear(x, weight, bias)
    rows, y = x.reshape(-1, width), cupy.empty((*x.shape[:-1], outputs), x.dtype)
    if len(rows) <= FEW_ROWS:
        _launch_few_rows(_few_rows, rows, [dense(weight), dense(bias)], y)
    else:
        gemm(rows, weight.T, y.reshape(-1, outputs), bias)

    def backward(grad: Array, needed: Sequence[bool], into: Sequence[Array | None]) -> list[Array | None]:
        grad, results = as_rows(grad), list[Array]([None] * 3)
        if needed[0]:
            results[0], adding = destination(into[0], x)
            gemm(grad, weight, results[0].reshape(-1, width), None, adding)
        if needed[1]:
            results[1], adding = destination(into[1], weight)
            gemm(grad.T, rows, results[1], None, adding)
        if any(needed[2:]):
            results[2] = column_sums(grad, bias, into[2])
        return results

    return y, VJP(backward)


def uses_tensor_cores(x: Array) -> bool:
    return x.dtype != FLOAT32 or context().tf32


def padded(array: Array | None, axis: int = 0) -> Array:
    """With zeros after it along this axis, up to a multiple of OUTPUT_MULTIPLE."""
    return array if array is None else extended(array, axis, OUTPUT_MULTIPLE)


def _padded_linear(x: Array, weight: Array, bias: Array | None) -> tuple[Array, VJP]:
    """As for a head of 50,257 classes. The result is a view of a wider array."""
    outputs, (y, of_padded) = len(weight), linear_kernel(x, padded(weight), padded(bias))

    def backward(grad: Array, needed: Sequence[bool], into: Sequence[Array | None]) -> list[Array | None]:
        of_x, *others = of_padded.backward(padded(grad, grad.ndim - 1), needed, [into[0], None, None])
        return [of_x, *(None if each is None else each[:outputs] for each in others)]

    return y[..., :outputs], VJP(backward)


def product(a: Array, b: Array, dtype: np.dtype[Any] | None = None) -> Array:
    """`a @ b`, where both have two axes or more."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = cupy.empty((*batch, a.shape[-2], b.shape[-1]), a.dtype if dtype is None else dtype)
    if b.ndim == 2:
        gemm(a.reshape(-1, a.shape[-1]), b, out.reshape(-1, b.shape[-1]))
    else:
        gemm(*(_stacked(x, batch) for x in (a, b, out)))
    return out


def _stacked(x: Array, batch: tuple[int, ...]) -> Array:
    x = x if x.shape[:-2] == batch else cupy.broadcast_to(x, (*batch, *x.shape[-2:]))
    return x.reshape(-1, *x.shape[-2:])


def _matmul_examples(numbers: Numbers) -> Iterator[Example]:
    yield (numbers(2, 3, 8), numbers(8, 5)), {}
    yield (numbers(2, 1, 8, 16), numbers(3, 16, 8)), {}
    yield (numbers(3, 8), numbers(8)), {}


@checked_kernel(
    matmul,
    lambda a, b: all_real(a) and all_real(b, a) and a.shape[-1] == b.shape[-min(2, b.ndim)],
    examples=_matmul_examples,
)
def matmul_kernel(a: Array, b: Array) -> tuple[Array, VJP]:
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b  # a vector is a row, or a column
    y = product(left, right)
    shape, columns = y.shape, 0 if b.ndim == 1 else slice(None)

    def backward(grad: Array, needed: Sequence[bool], *_: Any) -> list[Array | None]:
        grad = grad.reshape(shape)
        rows, upstream = (left.reshape(-1, a.shape[-1]), as_rows(grad)) if right.ndim == 2 else (left, grad)
        return [
            product(grad, right.swapaxes(-1, -2)) if needed[0] else None,
            product(rows.swapaxes(-1, -2), upstream)[..., columns] if needed[1] else None,
        ]

    return y[..., 0 if a.ndim == 1 else slice(None), columns], VJP(backward)


def _accepts_dot_products(q: Array, k: Array) -> Any:
    fits = all_real(q, k) and min(q.ndim, k.ndim) >= 2 and q.shape[-1] == k.shape[-1]
    return (fits and q.dtype != FLOAT32) or Declined()  # the definition's product has a kernel


@checked_kernel(
    dot_products,
    _accepts_dot_products,
    examples=lambda numbers: [((numbers(2, 3, 8), numbers(2, 5, 8)), {})],
)
def dot_products_kernel(q: Array, k: Array) -> tuple[Array, VJP]:
    """The tensor cores take bfloat16 as it is, and give float32."""

    def backward(grad: Array, *_: Any) -> list[Array]:
        narrow = grad.astype(q.dtype)
        return [product(narrow, k), product(narrow.swapaxes(-1, -2), q)]

    return product(q, k.swapaxes(-1, -2), FLOAT32), VJP(backward)


def _accepts_int8(x: Array, values: Array, rows: Array, columns: Array, mean: Array, bias: Array | None) -> bool:
    if not all_real(x, rows, columns, mean, bias) or values.dtype != np.int8:
        return False
    if bias is not None and bias.shape != rows.shape:
        return False
    return bool(values.shape == rows.shape + columns.shape and x.shape[-1:] == columns.shape == mean.shape)


def _int8_examples(numbers: Numbers) -> Iterator[Example]:
    for rows, width in ((1, 264), (2, 7), (8, 16)):
        values = (numbers.ids(7, 8, width) - 3).astype(np.int8)
        yield (numbers(rows, width), values, numbers(8), numbers(width), numbers(width), numbers(8)), {}


@checked_kernel(int8_linear, _accepts_int8, forward_only=True, examples=_int8_examples)
def int8_linear_kernel(x: Array, *weight_and_bias: Array) -> Array:
    *quantized, bias = map(dense, weight_and_bias)
    outputs, width = quantized[0].shape
    rows, y = as_rows(x), cupy.empty((*x.shape[:-1], outputs), x.dtype)
    if len(rows) <= FEW_ROWS:
        _launch_few_rows(_few_rows_int8, rows, [*quantized, bias], y)
    else:
        weight = cupy.empty((outputs, width), x.dtype)
        _dequantize.per_pack(weight, *quantized, weight, weight.size, width, width=width)
        gemm(rows, weight.T, y.reshape(-1, outputs), bias)
    return y
