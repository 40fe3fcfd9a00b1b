"""Families with windows and rotary parts, their registration, and what a researcher calls on any model."""

import ast
import importlib
import inspect
import threading
from dataclasses import dataclass

import numpy as np
import pytest

from tests.models.families import byte_model, some_ids, tiny
from tests.op_table import assert_close
from tinygrad_gpt import Tensor, nn, profile
from tinygrad_gpt.generation import Chat
from tinygrad_gpt.kernels import decoding
from tinygrad_gpt.models import (
    Gemma3,
    GPTNeoX,
    GPTNeoXConfig,
    Llama,
    LlamaConfig,
    LlamaFormat,
    Mistral,
    export_gguf,
    load_model,
    register_model,
    registry,
)
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.text.conversations import with_template

NEW = ["mistral", "gemma3", "neox"]


@pytest.fixture(autouse=True)
def own_registry():
    before = dict(registry.families)
    yield
    registry.families.clear()
    registry.families.update(before)


@pytest.mark.parametrize("family", [Mistral, Gemma3, GPTNeoX])
def test_a_family_is_written_with_public_names(family):
    for node in ast.walk(ast.parse(inspect.getsource(inspect.getmodule(family)))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tinygrad_gpt."):
            package = importlib.import_module(".".join(node.module.replace(".tensor", "").split(".")[:2]))
            assert {alias.name for alias in node.names} <= set(package.__all__)
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_") or node.attr.endswith("__")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", NEW)
def test_it_decodes_far_past_its_window_with_no_python(kind, device, request, monkeypatch):
    if device == "cuda":
        request.getfixturevalue("cupy")
    prompts, replays, replay = [[1, 2], list(range(22))], [], decoding.Step.replay
    expected = tiny(kind, max_seq_len=64).generate(prompts, 24, seed=0, use_cache=False)
    monkeypatch.setattr(decoding.Step, "replay", lambda step: replays.append(1) or replay(step))
    assert tiny(kind, max_seq_len=64).to(device).generate(prompts, 24, seed=0) == expected
    assert len(replays) >= 20


@pytest.mark.parametrize("kind", NEW)
def test_attention_and_rotary_positions_run_in_their_kernels(kind):
    model = tiny(kind, max_seq_len=64)
    with profile() as ran:
        model.loss(some_ids(2, 30), some_ids(2, 30)).backward()
        model.generate(list(range(30)), 5)
    assert {row.implementation for row in ran.rows if row.name in ("attend", "rotary")} == {"cpu kernel"}


@pytest.mark.parametrize(("kind", "windows"), [("mistral", (2, 0)), ("gemma3", (2, 3)), ("mistral", (5, 5))])
def test_windows_that_are_set_on_layers_are_saved(kind, windows, tmp_path):
    model, ids = tiny(kind), some_ids(1, 8)
    for block, window in zip(model.blocks, windows, strict=True):
        block.attention.set_window(window or None)
    model.save_pretrained(tmp_path)
    assert ("tinygrad_gpt_" in (tmp_path / "config.json").read_text()) == (windows != (5, 5))
    np.testing.assert_array_equal(load_model(tmp_path)(ids).numpy(), model(ids).numpy())


def test_a_field_that_the_format_forgets_is_not_lost_and_gguf_is_not_inherited(tmp_path):
    @dataclass(frozen=True)
    class ScaledConfig(LlamaConfig):
        scale: float = 1.0

    class ScaledFormat(LlamaFormat):
        architecture = "ScaledForCausalLM"

    @register_model("scaled", ScaledFormat)
    class Scaled(Llama):
        config: ScaledConfig

    model = Scaled.from_preset("llama-mini", num_layers=1, scale=2.0)
    model.save_pretrained(tmp_path)
    assert load_model(tmp_path).config.scale == 2
    with pytest.raises(ValueError, match="not implemented for Scaled"):
        export_gguf(model, tmp_path / "out.gguf")
    with pytest.raises(TypeError, match="not an instance"):
        register_model("scaled", ScaledFormat())


def test_a_name_that_a_user_had_first_stays_theirs(tmp_path):
    @register_model("mistral")
    class Own(Llama):
        pass

    Own(tiny("llama").config).save_pretrained(tmp_path)
    assert type(load_model(tmp_path)) is Own


def test_a_rotary_part_must_be_whole_pairs():
    with pytest.raises(ValueError, match="rope_share"):
        GPTNeoXConfig(embed_dim=24, num_heads=2)


def test_multi_head_attention_takes_a_rotation_too():
    joined, apart = nn.MultiHeadAttention(8, 2, bias=False), nn.GroupedQueryAttention(8, 2)
    joined.in_proj.weight.assign(np.concatenate([x.weight.numpy() for x in (apart.q_proj, apart.k_proj, apart.v_proj)]))
    joined.out_proj = apart.out_proj
    x, rotation = Tensor(np.random.default_rng(0).normal(size=(1, 5, 8)), dtype="float32"), nn.RotaryEmbedding(4)
    assert_close(*(layer(x, rotation=rotation(Tensor([[*range(5)]]))).numpy() for layer in (joined, apart)), 1e-6)


def test_hidden_states_are_what_the_head_reads():
    model, ids, mask = tiny("neox"), some_ids(2, 5), np.arange(5) >= [[0], [2]]
    np.testing.assert_array_equal(
        model.head(model.hidden_states(ids, mask=mask)).numpy(), model(ids, mask=mask).numpy()
    )


def test_a_loss_for_each_token():
    model, ids, mask = tiny(), some_ids(2, 5), np.arange(5) < [[5], [3]]
    targets = np.where(np.arange(5) == 0, -100, ids[::-1])
    each, is_target = model.loss(ids, targets, mask=mask, reduction="none"), mask & (targets >= 0)
    expected = -np.take_along_axis(F.log_softmax(model(ids)).numpy(), targets.clip(0)[..., None], 2)[..., 0]
    assert each.requires_grad
    assert_close(each.numpy(), expected * is_target, 1e-5)
    assert model.loss(ids, targets, mask=mask).item() == pytest.approx(expected[is_target].mean())
    assert model.loss(ids, targets, mask=mask, reduction="sum").item() == pytest.approx(expected[is_target].sum())
    with pytest.raises(ValueError, match="reduction"):
        model.loss(ids, targets, reduction="each")


def adapted(model):
    for name, parameter in nn.add_lora(model, 2).named_parameters():
        if ".lora_" in name:
            parameter.assign(np.random.default_rng(0).standard_normal(parameter.shape))
    return model


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_lora_disabled_gives_the_base_model_in_any_loop(device, request):
    if device == "cuda":
        request.getfixturevalue("cupy")
    base, model = tiny(max_seq_len=32), adapted(tiny(max_seq_len=32)).to(device)
    tuned = model.generate([1], 12, seed=0)
    with nn.lora_disabled():
        assert model.generate([1], 12, seed=0) == base.generate([1], 12, seed=0) != tuned
    assert model.generate([1], 12, seed=0) == tuned

    def switched_midway():
        stream = model.stream([1], 14, seed=0)
        first = [next(stream) for _ in range(6)]
        with nn.lora_disabled():
            return first + list(stream)

    with profile():
        expected = switched_midway()
    assert switched_midway() == expected


def test_lora_disabled_reaches_a_chats_cache_and_no_other_thread():
    model, seen = adapted(byte_model(max_seq_len=128)), []
    model.tokenizer = with_template(model.tokenizer)
    chat, fresh, tuned = Chat(model), Chat(model), model([1, 2]).numpy()
    chat.reply("Hi", 4)
    fresh.messages = list(chat.messages)
    with nn.lora_disabled():
        for each in (chat, fresh):
            each.reply("And?", 4, seed=0, details=True)
        (thread := threading.Thread(target=lambda: seen.append(model([1, 2]).numpy()))).start()
        thread.join()
    assert chat.last.log_probs == pytest.approx(fresh.last.log_probs)
    np.testing.assert_array_equal(seen[0], tuned)
