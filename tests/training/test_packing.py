"""Fine-tuning with no padding gives the loss and the gradients of the padded batch."""

import json

import numpy as np
import pytest

import tinygrad_gpt as tg
from tests.models.families import KINDS, some_ids, tiny
from tests.training import tiny as runs
from tinygrad_gpt import nn
from tinygrad_gpt.kernels import head
from tinygrad_gpt.models import GPT2
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.text.batches import Dataset
from tinygrad_gpt.text.token_files import Tokens
from tinygrad_gpt.training import memory, packing, run_folder
from tinygrad_gpt.training.loop.step import Stepper
from tinygrad_gpt.training.parallel import World

LENGTHS = np.array([9, 2, 5, 8, 3, 9, 6])
STOPS = LENGTHS.cumsum()
DATA = Dataset(
    Tokens([np.random.default_rng(0).integers(0, 50, STOPS[-1])]),
    8,
    np.stack([STOPS - LENGTHS, STOPS - LENGTHS // 2, STOPS], axis=1),
    np.array([[STOPS[0] - 3, STOPS[0] - 1]]),
)


class Gradients(tg.optim.SGD):
    def step(self, **_):
        self.found = [weight.grad.numpy() for weight in self.param_groups[0]["params"]]


def step_of(model):
    """The loss and the gradients of all the examples, as the trainer computes them and by the padded batch."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    stepper = Stepper(
        model, DATA, runs.recipe(batch_size=len(LENGTHS), clip=0), World(), optimizer := Gradients(weights)
    )
    found = [float(stepper(1).loss), *optimizer.found]
    ids, targets = DATA.batch(DATA.evaluation_spans())
    with tg.reference():
        (loss := F.cross_entropy(model(ids), targets, axis=-1)).backward()
    for ours, padded in zip(found, [loss.item(), *(weight.grad.numpy() for weight in weights)], strict=True):
        np.testing.assert_allclose(ours, padded, rtol=1e-3, atol=2e-5)
    return stepper


@pytest.mark.parametrize("kind", KINDS)
def test_every_family_gives_the_padded_batchs_loss_and_gradients(kind, monkeypatch):
    monkeypatch.setattr(packing, "PACKED_TOKENS", 20)
    monkeypatch.setattr(head, "LEAST_ROWS", 3)
    stepper = step_of(tiny(kind))
    assert stepper.packs and stepper.learn.recordings is None


def test_so_do_windows_and_adapters_with_one_on_the_head(monkeypatch):
    monkeypatch.setattr(head, "LEAST_ROWS", 3)
    model = nn.add_lora(tiny("llama-untied", attention_windows=(3, 0)), 2)
    for layer in model.modules():
        if isinstance(layer, nn.LoRALinear):
            nn.init.normal_(layer.lora_b, std=0.3)
    assert step_of(model).packs and isinstance(model.head, nn.LoRALinear)


class Shift(nn.Module):
    def forward(self, x):
        return x.cumsum(1)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: setattr(model.blocks[0], "feed_forward", nn.Sequential(Shift(), model.blocks[0].feed_forward)),
        lambda model, _: setattr(model, "norm", nn.TransformerBlock(16, 2)),
        lambda model, _: model.norm.register_forward_hook(lambda _, __, y: y.cumsum(1)),
        lambda model, _: setattr(model, "loss", lambda ids, targets: GPT2.loss(model, ids, targets)),
        lambda _, patch: patch.setattr(F, "gelu", lambda x, *_: x.cumsum(1) / 8),
    ],
    ids=["a layer", "attention with no mask", "a hook", "a loss", "a patch"],
)
def test_a_model_that_might_look_across_examples_keeps_its_padding(change, monkeypatch):
    change(model := tiny(), monkeypatch)
    assert not step_of(model).packs


def test_no_token_is_padding_and_the_head_runs_only_where_there_is_a_target(monkeypatch):
    monkeypatch.setattr(head, "LEAST_ROWS", 1)
    monkeypatch.setattr(head, "SHAPES", 99)
    spans, model = DATA.evaluation_spans(), tiny()
    (batch,) = packing.passes_of(DATA, spans, True)
    assert batch.ids.shape == (1, (LENGTHS - 1).sum())
    (x, *_) = model.loss(batch.ids, batch.targets, **batch.options).node.inputs
    assert x.shape == (batch.targets_count, 16) == ((batch.targets != -100).sum(), 16)
    with pytest.raises(ValueError, match="a document of 9 tokens exceeds the context of 8"):
        model([1] * 12, documents=[0] * 3 + [1] * 9)


def test_a_captured_loss_still_replays_when_the_targets_move():
    model, ids = tiny(), some_ids(16, 8)

    def step(targets):
        model.zero_grad()
        model.loss(ids, targets).backward()
        return model.head.weight.grad

    captured, draw = tg.capture(step), np.random.default_rng(0)
    for _ in range(20):
        targets = np.where(draw.random(ids.shape) < 0.5, -100, ids)
        np.testing.assert_array_equal(captured(targets).numpy(), step(targets).numpy())
    assert captured.replays >= 14
    assert model.loss(ids, np.full_like(ids, -100)).item() == 0


@pytest.fixture
def pairs(tmp_path):
    records = [{"prompt": f"{n}:", "completion": "ab" * (n % 6) + "."} for n in range(40)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    return tmp_path / "pairs.jsonl"


def test_a_packed_run_resumes_exactly_and_one_of_format_1_keeps_its_dropout(run, resume, pairs, monkeypatch):
    recipe = runs.recipe(dropout=0.3, steps=4)
    packed = run("packed", recipe, text=pairs)
    runs.assert_identical(resume(out=run("parts", recipe, text=pairs, stop_after=2).folder).folder, packed.folder)
    with monkeypatch.context() as patch:
        patch.setattr(packing, "follows_masks", lambda _: False)
        padded, old = run("padded", recipe, text=pairs), run("old", recipe, text=pairs, stop_after=2)
    run_folder.write_record(old.folder, run_folder.read_record(old.folder) | {"format": 1}, old.recipe)
    runs.assert_close(resume(out=old.folder).folder, padded.folder, 1e-6)
    assert abs(packed.metrics[-1]["grad_norm"] - padded.metrics[-1]["grad_norm"]) > 1e-3


def test_the_memory_estimate_counts_one_packed_row():
    model, recipe = tiny(), runs.recipe(context=8, batch_size=4096)
    need = memory.estimate(model, recipe, 4, recompute=False)
    assert memory.check(model, recipe, 4, 1e12, 1, "cpu", True) == need.total(packing.PACKED_TOKENS // 8)
