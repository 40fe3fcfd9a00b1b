"""Activations, losses and hooks."""

import functools

import numpy as np
import scipy.special
from scipy.special import expit, log_expit

from tests.op_table.inputs import along_axis, classified, headed, one, two, with_option
from tests.op_table.references import np_cross_entropy, np_gelu, np_linear
from tests.op_table.row import Row
from tinygrad_gpt import nn
from tinygrad_gpt.nn import functional as F


def np_elu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(x))


def np_hardsigmoid(x):
    return np.clip(x / 6 + 0.5, 0, 1)


def halves(d):
    return [d.array(*d.shape()[-1:], 2 * d.size())], {}


def compared(first, second, **choices):
    """A prediction and a target of one shape, each of "any" numbers or of "chances"."""

    def draw(d):
        shape = d.shape()
        values = [
            d.array(*shape) if kind == "any" else np.asarray(d.array(*shape, positive=True) / 2.5)
            for kind in (first, second)
        ]
        options = {"reduction": ["mean", "sum", "none"], **choices}
        return values, {name: d.choice(*each) for name, each in options.items()}

    return draw


def pointwise(numpy):
    def reference(*inputs, reduction, **options):
        return {"mean": np.mean, "sum": np.sum, "none": np.asarray}[reduction](numpy(*inputs, **options))

    return reference


def softly_classified(d):
    shape = d.shape(least=1)
    inputs = [d.array(*shape, scale=3), d.array(*shape, positive=True), d.maybe(d.array(shape[-1], positive=True))]
    return inputs, {"label_smoothing": d.choice(0.0, 0.2)}


def np_soft_cross_entropy(logits, probs, weight, label_smoothing):
    probs = probs * (1 - label_smoothing) + label_smoothing / probs.shape[-1]
    return -(probs * (1 if weight is None else weight) * scipy.special.log_softmax(logits, -1)).sum(-1).mean()


def through_a_backward_hook(x):
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda module, grad_input, grad_output: grad_input)
    x.requires_grad = True
    return layer(x)


ROWS = [
    Row("relu", F.relu, lambda x: np.maximum(x, 0), one()),
    Row("squared_relu", F.squared_relu, lambda x: np.maximum(x, 0) ** 2, one()),
    Row("silu", F.silu, lambda x: x * expit(x), one(scale=3)),
    Row("swiglu", F.swiglu, lambda g, x: g * expit(g) * x, two(scale=3)),
    Row("gelu", F.gelu, np_gelu, with_option(one(scale=3), approximate=["none", "tanh"])),
    Row("leaky_relu", F.leaky_relu, lambda x: np.maximum(x, x / 100), one()),
    Row("elu", F.elu, np_elu, with_option(one(), alpha=[1.0, 0.5])),
    Row("selu", F.selu, lambda x: 1.0507009873554805 * np_elu(x, 1.6732632423543772), one()),
    Row("softplus", F.softplus, lambda x, beta: np.logaddexp(0, beta * x) / beta, with_option(one(), beta=[1, 2.5])),
    Row("logsigmoid", F.logsigmoid, log_expit, one(scale=3)),
    Row("mish", F.mish, lambda x: x * np.tanh(np.logaddexp(0, x)), one(scale=3)),
    Row("softsign", F.softsign, lambda x: x / (1 + abs(x)), one()),
    Row("hardtanh", F.hardtanh, lambda x: np.clip(x, -1, 1), one()),
    Row("hardsigmoid", F.hardsigmoid, np_hardsigmoid, one(scale=3)),
    Row("hardswish", F.hardswish, lambda x: x * np_hardsigmoid(x), one(scale=3)),
    Row("hardshrink", F.hardshrink, lambda x: x * (abs(x) > 0.5), one()),
    Row("glu", F.glu, lambda x: np.split(x, 2, -1)[0] * expit(np.split(x, 2, -1)[1]), halves),
    Row("softmax", F.softmax, scipy.special.softmax, along_axis),
    Row("log_softmax", F.log_softmax, scipy.special.log_softmax, along_axis),
    Row("softmax_cross_entropy", functools.partial(F.cross_entropy, axis=-1), np_cross_entropy, classified),
    Row(
        "fused_linear_cross_entropy",
        F.linear_cross_entropy,
        lambda x, w, b, t: np_cross_entropy(np_linear(x, w, b), t),
        headed,
    ),
    Row(
        "soft_cross_entropy",
        lambda logits, probs, weight, **options: F.cross_entropy(logits, probs, weight=weight, axis=-1, **options),
        np_soft_cross_entropy,
        softly_classified,
    ),
    Row(
        "log_softmax",
        lambda logits, ids, reduction: F.nll_loss(F.log_softmax(logits), ids, reduction=reduction, axis=-1),
        np_cross_entropy,
        classified,
        variant="nll",
    ),
    Row("squared_error", F.mse_loss, pointwise(lambda x, y: (x - y) ** 2), compared("any", "any")),
    Row("absolute_error", F.l1_loss, pointwise(lambda x, y: abs(x - y)), compared("any", "any")),
    Row(
        "huber",
        F.huber_loss,
        pointwise(lambda x, y, delta: scipy.special.huber(delta, x - y)),
        compared("any", "any", delta=[1.0, 0.5]),
    ),
    Row(
        "logistic_loss",
        F.binary_cross_entropy_with_logits,
        pointwise(lambda x, y: -y * log_expit(x) - (1 - y) * log_expit(-x)),
        compared("any", "chances"),
    ),
    Row(
        "log_loss",
        F.binary_cross_entropy,
        pointwise(lambda p, y: -y * np.log(p) - (1 - y) * np.log1p(-p)),
        compared("chances", "chances"),
    ),
    Row(
        "kl_terms",
        F.kl_div,
        pointwise(lambda x, y, log_target: np.exp(y) * (y - x) if log_target else y * (np.log(y) - x)),
        compared("any", "chances", log_target=[False, True]),
    ),
    Row("intercept", through_a_backward_hook, np.tanh, one()),
]
