"""Tensor, the backward pass and the ops."""

# isort: skip_file
# fmt: off
from tinygrad_gpt.backend.context import no_grad
from tinygrad_gpt.tensor.tensor import Operand, Tensor
from tinygrad_gpt.tensor import methods, numpy_functions  # noqa: F401 (they complete Tensor)
from tinygrad_gpt.tensor.capturing import capture
from tinygrad_gpt.tensor.derivatives import grad
from tinygrad_gpt.tensor.gradcheck import gradcheck
from tinygrad_gpt.tensor.operation import Rule, fused, op
from tinygrad_gpt.tensor.ops.arithmetic import clip, maximum, minimum, where
from tinygrad_gpt.tensor.ops.constructors import (
    arange, eye, from_dlpack, full, full_like, linspace, ones, ones_like, rand, rand_like, randint, randn, randn_like,
    zeros, zeros_like,
)
from tinygrad_gpt.tensor.ops.cumulative import cummax, cumprod, cumsum, logcumsumexp
from tinygrad_gpt.tensor.ops.einsum import einsum, outer
from tinygrad_gpt.tensor.ops.functions import (
    arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, ceil, cos, cosh, erf, exp, exp2, expm1, floor,
    floor_divide, isfinite, isinf, isnan, isneginf, isposinf, lerp, log, log1p, log2, log10, logaddexp, nan_to_num,
    reciprocal, remainder, rsqrt, sigmoid, sign, sin, sinh, sqrt, square, tan, tanh, trunc,
)
from tinygrad_gpt.tensor.ops.padding import pad
from tinygrad_gpt.tensor.ops.rearranging import (
    chunk, diag, diagonal, flatten, flip, meshgrid, moveaxis, repeat_interleave, roll, squeeze, tile, tril, triu,
    unflatten, unsqueeze,
)
from tinygrad_gpt.tensor.ops.reductions import argmax, argmin, matmul, mean_of as mean
from tinygrad_gpt.tensor.ops.selecting import (
    argsort, gather, index_add, index_select, masked_fill, masked_select, multinomial, nonzero, one_hot, scatter,
    scatter_add, sort, topk,
)
from tinygrad_gpt.tensor.ops.statistics import logsumexp, median, norm, normalize, prod, std, var
from tinygrad_gpt.tensor.ops.triangular import solve_triangular
from tinygrad_gpt.tensor.ops.views import (
    broadcast as broadcast_to, concatenate, reshaped as reshape, split, stack, swapped as swapaxes, transpose,
)

__all__ = [  # noqa: RUF022
    "Operand", "Rule", "Tensor", "arange", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh",
    "argmax", "argmin", "argsort", "broadcast_to", "capture", "ceil", "chunk", "clip", "concatenate", "cos", "cosh",
    "cummax", "cumprod", "cumsum", "diag", "diagonal", "einsum", "erf", "exp", "exp2", "expm1", "eye", "flatten",
    "flip", "floor", "floor_divide", "from_dlpack", "full", "full_like", "fused", "gather", "grad", "gradcheck",
    "index_add", "index_select", "isfinite", "isinf", "isnan", "isneginf", "isposinf", "lerp", "linspace", "log",
    "log10", "log1p", "log2", "logaddexp", "logcumsumexp", "logsumexp", "masked_fill", "masked_select", "matmul",
    "maximum", "mean", "median", "meshgrid", "minimum", "moveaxis", "multinomial", "nan_to_num", "no_grad", "nonzero",
    "norm", "normalize", "one_hot", "ones", "ones_like", "op", "outer", "pad", "prod", "rand", "rand_like", "randint",
    "randn", "randn_like", "reciprocal", "remainder", "repeat_interleave", "reshape", "roll", "rsqrt", "scatter",
    "scatter_add", "sigmoid", "sign", "sin", "sinh", "solve_triangular", "sort", "split", "sqrt", "square", "squeeze",
    "stack", "std", "swapaxes", "tan", "tanh", "tile", "topk", "transpose", "tril", "triu", "trunc", "unflatten",
    "unsqueeze", "var", "where", "zeros", "zeros_like",
]
