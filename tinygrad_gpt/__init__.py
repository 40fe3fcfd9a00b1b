"""A small reverse-mode autograd framework, and GPT-2 on top of it."""

# isort: skip_file
# fmt: off
import importlib.util
import sys

from tinygrad_gpt import nn, optim
from tinygrad_gpt.backend import DeviceError, array_module, tf32
from tinygrad_gpt.backend.random import manual_seed
from tinygrad_gpt.backend.context import reference
from tinygrad_gpt.backend.profiling import KernelWarning, profile
from tinygrad_gpt.tensor import (
    Tensor, arange, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, argmax, argmin, argsort, broadcast_to,
    capture, ceil, chunk, clip, concatenate, cos, cosh, cummax, cumprod, cumsum, diag, diagonal, einsum, erf, exp, exp2,
    expm1, eye, flatten, flip, floor, floor_divide, from_dlpack, full, full_like, fused, gather, grad, gradcheck,
    index_add, index_select, isfinite, isinf, isnan, isneginf, isposinf, lerp, linspace, log, log10, log1p, log2,
    logaddexp, logcumsumexp, logsumexp, masked_fill, masked_select, matmul, maximum, mean, median, meshgrid, minimum,
    moveaxis, multinomial, nan_to_num, no_grad, nonzero, norm, normalize, one_hot, ones, ones_like, op, outer, pad,
    prod, rand, rand_like, randint, randn, randn_like, reciprocal, remainder, repeat_interleave, reshape, roll, rsqrt,
    scatter, scatter_add, sigmoid, sign, sin, sinh, solve_triangular, sort, split, sqrt, square, squeeze, stack, std,
    swapaxes, tan, tanh, tile, topk, transpose, tril, triu, trunc, unflatten, unsqueeze, var, where, zeros, zeros_like,
)
from tinygrad_gpt.tensor.pytorch import add_spellings

# These are not in __all__, so that `import *` leaves Python's own alone.
from tinygrad_gpt.tensor.ops.arithmetic import absolute as abs  # noqa: F401
from tinygrad_gpt.tensor.ops.functions import round as round
from tinygrad_gpt.tensor.ops.reductions import sum_of as sum  # noqa: F401
from tinygrad_gpt.tensor.ops.reductions import all as all, any as any, max as max, min as min

add_spellings(sys.modules[__name__])
if importlib.util.find_spec("tinygrad_gpt.kernels"):  # the fast half. All works without it, more slowly
    importlib.import_module("tinygrad_gpt.kernels")

__version__ = "0.2.0"
__all__ = [  # noqa: RUF022
    "DeviceError", "KernelWarning", "Tensor", "arange", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2",
    "arctanh", "argmax", "argmin", "argsort", "array_module", "broadcast_to", "capture", "ceil", "chunk", "clip",
    "concatenate", "cos", "cosh", "cummax", "cumprod", "cumsum", "diag", "diagonal", "einsum", "erf", "exp", "exp2",
    "expm1", "eye", "flatten", "flip", "floor", "floor_divide", "from_dlpack", "full", "full_like", "fused", "gather",
    "grad", "gradcheck", "index_add", "index_select", "isfinite", "isinf", "isnan", "isneginf", "isposinf", "lerp",
    "linspace", "log", "log10", "log1p", "log2", "logaddexp", "logcumsumexp", "logsumexp", "manual_seed", "masked_fill",
    "masked_select", "matmul", "maximum", "mean", "median", "meshgrid", "minimum", "moveaxis", "multinomial",
    "nan_to_num", "nn", "no_grad", "nonzero", "norm", "normalize", "one_hot", "ones", "ones_like", "op", "optim",
    "outer", "pad", "prod", "profile", "rand", "rand_like", "randint", "randn", "randn_like", "reciprocal", "reference",
    "remainder", "repeat_interleave", "reshape", "roll", "rsqrt", "scatter", "scatter_add", "sigmoid", "sign", "sin",
    "sinh", "solve_triangular", "sort", "split", "sqrt", "square", "squeeze", "stack", "std", "swapaxes", "tan", "tanh",
    "tf32", "tile", "topk", "transpose", "tril", "triu", "trunc", "unflatten", "unsqueeze", "var", "where", "zeros",
    "zeros_like",
]
