"""Solving a triangular system, as the delta rule does for each chunk of tokens."""

from tinygrad_gpt.backend import Array, array_module, product, widened
from tinygrad_gpt.tensor.operation import Rule, waiting
from tinygrad_gpt.tensor.ops.arithmetic import float_dtype, where
from tinygrad_gpt.tensor.ops.constructors import eye
from tinygrad_gpt.tensor.ops.rearranging import tril, triu
from tinygrad_gpt.tensor.tensor import Tensor


def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, unitriangular: bool = False) -> Tensor:
    """The x for which `a @ x` is `b`. a is (..., n, n) and b is (..., n, k), and their first axes broadcast.

    Only the `upper` or the lower triangle of `a` is read. With `unitriangular`, its diagonal is taken as ones.
    """
    if min(a.ndim, b.ndim) < 2 or not a.shape[-2] == a.shape[-1] == b.shape[-2]:
        raise ValueError(f"solve_triangular got {a.shape} and {b.shape}; they must be (..., n, n) and (..., n, k)")
    a = triu(a) if upper else tril(a)
    a = where(eye(a.shape[-1], dtype=bool, device=a.device), 1, a) if unitriangular else a
    return substitute(a.to(float_dtype(a)), b.to(float_dtype(b)), upper=upper)


@waiting  # CuPy's products cannot be put into a CUDA graph
def substitute(a: Array, b: Array, *, upper: bool) -> Rule:
    x = _row_by_row(a, b, upper=upper)

    def of_b(grad: Array) -> Array:
        return _row_by_row(a.swapaxes(-1, -2), grad, upper=not upper)

    return x, lambda grad: -product(of_b(grad), x.swapaxes(-1, -2)), of_b


def _row_by_row(a: Array, b: Array, *, upper: bool) -> Array:
    """Each row of x follows from the rows that are already known, while the others are still zero."""
    if isinstance(a, Tensor):  # under `grad`
        return substitute(a, b, upper=upper)
    dtype, a, b = a.dtype if a.dtype == b.dtype else None, widened(a), widened(b)
    x, rows = array_module(b).zeros_like(a[..., :1] * b), range(a.shape[-1])
    for i in reversed(rows) if upper else rows:
        x[..., i, :] = (b[..., i, :] - (a[..., i, None, :] @ x)[..., 0, :]) / a[..., i, i, None]
    return x.astype(dtype or x.dtype, copy=False)
