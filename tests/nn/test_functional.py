"""What must hold of softmax, attention, dropout and the losses, whatever computes them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_gpt as tg
from tests.op_table import Draw, assert_close
from tests.strategies import floats
from tinygrad_gpt import Tensor, nn
from tinygrad_gpt.nn import functional as F

pytestmark = pytest.mark.usefixtures("implementation")
attention = F.scaled_dot_product_attention


def heads(data):
    d = Draw(data, large=True)
    time, size = d.size(), d.few(9)
    return d, [Tensor(d.array(2, time, size, scale=2)) for _ in range(3)]


@given(st.data(), floats(-50, 50))
def test_softmax_sums_to_one_and_ignores_a_shift(data, shift):
    d = Draw(data, large=True)
    x = Tensor(d.array(*d.shape(least=1), scale=4))
    assert_close(F.softmax(x).sum(-1).numpy(), np.ones(x.shape[:-1]), 1e-6)
    assert_close(F.softmax(x + shift).numpy(), F.softmax(x).numpy(), 1e-5)


@given(st.data())
def test_attention_never_sees_the_future(data):
    d, (q, k, v) = heads(data)
    known = d.few(q.shape[1])
    k2, v2 = (tg.concatenate([x[:, :known], x[:, known:] * -30], axis=1) for x in (k, v))
    np.testing.assert_array_equal(
        *(attention(q, *pair, is_causal=True)[:, :known].numpy() for pair in ((k, v), (k2, v2)))
    )


@given(st.data(), st.booleans())
def test_attention_stays_within_its_values(data, is_causal):
    _, (q, k, v) = heads(data)
    y = attention(q, k, v, is_causal=is_causal)
    assert ((y >= v.min(1, keepdims=True) - 1e-5) & (y <= v.max(1, keepdims=True) + 1e-5)).all()


@given(st.data())
def test_unmasked_attention_commutes_with_permutation(data):
    d = Draw(data, large=True)
    layer, x = nn.MultiHeadAttention(12, 3), Tensor(d.array(2, d.size(), 12))
    order = d.rng.permutation(x.shape[1])
    assert_close(layer(x[:, order]).numpy(), layer(x)[:, order].numpy(), 1e-5)


@pytest.mark.parametrize("masked", [False, -np.inf])
def test_a_row_that_sees_no_key_gives_zeros(masked):
    q, k, v = (tg.randn(3, 4, requires_grad=True) for _ in range(3))
    mask = np.ones((3, 3), type(masked))
    mask[1] = masked
    y = attention(q, k, v, mask)
    y.sum().backward()
    assert not y[1].any()
    assert all(np.isfinite(x.grad.numpy()).all() for x in (q, k, v))


def test_causal_aligns_the_last_query_with_the_last_key():
    y = attention(tg.zeros(2, 1), tg.zeros(4, 1), Tensor([[3.0], [6], [9], [22]]), is_causal=True)
    assert_close(y.numpy(), [[6], [10]], 1e-6)


def test_every_target_ignored():
    x, weight = tg.randn(2, 3, 4, requires_grad=True), tg.randn(5, 4, requires_grad=True)
    ignored = np.full((2, 3), -100)
    loss = F.cross_entropy(x, ignored) + F.linear_cross_entropy(x, weight, None, ignored)
    loss.backward()
    assert (loss.item(), bool(x.grad.any()), bool(weight.grad.any())) == (0, False, False)


def test_cross_entropy_of_extreme_logits():
    logits = Tensor([[1e4, -1e4, -np.inf]], requires_grad=True)
    loss = F.cross_entropy(logits, [1])
    loss.backward()
    assert (loss.item(), logits.grad.tolist()) == (2e4, [[1, -1, 0]])


@pytest.mark.parametrize(
    "function",
    [
        F.gelu,
        F.relu,
        F.squared_relu,
        lambda x: F.gelu(x, "tanh"),
        lambda x: F.swiglu(x, tg.ones_like(x)),
        lambda x: F.layer_norm(x, 40),
        lambda x: F.linear(x, tg.ones(3, 40)),
        lambda x: F.cross_entropy(x, np.zeros(40, int)),
        lambda x: attention(x, tg.ones(40, 40), tg.ones(40, 40)),
    ],
)
@pytest.mark.parametrize("nan", [np.nan, -np.nan])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_nan_comes_through(function, nan):
    x = tg.ones(40, 40)
    x.data[17, 17] = nan
    assert np.isnan(function(x).numpy()).any()


def test_dropout_keeps_the_mean_differs_each_time_and_rests_in_eval():
    layer, x = nn.Dropout(0.25), tg.ones(300, 300)
    first, second = layer(x).numpy(), layer(x).numpy()
    assert first.mean() == pytest.approx(1, abs=0.01)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.25**2, abs=0.005)
    assert ((first[:, 1:] == 0) & (first[:, :-1] == 0)).mean() == pytest.approx(0.25**2, abs=0.005)
    assert layer.eval()(x) is x
    assert not F.dropout(x, 1.0).any()


def test_mse_loss():
    assert F.mse_loss(Tensor([1.0, 3.0]), [0, 0]).item() == 5
    assert F.mse_loss(Tensor([1.0, 3.0]), [0, 0], reduction="none").tolist() == [1, 9]


def test_layer_norm_over_two_axes():
    y = nn.LayerNorm((3, 4))(tg.randn(2, 3, 4))
    assert_close(y.var(axis=(1, 2)).numpy(), [1, 1], 1e-4)


def test_rotary_scores_depend_on_distance_alone():
    rotary, q, k = nn.RotaryEmbedding(8), tg.randn(1, 1, 1, 8), tg.randn(1, 1, 1, 8)

    def score(i, j):
        return (F.rotary(q, *rotary(Tensor([[i]]))) * F.rotary(k, *rotary(Tensor([[j]])))).sum().item()

    assert score(5, 2) == pytest.approx(score(5003, 5000), abs=1e-5)
    assert score(5, 2) != pytest.approx(score(5, 3), abs=1e-3)


def test_sinusoidal_positions():
    expected = [[0, 1, 0, 1], [np.sin(3), np.cos(3), np.sin(0.03), np.cos(0.03)]]
    assert_close(F.sinusoidal_positions([0, 3], 4).numpy(), expected, 1e-7)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: nn.Embedding(4, 2)([6]), "token id 6 is out of range: there are 4"),
        (lambda: nn.Embedding(4, 2)([-1]), "token id -1 is out of range: there are 4"),
        (lambda: nn.Embedding(4, 2)([1.0]), "float64"),
        (lambda: nn.Linear(3, 2)(tg.ones(5, 4)), r"\(5, 4\).*\(2, 3\)"),
        (lambda: nn.Linear(0, 2), r"\(2, 0\)"),
        (lambda: nn.LayerNorm(3)(tg.ones(5, 4)), r"\(3,\).*\(5, 4\)"),
        (lambda: nn.MultiHeadAttention(10, 3), "10.*3"),
        (lambda: nn.GroupedQueryAttention(12, 6, 4), "6.*4"),
        (lambda: nn.MultiHeadAttention(4, 2)(tg.ones(3, 4)), r"\(3, 4\)"),
        (lambda: nn.MultiHeadAttention(4, 2)(tg.ones(1, 3, 4), mask=np.ones((2, 2), bool)), r"\(2, 2\)"),
        (lambda: nn.MultiHeadAttention(4, 2)(tg.ones(1, 3, 4), mask=np.ones((3, 3), int)), "int64"),
        (lambda: nn.Dropout(1.5), "1.5"),
        (lambda: F.gelu(tg.ones(1), "fast"), "fast"),
        (lambda: attention(tg.ones(2, 3), tg.ones(2, 4), tg.ones(2, 4)), r"\(2, 3\).*\(2, 4\)"),
        (lambda: attention(tg.ones(4, 2, 3), tg.ones(2, 2, 3), tg.ones(2, 2, 3)), "enable_gqa"),
        (lambda: F.cross_entropy(tg.ones(2, 5, 3), np.zeros((2, 3), int)), "axis=1 as in PyTorch"),
        (lambda: F.cross_entropy(tg.ones(2, 5, 3), np.zeros((2, 4), int)), "last axis"),
        (lambda: F.cross_entropy(tg.ones(1, 3), [3]), "target 3"),
        (lambda: F.cross_entropy(tg.ones(1, 3), [0], reduction="max"), "max"),
        (lambda: F.mse_loss(tg.ones(3, 1), tg.ones(3)), r"\(3, 1\).*\(3,\)"),
    ],
)
def test_errors_name_the_values(attempt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attempt()
