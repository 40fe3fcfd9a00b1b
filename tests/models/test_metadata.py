"""What a folder says besides its weights: it is used where we need it, and passed on where we do not."""

import json

import gguf
import numpy as np
import pytest

from tests.models.families import byte_model, tiny
from tests.models.test_folders import edit_config
from tests.text.sentencepiece import START, sentencepiece
from tests.training.tiny import TEXT
from tinygrad_gpt.generation import Sampler
from tinygrad_gpt.models import export_gguf, load_model
from tinygrad_gpt.text import ByteTokenizer, Tokenizer, train_bpe
from tinygrad_gpt.training import Recipe, evaluate, train

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
GENERATION = {"eos_token_id": [259, 260], "pad_token_id": 261, "temperature": 0.6}
BEGIN, PAD, WORD = 262, 261, 263


def chat_tokenizer():
    """Byte-level, with a start token first and an added word that is not special."""
    description = json.loads(train_bpe(TEXT, 260).description)
    (end,) = description["added_tokens"]
    for token, name in enumerate(["<|eot|>", "<|pad|>", "<s>", "tinygrad"], 260):
        description["added_tokens"].append(end | {"id": token, "content": name, "special": token != WORD})
    description["post_processor"] = json.loads(sentencepiece().description)["post_processor"]
    description["post_processor"]["special_tokens"]["<s>"]["ids"] = [BEGIN]
    return Tokenizer(json.dumps(description))


def read(folder, name):
    return json.loads((folder / name).read_text())


@pytest.fixture(params=["in the config", "in files of their own"])
def source(request, tmp_path):
    tiny("llama", vocab_size=264).save_pretrained(folder := tmp_path / "source", chat_tokenizer())
    edit_config(folder, pad_token_id=PAD, initializer_range=0.5, torch_dtype="bfloat16")
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    settings = {"bos_token": "<s>", "eos_token": "<|eot|>", "model_max_length": 8}
    if request.param == "in the config":
        settings |= {"chat_template": TEMPLATE, "pad_token": "<|pad|>"}
    else:
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        (folder / "special_tokens_map.json").write_text(json.dumps({"pad_token": {"content": "<|pad|>"}}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def assert_all_is_kept(folder):
    kept = {"chat_template": TEMPLATE, "pad_token": "<|pad|>", "eos_token": "<|eot|>", "model_max_length": 8}
    assert read(folder, "tokenizer_config.json").items() >= kept.items()
    assert read(folder, "generation_config.json") == GENERATION
    config = read(folder, "config.json")
    assert (config["pad_token_id"], config["initializer_range"], config["eos_token_id"]) == (PAD, 0.5, 259)
    assert "torch_dtype" not in config  # transformers would round our float32 to it


def test_it_passes_through_saving_even_in_place(source):
    load_model(source).save_pretrained(source)
    assert_all_is_kept(source)


@pytest.mark.parametrize("as_tokens", [False, True])
def test_it_passes_through_fine_tuning_and_resuming(source, tmp_path, as_tokens):
    text = tmp_path / ("train.bin" if as_tokens else "a.txt")
    text.write_bytes(np.arange(200, dtype="<u2").tobytes() if as_tokens else TEXT.encode())
    recipe = Recipe().replace(init=source, lora=2, steps=2, batch_size=2, plot=False, sample_tokens=0)
    train(None, text, recipe, out=tmp_path / "run", stop_after=1, device="cpu", quiet=True)
    train(out=tmp_path / "run", resume=True, quiet=True)
    assert_all_is_kept(tmp_path / "run")
    assert_all_is_kept(tmp_path / "run/best")


def test_it_passes_through_export(source, tmp_path):
    export_gguf(load_model(source), tmp_path / "a.gguf")
    fields = gguf.GGUFReader(tmp_path / "a.gguf").fields
    names = ["bos_token_id", "add_bos_token", "eos_token_id", "eot_token_id", "padding_token_id"]
    assert [fields[f"tokenizer.ggml.{name}"].contents() for name in names] == [BEGIN, True, 259, 260, PAD]
    assert fields["tokenizer.chat_template"].contents() == TEMPLATE
    assert fields["tokenizer.ggml.token_type"].contents()[-2:] == [gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED]


def test_nothing_of_a_model_that_is_saved_over_is_left_to_outrank_the_new_one(source):
    (source / "notes.txt").write_text("mine")
    byte_model().save_pretrained(source)
    model = load_model(source)
    assert model.eos_token_ids == [] and model.tokenizer.settings.keys().isdisjoint({"chat_template", "pad_token"})
    assert (source / "notes.txt").exists()


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("end", [0, 2])
def test_a_text_stops_at_any_of_its_end_tokens_also_when_saved_again(tmp_path, monkeypatch, cli, name, end):
    byte_model().save_pretrained(tmp_path)
    settings = read(tmp_path, name) if name == "config.json" else {}
    (tmp_path / name).write_text(json.dumps(settings | {"eos_token_id": [0, 2]}))
    load_model(tmp_path).save_pretrained(tmp_path / "again")
    assert read(tmp_path / "again", name)["eos_token_id"] == [0, 2]
    monkeypatch.setattr(Sampler, "choose", lambda *_: end)
    assert load_model(tmp_path / "again").generate([9], 5) == [9, end]
    assert cli("sample", tmp_path, "--prompt=a", "--max-new-tokens=5", "--device=cpu").out == "a\n"


def test_end_tokens_that_were_set_replace_those_of_every_file(source, tmp_path):
    model = load_model(source)
    model.eos_token_id = [PAD, 259]
    model.save_pretrained(source)
    assert (
        load_model(source).eos_token_ids == [PAD, 259]
        and read(source, "tokenizer_config.json")["eos_token"] == "<|pad|>"
    )


@pytest.mark.parametrize("content", ["{", '{"top_p": 7}', '{"temperature": "low"}'])
def test_a_damaged_generation_config_is_an_error(tmp_path, content):
    tiny().save_pretrained(tmp_path, ByteTokenizer())
    (tmp_path / "generation_config.json").write_text(content)
    with pytest.raises(ValueError, match=r"generation_config\.json"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("settings", "rules"),
    [
        ({"do_sample": True, "temperature": 0.3, "top_p": 0.8, "top_k": 0}, {"temperature": 0.3, "top_p": 0.8}),
        ({"top_k": 2, "repetition_penalty": 3.0, "min_p": None}, {"top_k": 2, "repetition_penalty": 3.0}),
        ({"do_sample": False, "temperature": 0.9}, {"temperature": 0}),
    ],
)
def test_a_models_sampling_settings_are_its_defaults(tmp_path, cli, settings, rules):
    (plain := byte_model()).tokenizer.chat_template = TEMPLATE
    plain.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    model, expected = load_model(tmp_path), plain.generate([97], 12, seed=0, **rules)
    assert model.generate([97], 12, seed=0) == [97, *model.stream([97], 12, seed=0)] == expected
    off = {"temperature": 1, "top_k": None, "top_p": None, "repetition_penalty": 1}
    assert model.generate([97], 12, seed=0, **off) == plain.generate([97], 12, seed=0) != expected
    for command in (["sample", "--prompt=a"], ["chat"]):
        printed = cli(*command, tmp_path, "--seed=0", "--max-new-tokens=12", "--json", "--device=cpu", stdin=b"a")
        assert json.loads(printed.out)["new_ids"] == expected[1:]


def test_paths_in_a_tokenizers_settings_are_not_passed_on(tmp_path):
    byte_model().save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"name_or_path": "/a/b", "vocab_file": "/a/b/c"}))
    load_model(tmp_path).save_pretrained(tmp_path)
    assert "/a/b" not in (tmp_path / "tokenizer_config.json").read_text()


def test_sample_and_eval_put_the_start_token_first(cli, tmp_path):
    tokenizer = sentencepiece()
    (model := tiny("llama", vocab_size=tokenizer.vocab_size)).save_pretrained(tmp_path, tokenizer)
    ids = [START, *tokenizer.encode("ok no")]
    printed = cli(
        "sample", tmp_path, "--prompt=ok no", "--max-new-tokens=1", "--temperature=0", "--json", "--device=cpu"
    )
    expected = load_model(tmp_path).generate(ids, 1, temperature=0, details=True)
    assert json.loads(printed.out)["log_probs"] == pytest.approx(expected.log_probs)
    (tmp_path / "a.txt").write_text("ok no")
    result = evaluate(load_model(tmp_path), tmp_path / "a.txt")
    assert (result.tokens, result.loss) == (2, pytest.approx(model.loss(ids[:-1], ids[1:]).item()))
    assert result.bits_per_byte == pytest.approx(2 * result.loss / np.log(2) / len("ok no"))
