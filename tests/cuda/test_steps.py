"""A steady step is one CUDA graph, and the host does not wait for it, whoever wrote the layers."""

import numpy as np
import pytest

import tinygrad_gpt as tg
from tests.cuda.models import batch, built
from tests.training import tiny
from tinygrad_gpt import Tensor, nn, optim
from tinygrad_gpt.training import train
from tinygrad_gpt.training.loop.step import Stepper

pytestmark = pytest.mark.usefixtures("cupy")


class Gated(nn.Module):
    """A user's layer: a formula, plain ops, writes, a Buffer that it updates, and a number that changes."""

    def __init__(self, width):
        self.gate, self.average, self.calls = nn.Linear(width, width), nn.Buffer(np.zeros(width, np.float32)), 0

    @tg.fused
    def formula(self, x, gate):
        return x * gate.sigmoid() / (1 + 1 / self.calls)

    def forward(self, x):
        self.calls += 1
        y = self.formula(x, self.gate(x)) - self.average
        y[..., [0, 2]] = x[..., :2]
        y += x
        with tg.no_grad():
            self.average += (x.mean((0, 1)) - self.average) / 10
        return y


def changed(change, device, dtype="float32"):
    model, seen = built("gpt2", "cpu", vocab_size=256, num_layers=1, max_seq_len=16), []
    if change == "a layer":
        model.blocks[0].feed_forward = Gated(32)
    elif change == "a hook that logs":
        model.blocks[0].register_forward_hook(lambda _, __, y: nn.log_value("size", y.abs().mean()))
    elif change == "a hook that keeps":
        model.norm.register_forward_hook(lambda _, __, y: seen.append(y.detach().std(axis=None)))
    return model.to(device, dtype), seen


def own_steps(change, device, dtype, wrap, after_each=lambda: None):
    model, seen = changed(change, device, dtype)
    optimizer = optim.AdamW(model.parameters())

    @wrap
    def step(ids, targets):
        loss = model.loss(ids, targets)
        loss.backward()
        optim.clip_grad_norm(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    for index in range(6):
        optimizer.param_groups[0]["lr"] *= 0.9
        seen.append(step(*batch(16, index)))
        after_each()
    return [x.item() for x in seen]


@pytest.mark.parametrize(
    ("change", "dtype"), [("nothing", "bfloat16"), ("a layer", "float32"), ("a hook that keeps", "bfloat16")]
)
def test_a_users_captured_step(card, change, dtype):
    counts = []
    losses = own_steps(change, "cuda", dtype, tg.capture, lambda: counts.append((card.launched["graph"], card.waits)))
    assert np.diff(counts, axis=0)[2:].tolist() == [[1, 0]] * 3
    assert losses == own_steps(change, "cuda", dtype, lambda step: step)


class OwnModel(nn.Module):
    def __init__(self):
        self.layers = nn.Sequential(nn.Embedding(256, 32), Gated(32), nn.Linear(32, 256))

    def loss(self, ids, targets):
        return nn.functional.cross_entropy(self.layers(ids), targets)


@pytest.mark.parametrize("change", ["a model", "a hook that logs", "a hook that keeps"])
def test_train(card, change, tmp_path, monkeypatch):
    counts, take_step = [], Stepper.__call__

    def counted(stepper, step):
        card.reset()
        outcome = take_step(stepper, step)
        counts.append((card.launched["graph"], card.waits))
        return outcome

    monkeypatch.setattr(Stepper, "__call__", counted)
    (tmp_path / "text.txt").write_text(tiny.TEXT[:2000], encoding="utf-8")
    settings = {key: value for key, value in tiny.SETTINGS.items() if key.startswith("train.")}
    recipe = tiny.Recipe().replace(settings, steps=5)
    model = OwnModel() if change == "a model" else changed(change, "cpu")[0]
    train(model, tmp_path / "text.txt", recipe, out=tmp_path / "run", device="cuda", quiet=True)
    assert counts[2:] == [(1, 0)] * 3


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_a_product_that_is_left_to_cupy_runs_between_two_graphs(card, dtype):
    x, step = tg.ones(3, 3, dtype=dtype, device="cuda"), tg.capture(lambda x: (x + 1) @ x + 1)
    for _ in range(3):
        card.reset()
        y = step(x)
    assert (card.launched["graph"], card.waits, y.numpy().min()) == (2, 0, 7)


def test_an_index_that_names_a_place_twice_raises_at_the_next_read():
    x = tg.ones(3, device="cuda", requires_grad=True)
    y = x * 1
    y[Tensor([0, 1, 0], device="cuda")] = x
    with pytest.raises(ValueError, match="names a place twice"):
        y.numpy()
