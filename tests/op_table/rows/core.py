"""The primitives, and the functions of the basic layers."""

import numpy as np
import scipy.special

import tinygrad_gpt as tg
from tests.op_table.inputs import (
    along_axis,
    indexed,
    joined,
    looked_up,
    matrices,
    normalized,
    one,
    product,
    projected,
    quantized,
    reduced,
    sliced,
    turned,
    two,
    with_option,
)
from tests.op_table.references import (
    np_drop,
    np_linear,
    np_norm,
    np_orthogonalize,
    np_rotary,
)
from tests.op_table.row import Row, method, same, seeded
from tinygrad_gpt.models.quantized import int8_linear
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.nn.functional.layers import random_bits, seeded_dropout
from tinygrad_gpt.optim.muon import orthogonalize
from tinygrad_gpt.tensor.ops.arithmetic import transfer


def written(x, at):
    y = x * 1
    y[at] = x[at][::-1] * 2
    return y


def written_once(d):
    x = d.array(d.few(4), d.few(4))
    return [x], {"at": d.choice((slice(None), -1), d.rng.permutation(len(x))[:2].tolist(), d.flags(*x.shape))}


ROWS = [
    same("add", lambda a, b: a + b, two()),
    same("subtract", lambda a, b: a - b, two()),
    same("multiply", lambda a, b: a * b, two()),
    same("divide", lambda a, b: a / b, two(positive=True)),
    same("power", lambda a, b: a**b, two(positive=True)),
    same("power", lambda x, n: x**n, with_option(one(), n=[0, 1, 2, 3]), variant="whole"),
    same("divide", lambda x: (2 - x) * 3 / (1 + 2**x), one(), variant="scalars"),
    same("negative", lambda x: -x, one()),
    same("absolute", abs, one()),
    same(
        "compare",
        lambda a, b: (a < b, a <= b, a > 0, a >= b, a == b, (a != b) & (a > 0) | ~(b > 0)),
        two(),
        differentiable=False,
    ),
    same(
        "bitwise", lambda a, b: ((a > 0) & (b > 0), (a > 0) | (b > 0), (a > 0) ^ (b > 0)), two(), differentiable=False
    ),
    same("invert", lambda x: ~(x > 0), one(), differentiable=False),
    same("copy", lambda x: x.copy(), one()),
    same(
        "query",
        lambda x, axis: ((x > 1).any(axis), (x > -1).all(axis), x.argmax(axis) == x.argmin(axis)),
        along_axis,
        differentiable=False,
    ),
    method("exp", np.exp, one()),
    method("log", np.log, one(positive=True)),
    method("sqrt", np.sqrt, one(positive=True)),
    method("tanh", np.tanh, one()),
    method("sigmoid", scipy.special.expit, one(scale=3)),
    method("erf", scipy.special.erf, one()),
    method("sin", np.sin, one()),
    method("cos", np.cos, one()),
    Row(
        "where",
        lambda c, a, b: tg.where(c > 0, a, b),
        lambda c, a, b: np.where(c > 0, a, b),
        lambda d: (d.broadcasting(3), {}),
    ),
    same("where", lambda x: x.clip(-0.5, 0.25), one(), variant="clip"),
    Row("maximum", tg.maximum, np.maximum, two()),
    Row("minimum", tg.minimum, np.minimum, two()),
    method("sum", np.sum, reduced),
    method("mean", np.mean, reduced),
    method("var", np.var, reduced),
    method("max", np.max, reduced, op="extreme"),
    method("min", np.min, reduced, op="extreme"),
    method("cumsum", np.cumsum, along_axis, op="running_sum"),
    same("matmul", lambda a, b: a @ b, product),
    same("cast", lambda x: x.astype("float16").astype("float32"), one(), differentiable=False),
    Row("transfer", lambda x: transfer(x, device=x.device), lambda x: x, one()),
    same("reshape", lambda x: x.reshape(-1, 1), one()),
    same(
        "permute",
        lambda x, axes: x.transpose(axes),
        lambda d: ([d.array(2, 3, 4)], {"axes": (d.rng.permutation(3) - d.choice(0, 3)).tolist()}),
    ),
    same("swapaxes", lambda x, axis: x.swapaxes(0, axis), along_axis),
    Row(
        "broadcast_to",
        lambda x: x.broadcast_to(2, 3, 4),
        lambda x: np.broadcast_to(x, (2, 3, 4)),
        lambda d: ([d.array(*d.narrowed((2, 3, 4)))], {}),
    ),
    same("index", lambda x, at: x[at], sliced),
    same("take", lambda x, at: x[at], indexed),
    same("put", written, written_once),
    Row(
        "concat",
        lambda *parts, axis: tg.concatenate(parts, axis),
        lambda *parts, axis: np.concatenate(parts, axis),
        joined,
    ),
    Row(
        "concat",
        lambda x, axis: tg.stack([x, x * 2], axis),
        lambda x, axis: np.stack([x, x * 2], axis),
        along_axis,
        variant="stack",
    ),
    Row(
        "split_at",
        lambda x, axis: x.split([1, 2], axis=axis)[::2],
        lambda x, axis: np.split(x, [1, 2], axis)[::2],
        along_axis,
    ),
    Row("linear", F.linear, np_linear, projected),
    Row(
        "int8_linear",
        int8_linear,
        lambda x, v, rows, columns, mean, bias: np_linear(x, v * np.outer(rows, columns) + mean, bias),
        quantized,
        differentiable=False,
    ),
    Row("embedding_lookup", F.embedding, lambda ids, weight: weight[ids], looked_up),
    Row("layer_normalize", lambda x, w, b: F.layer_norm(x, x.shape[-1], w, b), np_norm, normalized(True)),
    Row(
        "rms_normalize",
        lambda x, w: F.rms_norm(x, x.shape[-1], w, 1e-5),
        lambda x, w: np_norm(x, w, centre=False),
        normalized(False),
    ),
    Row("orthogonalize", orthogonalize, np_orthogonalize, matrices, differentiable=False),
    Row(
        "seeded_dropout", seeded(seeded_dropout), np_drop, with_option(one(), p=[0.1, 0.5], seed=[0, 12345, 2**32 - 1])
    ),
    Row(
        "random_bits",
        seeded(lambda x, seed: random_bits(seed, shape=x.shape) >= 2**31),
        lambda x, seed: np_drop(np.ones(x.shape), 0.5, seed) > 0,
        with_option(one(), seed=[7, 2**32 - 1]),
        differentiable=False,
    ),
    Row("rotary", F.rotary, np_rotary, turned),
]
