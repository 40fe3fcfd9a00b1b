"""Captured decoding gives the bits of plain decoding, and skips no Python but the library's own."""

import functools
from unittest import mock

import numpy as np
import pytest

from tests.models.families import KINDS, tiny
from tinygrad_gpt import Tensor, manual_seed, nn, no_grad, profile
from tinygrad_gpt.generation import Sampler
from tinygrad_gpt.kernels.capture.recording import Recording
from tinygrad_gpt.kernels.untouched import Untouched
from tinygrad_gpt.models import GPT2
from tinygrad_gpt.nn import functional as F

PROMPTS = [[1, 2], [3], [4, 5, 6, 7]]


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], Recording.run
    monkeypatch.setattr(Recording, "run", lambda *call: seen.append(1) or replay(*call))
    return seen


def replayed_and_plain(model):
    replayed = model.generate(PROMPTS, 20, seed=0, details=True)
    with profile():  # a watcher must see every op, so nothing is replayed
        return replayed, model.generate(PROMPTS, 20, seed=0, details=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model,
        lambda model: model.quantize("int8"),
        lambda model: model.quantize("bfloat16"),
        lambda model: nn.add_lora(model, 2),
    ],
)
def test_every_stock_model(kind, change, replays):
    replayed, plain = replayed_and_plain(change(tiny(kind)))
    assert replayed == plain
    assert len(replays) > 10


def test_without_the_attention_kernel():
    replayed, plain = replayed_and_plain(tiny().to("float64"))
    assert [row.ids for row in replayed] == [row.ids for row in plain]


def test_a_users_layer_runs_in_python_every_time(replays):
    class Raw(nn.Module):
        cache_safe = True

        def forward(self, x):
            return Tensor(x.numpy() * 2)

    model = tiny()
    model.blocks[0].feed_forward.activation = Raw()
    replayed, plain = replayed_and_plain(model)
    assert replayed == plain and len(replays) > 10


class Same(GPT2):
    def __init__(self, config):
        super().__init__(config)

    def describe(self):
        return "the same"


class Doubled(GPT2):
    cache_safe = True

    def features(self, *inputs):
        return super().features(*inputs) * 2


@pytest.mark.parametrize(("kind", "is_untouched"), [(GPT2, True), (Same, False), (Doubled, False)])
def test_a_subclass_is_replayed_too_but_with_its_python(kind, is_untouched, replays):
    replayed, plain = replayed_and_plain(model := kind.from_preset("mini", num_layers=1))
    assert replayed == plain and len(replays) > 10 and bool(Untouched.of(model)) == is_untouched


@pytest.mark.parametrize("kind", KINDS)
def test_every_stock_model_is_untouched_and_stays_so(kind):
    untouched = Untouched.of(model := tiny(kind), model.new_cache(), Sampler())
    model.generate([1], 10)
    assert untouched.is_current()


@pytest.mark.filterwarnings("ignore:generation reads the whole window")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "wrap", [lambda spy: spy, lambda spy: mock.Mock(side_effect=spy), no_grad(), functools.partial]
)
@pytest.mark.parametrize(
    "patched", [(F, "gelu"), (F.gelu, "definition"), (F.attention, "attend"), (F.layers, "as_ids")]
)
def test_a_patched_function_is_called_for_every_token(patched, wrap, device, monkeypatch, request):
    if device == "cuda":
        request.getfixturevalue("cupy")
    model, calls, original = tiny(num_layers=1).to(device), [], getattr(*patched)
    model.generate([1], 12, stop_tokens=())
    monkeypatch.setattr(*patched, wrap(lambda *inputs, **options: calls.append(1) or original(*inputs, **options)))
    model.generate([1], 12, stop_tokens=())
    assert len(calls) >= 12


def rebind(model):
    model.norm.weight.data = -model.norm.weight.data


def adapt(model):
    for name, parameter in nn.add_lora(model, 2).named_parameters():
        if name.endswith("lora_b"):
            parameter.assign(np.random.default_rng(0).standard_normal(parameter.shape))


def negate(_, __, y):
    return -y


negate.cache_safe = True
CHANGES = {
    "rebound": rebind,
    "overwritten": lambda model: model.norm.weight.assign(-model.norm.weight),
    "adapter": adapt,
    "hook": lambda model: model.norm.register_forward_hook(negate),
    "setting": lambda model: setattr(model.norm, "eps", 1e4),
    "layer": lambda model: model.blocks.__setitem__(0, nn.TransformerBlock(16, 2).to(model.device)),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_middle_of_a_stream_takes_effect(change, device, request):
    if device == "cuda":
        request.getfixturevalue("cupy")

    def streamed(change, **options):
        manual_seed(0)
        model, tokens = GPT2.from_preset("mini", num_layers=1, embed_dim=16, num_heads=2).to(device), []
        model.norm.weight.data *= 30
        for token in model.stream([1, 2], 14, seed=0, **options):
            tokens.append(token)
            if len(tokens) == 6:
                change(model)
        return tokens

    with profile():
        expected = streamed(CHANGES[change], speculate=False)
    assert streamed(CHANGES[change]) == expected != streamed(lambda _: None)
