"""The elementwise ops of tensor/ops/functions.py."""

import numpy as np

import tinygrad_gpt as tg
from tests.op_table.inputs import one, two, with_option
from tests.op_table.row import Row, same


def between(low, high, count=1):
    def draw(d):
        shape = d.shape()
        return [np.asarray(d.rng.uniform(low, high, shape), d.dtype) for _ in range(count)], {}

    return draw


def dividing(d):
    """No quotient is near a whole number, where rounding would decide the result."""
    shape = d.shape()
    divisor = d.rng.choice([-2.0, -0.5, 0.75, 1.5], shape)
    quotient = d.rng.integers(-4, 4, shape) + d.rng.uniform(0.2, 0.8, shape)
    return [np.asarray(x, d.dtype) for x in (divisor * quotient, divisor)], {}


def named(name, draw, **options):
    return Row(name, getattr(tg, name), getattr(np, name), draw, **options)


ROWS = [
    named("log1p", between(-0.9, 3)),
    named("expm1", one()),
    named("log2", one(positive=True), has_kernel=False),
    named("log10", one(positive=True), has_kernel=False),
    named("exp2", one(), has_kernel=False),
    named("logaddexp", two(scale=3)),
    named("tan", between(-1.3, 1.3)),
    named("arcsin", between(-0.9, 0.9), has_kernel=False),
    named("arccos", between(-0.9, 0.9), has_kernel=False),
    named("arctan", one(scale=3), has_kernel=False),
    named("arctan2", two(), has_kernel=False),
    named("sinh", one()),
    named("cosh", one()),
    named("arcsinh", one(scale=3)),
    named("arccosh", between(2.5, 6)),
    named("arctanh", between(-0.9, 0.9)),
    named("sign", one()),
    Row(
        "to_whole",
        lambda x: (x.floor(), x.ceil(), x.trunc(), x.round()),
        lambda x: (np.floor(x), np.ceil(x), np.trunc(x), np.round(x)),
        one(scale=3),
    ),
    same("floor_divide", lambda a, b: a // b, dividing, has_kernel=False),
    same("remainder", lambda a, b: a % b, dividing, has_kernel=False),
    Row("power", tg.rsqrt, lambda x: 1 / np.sqrt(x), one(positive=True), variant="rsqrt"),
    Row(
        "multiply",
        lambda a, b, weight: (tg.lerp(a, b, weight), tg.lerp(a, b, b.sigmoid())),
        lambda a, b, weight: (a + weight * (b - a), a + (b - a) / (1 + np.exp(-b))),
        with_option(two(), weight=[0.25, 0.75]),
        variant="lerp",
    ),
]
