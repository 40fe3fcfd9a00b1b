"""The ops on ties, empty axes, negative indices and extreme values, against numpy and PyTorch."""

import itertools
import math
import warnings

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_gpt as tg
from tests.strategies import seeds
from tinygrad_gpt import Tensor, capture, fused, profile
from tinygrad_gpt.tensor.ops.padding import MODES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SIZES = [0, 1e-40, 1e-30, 1e-8, 1e-3, 0.3, 0.5, 0.9999, 1, 1.0001, 1.5, 2.5, 7, 30, 89, 2**23 - 0.5, 1e10, 1e30, 3e38]
EXTREMES = np.array([*SIZES, *(-size for size in SIZES), math.inf, -math.inf, math.nan], np.float32)
UNARY = """log1p expm1 log2 log10 exp2 tan arcsin arccos arctan sinh cosh arcsinh arccosh arctanh sign floor ceil trunc
    round square reciprocal isnan isinf isfinite isposinf isneginf nan_to_num"""


def awkward(seed, values=(-2.0, 0.0, 1.0, 1.0, 3.0), least=0):
    """Few distinct values, so there are ties and zeros, in a shape that may be empty; and one of its axes."""
    rng = np.random.default_rng(seed)
    shape = rng.choice([least, 1, 2, 3, 5, 8], rng.integers(1, 4))
    return rng.choice(values, shape), int(rng.integers(-len(shape), len(shape))), rng


def assert_same(actual, expected, rtol=1e-12):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual.numpy(), expected, rtol=rtol, atol=1e-37)


@pytest.mark.parametrize("name", UNARY.split())
def test_elementwise_functions_at_extreme_values(name, implementation):
    values = np.tile(EXTREMES, 2)
    assert_same(fused(lambda x: getattr(x, name)())(Tensor(values)), getattr(np, name)(values), 1e-6)


@pytest.mark.parametrize("name", ["logaddexp", "arctan2", "floor_divide", "remainder"])
def test_binary_functions_at_extreme_values(name, implementation):
    a, b = np.meshgrid(EXTREMES, EXTREMES)
    actual = fused(lambda a, b: getattr(a, name)(b))(Tensor(a), Tensor(b)).numpy()
    np.testing.assert_allclose(actual, getattr(np, name)(a, b), rtol=1e-6, atol=1e-7 * (name == "logaddexp") + 1e-37)


def test_formulas_over_the_new_functions_are_one_kernel():
    with profile() as ran:
        fused(lambda x: tg.lerp(x.expm1().log1p(), x.floor().sinh(), 0.3).logsumexp(-1, True))(tg.randn(8, 16))
    assert {row.implementation for row in ran.rows} <= {"generated cpu kernel", "definition"}
    assert {row.name for row in ran.rows} == {"<lambda>"}


@given(seeds)
def test_shaping_as_numpy(seed):
    array, axis, rng = awkward(seed)
    x, k = Tensor(array), int(rng.integers(-9, 9))
    counts = rng.integers(0, 3, array.shape[axis])
    for name, arguments in [("flip", [axis]), ("flip", []), ("roll", [k, axis]), ("roll", [k]), ("tile", [(2, 0)])]:
        assert_same(getattr(tg, name)(x, *arguments), getattr(np, name)(array, *arguments))
    assert_same(x.roll((k, 1), (axis, 0)), np.roll(array, (k, 1), (axis, 0)))
    assert_same(x.tril(k), np.tril(array, k))
    assert_same(x.triu(k), np.triu(array, k))
    assert_same(x.unsqueeze(axis), np.expand_dims(array, axis))
    assert_same(x.moveaxis(axis, 0), np.moveaxis(array, axis, 0))
    assert_same(x.flatten().diag(k), np.diag(array.ravel(), k))
    assert_same(x.unflatten(axis, (1, -1)).flatten(axis % x.ndim, axis % x.ndim + 1), array)
    assert_same(tg.concatenate(x.chunk(3, axis), axis), array)
    for repeats in (0, 2, counts, Tensor(counts)):
        assert_same(x.repeat_interleave(repeats, axis), np.repeat(array, np.asarray(repeats), axis))
    for offset in range(-3, 4) if x.ndim > 1 else ():
        assert_same(x.diagonal(offset, -1, 0), np.diagonal(array, offset, -1, 0))


@pytest.mark.parametrize("mode", MODES[1:])
@given(seeds, st.sampled_from(["float64", "int64"]))
def test_padding_as_numpy_even_beyond_the_size(mode, seed, dtype):
    array, _, rng = awkward(seed, least=mode != "constant")
    widths = rng.integers(0, 9, (array.ndim, 2)).tolist()
    options = {"constant": {"constant_values": (4, -1)}, "linear_ramp": {"end_values": (4, -1)}}.get(mode, {})
    actual = tg.pad(Tensor(array, dtype=dtype), widths, mode, **options)
    np.testing.assert_allclose(actual.numpy(), np.pad(array.astype(dtype), widths, mode, **options), atol=1e-12)
    assert actual.dtype == dtype


@given(
    seeds, st.sampled_from([(-2.0, 0.0, 1.0, 1.0, 3.0), (-math.inf, -1e3, 0.0, 1e3, math.inf), (1.0, 2.0, math.nan)])
)
def test_totals_as_numpy(seed, values):
    array, axis, _ = awkward(seed, values)
    x = Tensor(array)
    for name in ("prod", "cumprod", "sort", *["argmin", "median"] * bool(array.size)):
        assert_same(getattr(x, name)(axis=axis), getattr(np, name)(array, axis))
    assert_same(x.argsort(axis), np.argsort(array, axis, kind="stable"))
    assert_same(x.logcumsumexp(axis), np.logaddexp.accumulate(array, axis))
    assert_same(x.logsumexp(axis), np.logaddexp.reduce(array, axis))
    assert_same(x.cummax(axis).values, np.maximum.accumulate(array, axis))
    for order in (0, 1, 2, 3, 0.5, *[math.inf, -math.inf] * bool(array.size)):
        assert_same(x.norm(order, axis), np.linalg.norm(array, order, axis))
    assert [part.tolist() for part in x.nonzero(as_tuple=True)] == [part.tolist() for part in array.nonzero()]


CALLS = {
    "topk": lambda x, axis: x.topk(min(2, x.shape[axis]), axis)[0],
    "cummax": lambda x, axis: x.cummax(axis)[0] * (1 + x.cummax(axis)[1]),
    "argsort": lambda x, axis: x * x.argsort(dim=axis, descending=True, stable=True),
    "cumprod": lambda x, axis: x.cumprod(axis),
    "prod": lambda x, axis: x.prod(axis),
    "norm": lambda x, axis: x.norm(dim=axis) + x.norm(p=1, dim=axis) + x.norm(p=3, dim=axis),
    "logsumexp": lambda x, axis: (x * 500).logsumexp(axis),
    "logcumsumexp": lambda x, axis: (x * 500).logcumsumexp(axis),
    "chunk": lambda x, axis: x.chunk(3, axis)[-1],
    "steps": lambda x, axis: (x / 2).round() + x.sign() + x % -1.5 + x.clamp(min=0.5) + x.lerp(x * x, 0.3),
    "far": lambda x, axis: (x * 1e200).arctan() + (x * 1e100).arcsinh() + (x * 1e3).logaddexp(x * 999),
}


@pytest.mark.peers
@pytest.mark.parametrize("name", CALLS)
@given(seeds)
def test_values_and_gradients_as_pytorch(name, seed):
    import torch

    array, axis, rng = awkward(seed)
    if name == "topk":  # PyTorch does not say which of equals it takes
        array += rng.random(array.shape)
    results = []
    for x in (Tensor(array, requires_grad=True), torch.tensor(array, requires_grad=True)):
        y = CALLS[name](x, axis)
        (y.tanh() + y).sum().backward()
        results.append((y.detach().numpy(), x.grad.numpy()))
    for actual, expected in zip(*results, strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


def test_equals_keep_their_order_and_nan_is_the_largest():
    x = Tensor([1.0, 3.0, math.nan, 3.0, 1.0])
    assert (x.topk(4).indices.tolist(), x.topk(3, largest=False).indices.tolist()) == ([2, 1, 3, 0], [0, 4, 1])
    assert Tensor([0, 255, 1], dtype="uint8").topk(3).values.tolist() == [255, 1, 0]
    assert x.topk(0).values.shape == (0,)


@given(seeds, st.booleans())
def test_the_top_of_a_long_row_is_the_start_of_its_order(seed, largest):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((2, 600, 3)).round(rng.choice([1, 3, 9]))
    values[0, :2, 0] = -math.inf, rng.choice([math.nan, math.inf])
    x = Tensor(values)
    k = int(rng.integers(1, 40))
    assert x.topk(k, 1, largest).indices.tolist() == x.argsort(1, descending=largest)[:, :k].tolist()


def test_the_top_of_a_long_row_and_many_added_rows_on_the_gpu(cupy):
    values, results = np.random.default_rng(0).standard_normal((40, 600), np.float32), []
    for device in ("cpu", "cuda"):
        x = Tensor(values, True, device=device)
        (top := x[[*range(40), 0]].topk(3)).values.sum().backward()
        results.append((top.indices.tolist(), x.grad.tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_of_two_values_for_one_place_the_last_wins_and_gets_the_gradient(device, request):
    if device == "cuda":
        request.getfixturevalue("cupy")
    x, src = (Tensor(values, True, device=device) for values in ([math.nan, 1.0, 2.0], [math.inf, 6.0, 7.0]))
    y = x.scatter(0, [0, -3, 2], src)
    y.backward([1.0, 2.0, 3.0])
    assert (y.tolist(), x.grad.tolist(), src.grad.tolist()) == ([6, 1, 7], [0, 2, 0], [0, 1, 3])
    assert tg.zeros(3, dtype=bool, device=device).scatter(0, [1], True).tolist() == [False, True, False]


def test_an_index_out_of_range_is_refused():
    x = tg.ones(3)
    for attempt in (lambda: x.gather(0, [3]), lambda: x.scatter(0, [-4], 1.0), lambda: x.index_add(0, [3], [1.0])):
        with pytest.raises(IndexError):
            attempt()


def test_an_empty_index_selects_and_changes_nothing():
    x, none = tg.ones(2, 3, requires_grad=True), np.zeros((2, 0), int)
    y = x.scatter(1, none, 5.0) + x.scatter_add(1, none, x) + x.index_add(0, [], tg.ones(0, 3))
    (y.sum() + x.gather(1, none).sum()).backward()
    assert y.tolist() == x.grad.tolist() == [[3] * 3] * 2
    assert tg.one_hot([], 4).shape == (0, 4)


@given(seeds)
def test_many_rows_are_added_where_an_index_names_them(seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(-50, 50, rng.choice([(300, 1), (150, 2)]))
    table, upstream = tg.zeros(50, 64, requires_grad=True), rng.integers(-9, 9, (*rows.shape, 64)).astype(np.float32)
    table[rows].backward(upstream)
    np.add.at(expected := np.zeros((50, 64)), rows, upstream)
    assert table.grad.tolist() == table.index_add(0, rows, upstream).tolist() == expected.tolist()
    places = np.broadcast_to(rows.reshape(-1, 1), (300, 64))
    assert table.scatter_add(0, places, upstream.reshape(300, 64)).tolist() == expected.tolist()


def test_a_replay_adds_many_rows_where_the_new_index_names_them():
    table = tg.zeros(50, 64, requires_grad=True)

    @capture
    def step(rows):
        table[rows].sum().backward()
        counts, table.grad = table.grad[:, 0], None
        return counts

    for rows in np.random.default_rng(0).integers(50, size=(5, 300)):
        assert step(rows).tolist() == np.bincount(rows, minlength=50).tolist()
    assert step.replays == 3


SUBSCRIPTS = "ij ji ii ii->i ij-> i,i i,j ij,jk ij,kj->ki bij,bjk->b ...j,j ...ij,...jk i...,i->... iji,j,k->k aB,Bc,cD"


@pytest.mark.parametrize("subscripts", SUBSCRIPTS.split())
@given(seeds)
def test_einsum_as_numpy(subscripts, seed):
    rng = np.random.default_rng(seed)
    sizes = {letter: rng.choice([0, 1, 2, 3, 3]) for letter in subscripts}
    terms = subscripts.split("->")[0].replace("...", "." * rng.integers(3)).split(",")
    narrowed = [{letter: rng.choice([size, size, size, 1]) for letter, size in sizes.items()} for _ in terms]
    arrays = [rng.integers(-3, 4, [own[x] for x in term]) * 1.0 for term, own in zip(terms, narrowed, strict=True)]
    assert_same(tg.einsum(subscripts, *map(Tensor, arrays)), np.einsum(subscripts, *arrays))


def test_einsum_multiplies_the_cheapest_pair_first():
    column, row = tg.ones(200_000, 1), tg.ones(1, 200_000)  # their product would take 160 GB
    assert tg.einsum("ia,aj,j->i", column, row, row[0]).mean().item() == 200_000


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_draws_in_proportion_and_never_a_zero(replacement):
    weights = Tensor([0.0, 1e30, 0.0, 3e30, 4e30, 0.0]).broadcast_to(2, 4000, 6)
    drawn = tg.multinomial(weights, 3, replacement).numpy()
    assert drawn.shape == (2, 4000, 3) and set(drawn.flat) == {1, 3, 4}
    np.testing.assert_allclose(np.bincount(drawn[..., 0].flat) / 8000, [0, 1 / 8, 0, 3 / 8, 4 / 8], atol=0.02)
    assert replacement or (np.sort(drawn) == [1, 3, 4]).all()


def test_a_replay_ranks_and_draws_anew_and_a_shape_may_depend_on_values():
    def step(x):
        chosen = x.topk(2).indices
        return x.scatter(1, chosen, 0.0).pad(1, "reflect"), tg.one_hot(chosen, 5), x.exp().multinomial(2)

    captured, ragged = capture(step), capture(lambda x: (x > 0).nonzero(as_tuple=True)[0])
    for seed in range(5):
        x, results = tg.randn(3, 5), []
        for run in (step, captured):
            tg.manual_seed(seed)
            results.append([part.tolist() for part in run(x)])
        assert results[0] == results[1] and len(ragged(x)) == (x > 0).sum()
    assert captured.replays == 3


def test_float16_does_not_overflow_in_a_count():
    for reduce in (Tensor.mean, Tensor.max, Tensor.logsumexp):
        x = tg.ones(300, 256, dtype="float16", requires_grad=True)
        reduce(x).backward()
        assert x.grad.numpy().sum(dtype=np.float64) == pytest.approx(1, abs=0.005)


def test_the_two_floats_of_16_bits_meet_in_float32():
    half, brain = Tensor([1.0], dtype="float16"), Tensor([2.0**20], dtype="bfloat16")
    for a, b in itertools.permutations([half, brain]):
        for y in (a * b, a @ b, tg.maximum(a, b), tg.concatenate([a, b]).max()):
            assert (y.item(), y.dtype) == (2**20, np.float32)


@pytest.mark.parametrize(
    ("values", "dtype", "call"),
    [
        ([0, 5], "float32", lambda x: x.clip(min=np.array([math.nan, 1], np.float32))),
        ([0, 5], "float32", lambda x: x.clip(None, math.nan)),
        ([0, 5], "int64", lambda x: x.clip(4, 2)),
        ([0, 255], "uint8", lambda x: x.clip(-1, 300)),
        ([0, 255], "uint8", lambda x: x.clip(3, 300)),
        ([1, 3], "float32", lambda x: x.var(ddof=3)),
        ([1, 3], "float32", lambda x: x.std(ddof=2)),
        (3, "float32", lambda x: x.sum(axis=0) + x.max(axis=-1) + x.prod(axis=0) + x.cumsum(0)),
        ([-7, 7], "int32", lambda x: x // 2 + x % -4 + 20 // x + 20 % x + x.round(-1)),
        ([1.26, -15.5], "float64", lambda x: x.round(1) + x.round(-1)),
        (range(20000), "int32", lambda x: (x & 1) ^ (x | 4)),
        ([[255] * 200] * 100, "uint8", lambda x: x.sum(-1, keepdims=True)),
        ([[2**32 - 1] * 200] * 100, "uint32", lambda x: x.sum(-1)),
        ([2**16 - 1] * 20000, "uint16", lambda x: x.sum()),
        ([3, 200], "uint8", lambda x: x.prod()),
    ],
)
def test_corners_as_numpy(values, dtype, call):
    array = np.array(values, dtype)
    actual, expected = call(Tensor(array)), call(array)
    assert_same(actual, expected)
    assert actual.dtype == expected.dtype


def test_infinite_and_zero_rows_have_finite_gradients_and_no_warning():
    x = Tensor([[-math.inf, -math.inf], [-math.inf, 0.0], [1e30, 1e30]], requires_grad=True)
    zeros = tg.zeros(2, 3, requires_grad=True)
    with warnings.catch_warnings(action="error"):
        y = x.logsumexp(-1)
        y.backward(np.ones(3))
        assert x.grad.tolist() == [[0, 0], [0, 1], [0.5, 0.5]]
        x.logcumsumexp(-1).backward(np.ones((3, 2)))
        (zeros.norm() + zeros.norm(3) + tg.arctan2(zeros, zeros).sum() + zeros.normalize().sum() * 0).backward()
    assert_same(y, scipy.special.logsumexp(x.numpy(), -1))
    assert np.isfinite(x.grad.numpy()).all() and not zeros.grad.numpy().any()
    assert Tensor([3e30, 4e30]).norm().item() == pytest.approx(5e30)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda x: x.topk(4), ValueError, "0 to 3"),
        (lambda x: x.gather(1, [0]), ValueError, r"\(1,\) does not fit shape \(2, 3\)"),
        (lambda x: x.gather(1, x), TypeError, "whole numbers"),
        (lambda x: x.scatter(1, [[0, 1]], [[1.0]]), ValueError, "cover the index"),
        (lambda x: x.astype(int).scatter(1, [[0]], x), TypeError, "astype"),
        (lambda x: x.index_add(0, [0], x), ValueError, r"\(1, 3\)"),
        (lambda x: x.masked_fill(x, 0), TypeError, "bool"),
        (lambda x: tg.one_hot([0, -1], 3), ValueError, "class -1"),
        (lambda x: (-x).multinomial(1), ValueError, "softmax"),
        (lambda x: x.tril().multinomial(2), ValueError, "at least 2"),
        (lambda x: x.pad((1, 1, 0, 0)), ValueError, "for each axis"),
        (lambda x: x.pad(-1), ValueError, "slice"),
        (lambda x: x.pad(1, "replicate"), ValueError, "edge"),
        (lambda x: x[:0].pad(1, "wrap"), ValueError, "empty"),
        (lambda x: x.flatten(1, 0), ValueError, "after"),
        (lambda x: x[None].normalize(), ValueError, "axis=-1"),
        (lambda x: tg.einsum("ij,jk->ik", x, x), ValueError, "two sizes for 'j'"),
        (lambda x: tg.einsum("ij->k", x), ValueError, "in an operand"),
        (lambda x: tg.einsum("ijk", x), ValueError, r"\(2, 3\)"),
        (lambda x: tg.einsum("i j, 1", x, x), ValueError, "such as"),
    ],
)
def test_bad_arguments_are_explained(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt(tg.ones(2, 3))
