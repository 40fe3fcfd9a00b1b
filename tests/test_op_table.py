"""Every op against numpy, against finite differences, and against each of its kernels."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.op_table import (
    TABLE,
    Draw,
    Row,
    all_ops,
    as_tensors,
    as_tuple,
    assert_close,
    check_higher_derivatives,
    check_replay,
    check_retained_graph,
    one,
    value_and_gradients,
)
from tinygrad_gpt import fused, gradcheck, op, profile, reference
from tinygrad_gpt.kernels.dispatch import plan_of

PLANS = {name: plan_of(found) for name, found in all_ops().items()}
HAND_WRITTEN = {name for name, plan in PLANS.items() if plan.modules} - {"dot_products"}  # that one on a GPU
GENERATED = {
    name for name, plan in PLANS.items() if plan.is_fusible or (isinstance(plan.op, fused) and not plan.modules)
}
WITH_KERNELS = [row for row in TABLE if row.op in HAND_WRITTEN | GENERATED and row.op not in ("cast", "random_bits")]


def widened(inputs):
    return [x.astype(np.float64) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x for x in inputs]


def check_gradients(row, data):
    inputs, options = row.draw(Draw(data, np.float64))
    assert gradcheck(lambda *tensors: row.call(*tensors, **options), *as_tensors(inputs))


def test_every_op_has_a_row():
    assert set(all_ops()) == {row.op for row in TABLE}


@pytest.mark.parametrize("row", TABLE, ids=str)
@given(data=st.data())
def test_values_match_numpy_and_inputs_stay(row, data):
    dtype = data.draw(st.sampled_from([np.float32, np.float64]))
    inputs, options = row.draw(Draw(data, dtype))
    before = [np.copy(x) for x in inputs]
    expected = as_tuple(row.numpy(*widened(inputs), **options))
    with reference(), profile() as ran:
        results = value_and_gradients(row, inputs, options)
    assert row.op in {entry.name for entry in ran.rows}
    for actual, wanted in zip(results, expected, strict=False):
        assert_close(actual, wanted, 2e-6 if dtype == np.float32 else 1e-12)
    assert row.op == "cast" or all(result.dtype in (dtype, bool) for result in results)
    np.testing.assert_equal([np.copy(x) for x in inputs], before)


@pytest.mark.parametrize("row", [row for row in TABLE if row.differentiable], ids=str)
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_gradients_match_finite_differences(row, data):
    check_gradients(row, data)


@pytest.mark.parametrize("row", [row for row in TABLE if row.differentiable], ids=str)
@settings(max_examples=settings().max_examples // 4)
@given(data=st.data())
def test_second_derivatives_match_finite_differences(row, data):
    with contextlib.nullcontext() if row.twice else pytest.raises(NotImplementedError, match=f"'{row.op}'"):
        check_higher_derivatives(row, Draw(data, np.float64))


@pytest.mark.parametrize("row", [row for row in TABLE if row.differentiable], ids=str)
@settings(max_examples=settings().max_examples // 5)
@given(data=st.data())
def test_a_retained_graph_gives_the_same_gradients_again(row, data):
    check_retained_graph(row, Draw(data, large=row.op in HAND_WRITTEN))


@pytest.mark.parametrize("row", WITH_KERNELS, ids=str)
def test_kernels_match_their_definitions(row, monkeypatch):
    for plan in PLANS.values():
        if plan.is_fusible or plan.modules:  # smaller inputs too
            monkeypatch.setattr(plan.op, "least_size", 0)
            monkeypatch.setattr(plan, "least_size", 1 if plan.op.name == row.op else min(plan.least_size, 64))
    implementations = set()

    @settings(max_examples=settings().max_examples * (3 if row.op in HAND_WRITTEN else 1))
    @given(data=st.data())
    def compare(data):
        inputs, options = row.draw(Draw(data, large=True))
        before = [np.copy(x) for x in inputs]
        with profile() as ran:
            results = value_and_gradients(row, inputs, options)
        implementations.update(entry.implementation for entry in ran.rows if entry.name == row.op)
        with reference():
            expected = value_and_gradients(row, widened(inputs), options)
        for actual, wanted in zip(results, expected, strict=True):
            assert actual.dtype in (np.float32, bool)
            assert_close(actual, wanted, 1e-5)
        np.testing.assert_equal([np.copy(x) for x in inputs], before)

    compare()
    assert (("cpu kernel" if row.op in HAND_WRITTEN else "generated cpu kernel") in implementations) == row.has_kernel


@pytest.mark.parametrize("row", TABLE, ids=str)
def test_a_replay_gives_the_bits_of_a_plain_call(row):
    replayed = []

    @settings(max_examples=settings().max_examples // 3)
    @given(data=st.data(), large=st.booleans())
    def compare(data, large):
        replayed.append(check_replay(row, Draw(data, large=large)))

    compare()
    assert any(replayed) == row.replays


@pytest.mark.parametrize("tolerance", [1e-5, 3e-2])
def test_a_small_gradient_that_is_all_zeros_is_caught(tolerance):
    with pytest.raises(AssertionError):
        assert_close(np.zeros(3), np.array([0.02, -0.01, 0.005]), tolerance)


@pytest.mark.parametrize(
    "wrong", [lambda x, grad: grad * 2.01 * x, lambda x, grad: np.flip(grad) * 2 * x], ids=["scaled", "permuted"]
)
def test_a_planted_wrong_gradient_is_caught(wrong):
    @op
    def square(x):
        return x * x, lambda grad: wrong(x, grad)

    with pytest.raises(AssertionError, match="input 0, element"):
        given(st.data())(lambda data: check_gradients(Row("square", square, np.square, one()), data))()
