"""From a file of conversations to a model that chats."""

import json

import gguf
import pytest

from tests.models.families import byte_model, tiny
from tests.text.templates import TEMPLATES, chat_tokenizer, conversation
from tinygrad_gpt.models import load_model

QUICK = ("--batch-size", 4, "--set", "train.plot=false", "--set", "train.sample_tokens=0", "--device", "cpu")


@pytest.fixture
def chats(tmp_path):
    (path := tmp_path / "chats.jsonl").write_text(
        (json.dumps({"messages": conversation("Hi", "Ho", "?", "No")}) + "\n") * 20
    )
    return path


def test_a_base_model_learns_to_answer_and_to_stop_and_takes_its_template_along(chats, tmp_path, cli):
    byte_model().save_pretrained(tmp_path / "base")
    command = (
        "train",
        chats,
        "--init",
        tmp_path / "base",
        "--steps",
        120,
        "--lr",
        0.02,
        "--out",
        tmp_path / "run",
        *QUICK,
    )
    assert "given a plain one" in cli(*command, "--stop-after", 2).err
    cli(*command, "--resume")
    model = load_model(tmp_path / "run")
    for messages, answer in ((conversation("Hi"), b"Ho\x04"), (conversation("Hi", "Ho", "?"), b"No\x04")):
        prompt = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        assert bytes(model.stream(prompt, 9, temperature=0)) == answer
    assert "eos_token" not in model.tokenizer.settings

    cli("export", tmp_path / "run", "--out", tmp_path / "chat.gguf")
    fields = {name: field.contents() for name, field in gguf.GGUFReader(tmp_path / "chat.gguf").fields.items()}
    assert fields["tokenizer.chat_template"] == model.tokenizer.chat_template
    assert fields["tokenizer.ggml.token_type"][fields["tokenizer.ggml.eos_token_id"]] == gguf.TokenType.UNUSED

    assert json.loads(cli("eval", tmp_path / "run", chats, "--json").out)["tokens"] == 20 * 6
    narrow = cli("eval", tmp_path / "run", chats, "--window", 30, "--json")
    assert "20 of them in several rows of 30 tokens" in narrow.err and json.loads(narrow.out)["tokens"] == 20 * 6


def test_a_model_keeps_its_template_and_learns_its_stop_token_also_from_token_files(chats, tmp_path, cli):
    tokenizer, base = chat_tokenizer(), tmp_path / "base"
    tiny("qwen3", vocab_size=tokenizer.vocab_size, max_seq_len=16).save_pretrained(base, tokenizer)
    cli("prepare", chats, "--tokenizer", base, "--out", tmp_path / "tokens")
    command = ("train", tmp_path / "tokens", "--init", base, "--steps", 1, *QUICK, "--out")
    assert "20 of them in several rows of 16 tokens" in cli(*command, tmp_path / "run").err
    model = load_model(tmp_path / "run")
    assert model.tokenizer.chat_template == TEMPLATES["markers"]
    assert model.eos_token_ids == [tokenizer.eos_token_id, tokenizer.special_tokens["<|im_end|>"]]
    chat_tokenizer("brackets").save(base)
    assert "another chat template" in cli(*command, tmp_path / "other", status=1).err
