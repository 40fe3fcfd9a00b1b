"""Narrow weights, for inference. Decoding is bound by reading them, and they are a half or a quarter of the bytes."""

import math
from typing import NoReturn

import numpy as np

from tinygrad_gpt.backend import Array, array_module, is_float, product
from tinygrad_gpt.nn.functional.layers import as_ids
from tinygrad_gpt.nn.layers import Embedding, Linear
from tinygrad_gpt.nn.lora import LoRALinear
from tinygrad_gpt.nn.module import Module
from tinygrad_gpt.nn.parameter import Buffer, Parameter
from tinygrad_gpt.tensor import Operand, Rule, Tensor, fused, ones, op
from tinygrad_gpt.tensor.operation import as_arrays
from tinygrad_gpt.tensor.writing import rebind

ROWS_AT_ONCE = 256  # keeps the temporaries small
MAX_EXACT_ROWS = 4  # with more, arithmetic is the limit, so the input is rounded to int8 too
INT8_GROUP = 64  # neighbouring inputs that then share a scale
NO_TRAINING = "a quantized model is for inference only; load it again without quantizing to train or save it"


def refuse_backward(*_: object) -> NoReturn:
    raise RuntimeError(NO_TRAINING)


class Int8Weight(Module):
    """weight[i, j] is about values[i, j] * row_scale[i] * column_scale[j] + column_mean[j].

    A few columns of GPT-2's embedding are far off centre or far larger than the rest. Evening the columns out first
    keeps those from using up each row's 255 levels.
    """

    def __init__(self, weight: Array) -> None:
        xp, starts = array_module(weight), range(0, len(weight), ROWS_AT_ONCE)
        blocks = [weight[start : start + ROWS_AT_ONCE] for start in starts]
        mean = weight.mean(axis=0, dtype=np.float32)
        spread = xp.sqrt(sum(xp.square(block - mean).sum(axis=0) for block in blocks) / len(weight))
        spread = xp.where(spread > 0, spread, 1).astype(np.float32)
        values, row_scale = xp.empty(weight.shape, np.int8), xp.empty(len(weight), np.float32)
        for start, block in zip(starts, blocks, strict=True):
            even = (block - mean) / spread
            scale = row_scale[start : start + ROWS_AT_ONCE] = xp.maximum(abs(even).max(axis=1), 1e-30) / 127
            values[start : start + ROWS_AT_ONCE] = xp.rint(even / scale[:, None])
        row_scale, spread, mean = (x.astype(weight.dtype, copy=False) for x in (row_scale, spread, mean))
        self.values, self.row_scale = Buffer.wrap(values), Buffer.wrap(row_scale)
        self.column_scale, self.column_mean = Buffer.wrap(spread), Buffer.wrap(mean)

    def extra_repr(self) -> str:
        return ", ".join(map(str, self.values.shape))


@op
def int8_linear(
    x: Array, values: Array, row_scale: Array, column_scale: Array, column_mean: Array, bias: Array
) -> Rule:
    if x.shape[-1:] != values.shape[1:]:
        raise ValueError(f"linear got input {x.shape} and weight {values.shape}; they must be (..., in) and (out, in)")
    y = product(x, (values * row_scale[:, None] * column_scale + column_mean).T.astype(x.dtype))
    return y if bias is None else y + bias, refuse_backward, None, None, None, None, refuse_backward


@op
def round_to_int8(x: Array, column_scale: Array) -> Rule:
    """Each group of neighbours gets 255 levels of its own, so that one very large value blurs only those."""
    xp, width = array_module(x), x.shape[-1]
    scaled = xp.zeros((*x.shape[:-1], width + -width % INT8_GROUP), np.float32)
    scaled[..., :width] = x.astype(np.float32) * column_scale.astype(np.float32)
    groups = scaled.reshape(*x.shape[:-1], scaled.shape[-1] // INT8_GROUP, INT8_GROUP)
    step = abs(groups).max(axis=-1, keepdims=True) / 127 + 1e-30
    rounded = xp.rint(groups / step) * step
    return (rounded.reshape(scaled.shape)[..., :width] / column_scale).astype(x.dtype), refuse_backward, None


@fused
def rounded_int8_linear(
    x: Tensor, values: Tensor, row_scale: Tensor, column_scale: Tensor, column_mean: Tensor, bias: Tensor | None
) -> Tensor:
    is_right_width = x.shape[-1:] == column_scale.shape  # if not, the product says so
    x = round_to_int8(x, column_scale) if is_right_width else x
    return int8_linear(x, values, row_scale, column_scale, column_mean, bias)


class Int8Linear(Module):
    def __init__(self, weight: Int8Weight, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        layer = int8_linear if math.prod(x.shape[:-1]) <= MAX_EXACT_ROWS else rounded_int8_linear
        return layer(x, weight.values, weight.row_scale, weight.column_scale, weight.column_mean, self.bias)


class Int8Embedding(Module):
    def __init__(self, weight: Int8Weight) -> None:
        self.weight = weight

    def forward(self, ids: Operand) -> Tensor:
        weight = self.weight
        ids = as_ids(ids, len(weight.values), weight.values.device)
        return weight.values[ids] * weight.row_scale[ids][..., None] * weight.column_scale + weight.column_mean


def quantize_int8(model: Module) -> None:
    """Replace every stock Linear, and every Embedding tied to one. Each float weight is let go as it is done."""
    while linear := next((m for m in model.modules()[1:] if isinstance(m, Linear) and m.is_stock(Linear)), None):
        weight = Int8Weight(linear.weight.data)
        sharing = [module for module in model.modules() if vars(module).get("weight") is linear.weight]
        model.replace_modules(
            {module: Int8Embedding(weight) for module in sharing if module.is_stock(Embedding)}
            | {module: Int8Linear(weight, vars(module)["bias"]) for module in sharing if module.is_stock(Linear)}
        )


class WideningEmbedding(Embedding):
    """Its table is narrower than what the model computes in. A Linear needs no such class: its product widens."""

    def __init__(self, weight: Parameter) -> None:
        self.weight, self.like = weight, ones((), device=weight.device)  # `to` changes its dtype with the model's
        self.num_embeddings, self.embedding_dim = weight.shape

    def forward(self, ids: Operand) -> Tensor:
        return super().forward(ids).to(self.like)


def narrow_layers(model: Module) -> list[Module]:
    """The stock Linears and Embeddings, unless another kind of layer shares their weight."""
    modules = model.modules()[1:]
    stock = dict.fromkeys(x for x in modules if any(map(x.is_stock, (Linear, Embedding, WideningEmbedding))))
    shared = {value for x in modules if x not in stock for value in vars(x).values() if isinstance(value, Parameter)}
    return [x for x in stock if vars(x)["weight"] not in shared]


def is_exact_in_bfloat16(model: Module) -> bool:
    """Would `quantize_bfloat16` keep every weight's value? It merges adapters, whose sums would be rounded."""
    weights = {vars(x)["weight"] for x in narrow_layers(model)}
    has_adapters = any(isinstance(x, LoRALinear) for x in model.modules())
    fit = (x.dtype == "float32" and not (x.data.view(np.uint32) & 0xFFFF).any() for x in weights)
    return not has_adapters and all(fit)


def quantize_bfloat16(model: Module) -> None:
    layers = narrow_layers(model.requires_grad_(False))
    narrow = {vars(x)["weight"] for x in layers}
    for tensor in model.named_state().values():
        if is_float(tensor.dtype):
            rebind(tensor, as_arrays(tensor.to("bfloat16" if tensor in narrow else "float32")))
    model.replace_modules({x: WideningEmbedding(x.weight) for x in layers if isinstance(x, Embedding)})


QUANTIZERS = {"int8": quantize_int8, "bfloat16": quantize_bfloat16}
