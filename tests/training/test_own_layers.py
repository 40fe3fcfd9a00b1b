"""Training a model of one's own: auxiliary losses, logged values, callbacks, and layers that change themselves."""

import io
import sys
from contextlib import nullcontext

import numpy as np
import pytest

from tests.training import tiny
from tinygrad_gpt import Tensor, capture, grad, nn, no_grad, ones, optim
from tinygrad_gpt.backend.random import seeded
from tinygrad_gpt.models import GPT2, LanguageModel
from tinygrad_gpt.nn.auxiliary import add_loss, collect, log_value
from tinygrad_gpt.nn.recomputation import recomputing
from tinygrad_gpt.training import console, evaluate, run_folder

IDS = np.random.default_rng(0).integers(0, 256, (4, 9))


class Probed(nn.Module):
    """Only the penalty reaches `probe`, so that learns nothing if the penalty is dropped."""

    def __init__(self, inner, way):
        self.inner, self.probe, self.way = inner, nn.Linear(16, 1), way

    def forward(self, x):
        penalty = ((self.probe(x) - 1) ** 2).mean()
        if self.way == "attribute":
            self.penalty = penalty
        else:
            add_loss("penalty", penalty, weight=0.5)
            log_value("width", x.shape[-1])
        return self.inner(x)


class Penalized(GPT2):
    def loss(self, ids, targets):
        return super().loss(ids, targets) + sum(0.5 * block.feed_forward.penalty for block in self.blocks)


def model_with(way="add_loss", replayable=False):
    with seeded(0):
        model = (Penalized if way == "attribute" else GPT2).from_preset("mini", **tiny.SHAPE)
        for block in model.blocks:
            block.feed_forward = Probed(block.feed_forward, way)
            block.feed_forward.replayable = replayable
    return model


def gradients(model, recompute=False):
    with recomputing(model) if recompute else nullcontext(), collect() as extras:
        extras.added_to(model.loss(IDS[:, :-1], IDS[:, 1:])).backward()
    return {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}, extras


@pytest.mark.parametrize(("way", "recompute"), [("add_loss", False), ("add_loss", True), ("attribute", True)])
def test_an_auxiliary_loss_has_the_gradient_of_the_sum_written_out(way, recompute):
    expected, (found, extras) = gradients(model_with("attribute"))[0], gradients(model_with(way), recompute)
    assert np.abs(expected["blocks.0.feed_forward.probe.bias"]).max() > 0.1
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-6)
    assert len(extras.logged) == (4 if way == "add_loss" else 0)  # the second run adds none


def test_a_run_is_the_same_under_accumulation_recompute_and_replay(run):
    plain, penalties = run("plain", tiny.recipe(steps=6), model_with()), []
    for name, recipe, model in [
        ("accumulated", tiny.recipe(steps=6, batch_size=2, accumulate=2), model_with()),
        ("recomputed", tiny.recipe(steps=6, recompute=True), model_with()),
        ("replayed", tiny.recipe(steps=6), model_with(replayable=True)),
        ("both", tiny.recipe(steps=6, recompute=True), model_with(replayable=True)),
    ]:
        for ours, theirs in zip(tiny.metrics(run(name, recipe, model).folder), plain.metrics, strict=True):
            assert ours == pytest.approx({key: theirs[key] for key in ours}, rel=1e-3) and ours["width"] == 16
            penalties.append(ours["penalty"])
    assert penalties[-1] < penalties[-6] - 0.01
    assert plain.metrics[0]["loss"] == pytest.approx(np.log(256), abs=0.05)  # the penalty, of about 1, is not in it


def test_a_captured_step_gives_fresh_values():
    def losses(wrap):
        model = model_with(replayable=True)
        optimizer = optim.SGD(model.parameters(), lr=0.1)

        @wrap
        def step(ids, targets):
            optimizer.zero_grad()
            with collect() as extras:
                loss = model.loss(ids, targets)
            extras.added_to(loss).backward()
            optimizer.step()
            return extras.logged[0][1]

        return [step(IDS[:, :-1], IDS[:, 1:]).item() for _ in range(5)], step

    replayed, step = losses(capture)
    assert step.replays and replayed == losses(lambda step: step)[0]


@pytest.mark.parametrize("way", ["add_loss", "attribute"])
def test_the_held_out_loss_is_the_models_own_and_evaluate_gives_the_next_tokens(run, tmp_path, way):
    (held_out := tmp_path / "held-out.txt").write_text(tiny.TEXT[:17])
    result = run("a", tiny.recipe(steps=1, held_out_text=[held_out]), model_with(way))
    ids = np.array([list(tiny.TEXT[:17].encode())])[:, :17]
    with no_grad():
        alone = LanguageModel.loss(result.model, ids[:, :-1], ids[:, 1:]).item()
        own = result.model.loss(ids[:, :-1], ids[:, 1:]).item()
    assert (result.val_loss, evaluate(result.model, held_out).loss) == pytest.approx((own, alone), abs=0.05)
    assert (own > alone + 0.3) == (way == "attribute")


@pytest.mark.parametrize("way", ["loss", "captured", "recomputed", "grad", "frozen", "forward", "written"])
def test_an_auxiliary_loss_that_nothing_collects_is_never_dropped(way):
    model, probed = model_with(), Probed(nn.Identity(), "add_loss")
    ways = {
        "loss": lambda: model.loss(IDS, IDS).backward(),
        "captured": capture(lambda: model.loss(IDS, IDS).backward()),
        "recomputed": lambda: nn.recompute(model.loss, IDS, IDS).backward(),
        "grad": lambda: grad(lambda each: each.loss(IDS, IDS))(model),
        "frozen": lambda: nn.Linear(16, 1)(probed(ones(16))).backward(),  # its output is in no graph
        "forward": lambda: probed.forward(ones(16)),
        "written": lambda: model(IDS).mul_(2).sum().backward(),
    }
    with pytest.raises(RuntimeError, match=r"nothing collected the auxiliary loss 'penalty'.*nn\.collect\(\)"):
        ways[way]()
    nn.Linear(1, 1)(ones(1)).backward()  # the objection has gone with its pass


def test_mistakes_are_named(run):
    assert model_with()(IDS).shape == (4, 9, 256)  # looking is harmless
    with pytest.raises(ValueError, match=r"one number.*mean\(\)"):
        log_value("load", Tensor([1.0, 2.0]))
    with pytest.raises(TypeError, match="a name and then a Tensor"):
        add_loss("balance", 0.5)
    with pytest.raises(ValueError, match="logs 'loss' itself"):
        run("a", callbacks=[lambda progress: progress.log("loss", 1)])
    with pytest.raises(TypeError, match="list of functions"):
        run("b", callbacks=print)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_recomputed_layer_changes_its_state_once_and_sees_the_same_state_twice(in_place):
    class Growing(nn.Module):
        def __init__(self):
            self.scale, self.calls = nn.Buffer([2.0]), []

        def forward(self, x):
            y = x * (self.scale + 0)
            self.calls.append(1)
            if in_place:
                self.scale.assign(self.scale + 1)
            else:
                self.scale = nn.Buffer(self.scale + 1)
            return y

    model, x = nn.Module(), Tensor([1.0], requires_grad=True)
    model.blocks = nn.ModuleList([layer := Growing()])
    with recomputing(model):
        layer(layer(x)).sum().backward()
    assert (x.grad.item(), layer.scale.item(), layer.calls) == (6, 4, [1, 1])


def test_a_callback_logs_sees_the_held_out_loss_and_stops_a_run_that_then_resumes(run, resume):
    def callback(progress):
        progress.log("double", 2 * progress.step)
        if "val_loss" in progress.metrics and progress.step == 4:
            progress.stop()

    whole = run("whole", tiny.recipe(eval_every=4), callbacks=[lambda p: p.log("double", 2 * p.step)])
    stopped = run("parts", tiny.recipe(eval_every=4), callbacks=[callback])
    assert [row["double"] for row in stopped.metrics] == [2, 4, 6, 8] and "step 4 of 10" in repr(stopped)
    tiny.assert_identical(resume(out=stopped.folder, callbacks=[callback]).folder, whole.folder)


class Stacked(tiny.Bigram):
    def __init__(self):
        super().__init__()
        self.experts, self.gain = (
            nn.Parameter(np.ones((2, 3, 3), "float32")),
            nn.Parameter(np.ones((1, 1, 3), "float32")),
        )

    def loss(self, ids, targets):
        return super().loss(ids, targets) + 0 * (self.experts * self.gain).sum()


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_stacked_matrices_decay_in_a_new_run(run, optimizer):
    model = run("a", tiny.recipe({"optimizer.name": optimizer}), Stacked()).model
    assert (model.experts.numpy() < 1).all() and (model.gain.numpy() == 1).all()


def test_a_run_that_began_without_that_decay_goes_on_without(run, resume):
    half = run("a", tiny.recipe(decay_stacked=False), Stacked(), stop_after=5)
    older = half.recipe.replace({"optimizer.decay_stacked": None})
    run_folder.write_record(half.folder, run_folder.read_record(half.folder) | {"recipe": older.flat()}, older)
    assert (resume(Stacked(), out=half.folder).model.experts.numpy() == 1).all()


def test_a_notebook_gets_one_line_that_is_redrawn_and_then_erased(monkeypatch):
    stream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(console, "SECONDS_BETWEEN_DRAWS", 0)
    with console.Console().bar("Training", 4, unit="step") as advance:
        advance(1, "loss 10.000")
        advance(1, "loss 9.000")
    _, first, second, blank, end = stream.getvalue().split("\r")
    assert first.startswith("Training:  25%|███ ") and "step 2/4" in second and "loss 9.000" in second
    assert blank.isspace() and len(blank) >= len(second) and not end
