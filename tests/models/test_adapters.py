"""LoRA adapters in peft's format, both ways."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.models.families import byte_model, some_ids
from tests.text.templates import conversation
from tinygrad_gpt import nn
from tinygrad_gpt.models import load_adapter, load_model, save_adapter
from tinygrad_gpt.training import Recipe, train

IDS = some_ids(2, 8)


def adapted(folder, kind="llama"):
    """Saves the base and the adapter, whose layers differ in rank and scale."""
    (model := byte_model(kind)).save_pretrained(folder / "base")
    nn.add_lora(nn.add_lora(model, 2, alpha=3, targets=["out_proj"]), 4, targets=["0.feed_forward.down"])
    for name, parameter in model.named_parameters():
        if name.endswith("lora_b"):
            nn.init.normal_(parameter, std=0.3)
    save_adapter(model, folder / "adapter", folder / "base")
    return model


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same(logits, model):
    np.testing.assert_allclose(logits, model(IDS).numpy(), atol=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "llama-variant"])
def test_an_adapter_loads_on_its_base_and_is_all_that_trains(kind, tmp_path):
    model, loaded = adapted(tmp_path, kind), load_model(tmp_path / "adapter")
    assert_same(loaded(IDS).numpy(), model)
    assert not loaded.training and loaded.tokenizer.vocab_size == 256
    assert all(p.requires_grad == ("lora" in name) for name, p in loaded.named_parameters())


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"peft_type": "IA3"}, "peft_type to 'IA3'"),
        ({"use_dora": True}, "DoRA"),
        ({"bias": "all"}, "bias to 'all'"),
        ({"modules_to_save": ["lm_head"]}, "whole layers"),
        ({"init_lora_weights": "pissa"}, "changes the base model"),
        ({"a_later_feature": 3}, "a_later_feature"),
        ({"r": 3}, "do not fit the rank 3"),
        ({"lora_alpha": "8"}, "lora_alpha must be a number"),
        ({"target_modules": ["q_proj"]}, "does not target"),
        ({"layers_to_transform": [0], "target_modules": ["o_proj", "down_proj"]}, "does not target"),
        ({"base_model_name_or_path": None}, "names none"),
        ({"base_model_name_or_path": "./gone"}, "needs its base model.*gone"),
        ({"base_model_name_or_path": "./adapter"}, "is an adapter too"),
    ],
)
def test_what_we_cannot_express_is_refused_with_the_reason(changes, reason, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adapted(tmp_path)
    edit(tmp_path / "adapter", **changes)
    with pytest.raises((ValueError, FileNotFoundError), match=reason):
        load_model(tmp_path / "adapter")


def test_no_stored_tensor_is_left_out_and_no_pickle_is_read(tmp_path):
    adapted(tmp_path)
    path, model = tmp_path / "adapter/adapter_model.safetensors", load_model(tmp_path / "base")
    save_file(load_file(path) | {"base_model.model.lm_head.lora_A.weight": np.zeros((2, 16), np.float32)}, path)
    with pytest.raises(ValueError, match=r"lm_head\.lora_A.*tied head"):
        load_adapter(model, path.parent)
    assert all(parameter.requires_grad for parameter in model.parameters())
    path.rename(path.with_suffix(".bin"))
    with pytest.raises(FileNotFoundError, match=r"adapter_model\.bin, a pickle"):
        load_model(path.parent)


def test_saving_leaves_out_nothing_that_was_trained(tmp_path):
    model = adapted(tmp_path)
    model.norm.weight.requires_grad = True
    with pytest.raises(ValueError, match=r"norm\.weight is trained too"):
        save_adapter(model, tmp_path / "more", tmp_path / "base")


def test_an_adapter_holds_no_path_and_moves_with_its_base(tmp_path):
    model = adapted(tmp_path / "first")
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in (tmp_path / "first/adapter").iterdir())
    assert_same(load_model((tmp_path / "first").rename(tmp_path / "second") / "adapter")(IDS).numpy(), model)


@pytest.mark.parametrize("change", ["norm.weight", "norm_eps"])
def test_an_adapter_refuses_another_base(tmp_path, change):
    model, other = adapted(tmp_path), byte_model("llama", **{"norm_eps": 0.1} if change == "norm_eps" else {})
    load_adapter(load_model(tmp_path / "base").to(dtype="bfloat16"), tmp_path / "adapter")
    other.norm.weight.assign(other.norm.weight.numpy() + 0.1 * (change == "norm.weight"))
    other.save_pretrained(tmp_path / "base")
    for call in (
        lambda: load_model(tmp_path / "adapter"),
        lambda: load_adapter(other, tmp_path / "adapter"),
        lambda: save_adapter(model, tmp_path / "again", tmp_path / "base"),
    ):
        with pytest.raises(ValueError, match=f"not the base.*{change} differs"):
            call()


@pytest.mark.parametrize("knows_its_base", [True, False])
@pytest.mark.parametrize("beside", ["base", "merged", "only a config"])
def test_an_adapter_beside_a_model_is_applied_once(tmp_path, beside, knows_its_base):
    model, folder = adapted(tmp_path), tmp_path / "adapter"
    if not knows_its_base:
        save_file(load_file(folder / "adapter_model.safetensors"), folder / "adapter_model.safetensors")
    with pytest.raises(FileExistsError, match="holds an adapter"):
        model.save_pretrained(folder)
    model.save_pretrained(tmp_path / "merged")
    for name in ["config.json"] + ["model.safetensors"] * (beside != "only a config"):
        shutil.copy(tmp_path / ("merged" if beside == "merged" else "base") / name, folder)
    assert_same(load_model(folder)(IDS).numpy(), model)


def test_layers_to_transform_spares_a_layer_that_is_named_in_full(tmp_path):
    model = adapted(tmp_path)
    edit(tmp_path / "adapter", layers_to_transform=[1])
    assert_same(load_model(tmp_path / "adapter")(IDS).numpy(), model)


def fine_tune(folder, kind="gpt2", **settings):
    byte_model(kind).save_pretrained(folder / "base")
    config = json.loads((path := folder / "base/config.json").read_text())
    if kind == "llama":  # as in SmolLM2's, which we would save with it
        del config["head_dim"]
    path.write_text(json.dumps(config))
    (folder / "chats.jsonl").write_text((json.dumps({"messages": conversation("Hi", "Ho")}) + "\n") * 20)
    usual = {"init": folder / "base", "lora": 2, "steps": 4, "lr": 0.05, "batch_size": 2, "plot": False}
    train(None, folder / "chats.jsonl", Recipe().replace(**usual | settings, sample_tokens=0), out=folder / "run")


def test_a_runs_adapter_brings_its_template_and_can_be_trained_on(tmp_path, cli):
    fine_tune(tmp_path, "llama", eval_every=1)
    for name in ("run", "run/best"):
        cli("export", tmp_path / name, "--format", "peft", "--out", out := tmp_path / f"{name[-3:]}-adapter")
        loaded, merged = load_model(out), load_model(tmp_path / name)
        assert_same(loaded(IDS).numpy(), merged)
        assert loaded.tokenizer.chat_template == merged.tokenizer.chat_template and loaded.eos_token_ids == [4]
    more = ("train", tmp_path / "chats.jsonl", "--init", out, "--steps", 2, "--out", tmp_path / "more")
    cli(*more, "--stop-after", 1, "--set", "train.plot=false", "--set", "train.sample_tokens=0")
    assert "Talk to it: tinygrad-gpt chat" in cli(*more, "--resume").out
    assert "with --lora" in cli("export", tmp_path / "more", "--format", "peft", "--out", tmp_path / "x", status=1).err


def test_the_base_must_be_the_model_that_the_run_adapted(tmp_path, cli):
    fine_tune(tmp_path, dtype="bfloat16")
    export = ("export", tmp_path / "run", "--format", "peft", "--out", tmp_path / "adapter")
    shutil.move(tmp_path / "base", tmp_path / "moved")
    assert "--base" in cli(*export, status=1).err
    assert "in_proj.weight differs" in cli(*export, "--base", tmp_path / "run", status=1).err
    assert not (tmp_path / "adapter").exists()
    cli(*export, "--base", tmp_path / "moved")
    assert isinstance(load_model(tmp_path / "adapter").blocks[0].attention.in_proj, nn.LoRALinear)


@pytest.mark.peers
@pytest.mark.parametrize("kind", ["gpt2", "llama-untied", "qwen3", "gemma3", "neox"])
def test_peft_gives_the_logits_of_our_adapters(kind, tmp_path, cli, monkeypatch):
    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    model = adapted(tmp_path, kind)
    fine_tune(tmp_path, kind)
    cli("export", tmp_path / "run", "--format", "peft", "--out", tmp_path / "trained")
    for name, ours in (("adapter", model), ("trained", load_model(tmp_path / "run"))):
        monkeypatch.chdir(tmp_path / name)  # peft looks for the base from the working folder
        theirs = peft.AutoPeftModelForCausalLM.from_pretrained(".")
        assert_same(theirs(torch.tensor(IDS)).logits.detach().numpy(), ours)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "lora_dropout": 0.1}),
        ("qwen2", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"rank_pattern": {"1.self_attn.q_proj": 5}, "alpha_pattern": {"v_.*": 1}}),
        ("llama", {"target_modules": ["up_proj"], "layers_to_transform": [1]}),
        ("llama", {"target_modules": ["model.layers.0.mlp.up_proj", "q_proj"], "layers_to_transform": [1]}),
        ("llama-untied", {"target_modules": r".*(lm_head|k_proj)"}),
        ("neox", {"target_modules": ["query_key_value", "lm_head"]}),
    ],
)
def test_we_give_the_logits_of_pefts_adapters(kind, options, tmp_path):
    peft, torch, transformers = (pytest.importorskip(name) for name in ("peft", "torch", "transformers"))
    byte_model(kind).save_pretrained(tmp_path / "base")
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=3, lora_alpha=7, init_lora_weights=False, **options)
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    assert_same(theirs(torch.tensor(IDS)).logits.detach().numpy(), load_model(tmp_path / "adapter"))
