"""The trainer follows the user's model and callbacks."""

import numpy as np
import pytest

import tinygrad_gpt as tg
from tests.training import tiny
from tinygrad_gpt import nn, optim
from tinygrad_gpt.backend.random import seeded
from tinygrad_gpt.models import GPT2, load_model
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.text import ByteTokenizer
from tinygrad_gpt.training import evaluate


def gpt2(kind=GPT2, **changes):
    with seeded(0):
        return kind.from_preset("mini", **tiny.SHAPE | changes)


def at(step, change):
    return [lambda progress: progress.step == step and change(progress)]


class Denoiser(GPT2):
    """It names the token that it is shown, so the better it gets, the worse it predicts the next."""

    def loss(self, ids, targets):
        return F.cross_entropy(self(tg.where(tg.rand(*ids.shape) < 0.2, 0, ids)), ids, axis=-1)


def test_the_models_own_loss_chooses_the_best_checkpoint(run, resume, corpus, capsys):
    recipe, scores = tiny.recipe(steps=40, lr=0.03, eval_every=5), []
    watch = [
        lambda progress: (
            progress.step % 5 or scores.append(evaluate(progress.model, corpus, tokenizer=ByteTokenizer()).loss)
        )
    ]
    result = run("a", recipe, gpt2(Denoiser), callbacks=watch)
    held_out = [row["val_loss"] for row in result.metrics if "val_loss" in row]
    assert np.argmin(held_out) == 7 != np.argmin(scores) and "bits per byte" not in capsys.readouterr().out
    np.testing.assert_equal(tiny.weights(result.folder / "best"), tiny.weights(result.folder))
    run("b", recipe, gpt2(Denoiser), stop_after=20)  # its noise is the same in each evaluation
    tiny.assert_identical(resume(gpt2(Denoiser), out=result.folder.with_name("b")).folder, result.folder)


def test_an_optimizer_that_a_callback_puts_in_takes_over_under_the_schedule(run, resume):
    def replace(progress):
        progress.optimizers[0] = optim.SGD(progress.model.parameters(), lr=0.0)

    def assign(progress):
        progress.optimizers = [optim.SGD(progress.model.parameters(), lr=0.5)]

    recipe = tiny.recipe(kind="linear", decay_fraction=1.0, min_lr_ratio=0.0)
    before = tiny.weights(run("before", recipe, stop_after=5).folder)
    np.testing.assert_equal(tiny.weights(run("still", recipe, callbacks=at(5, replace)).folder), before)
    whole = run("whole", recipe, gpt2(), callbacks=at(5, assign))
    assert [row["lr"] for row in whole.metrics[5:]] == pytest.approx([0.25, 0.2, 0.15, 0.1, 0.05])
    half = run("parts", recipe, gpt2(), callbacks=at(5, assign), stop_after=7)
    with pytest.raises(ValueError, match="optimizer"):
        resume(gpt2(), out=half.folder)
    tiny.assert_identical(
        resume(model := gpt2(), out=half.folder, optimizer=optim.SGD(model.parameters())).folder, whole.folder
    )


def unfreeze(progress):
    progress.model.requires_grad_(True)


def freeze(progress):
    progress.model.blocks[1].requires_grad_(False)


def renew(progress):
    with seeded(1):
        progress.model.blocks[1].feed_forward = nn.FeedForward(16)


def lower(progress):
    for optimizer in progress.optimizers:
        for group in optimizer.param_groups:
            group["lr"] *= 0.1


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("change", [unfreeze, freeze, renew, lower])
def test_a_callbacks_change_takes_effect_and_outlasts_a_resume(run, resume, change, optimizer):
    def model():
        (made := gpt2()).blocks[0].requires_grad_(False)
        return made

    recipe, seen = tiny.recipe({"optimizer.name": optimizer}, steps=8, kind="constant"), {}
    callbacks = [*at(4, change), *at(4, lambda progress: seen.update(progress.model.state_dict()))]
    whole = run("whole", recipe, model(), callbacks=callbacks)
    for name, weight in whole.model.named_parameters():
        assert (weight.numpy() != seen[name].numpy()).any() == weight.requires_grad, name
    assert whole.metrics[-1]["lr"] == pytest.approx(3e-4 if change is lower else 3e-3)
    half = run("parts", recipe, model(), callbacks=callbacks, stop_after=6)
    tiny.assert_identical(resume(model(), out=half.folder, callbacks=callbacks).folder, whole.folder)


def test_the_other_weights_keep_their_optimizers_state(run):
    def unused(progress):
        progress.model.spare = nn.Parameter([[1.0]])

    plain, changed = run("a", model=tiny.Bigram()), run("b", model=tiny.Bigram(), callbacks=at(4, unused))
    assert tiny.metrics(changed.folder) == tiny.metrics(plain.folder)


def test_what_cannot_take_effect_is_an_error(run):
    (model := gpt2()).norm.requires_grad_(False)
    own = optim.SGD([weight for weight in model.parameters() if weight.requires_grad])
    with pytest.raises(ValueError, match="add_param_group"):
        run("a", model=model, optimizer=own, callbacks=at(1, unfreeze))
    with pytest.raises(ValueError, match=r"cannot replace progress\.model"):
        run("b", callbacks=at(1, lambda progress: setattr(progress, "model", gpt2())))


def test_the_held_out_loss_is_that_of_the_weights_that_a_callback_left(run):
    result = run(
        "a", tiny.recipe(eval_every=5), callbacks=at(10, lambda p: p.model.head.weight.assign(tg.zeros(256, 16)))
    )
    assert result.val_loss == pytest.approx(np.log(256)) and load_model(result.folder / "best").head.weight.any()


@pytest.mark.parametrize("training", [False, True])
def test_a_model_comes_back_in_its_mode_and_a_new_one_in_eval_mode(run, resume, training):
    (model := gpt2(dropout=0.5).train(training)).blocks[1].train(not training)
    seen, before = [], [module.training for module in model.modules()]
    run("a", model=model, callbacks=at(1, lambda progress: seen.extend(x.training for x in progress.model.modules())))
    assert all(seen) and [module.training for module in model.modules()] == before
    with pytest.raises(ZeroDivisionError):
        run("b", model=model, callbacks=at(1, lambda _: 1 / 0))
    assert [module.training for module in model.modules()] == before
    half = run("c", tiny.recipe(dropout=0.5), stop_after=2)
    for made in (half.model, resume(out=half.folder).model, run("d", tiny.recipe(init=half.folder, lora=2)).model):
        assert not any(module.training for module in made.modules())


@pytest.mark.parametrize("when", ["before", "in a callback"])
def test_a_run_whose_model_no_folder_describes_says_so_and_never_loads_as_another(run, monkeypatch, capsys, when):
    def patch(_=None):
        monkeypatch.setattr(F, "gelu", lambda x, *_: x * 9)

    if when == "before":
        patch()
    result = run("a", tiny.recipe(save_every=2, eval_every=0), callbacks=at(5, patch))
    said = capsys.readouterr().err
    assert "functional.gelu" in said and (said.index("functional.gelu") < said.index("step 1/")) == (when == "before")
    for folder in (result.folder, result.folder / "best"):
        with pytest.raises(FileNotFoundError, match=r"no config\.json"):
            load_model(folder)
