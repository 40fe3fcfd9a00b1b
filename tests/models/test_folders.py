import json
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.models.families import KINDS, some_ids, tiny
from tests.op_table import assert_close
from tinygrad_gpt import nn
from tinygrad_gpt.models import GPT2, LanguageModel, Llama, folders, load_model, register_model, registry
from tinygrad_gpt.models.weights import StoredWeights
from tinygrad_gpt.text import ByteTokenizer, load_tokenizer

IDS = some_ids(2, 8)


@pytest.fixture
def folder(tmp_path):
    tiny().save_pretrained(tmp_path)
    return tmp_path


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize("kind", KINDS)
def test_round_trip(kind, tmp_path):
    model = tiny(kind).train()
    model.save_pretrained(tmp_path / "new" / "folder", ByteTokenizer())
    loaded = load_model(tmp_path / "new" / "folder")
    assert (type(loaded), loaded.training, loaded.num_parameters()) == (type(model), False, model.num_parameters())
    assert loaded.tokenizer.encode("é") == load_tokenizer(tmp_path / "new" / "folder").encode("é") == [195, 169]
    np.testing.assert_array_equal(loaded(IDS).numpy(), model(IDS).numpy())


def test_special_ids_are_written_even_when_absent(folder):
    settings = json.loads((folder / "config.json").read_text())
    assert (settings["bos_token_id"], settings["eos_token_id"]) == (None, None)


def test_lora_is_merged_on_saving(tmp_path):
    model = nn.add_lora(tiny(), rank=2)
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(tmp_path)
    assert_close(GPT2.from_pretrained(tmp_path)(IDS).numpy(), model(IDS).numpy(), 1e-5)


def test_a_users_own_model_trains_saves_loads_and_generates(tmp_path):
    @dataclass
    class Sizes:
        vocab_size: int = 50
        max_seq_len: int = 4

    class Bigram(LanguageModel):
        def __init__(self, config: Sizes):
            self.config, self.table = config, nn.Embedding(config.vocab_size, config.vocab_size)

        def forward(self, ids):
            return self.table(ids)

    model = Bigram(Sizes())
    model.loss(IDS, IDS).backward()
    with pytest.raises(ValueError, match="@register_model"):
        model.save_pretrained(tmp_path)
    register_model("bigram")(Bigram)
    model.save_pretrained(tmp_path)
    assert load_model(tmp_path).generate([1], 9, seed=0) == model.generate([1], 9, seed=0)
    del registry.families["bigram"]
    with pytest.raises(ValueError, match=r"'bigram'.*import"):
        load_model(tmp_path)


def test_a_model_that_its_config_no_longer_describes_is_not_saved(folder):
    model = tiny()
    model.blocks[1].feed_forward.activation = nn.ReLU()
    with pytest.raises(ValueError, match=r"blocks\.1\.feed_forward\.activation"):
        model.save_pretrained(folder)


def test_a_failed_save_leaves_the_earlier_model(folder, monkeypatch):
    def full_disk(arrays, path):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(folders, "write_weights", full_disk)
    with pytest.raises(OSError, match="space"):
        tiny("llama").save_pretrained(folder)
    np.testing.assert_array_equal(load_model(folder)(IDS).numpy(), tiny()(IDS).numpy())


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sharded_half_precision_weights_load(folder, dtype):
    arrays = {name: array.astype(dtype) for name, array in load_file(folder / "model.safetensors").items()}
    shards = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(arrays)}
    for shard in set(shards.values()):
        save_file({name: arrays[name] for name in arrays if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for loaded, original in zip(load_model(folder).parameters(), tiny().parameters(), strict=True):
        np.testing.assert_array_equal(loaded.numpy(), original.numpy().astype(dtype).astype(np.float32), strict=True)
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="part-1"):
        load_model(folder)


def test_biases_that_were_trained_elsewhere_are_kept(tmp_path):
    tiny("gpt2-no-bias").save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda arrays: arrays | {"transformer.ln_f.bias": np.ones(16, np.float32)})
    assert load_model(tmp_path).norm.bias.all()


WTE = "transformer.wte.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:-9]),
            "model.safetensors is damaged",
        ),
        (lambda f: (f / "model.safetensors").write_bytes(b""), "model.safetensors is damaged"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pytorch_model.bin, a pickle"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text("[1"), "config.json is not"),
        (lambda f: (f / "tokenizer.json").write_text("{}"), "tokenizer.json is not"),
        (lambda f: edit_weights(f, lambda a: {k: v for k, v in a.items() if k != WTE}), f"{WTE} is missing"),
        (lambda f: edit_weights(f, lambda a: a | {WTE: a[WTE][1:]}), rf"{WTE} has shape \(49, 16\)"),
        (lambda f: edit_weights(f, lambda a: a | {WTE: a[WTE].astype(np.int8)}), f"{WTE} has dtype int8"),
        (lambda f: edit_config(f, n_layer=1), "h.1.*unexpected"),
        (lambda f: edit_config(f, model_type="bert"), "'bert'"),
        (lambda f: edit_config(f, activation_function="mish"), "'mish'"),
        (lambda f: edit_config(f, scale_attn_by_inverse_layer_idx=True), "scale_attn_by_inverse_layer_idx"),
        (lambda f: edit_config(f, n_head="four"), "num_heads.*four"),
        (lambda f: edit_config(f, n_layer=10**9), "far more"),
        (lambda f: edit_config(f, n_embd=10**12), "far more"),
        (lambda f: edit_config(f, model_type="tinygrad_gpt_gpt2", tinygrad_gpt_format=2), "upgrade"),
        (lambda f: edit_config(f, model_type="llama", rope_scaling={"rope_type": "llama3"}), "rope_type"),
        (lambda f: edit_config(f, is_causal=False), "is_causal"),
        (lambda f: edit_config(f, sliding_window=4, quantization_config={}), "sliding_window, quantization_config"),
        (lambda f: edit_config(f, pruned_heads={"0": [1]}), "pruned_heads"),
        (lambda f: edit_weights(f, lambda a: a | {"lm_head.weight": -a[WTE]}), "lm_head.weight differs"),
        (lambda f: (f / "config.json").write_text("[" * 2000 + "]" * 2000), "more than 100 levels"),
    ],
)
def test_bad_folders_are_refused_by_name(folder, damage, message):
    damage(folder)
    with pytest.raises((ValueError, OSError), match=message):
        load_model(folder)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("keeps_embedding", [False, True])
def test_a_tied_file_may_hold_the_head_beside_the_embedding_or_in_its_place(tmp_path, kind, keeps_embedding):
    tiny(kind).save_pretrained(tmp_path)
    name = WTE if kind == "gpt2" else "model.embed_tokens.weight"
    edit_weights(tmp_path, lambda a: {"lm_head.weight": a[name].copy() if keeps_embedding else a.pop(name), **a})
    loaded = load_model(tmp_path)
    assert loaded.head.weight is loaded.token_embedding.weight
    np.testing.assert_array_equal(loaded(IDS).numpy(), tiny(kind)(IDS).numpy())


def test_a_head_that_differs_is_used_though_the_config_ties_it(tmp_path):
    tiny("llama-untied").save_pretrained(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    np.testing.assert_array_equal(load_model(tmp_path)(IDS).numpy(), tiny("llama-untied")(IDS).numpy())


def test_keys_that_outrank_others_do_so_as_in_transformers(folder):
    edit_config(folder, num_attention_heads=2)
    assert load_model(folder).config.num_heads == 2
    tiny("llama").save_pretrained(folder)
    edit_config(folder, rope_theta=7, rope_parameters={"rope_theta": 8})
    assert load_model(folder).config.rope_base == 8
    edit_config(folder, rope_scaling={"rope_type": "default"})
    assert load_model(folder).config.rope_base == 7


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_an_unknown_rope_setting_is_refused(kind, key, tmp_path):
    tiny(kind).save_pretrained(tmp_path)
    edit_config(tmp_path, **{key: {"rope_theta": 8, "rms_norm_eps": 0.5}})
    with pytest.raises(ValueError, match="rope settings hold rms_norm_eps"):
        load_model(tmp_path)


def test_gpt2s_three_rates_of_dropout_are_used_and_kept(folder):
    rates = {"resid_pdrop": 0.1, "attn_pdrop": 0.2, "embd_pdrop": 0.0}
    edit_config(folder, **rates)
    model, quiet = load_model(folder), load_model(folder, dropout=0.0)
    assert (model.blocks[1].dropout.p, model.blocks[1].attention.dropout, model.dropout.p) == (0.1, 0.2, 0.0)
    assert (quiet.blocks[1].dropout.p, quiet.blocks[1].attention.dropout) == (0, 0)
    model.save_pretrained(folder)
    assert json.loads((folder / "config.json").read_text()).items() >= rates.items()


def test_the_wrong_family_and_a_missing_folder(folder):
    with pytest.raises(ValueError, match="holds a GPT2, not a Llama"):
        Llama.from_pretrained(folder)
    with pytest.raises(FileNotFoundError, match="absent"):
        load_model(folder / "absent")


@pytest.mark.parametrize(
    ("kind", "layer", "option", "value"),
    [
        ("gpt2", "blocks.0.feed_forward.activation", "approximate", "none"),
        ("gpt2", "blocks.1.attention", "num_heads", 2),
        ("gpt2", "blocks.0", "is_causal", False),
        ("gpt2", "norm", "eps", 0.5),
    ],
)
def test_an_option_that_the_config_lacks_is_not_dropped_on_saving(tmp_path, kind, layer, option, value):
    model = tiny(kind)
    setattr(dict(model.named_modules())[layer], option, value)
    with pytest.raises(ValueError, match=f"{layer}.{option} is not what"):
        model.save_pretrained(tmp_path)


def test_the_weights_are_as_readable_as_the_config(folder):
    assert (folder / "model.safetensors").stat().st_mode == (folder / "config.json").stat().st_mode


def test_dropout_and_a_note_on_a_layer_do_not_stop_saving(tmp_path):
    model = tiny()
    model.dropout.p, model.norm.note = 0.3, "mine"
    model.save_pretrained(tmp_path)
    assert_close(load_model(tmp_path)(IDS).numpy(), model(IDS).numpy(), 1e-6)


def test_a_save_during_a_load_does_not_mix_two_models(folder):
    weights, name = StoredWeights(folder), WTE
    expected = weights.read(name)
    tiny(num_layers=1, vocab_size=20).save_pretrained(folder)
    np.testing.assert_array_equal(weights.read(name), expected)
