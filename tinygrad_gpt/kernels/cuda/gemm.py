"""The one matrix product that every kernel uses: cuBLASLt with the bias fused, or CuPy's where that will not do."""

import functools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from tinygrad_gpt.backend import Array, widened
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.backend.profiling import KernelWarning
from tinygrad_gpt.kernels.cuda import cublas
from tinygrad_gpt.kernels.cuda.arrays import dense
from tinygrad_gpt.kernels.cuda.ops.first_use import Example, Numbers, checked_kernel
from tinygrad_gpt.tensor.operation import routine


@routine
def gemm(a: Array, b: Array, out: Array, bias: Array | None = None, accumulate: bool = False) -> None:
    """out = a @ b + bias, plus what it held if `accumulate`.

    All three are matrices, or stacks of equally many. `out` is contiguous, and may be float32 when the others are not.
    """
    result = widened(a) @ widened(b)
    if bias is not None:
        result += widened(bias)
    out[...] = result + widened(out) if accumulate else result


def _layout(x: Array) -> cublas.Layout | None:
    """How cuBLAS sees the transpose of `x`, which for a row-major matrix is the same memory. None if it cannot."""
    (rows, columns), size = x.shape[-2:], x.itemsize
    down, across = x.strides[-2] // size, x.strides[-1] // size
    batch_stride = x.strides[0] // size if x.ndim == 3 and len(x) > 1 else 0
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        shape, leading, transposed = (columns, rows), down if rows > 1 else columns, False
    elif (down == 1 or rows == 1) and across >= rows:
        shape, leading, transposed = (rows, columns), across, True
    else:
        return None
    offsets = x.data.ptr | leading * size | batch_stride * size | 256
    layout = cublas.Layout(size, *shape, leading, batch_stride, offsets & -offsets, transposed)
    return layout if batch_stride >= 0 else None


def _laid_out(x: Array) -> tuple[Array, cublas.Layout | None]:
    layout = _layout(x)
    return (x, layout) if layout else _laid_out(x.copy())


@functools.lru_cache(maxsize=1024)
def _product(thread: int, *problem: Any) -> cublas.Product | None:
    """One for each thread, since running it writes the bias's address into it."""
    product = cublas.Product(*problem)
    try:
        product.choose_algorithm()
    except RuntimeError as error:
        warnings.warn(f"CuPy runs one product in float32 ({error}): {problem}", KernelWarning, stacklevel=2)
        return None
    return product


def _examples(numbers: Numbers) -> Iterator[Example]:
    yield (numbers(24, 16), numbers(32, 16).T, numbers(24, 32), numbers(32)), {}
    yield (numbers(16, 24).T, numbers(16, 8), numbers(24, 8), None, True), {}
    yield (numbers(3, 5, 7), numbers(3, 7, 9), numbers(3, 5, 9).astype("float32")), {}


@checked_kernel(gemm, lambda *_, **__: True, examples=_examples)
def cublas_gemm(a: Array, b: Array, out: Array, bias: Array | None = None, accumulate: bool = False) -> None:
    # cuBLAS is column-major, so it is asked for out.T = b.T @ a.T.
    (a, of_a), (b, of_b), bias = _laid_out(a), _laid_out(b), dense(bias)
    batch, tf32 = len(out) if out.ndim == 3 else 1, context().tf32 and a.itemsize == 4
    product = _product(threading.get_ident(), of_b, of_a, _layout(out), batch, bias is not None, tf32)
    if product is None:
        gemm.definition(a, b, out, bias, accumulate)
    else:
        product.run(b.data.ptr, a.data.ptr, out.data.ptr, None if bias is None else bias.data.ptr, accumulate)
