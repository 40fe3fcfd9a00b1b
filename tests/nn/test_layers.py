import copy

import numpy as np
import pytest

import tinygrad_gpt as tg
from tests.op_table import assert_close
from tinygrad_gpt import nn, optim
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.nn.recomputation import recomputing


def network(momentum=0.1):
    block = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4, momentum=momentum), nn.ReLU())
    return nn.Sequential(nn.Sequential(block, nn.MaxPool2d(2), nn.AvgPool2d(2), nn.GroupNorm(2, 4)))


def stepper(model):
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        model(x).exp().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def assert_same_state(model, other, batches):
    assert model[0][0][1].num_batches_tracked.item() == batches
    for actual, expected in zip(model.state_dict().values(), other.state_dict().values(), strict=True):
        assert_close(actual.numpy(), expected.numpy(), 1e-6)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_running_statistics_are_right_under_capture(momentum, device, request):
    if device == "cuda":
        request.getfixturevalue("cupy")
    model = network(momentum).to(device)
    plain = copy.deepcopy(model)
    steps = tg.capture(stepper(model)), stepper(plain)
    for count in range(7):
        x = tg.randn(3, 2, 8, 8, device=device) + count
        for each, step in zip((model, plain), steps, strict=True):
            each.eval() if count == 5 else None
            step(x)
    assert steps[0].replays == 3
    assert_same_state(model, plain, batches=5)


def test_running_statistics_move_once_under_recompute():
    plain = copy.deepcopy(model := network())
    for _ in range(2):
        x = tg.randn(3, 2, 8, 8)
        with recomputing(model):
            stepper(model)(x)
        stepper(plain)(x)
    assert_same_state(model, plain, batches=2)


def test_batch_norm_is_accurate_far_from_zero(implementation):
    x = (np.random.default_rng(0).standard_normal((8, 2, 40)) + 1000).astype(np.float32)
    wide = x.astype(np.float64)
    expected = (wide - wide.mean((0, 2), keepdims=True)) / wide.std((0, 2), keepdims=True)
    assert_close(nn.BatchNorm1d(2)(tg.Tensor(x)).numpy(), expected, 5e-5)


def test_a_causal_convolution_never_looks_ahead():
    x = tg.randn(1, 2, 9, requires_grad=True)
    y = nn.Conv1d(2, 2, 3, padding="causal", dilation=2)(x)
    y[0, 0, 5].backward()
    assert y.shape == x.shape and np.flatnonzero(x.grad.numpy()[0, 0]).tolist() == [1, 3, 5]


def test_max_pooling_lets_nan_through_and_never_picks_its_padding(implementation):
    x = tg.Tensor([[-5.0, -7.0, np.nan, 1.0, -np.inf, -np.inf, -np.inf]])
    np.testing.assert_equal(F.max_pool1d(x, 3, 2, 1).numpy(), [[-5, np.nan, 1, -np.inf]])


def test_the_padding_of_max_pooling_takes_no_gradient(implementation):
    x = tg.full((1, 3), -np.inf, requires_grad=True)
    F.max_pool1d(x, 3, 1, 1).backward(tg.ones(1, 3))
    assert x.grad.tolist() == [[2, 1, 0]]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_max_pooling_keeps_whole_numbers_exact(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    y = F.max_pool2d(tg.Tensor(np.array([[[low, high - 1], [low + 1, 0]]], dtype)), 2, padding=1)
    assert y.dtype == dtype and y.tolist() == [[[low, high - 1], [low + 1, 0]]]


@pytest.mark.peers
@pytest.mark.parametrize("way", ["float32", "float64", "cuda"])
def test_max_pooling_of_ties_and_infinities_is_pytorchs(way, request):
    torch, draw = pytest.importorskip("torch"), np.random.default_rng(0)
    where = {"device": request.getfixturevalue("cupy") and way, "dtype": "float32"} if way == "cuda" else {"dtype": way}
    for _ in range(25):
        values = draw.choice([-np.inf, -np.inf, -np.inf, 0, 1, np.inf], (2, 2, 7, 8))
        size = draw.integers(1, 4, 2)
        window = [each.tolist() for each in (size, draw.integers(1, 4, 2), draw.integers(size // 2 + 1))]
        window.append(draw.integers(1, 3, 2).tolist())
        x, theirs = tg.Tensor(values, True, **where), torch.tensor(values, requires_grad=True)
        y, expected = F.max_pool2d(x, *window), torch.nn.functional.max_pool2d(theirs, *window)
        y.backward(upstream := draw.integers(1, 9, y.shape))
        expected.backward(torch.tensor(upstream))
        assert (y.tolist(), x.grad.tolist()) == (expected.tolist(), theirs.grad.tolist())


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2), (2, 3, 0), (2, 1, 2)])
def test_a_scan_takes_empty_axes_and_a_single_step(shape):
    a, b = (tg.ones(shape, requires_grad=True) for _ in range(2))
    h = F.linear_scan(a, b, 2.0)
    h.sum().backward()
    assert h.shape == a.grad.shape == shape and (h == 3).all() and (a.grad == 2).all()


def test_a_scan_in_chunks_equals_the_whole_with_zero_and_negative_gates(implementation):
    a, b = tg.randint(-1, 2, (2, 50, 3)) * 0.9, tg.randn(2, 50, 3)
    whole = F.linear_scan(a, b)
    assert_close(F.linear_scan(a[:, 20:], b[:, 20:], whole[:, 19]).numpy(), whole[:, 20:].numpy(), 1e-6)


def test_a_scan_in_bfloat16_keeps_its_state_in_float32(implementation):
    assert F.linear_scan(1, tg.ones(1024, dtype="bfloat16"), axis=0)[-1].item() == 1024


def test_the_padding_row_of_an_embedding_is_zero_and_is_not_trained():
    embedding = nn.Embedding(3, 2, padding_idx=-1, dtype="float64")
    (y := embedding([[0, 2, 2]])).sum().backward()
    assert not y[0, 1:].any() and embedding.weight.grad.tolist() == [[1, 1], [0, 0], [0, 0]] and y.dtype == "float64"


def test_a_loss_module_keeps_its_options_and_moves_its_weight():
    loss, logits = nn.CrossEntropyLoss(weight=[1.0, 3.0], label_smoothing=0.1).double(), tg.randn(4, 2, dtype="float64")
    expected = F.cross_entropy(logits, [0, 1, 1, 0], weight=[1, 3], label_smoothing=0.1)
    assert loss(logits, [0, 1, 1, 0]).item() == expected.item() and loss.state_dict()["weight"].dtype == "float64"


def test_a_masked_class_that_is_no_target_costs_nothing(implementation):
    logits = tg.Tensor([[0.0, -np.inf, 0.0]] * 30, requires_grad=True)
    (loss := F.cross_entropy(logits, [[1.0, 0.0, 0.0]] * 30, reduction="sum")).backward()
    assert loss.item() == pytest.approx(30 * np.log(2)) and logits.grad.tolist()[0] == [-0.5, 0, 0.5]


def test_means_of_many_float16_values_do_not_overflow():
    assert F.mse_loss(tg.ones(300, 256, dtype="float16"), np.zeros((300, 256))).item() == 1
    assert F.avg_pool2d(tg.ones(1, 300, 256, dtype="float16"), (300, 256)).item() == 1
    assert F.softmax(tg.zeros(100_000, dtype="float16")).numpy().sum(dtype="f8") == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Conv1d(4, 4, 3)(tg.ones(2, 9, 4)), "channels come before the length"),
        (lambda: nn.Conv2d(1, 1, 3)(tg.ones(9, 9)), r"\(batch, channels, height, width\)"),
        (lambda: nn.Conv2d(1, 1, 3, dilation=2)(tg.ones(1, 4, 9)), r"spans \(5, 5\) does not fit"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "must divide"),
        (lambda: nn.Conv2d(1, 1, (1, 2, 3)), "kernel_size"),
        (lambda: nn.Conv1d(1, 1, 3, stride=0), "stride"),
        (lambda: nn.Conv1d(1, 1, 3, 2, "same"), "stride of 1"),
        (lambda: nn.MaxPool2d(2, padding=2), "at most half"),
        (lambda: F.grouped_linear(tg.ones(3, 2), tg.ones(2, 4, 2), [1, 1]), "add up to the 3 rows"),
        (lambda: F.grouped_linear(tg.ones(3, 2), tg.ones(2, 2, 4), [1, 2]), "groups, out, in"),
        (lambda: nn.BatchNorm1d(3)(tg.ones(1, 3)), "two values or more"),
        (lambda: nn.BatchNorm1d(3)(tg.ones(2, 5, 3)), "axis 1"),
        (lambda: nn.BatchNorm2d(3)(tg.ones(3, 3, 3)), "height, width"),
        (lambda: nn.GroupNorm(2, 3), "must divide"),
        (lambda: F.linear_scan(0.5, tg.ones(2, 3, 4), tg.ones(2, 1, 4)), r"initial of \(2, 4\)"),
        (lambda: F.l1_loss(tg.ones(3, 1), tg.ones(3)), "shape"),
        (lambda: F.cross_entropy(tg.ones(2, 3), [0, 1], weight=[1.0]), "each of the 3 classes"),
        (lambda: F.cross_entropy(tg.ones(2, 3), [0, 1], label_smoothing=2), "between 0 and 1"),
        (lambda: F.binary_cross_entropy(tg.ones(3), tg.ones(3), weight=tg.ones(3, 1)), "does not broadcast"),
        (lambda: F.binary_cross_entropy(tg.Tensor([1.5]), [1]), "with_logits"),
        (lambda: F.binary_cross_entropy(tg.Tensor([0.5]), [-1]), "target outside"),
        (lambda: nn.MSELoss(reduce=False), "takes reduction"),
        (lambda: F.pad(tg.ones(2, 2), (1, 1, 1)), "pairs"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
