"""Selecting, shaping, and totals along an axis. A formula's row goes by the name of a primitive that it runs."""

import numpy as np

import tinygrad_gpt as tg
from tests.op_table.inputs import along_axis, one, reduced, with_option
from tests.op_table.row import Row
from tinygrad_gpt.tensor.ops.padding import MODES
from tinygrad_gpt.tensor.ops.selecting import draw_classes


def formula(name, op, draw, numpy=None, **options):
    return Row(op, getattr(tg, name), numpy or getattr(np, name), draw, variant=name, **options)


def with_indices(function):
    """The table compares floats, so the indices become floats."""
    return lambda x, **options: tuple(part.astype(x.dtype) for part in function(x, **options))


def ranked(d):
    (x,), options = along_axis(d)
    return [x], {"k": d.few(x.shape[options["axis"]]), "largest": d.choice(True, False), **options}


def np_topk(x, k, largest, axis):
    indices = np.argsort(-x if largest else x, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def np_cummax(x, axis):
    values, numbers = np.maximum.accumulate(x, axis), np.indices(x.shape)[axis]
    return values, np.maximum.accumulate(np.where(x == values, numbers, 0), axis)


def placed(d):
    (x,), options = along_axis(d)
    shape, size = [d.few(size) for size in x.shape], x.shape[options["axis"]]
    shape[options["axis"]] = d.few(5)
    return [x, d.rng.integers(-size, size, shape), d.array(*shape)], options


def np_places(index, axis):
    places = list(np.indices(index.shape))
    places[axis] = index
    return tuple(places)


def np_scatter(x, index, src, axis, add=False):
    y = x.copy()
    for at, place in zip(
        np.ndindex(index.shape), zip(*map(np.ravel, np_places(index, axis)), strict=True), strict=True
    ):
        y[place] = src[at] + add * y[place]
    return y


def rows_added(d):
    x = d.array(d.size(), d.size())
    index = d.rng.integers(-len(x), len(x), d.size())
    return [x, index, d.array(len(index), x.shape[1])], {}


def masked(d):
    (x,), _ = along_axis(d)
    return [x, d.flags(*d.narrowed(x.shape))], {}


def padded(d):
    (x,), _ = along_axis(d)
    return [x], {"pad_width": d.rng.integers(1, 4, (x.ndim, 2)).tolist(), "mode": d.choice(*MODES[1:])}


def matrices(**choices):
    return with_option(lambda d: ([d.array(*d.shape()[:1], d.size(), d.size())], {}), **choices)


def along(**choices):
    def draw(d):
        inputs, options = along_axis(d)
        return inputs, options | {name: d.choice(*values) for name, values in choices.items()}

    return draw


def near_one(draw):
    """Long products of these neither vanish nor overflow."""

    def redraw(d):
        (x,), options = draw(d)
        return [np.asarray(np.sign(x) * (1 + x / 64), d.dtype)], options

    return redraw


def contracted(d):
    subscripts = d.choice("bij,bjk->bik", "bqd,kd->qkb", "i,ij,j", "...ij,j->...i", "iij,jk->ki", "ij,ij,jk->i")
    sizes = {letter: d.few(4) for letter in ".bijkqd"}
    terms = subscripts.split("->")[0].replace("...", ".").split(",")
    return [d.array(*map(sizes.get, term)) for term in terms], {"subscripts": subscripts}


def normed(d):
    (x,), options = along(ord=[1, 2, 2, 2, 3, np.inf], keepdims=[True, True, False])(d)
    return [x], options | {"axis": d.choice(-1, options["axis"])}


def last_or_any(d):
    inputs, options = reduced(d)
    return inputs, d.choice(options, {"axis": -1, "keepdims": True}) if inputs[0].ndim else options


def weighted(d):
    """Sixteenths are exact in every dtype."""
    shape = d.few(), d.few(6)
    return [
        d.rng.integers(1, 9, shape).astype(d.dtype),
        (d.rng.integers(0, 16, (shape[0], 4)) / 16).astype(d.dtype),
    ], {}


ROWS = [
    Row("ranking", with_indices(tg.topk), np_topk, ranked, variant="topk"),
    formula("sort", "ranking", along_axis),
    formula("median", "ranking", reduced),
    Row(
        "take",
        lambda x, index, src, axis: x.gather(axis, index),
        lambda x, index, src, axis: x[np_places(index, axis)],
        placed,
        variant="gather",
    ),
    Row("last_turn", lambda x, index, src, axis: x.scatter(axis, index, src), np_scatter, placed, variant="scatter"),
    Row(
        "add_at",
        lambda x, index, src, axis: x.scatter_add(axis, index, src),
        lambda *inputs, axis: np_scatter(*inputs, axis, add=True),
        placed,
        variant="scatter_add",
    ),
    Row(
        "add_at",
        lambda x, index, src: x.index_add(0, index, src),
        lambda x, index, src: x + np.eye(len(x))[index].T @ src,
        rows_added,
        variant="index_add",
    ),
    Row(
        "matches",
        lambda x, index, src: tg.one_hot(index % len(x), len(x), x.dtype) @ x,
        lambda x, index, src: x[index],
        rows_added,
        variant="one_hot",
    ),
    Row(
        "take",
        lambda x, mask: (x.masked_select(mask), x.masked_fill(mask, 2.0), x[x.nonzero(as_tuple=True)]),
        lambda x, mask: (x[np.broadcast_to(mask, x.shape)], np.where(mask, 2.0, x), x[x.nonzero()]),
        masked,
        variant="masks",
    ),
    Row(
        "draw_classes",
        lambda weights, uniform: draw_classes(weights, uniform, count=4, replacement=True).astype(weights.dtype),
        lambda w, uniform: (w.cumsum(-1)[:, None] <= (uniform * w.sum(-1, keepdims=True))[..., None]).sum(-1),
        weighted,
        differentiable=False,
    ),
    formula("pad", "concat", padded),
    formula("flip", "index", along_axis),
    Row(
        "reshape",
        lambda x, shift, axis: (x.roll(shift, axis), x.roll(shift)),
        lambda x, shift, axis: (np.roll(x, shift, axis), np.roll(x, shift)),
        along(shift=[-5, 1, 2]),
        variant="roll",
    ),
    formula("tril", "index", matrices(k=[-1, 0, 2])),
    formula("triu", "index", matrices(k=[-1, 0, 2])),
    formula("diagonal", "main_diagonal", matrices(offset=[-1, 0, 2], axis1=[-1], axis2=[0])),
    Row("broadcast_to", lambda x, reps: x.tile(reps), np.tile, with_option(one(), reps=[2, (2, 1, 3)]), variant="tile"),
    formula("repeat_interleave", "broadcast_to", along(repeats=[1, 3]), np.repeat),
    Row(
        "split_at",
        lambda x, axis: x.chunk(2, axis)[0],
        lambda x, axis: np.array_split(x, 2, axis)[0],
        along_axis,
        variant="chunk",
    ),
    Row(
        "reshape",
        lambda x, axis: x.unsqueeze(axis).flatten(1).unflatten(0, (1, -1)),
        lambda x, axis: (y := np.expand_dims(x, axis)).reshape(1, len(y), -1),
        along_axis,
        variant="flatten",
    ),
    formula(
        "meshgrid",
        "broadcast_to",
        lambda d: ([d.array(d.few()) for _ in range(d.few())], {"indexing": d.choice("xy", "ij")}),
    ),
    formula("outer", "reshape", lambda d: ([d.array(d.size()), d.array(d.few(), d.few())], {})),
    Row(
        "reshape",
        lambda *operands, subscripts: tg.einsum(subscripts, *operands),
        lambda *operands, subscripts: np.einsum(subscripts, *operands),
        contracted,
        variant="einsum",
    ),
    formula("cumprod", "running_product", near_one(along_axis)),
    formula("prod", "permute", near_one(reduced)),
    Row("swapaxes", with_indices(tg.cummax), np_cummax, along_axis, variant="cummax"),
    formula("logcumsumexp", "swapaxes", along_axis, np.logaddexp.accumulate),
    Row(
        "logsumexp",
        tg.logsumexp,
        lambda x, axis, keepdims: np.log(np.exp(x).sum(axis, keepdims=keepdims)),
        last_or_any,
    ),
    Row("norm", tg.norm, np.linalg.norm, normed),
    Row("normalize", tg.normalize, lambda x, axis: x / np.linalg.norm(x, axis=axis, keepdims=True), along_axis),
]
