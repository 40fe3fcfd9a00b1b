"""A Tensor in numpy's functions, under PyTorch's names, and in a notebook."""

import io
import pickle

import numpy as np
import pytest

import tinygrad_gpt as tg
from tinygrad_gpt import Tensor
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.tensor.numpy_functions import FUNCTIONS

OTHER = np.arange(9.0).reshape(3, 3)


def each(names, call):
    return dict.fromkeys(names.split(), call)


NUMPY_CALLS = {
    **each("max min amax amin prod median sum mean var std cumsum cumprod sort flip", lambda f, x: f(x, -1)),
    **each("diff trace nan_to_num copy ravel transpose squeeze tril triu diag diagonal", lambda f, x: f(x)),
    **each("dot outer tensordot", lambda f, x: f(OTHER, x) + f(x, x)),
    **each("concatenate stack vstack hstack", lambda f, x: f([OTHER, x, x])),
    **each("round around expand_dims roll tile repeat pad take", lambda f, x: f(x, 1)),
    **each("swapaxes moveaxis clip", lambda f, x: f(x, 0, 1)),
    "norm": lambda f, x: f(x) + f(x, 1, axis=0, keepdims=True),
    "where": lambda f, x: f(OTHER > 4, x, 2),
    "einsum": lambda f, x: f("ij,kj", OTHER, x, optimize=True),
    "take_along_axis": lambda f, x: f(x, np.array([[2, -1]]), 1),
    "astype": lambda f, x: f(x, np.float64),
    "reshape": lambda f, x: f(x, (1, -1)),
    "broadcast_to": lambda f, x: f(x, (2, 3, 3)),
    "split": lambda f, x: f(x, [1], axis=1)[1],
    "meshgrid": lambda f, x: f(x[0], OTHER[0, :2])[0],
}


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_numpys_function_gives_numpys_value_and_stays_in_the_graph(function):
    call, array = NUMPY_CALLS[function.__name__], np.random.default_rng(0).standard_normal((3, 3))
    actual, expected = call(function, Tensor(array, requires_grad=True)), call(function, array)
    assert actual.requires_grad and actual.shape == expected.shape
    np.testing.assert_allclose(actual.numpy(), expected, atol=1e-12)
    assert tg.gradcheck(lambda x: call(function, x), array)


@pytest.mark.parametrize(
    "call",
    [
        np.linalg.inv,
        np.fft.fft,
        np.cbrt,
        np.linalg.svd,
        np.add.reduce,
        lambda x: np.linalg.norm(x, 2),
        lambda x: np.sum(x, where=np.eye(2) > 0),
        lambda x: np.block([[x, np.ones((2, 1))]]),
        lambda x: np.interp(0.5, [0, 1], fp=x[0]),
    ],
)
def test_any_other_is_refused_only_if_it_would_drop_a_gradient(call):
    x = Tensor([[2.0, 1.0], [0.0, 3.0]], requires_grad=True)
    with pytest.raises(TypeError, match="drop the gradient"):
        call(x)
    with tg.no_grad():
        np.testing.assert_equal(call(x), call(x.numpy()))
    np.testing.assert_equal(call(x.detach()), call(x.numpy()))


def test_numpy_cannot_write_to_a_tensor_nor_its_graph_to_an_array():
    x, array = tg.ones(2, 2, requires_grad=True), np.zeros((2, 2), np.float32)
    for attempt in (lambda: np.fill_diagonal(x, 0), lambda: np.copyto(array, x), lambda: np.dot(x, x, out=array)):
        with pytest.raises(TypeError, match="raw array"):
            attempt()
    np.copyto(array, x.detach())
    assert array.all()


def test_what_has_no_gradient_goes_on_working():
    x = Tensor([[2.0, 1.0], [0.0, 3.0]], requires_grad=True)
    assert np.allclose(x, x) and np.array_equal(x, x.numpy()) and np.any(x) and not np.isnan(x).any()
    assert (np.shape(x), np.argmax(x), np.count_nonzero(x), np.argsort(x).tolist()) == ((2, 2), 3, 3, [[1, 0], [0, 1]])
    assert type(np.zeros_like(x)) is type(np.full_like(x, 2)) is np.ndarray and np.histogram(x, 2)[0].sum() == 4
    np.testing.assert_allclose(x.detach(), x.numpy())
    np.save(io.BytesIO(), x)


@pytest.mark.parametrize(
    "convert",
    [np.array, np.asarray, lambda x: np.array([x[0], x[1]]), lambda x: np.r_[x], lambda x: np.mean([x, x], 0)],
)
def test_numpy_gets_no_tensor_whose_gradient_it_would_drop(convert):
    x = Tensor([1.0, 2.0], requires_grad=True)
    with pytest.raises(TypeError, match=r"stack\(.*x\.numpy\(\)"):
        convert(x)
    with tg.no_grad():
        assert convert(x).tolist() == [1, 2]
    assert convert(x.detach()).tolist() == [1, 2]


def test_plotting_goes_on_working():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    axes, x = figure.subplots(), tg.linspace(0, 1, 5, requires_grad=True)
    assert axes.plot(x, x * 2)[0].get_xydata()[-1].tolist() == [1, 2]
    axes.hist(x)
    axes.boxplot(x)
    losses = [(x * scale).sum() for scale in (2, 4)]
    for loss in losses:
        loss.backward()
    assert axes.plot(losses)[0].get_xydata()[:, 1].tolist() == [5, 10] and np.mean(losses) == 7.5
    x = x.detach()
    axes.scatter(x, x, c=x)
    axes.bar(x, x)
    axes.errorbar(x, x, x)
    axes.fill_between(x, x, x * 2)
    for draw in (axes.imshow, axes.pcolormesh, axes.contourf):
        draw(x.outer(x))
    figure.savefig(io.BytesIO(), format="svg")


def test_two_axes_are_exchanged_and_a_list_is_their_new_order():
    x = tg.randn(2, 3)
    assert [x.transpose(*axes).shape for axes in ((0, 1), (1, 0), (-2, -1), ())] == [(3, 2)] * 4
    assert x.transpose((0, 1)).shape == np.transpose(x, (0, 1)).shape == (2, 3)


PYTORCH_CALLS = """x.sum(dim=-1, keepdim=True) + x.mean(dim=(0, 1)) + x.argmax(dim=1, keepdim=True)
x.view(x.size(0), -1).t().contiguous().clone() * x.size()[-1] / x.numel() + x.dim()
lib.cat([x, x.clamp(min=0, max=0.5)], dim=1) + lib.stack([x, x], dim=1).flatten(start_dim=1, end_dim=2)
x.permute(2, 0, 1).unsqueeze(dim=0).expand(2, -1, -1, -1).flip(dims=[0, 2]).roll(shifts=1, dims=1)
x.var(dim=1, unbiased=False) + x.std(dim=1, correction=1) + x.amax(dim=1) + x.norm(p=1, dim=1)
x.softmax(dim=1) + F.log_softmax(x, dim=0) + lib.relu(x) + x.pow(2).rsqrt().atan() + lib.abs(x)
x.masked_fill(lib.tril(lib.ones(3, 4), diagonal=1) == 0, float("-inf")).logsumexp(dim=-1, keepdim=True)
x.gather(dim=2, index=lib.topk(x, k=2, dim=2).indices).chunk(2, dim=0)[1].unbind(dim=1)[2]
(x > 0).long().cumsum(dim=1).to(lib.float32).type_as(x).bmm(x.mT).diagonal(dim1=1, dim2=2).double()
lib.pow(2, +x) + lib.mul(2, x) + lib.div(1, x.exp()) + x.amax(axis=1, keepdims=True) + x.any(dim=[0, 1]) * lib.pi
x.new_ones(4) + x.new_tensor([1, 2, 3, 4]) + lib.tensor([[2.0]]) + lib.full_like(x, fill_value=3, dtype=None)
lib.eye(3, 4, device=None) * lib.linspace(0, 1, steps=4) + lib.randint(1, (3, 4)) + lib.randint(2, 3, size=(4,))
lib.einsum("bij,bkj->bik", [x, x]).ravel() + x[0, 0].dot(x[0, 1]) + lib.logical_and(x > 0, x < 1).sum()
(~(x > 0).masked_fill(x > 1, 0)).reshape_as(x) + x.scatter(-1, x.topk(1).indices, value=1.0) + lib.mean(input=x)
x.max(dim=1)[0] + x.min(1, keepdim=True).values[:, 0] * x.max(dim=1).indices + x.var(dim=1) + x.std(dim=1)
x.sort(dim=1)[0] * x.sort(dim=-1, descending=True).indices + lib.min(x, -x) + lib.max(x, x * 0)
x.split(3, dim=2)[1] + x.split([1, 3], dim=-1)[1] + x.transpose(0, 1).transpose(-3, -2)[..., :1]
(x > 0).nonzero(as_tuple=False) + (x > 0).nonzero(as_tuple=True)[1][:, None]
lib.meshgrid(x[0, 0], x[0, :, 0], indexing="ij")[0] + lib.meshgrid(x[0, :, 0], x[0, 0], indexing="xy")[0]
x.clone().masked_fill_(x > 0, 0).add_(1).mul_(x).clamp_(min=0)"""


@pytest.mark.peers
@pytest.mark.parametrize("code", PYTORCH_CALLS.splitlines())
def test_a_line_of_pytorch_gives_what_pytorch_gives(code):
    import torch

    array = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
    actual = eval(code, {"x": Tensor(array), "lib": tg, "F": F})
    expected = eval(code, {"x": torch.tensor(array), "lib": torch, "F": torch.nn.functional}).numpy()
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.numpy(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("code", "ours"),
    [
        *[(f"x.{name}(1)", "axis=.*dim=") for name in ("max", "min", "sort", "var", "std", "split")],
        *[(f"tg.{name}(x, 1)", "axis=.*dim=") for name in ("max", "min", "sort", "var", "std", "split")],
        ("x.sort()", "axis=.*dim="),
        ("x.nonzero()", "as_tuple=True.*as_tuple=False"),
        ("tg.meshgrid(x[0], x[1])", "xy.*ij"),
        ("F.cross_entropy(tg.ones(2, 3, 3), x.long())", "axis=-1.*axis=1"),
        ("x.sum(axis=0, dim=0)", "twice"),
        ("x.view(tg.int32)", "astype"),
        ("x.repeat(2, 1)", "tile"),
        ("tg.zeros(size=(2,))", "by position"),
        ("tg.randint(0, 5)", "needs a shape"),
        ("tg.as_tensor([1.0])", "Tensor"),
        ("tg.autograd", r"grad\(f\)"),
    ],
)
def test_a_spelling_that_could_mean_something_else_names_ours(code, ours):
    with pytest.raises((TypeError, ValueError, AttributeError), match=ours):
        eval(code, {"x": tg.ones(2, 3), "tg": tg, "F": F})


def test_to_takes_the_device_and_the_dtype_of_another_tensor(cupy):
    moved = tg.ones(2).to(tg.ones(1, dtype="float64", device="cuda"))
    assert (moved.device, moved.dtype) == ("cuda", np.float64)


def test_size_is_still_a_number():
    x = tg.ones(2, 3)
    assert (x.size, f"{x.size}", repr(x.size), type(pickle.loads(pickle.dumps(x.size)))) == (6, "6", "6", int)
    assert (x.data / x.size).dtype == (x.data.sum() / x.size).dtype == (x / x.size).dtype == np.float32


def test_importing_all_leaves_pythons_own_names_alone():
    exec("from tinygrad_gpt import *", names := {})
    assert not names.keys() & {"sum", "max", "min", "abs", "any", "all", "round", "float", "int", "bool", "pow"}


def test_a_notebook_shows_a_summary_and_the_corners():
    x = tg.arange(2 * 300 * 400.0).reshape(2, 300, 400)
    page = tg.where(x == 1, np.nan, x)._repr_html_()
    assert all(part in page for part in ("shape=(2, 300, 400)", "1 NaN", "to 2.4e+05", "[0, :, :]", ">399<"))
    assert page.count("<td") == 11 * 11
    for other in (tg.ones(3, dtype="bfloat16"), tg.ones(2, 2) > 0, tg.full(2, np.inf), tg.zeros(2, dtype="uint8")):
        assert "<table>" in other._repr_html_()
    assert tg.ones(0, 3)._repr_html_() is tg.ones(())._repr_html_() is None
