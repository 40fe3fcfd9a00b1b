"""What is saved is the model that ran, and saving harms nothing else."""

import json
import os
import stat
import subprocess
import sys

import numpy as np
import pytest

from tests.models.families import byte_model, some_ids, tiny
from tinygrad_gpt import Tensor, nn
from tinygrad_gpt.models import GPT2, export_gguf, load_model, register_model, registry, save_adapter
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.text import ByteTokenizer, CharTokenizer

IDS = some_ids(2, 8)


def window(model, sizes):
    for block, size in zip(model.blocks, sizes, strict=True):
        block.attention.set_window(size)


def epsilon(model):
    for layer in model.modules():
        if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
            layer.eps = 0.5


HELD = {
    "a window": lambda model: window(model, [2, 2]),
    "one layer's window": lambda model: window(model, [None, 3]),
    "an epsilon": epsilon,
    "a base": lambda model: setattr(model.rotary, "base", 3.0) if hasattr(model, "rotary") else epsilon(model),
}
NOT_HELD = {  # by the name that the error must give
    r"blocks\.1\.attention\.distance_bias": lambda m, _: setattr(
        m.blocks[1].attention, "distance_bias", lambda d: d[None] * 0.5
    ),
    r"blocks\.0\.attention\.distance_bias": lambda m, _: setattr(
        m.blocks[0].attention, "distance_bias", Tensor(np.eye(1, 64))
    ),
    r"a hook on blocks\.0": lambda m, _: m.blocks[0].register_forward_hook(lambda _, __, y: y * 1.01),
    r"a hook on blocks\.1": lambda m, _: m.blocks[1].register_forward_hook(
        lambda _, __, y: y * Tensor(np.arange(y.shape[1])[:, None] < 40)  # it spares a short input
    ),
    "a hook on head": lambda m, _: m.head.register_forward_pre_hook(lambda _, x: -x[0]),
    r"blocks\.1\.forward": lambda m, _: setattr(m.blocks[1], "forward", lambda x, **_: x),
    r"FeedForward\.forward": lambda _, patch: patch.setattr(nn.FeedForward, "forward", lambda _, x: x),
    r"functional\.gelu": lambda _, patch: patch.setattr(F, "gelu", lambda x, *_: x.relu()),
    r"attention\.softmax": lambda _, patch: patch.setattr(F.attention, "softmax", F.relu),
    r"linear\.definition": lambda _, patch: patch.setattr(F.linear, "definition", lambda x, w, *_: x @ w.T * 2),
    r"Tensor\.__add__": lambda _, patch: patch.setattr(Tensor, "__add__", Tensor.__sub__),
    r"LayerNorm\.__call__": lambda _, patch: patch.setattr(nn.LayerNorm, "__call__", lambda _, x: x),
    "features": lambda _, patch: patch.setattr(GPT2, "features", lambda self, ids, *_: self.token_embedding(ids)),
}


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("change", HELD)
def test_a_change_that_the_config_can_hold_is_saved(tmp_path, kind, change):
    HELD[change](model := tiny(kind))
    model.save_pretrained(tmp_path)
    np.testing.assert_array_equal(load_model(tmp_path)(IDS).numpy(), model(IDS).numpy())
    assert not np.allclose(tiny(kind)(IDS).numpy(), model(IDS).numpy(), atol=1e-3)


def test_a_window_is_kept_from_programs_that_would_ignore_it(tmp_path):
    window(model := byte_model(), [60, 60])
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "tinygrad_gpt_gpt2"
    with pytest.raises(ValueError, match="attention_windows"):
        export_gguf(model, tmp_path / "model.gguf")


@pytest.mark.parametrize("name", NOT_HELD)
def test_any_other_change_is_named_and_nothing_is_written(tmp_path, monkeypatch, name):
    NOT_HELD[name](model := byte_model(), monkeypatch)
    for save in (
        lambda: model.save_pretrained(tmp_path / "model"),
        lambda: export_gguf(model, tmp_path / "model.gguf"),
        lambda: save_adapter(nn.add_lora(model, 2), tmp_path / "adapter", "some/model"),
    ):
        with pytest.raises(ValueError, match=name):
            save()
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_observers_do_not_stop_a_save(tmp_path, monkeypatch, dtype):
    model, seen, forward = nn.add_lora(tiny(), 2).to(dtype=dtype), [], nn.FeedForward.forward
    model.blocks[0].attention.out_proj.register_forward_hook(lambda _, __, y: seen.append(y.shape))
    model.norm.forward = lambda x, plain=model.norm.forward: seen.append(x.shape) or plain(x)
    monkeypatch.setattr(nn.FeedForward, "forward", lambda self, x: seen.append(x.shape) or forward(self, x))
    monkeypatch.setattr(F, "gelu", watcher := lambda *given, gelu=F.gelu: seen.append(given) or gelu(*given))
    model.save_pretrained(tmp_path)
    np.testing.assert_allclose(load_model(tmp_path)(IDS).numpy(), tiny()(IDS).numpy(), atol=0.05)
    assert F.gelu is watcher


def test_a_patch_from_before_the_models_were_imported_is_named_too(tmp_path):
    code = "from tinygrad_gpt.nn import functional as F; F.gelu = lambda x, *_: x; from tinygrad_gpt.models import GPT2"
    command = [sys.executable, "-c", f"{code}; GPT2.from_preset('mini').save_pretrained({str(tmp_path)!r})"]
    assert "gelu was patched" in subprocess.run(command, capture_output=True, text=True).stderr


def test_what_a_subclass_builds_is_saved_and_what_is_changed_on_it_later_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "families", dict(registry.families))

    @register_model("scaled")
    class Scaled(GPT2):
        def __init__(self, config):
            super().__init__(config)
            self.scale, self.calls = 2.0, nn.Buffer(0.0)
            self.norm.register_forward_hook(lambda _, __, y: y * self.scale)
            window(self, [2, None])

        def features(self, *arguments):
            self.calls.assign(self.calls + 1)
            return super().features(*arguments)

    (model := Scaled(tiny().config)).save_pretrained(tmp_path)
    assert model.calls.item() == 0 and load_model(tmp_path).config.attention_windows is None
    model.scale = 3.0
    with pytest.raises(ValueError, match="scale"):
        model.save_pretrained(tmp_path)


def test_adapters_of_a_bfloat16_model_are_merged_in_float32(tmp_path):
    model = nn.add_lora(tiny("llama"), 2).to(dtype="bfloat16")
    layer = model.blocks[0].feed_forward.up
    nn.init.normal_(layer.lora_b, std=1e-3)
    base, a, b = (each.numpy().astype(np.float64) for each in (layer.weight, layer.lora_a, layer.lora_b))
    model.save_pretrained(tmp_path)
    for merged in (load_model(tmp_path), nn.merged_lora(model)):
        np.testing.assert_allclose(merged.blocks[0].feed_forward.up.weight.numpy() - base, b @ a, atol=2e-7)
    assert model.dtype == "bfloat16"


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
def test_saving_again_keeps_each_mode_and_spares_other_links(tmp_path):
    byte_model().save_pretrained(folder := tmp_path / "model")
    export_gguf(byte_model(), folder / "model.gguf")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    for name in before:
        (folder / name).chmod(0o600)
        (tmp_path / name).hardlink_to(folder / name)
    byte_model("llama").save_pretrained(folder)
    export_gguf(byte_model("llama"), folder / "model.gguf")
    assert {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == dict.fromkeys(before, 0o600)
    assert {name: (tmp_path / name).read_bytes() for name in before} == before


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", '{"port": 80}'),
        ("config.json", '{"model_type": "bert"}'),
        ("config.json", "// mine"),
        ("model.safetensors", "mine"),
        ("tokenizer.json", '{"words": []}'),
    ],
)
def test_another_programs_file_is_not_saved_over(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(FileExistsError, match=f"{name} was not written by"):
        byte_model().save_pretrained(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, content)]


@pytest.mark.parametrize("content", [b"%PDF-1.7 a thesis", b"GGUF of another program"])
def test_an_export_replaces_only_an_export_of_ours(tmp_path, content):
    (path := tmp_path / "thesis.pdf").write_bytes(content)
    with pytest.raises(FileExistsError, match=r"thesis\.pdf"):
        export_gguf(byte_model(), path)
    assert path.read_bytes() == content


def test_a_model_with_no_tokenizer_does_not_get_that_of_the_one_it_replaces(tmp_path):
    ByteTokenizer().save(tmp_path)
    tiny().save_pretrained(tmp_path)
    assert load_model(tmp_path).tokenizer is not None  # it was put there for this model
    tiny("llama").save_pretrained(tmp_path)
    assert load_model(tmp_path).tokenizer is None


def test_a_tokenizer_does_not_get_the_template_of_the_one_it_replaces(tmp_path):
    byte_model().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("old")
    CharTokenizer("ab").save(tmp_path)
    assert load_model(tmp_path).tokenizer.chat_template is None


def test_a_hook_that_hands_its_output_back_only_watches(tmp_path):
    (model := tiny()).blocks[0].register_forward_hook(lambda _, __, output: output)
    model.save_pretrained(tmp_path)
    np.testing.assert_allclose(load_model(tmp_path)(IDS).numpy(), model(IDS).numpy(), atol=1e-6)


def test_adapters_that_are_switched_off_are_not_merged(tmp_path):
    for name, weight in nn.add_lora(model := tiny(), 2).named_parameters():
        if "lora_b" in name:
            nn.init.normal_(weight)
    with nn.lora_disabled():
        model.save_pretrained(tmp_path)
    np.testing.assert_array_equal(load_model(tmp_path)(IDS).numpy(), tiny()(IDS).numpy())


@pytest.mark.parametrize("name", ["tokenizer_config.json", "chat_template.jinja", "generation_config.json"])
def test_a_stray_side_file_is_neither_lost_nor_adopted(tmp_path, name):
    (tmp_path / name).write_text("{}")
    model = byte_model()
    saves = [model.save_pretrained, lambda folder: save_adapter(nn.add_lora(model, 2), folder, "some/model")]
    for save in saves + [model.tokenizer.save] * (name != "generation_config.json"):
        with pytest.raises(FileExistsError, match=name):
            save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]
