"""How to draw each op's `(inputs, options)` from a `Draw`."""

import numpy as np

from tests.op_table.draw import EDGES, LONG_EDGES


def one(**kind):
    return lambda d: ([d.array(*d.shape(), **kind)], {})


def two(**kind):
    return lambda d: (d.broadcasting(2, **kind), {})


def reduced(d):
    shape = d.shape()
    return [d.array(*shape)], {"axis": d.axes(shape), "keepdims": d.choice(True, False)}


def along_axis(d):
    shape = d.shape(least=1)
    return [d.array(*shape)], {"axis": d.axis(shape)}


def product(d):
    batch, rows, inner, columns = (d.few(), d.few())[d.few() - 1 :], d.size(), d.size(LONG_EDGES), d.size()
    left = d.choice((inner,), *[(*d.choice(batch, d.narrowed(batch)), rows, inner)] * 4)
    right = d.choice((inner,), *[(*d.choice(batch, d.narrowed(batch)), inner, columns)] * 4)
    return [d.array(*left), d.array(*right)], {}


def sliced(d):
    at = d.choice(-1, (slice(None, None, -1), None), (..., 0), (slice(1, None), slice(None, None, 2)))
    return [d.array(d.few(4), d.few(4), d.few(4))], {"at": at}


def indexed(d):
    x = d.array(d.few(4), d.few(4), d.few(4))
    rows, columns = (d.rng.integers(-size, size, 5) for size in x.shape[:2])
    advanced = [
        rows.tolist(),
        (rows, columns),
        (rows[:, None], slice(None), 0),
        d.flags(*x.shape[:2]),
        (0, d.flags(x.shape[1])),
    ]
    return [x], {"at": d.choice(*advanced)}


def joined(d):
    shape = list(d.shape(least=1))
    axis = d.axis(shape)
    return [d.array(*np.where(np.arange(len(shape)) == axis % len(shape), d.few(), shape)) for _ in range(d.few())], {
        "axis": axis
    }


def projected(d):
    inner, outer = d.size(LONG_EDGES), d.size(LONG_EDGES)
    leading = d.choice((), (d.size(),), (d.size(),), (d.few(), d.size()))
    return [d.array(*leading, inner), d.array(outer, inner, scale=inner**-0.5), d.maybe(d.array(outer))], {}


def quantized(d):
    (x, weight, bias), _ = projected(d)
    values = d.rng.integers(-127, 128, weight.shape).astype(np.int8)
    scales = [d.array(size, scale=0.1).copy() for size in (len(weight), x.shape[-1], x.shape[-1])]
    return [x, values, *scales, bias], {}


def targets(d, shape, classes):
    return np.where(d.flags(*shape, true=0.2), -100, d.rng.integers(0, classes, shape))


def classified(d):
    shape = d.shape(least=1)
    return [d.array(*shape, scale=3), targets(d, shape[:-1], shape[-1])], {"reduction": d.choice("mean", "sum", "none")}


def headed(d):
    (x, weight, bias), _ = projected(d)
    return [x, weight, bias, targets(d, x.shape[:-1], len(weight))], {}


def looked_up(d):
    count = d.size()
    return [d.rng.integers(0, count, d.shape()), d.array(count, d.size())], {}


def normalized(with_bias):
    def draw(d):
        shape = (*d.shape()[-2:], d.size() + 2)
        return [d.array(*shape), *(d.maybe(d.array(shape[-1])) for _ in range(1 + with_bias))], {}

    return draw


def attention_options(d):
    return {"is_causal": d.choice(True, False), "p": d.choice(0.0, 0.0, 0.3), "seed": int(d.rng.integers(2**32))}


def attended(d):
    shared, size, queries, keys = d.few(2), d.size(EDGES[:16]), d.size(), d.size()
    batch = d.choice((), (d.few(2),))
    q_lead, k_lead = d.choice(((), ()), *[((*batch, shared * d.few(2)), (*batch, shared))] * 3)
    scores = d.choice((*q_lead, queries, keys), d.narrowed((*q_lead, queries, keys)))
    mask = d.choice(None, None, d.flags(*scores, true=0.7), d.array(*scores))
    inputs = [d.array(*q_lead, queries, size), d.array(*k_lead, keys, size), d.array(*k_lead, keys, d.size()), mask]
    return inputs, {"scale": size**-0.5, **attention_options(d)}


def packed(d):
    batch, heads, time, size = d.few(2), d.few(), d.size(), d.size(EDGES[:16])
    mask = d.choice(None, d.flags(batch, 1, 1, time, true=0.7))
    return [d.array(batch, time, 3 * heads * size), mask], {"num_heads": heads, **attention_options(d)}


def cached(d):
    batch, shared, time, size, past = d.few(), d.few(2), d.size(), d.size(EDGES[:16]), d.size()
    new = [d.array(batch, heads, time, size) for heads in (shared * d.few(2), shared, shared)]
    earlier = d.rng.standard_normal((2, batch, shared, past, size)).astype(d.dtype)
    return new, {
        "earlier": earlier,
        "lengths": d.rng.integers(0, past + 1, batch),
        "real": d.flags(batch, time, true=0.8),
    }


def turned(d):
    batch, time, half = d.few(), d.size(), d.size(EDGES[:13])
    angles = (d.choice(1, batch), time, half)
    return [d.array(batch, time, d.few(), 2 * half), d.array(*angles), d.array(*angles)], {}


def with_option(draw, **choices):
    return lambda d: (draw(d)[0], {name: d.choice(*values) for name, values in choices.items()})


def matrices(d):
    """Two gentle steps: Muon's own five magnify rounding 500 times, and its tests allow for that."""
    return [d.array(d.few(), d.size(), d.size())], {"coefficients": (1.875, -1.25, 0.375), "steps": 2, "eps": 1e-7}
