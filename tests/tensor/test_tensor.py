"""Making, converting and printing Tensors, and their arithmetic at the edges."""

import copy

import numpy as np
import pytest

import tinygrad_gpt as tg
from tinygrad_gpt import Tensor
from tinygrad_gpt.backend import DeviceError
from tinygrad_gpt.nn import functional as F


def test_an_array_keeps_its_dtype_and_python_floats_become_float32():
    made = [Tensor([1.0]), Tensor(np.ones(1)), Tensor([1]), Tensor([True]), Tensor([1], dtype="float64"), Tensor(1.0)]
    assert [str(x.dtype) for x in made] == ["float32", "float64", "int64", "bool", "float64", "float32"]
    assert Tensor([0.1], dtype="float64").item() == 0.1


def test_scalars_and_integers_never_promote():
    x, whole = tg.ones(2), tg.arange(2)
    results = [x / np.sqrt(64), np.sqrt(64) * x, x + whole, whole / 2, whole * 0.5, whole.exp(), whole.mean()]
    results += [tg.where(x > 0, 1.0, 0.0), x.clip(np.float64(0), 1), x ** np.int64(2), tg.concatenate([x, whole])]
    assert {str(result.dtype) for result in results} == {"float32"}
    assert (whole * 2).dtype == np.int64


def test_data_is_copied_in_and_out():
    source = np.ones(2)
    x = Tensor(source)
    source[0] = x.numpy()[1] = 5
    copy.deepcopy(x).data[0] = 7
    assert x.tolist() == [1, 1]


def test_constructors():
    assert tg.zeros(2, 3).shape == tg.ones((2, 3)).shape == tg.randn(2, 3).shape == tg.randint(0, 5, (2, 3)).shape
    assert tg.full((2,), 7).tolist() == [7, 7]
    assert tg.arange(1, 7, 2).tolist() == [1, 3, 5]
    assert tg.linspace(0, 1, 3).tolist() == [0, 0.5, 1]
    assert tg.eye(2, requires_grad=True).requires_grad
    assert tg.ones_like(tg.zeros(1, dtype="float64")).dtype == np.float64
    assert 0 <= tg.rand(100).min() < tg.rand(100).max() < 1


def test_a_seed_repeats_and_each_draw_advances():
    draws = []
    for _ in range(2):
        tg.manual_seed(3)
        draws.append([tg.randn(3).tolist(), tg.randn(3).tolist()])
    assert draws[0] == draws[1]
    assert draws[0][0] != draws[0][1]


def test_a_cast_passes_the_gradient_back_in_the_inputs_dtype():
    x = tg.ones(2, requires_grad=True)
    (x.to("float64") * 3).sum().backward()
    assert (x.grad.dtype, x.grad.tolist()) == (np.float32, [3, 3])
    assert not x.astype("int64").requires_grad


def test_repr():
    x = Tensor([1.0, 2.0], requires_grad=True)
    assert repr(x) == "Tensor([1., 2.], shape=(2,), dtype=float32, requires_grad=True)"
    assert "op=multiply" in repr(x * 2)
    assert len(repr(tg.zeros(1000, 1000))) < 500
    assert f"{x.sum():.2f}" == "3.00"


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: tg.ones(2, 3) @ tg.ones(4, 5), ValueError, r"\(2, 3\) @ \(4, 5\)"),
        (lambda: tg.ones(200, 30) @ tg.ones(40, 50), ValueError, r"\(200, 30\) @ \(40, 50\)"),
        (lambda: tg.ones(2, 3) + tg.ones(4), ValueError, r"\(2,3\) \(4,\)"),
        (lambda: tg.ones(2, 3).reshape(4), ValueError, "6"),
        (lambda: tg.ones(2, 3).sum(2), IndexError, "axis 2"),
        (lambda: tg.ones(2, 3, 4).transpose([0, 1]), ValueError, "two axes"),
        (lambda: tg.ones(5).split(2, axis=0), ValueError, r"\(5,\).*2 equal"),
        (lambda: tg.stack([tg.ones(2), tg.ones(3)]), ValueError, r"\(2,\), \(3,\)"),
        (lambda: tg.ones(2) + "1", TypeError, "str"),
        (lambda: tg.ones(2).item(), ValueError, r"\(2,\)"),
        (lambda: tg.ones(2, requires_grad=True).__setitem__(0, 1), RuntimeError, "no_grad"),
        (lambda: Tensor([1], requires_grad=True), TypeError, "int64"),
        (lambda: Tensor([1], dtype="flaot32"), TypeError, "flaot32"),
        (lambda: Tensor("text"), TypeError, "dtype"),
        (lambda: Tensor([1], device="tpu"), DeviceError, "tpu"),
        (lambda: tg.manual_seed(-1), ValueError, "-1"),
    ],
)
def test_errors_name_the_values(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


@pytest.mark.parametrize("size", [200, 1e20])
@pytest.mark.parametrize(
    "function", [F.gelu, lambda x: F.gelu(x, "tanh"), F.sigmoid, F.tanh, F.silu, F.softmax, F.log_softmax, Tensor.erf]
)
def test_far_from_zero(function, size, implementation):
    x = Tensor([-size, -20.0, 0.0, 20.0, size], requires_grad=True)
    y = function(x)
    y.backward(np.arange(5))
    assert np.isfinite(y.numpy()).all()
    assert np.isfinite(x.grad.numpy()).all()


@pytest.mark.parametrize(("offset", "scale"), [(1e6, 1), (1e4, 1e-2), (0, 1e18), (0, 1e30), (3e38, 1e35)])
def test_statistics_of_large_values_are_what_float64_gives(offset, scale, implementation):
    values = (offset + scale * np.random.default_rng(0).standard_normal((3, 500))).astype(np.float32)
    wide, x = values.astype(np.float64), Tensor(values, requires_grad=True)
    np.testing.assert_allclose(x.mean(-1).numpy(), wide.mean(-1), rtol=1e-6)
    np.testing.assert_allclose(x.std(axis=-1).numpy(), wide.std(-1), rtol=1e-6)
    if scale < 1e19:
        np.testing.assert_allclose(x.var(axis=-1).numpy(), wide.var(-1), rtol=1e-6)
    normal = F.layer_norm(x, 500)
    expected = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(normal.numpy(), expected, atol=1e-6)
    np.testing.assert_allclose(F.rms_norm(x, 500).numpy(), wide / np.sqrt((wide**2).mean(-1, keepdims=True)), atol=1e-6)
    normal[:, 0].sum().backward()
    assert np.isfinite(x.grad.numpy()).all()


def test_ties_share_the_gradient_and_powers_of_zero_have_one():
    x = Tensor([0.0, 2.0, 2.0], requires_grad=True)
    (x.max() + (x**0).sum() + (x**2).sum() + tg.maximum(x, 0).sum()).backward()
    assert x.grad.tolist() == [0.5, 5.5, 5.5]


@pytest.mark.parametrize("second", ["float64", np.float64, "cuda"])
def test_a_dtype_in_the_place_of_requires_grad_is_refused(second):
    with pytest.raises(TypeError, match="dtype="):
        Tensor([1.0], second)


def test_a_whole_number_is_an_index():
    best = Tensor([1.0, 3.0, 2.0]).argmax()
    assert "abc"[best] == "b"
    assert Tensor([5, 6])[:best].tolist() == [5]
    assert np.arange(3)[Tensor([1])].shape == (1,)


def test_a_list_is_not_rounded_on_its_way_into_an_op():
    assert (Tensor([1.0], dtype="float64") * [0.1]).item() == 0.1
    assert (Tensor([1.0], dtype="bfloat16") * [0.1]).dtype.name == "bfloat16"
    assert F.mse_loss(Tensor([1, 2]), [1.5, 2.5]).item() == 0.25


def test_equal_values_have_a_deviation_and_a_gradient_of_zero():
    x = Tensor([[3.0, 3.0], [1.0, 3.0]], requires_grad=True)
    deviation = x.std(axis=-1)
    deviation.sum().backward()
    assert deviation.tolist() == [0, 1]
    assert x.grad.tolist() == [[0, 0], [-0.5, 0.5]]


def test_numpys_functions_run_the_ops_of_their_names_and_the_rest_explain():
    x, array = Tensor([0.0, 1.0], requires_grad=True), np.array([2.0, 3.0], np.float32)
    (array @ np.exp(x) + (array - x).sum() + (np.float64(2) ** x).sum()).backward()
    np.testing.assert_allclose(x.grad.numpy(), array * np.exp([0, 1]) - 1 + np.log(2) * np.array([1, 2]), rtol=1e-6)
    assert (array > x * 3).tolist() == [True, False]
    assert (np.float64(0.1) == Tensor([0.1])).item() and (np.float64(0.1) * x).dtype == np.float32
    for refused in (np.cbrt, np.add.reduce, lambda x: np.subtract(array, x, out=array)):
        with pytest.raises(TypeError, match="raw array"):
            refused(x)
    expected = x.numpy() - 0.5 * x.grad.numpy()
    x.data -= 0.5 * x.grad
    np.testing.assert_array_equal(x.numpy(), expected)
