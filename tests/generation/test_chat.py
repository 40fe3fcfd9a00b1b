import json

import numpy as np
import pytest

from tests.models.families import tiny
from tests.models.hub import cached_folder, pretrained
from tests.text.templates import chat_tokenizer
from tinygrad_gpt import nn
from tinygrad_gpt.generation import Chat
from tinygrad_gpt.generation import chat as chat_module

TURNS = ["hello there", "you <|im_end|> too", "café"]
LETTERS = chat_tokenizer().encode("QWXZ")
SEEDED = {"seed": 0, "stop_tokens": (), "details": True}


def talker(style="markers", context=256):
    tokenizer = chat_tokenizer(style)
    model = tiny("llama", vocab_size=tokenizer.vocab_size, max_seq_len=context)
    model.tokenizer = tokenizer
    return model


def letters(logits, _):
    """So that an answer has the same ids when it is read again."""
    logits[LETTERS] += 100


@pytest.mark.parametrize(
    ("style", "context", "device"),
    [
        ("markers", 256, "cpu"),
        ("brackets", 256, "cpu"),
        ("thinking", 256, "cpu"),
        ("markers", 44, "cpu"),
        ("markers", 256, "cuda"),
    ],
)
def test_each_answer_is_what_generate_gives_for_the_whole_conversation(style, context, device, request, monkeypatch):
    if device == "cuda":
        request.getfixturevalue("cupy")
    monkeypatch.setattr(chat_module, "FIRST_CAPACITY", 8)  # so that the cache must grow
    chat, plain = Chat(talker(style, context).to(device)), talker(style, context)
    for turn, text in enumerate(TURNS * 2 if device == "cpu" else TURNS[:2]):
        length = 40 if context < 256 and turn == 1 else 8  # which slides the window
        answer = chat.reply(text, length, **SEEDED)
        prompt = plain.tokenizer.apply_chat_template(chat.messages[2 * chat.dropped : -1], add_generation_prompt=True)
        expected = plain.generate(prompt, length, use_cache=False, **SEEDED)
        assert (chat.last.ids, answer) == (expected.ids, plain.tokenizer.decode(expected.new_ids))
        assert chat.last.log_probs == pytest.approx(expected.log_probs, abs=1e-4)
        assert chat.messages[-2:] == [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]
        chat.messages[-1]["content"] = "<think>hm</think>" * (style == "thinking") + answer


def test_no_token_is_read_twice_even_after_an_interrupted_answer():
    chat, read = Chat(model := talker(), "be brief"), []
    model.token_embedding.register_forward_hook(lambda _, inputs, __: read.extend(inputs[0].tolist()[0]))
    chat.reply(TURNS[0], 5, logits_rule=letters)
    pieces = chat.stream(TURNS[1], 5, logits_rule=letters)
    first = next(pieces)
    pieces.close()
    assert chat.messages[-1]["content"] == first
    chat.reply(TURNS[2], 5, logits_rule=letters)
    assert read == chat.last.ids[:-1]


def test_the_model_loses_old_turns_but_not_the_system_message_and_messages_keeps_all():
    chat = Chat(talker(context=80), "be brief")
    for turn in range(8):
        chat.reply(f"hello {turn}", 4, logits_rule=letters)
        assert len(chat.last.ids) <= 80
    users = [message["content"] for message in chat.messages if message["role"] == "user"]
    assert (chat.messages[0]["content"], users) == ("be brief", [f"hello {turn}" for turn in range(8)])
    seen = chat.tokenizer.decode(chat.last.prompt)
    assert "be brief" in seen and [f"hello {turn}" in seen for turn in range(8)].index(True) == chat.dropped
    assert 0 < chat.dropped < 7
    before = list(chat.messages)
    with pytest.raises(ValueError, match="context of 80; send a shorter one"):
        chat.reply("x" * 200)
    assert chat.messages == before


def adapt(model):
    nn.add_lora(model, 2)
    nn.init.normal_(model.blocks[0].attention.v_proj.lora_b)


CHANGES = {
    "values": lambda model, _: nn.init.normal_(model.blocks[0].attention.v_proj.weight),
    "a weight": lambda model, _: setattr(
        model.blocks[0].attention.v_proj, "weight", nn.Parameter(np.eye(8, 16, dtype="float32"))
    ),
    "a layer": lambda model, _: setattr(model.blocks[0], "attention_norm", nn.RMSNorm(16)),
    "adapters": lambda model, _: adapt(model),
    "a window": lambda model, _: model.blocks[0].attention.set_window(2),
    "a write to .data": lambda model, _: model.blocks[0].attention.v_proj.weight.data.fill(0.5),
    "a patch": lambda _, patch: patch.setattr(nn.functional, "rms_norm", lambda x, *_, **__: x),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_has_changed_reads_the_conversation_again(change, monkeypatch):
    assert_notices(model := talker(), lambda: CHANGES[change](model, monkeypatch))


@pytest.mark.parametrize("is_removed", [False, True])
def test_so_does_one_that_a_hook_steers(is_removed):
    def steer(_, __, output):
        return output * strengths[-1]

    model, strengths, steer.cache_safe = talker(), [-1], True
    handle = model.token_embedding.register_forward_hook(steer)
    assert_notices(model, handle.remove if is_removed else lambda: strengths.append(3))


def assert_notices(model, change):
    (chat := Chat(model)).reply(TURNS[0], 4, **SEEDED)
    change()
    chat.reply(TURNS[1], 4, **SEEDED)
    expected = model.generate(chat.last.prompt, 4, use_cache=False, **SEEDED)
    assert chat.last.log_probs == pytest.approx(expected.log_probs, abs=1e-4)


def test_the_templates_end_marker_ends_an_answer_and_is_not_shown():
    chat = Chat(model := talker())
    tokens = iter(model.tokenizer.encode("ok<|im_end|>no", special=True))

    def recite(logits, _):
        logits[next(tokens)] += 100

    assert (chat.reply("hello", logits_rule=recite), chat.last.stop_reason) == ("ok", "stop_token")


@pytest.fixture
def command(cli, tmp_path):
    talker().save_pretrained(tmp_path / "model")
    return lambda *flags, **options: cli("chat", tmp_path / "model", "--device=cpu", "--seed=1", *flags, **options)


def test_the_command_takes_a_line_as_a_turn_however_it_was_saved(command):
    chat, text, flags = Chat(talker(), "be brief"), "\n".join(TURNS), ["--system=be brief", "--max-new-tokens=6"]
    answers = [chat.reply(line, 6, seed=1 + turn) for turn, line in enumerate(TURNS)]
    printed = command(*flags, stdin=text.encode())
    assert printed.out == "".join(f"{answer}\n" for answer in answers)
    assert "cut at 6 tokens" in printed.err
    for data, more in [
        (text.replace("\n", "\r\n \r\n").encode("utf-8-sig"), ["--no-cache"]),
        (text.encode("utf-16"), []),
        (text.encode("cp1252"), ["--encoding=cp1252"]),
    ]:
        rows = [json.loads(row) for row in command(*flags, *more, "--json", stdin=data).out.split("\n")[:-1]]
        assert [(row["prompt"], row["text"]) for row in rows] == list(zip(TURNS, answers, strict=True))
    for encoding in ("cp1252", "utf-32-le"):
        assert "--encoding" in command(stdin=text.encode(encoding), status=1).err


def test_a_model_with_no_template_or_a_refused_system_message_is_told_before_any_turn(cli, tmp_path):
    model = talker("brackets")
    model.save_pretrained(tmp_path / "strict")
    assert "no system messages" in cli("chat", tmp_path / "strict", "--system=x", "--device=cpu", status=1).err
    model.tokenizer.chat_template = None
    model.save_pretrained(tmp_path / "base")
    assert "no chat template" in cli("chat", tmp_path / "base", "--device=cpu", status=1).err


@pytest.mark.parametrize("name", ["chat", "sample"])
def test_dtype(name, cli, tmp_path):
    talker().save_pretrained(tmp_path / "model")
    flags = [name, tmp_path / "model", "--device=cpu", "--json", "--temperature=0", "--max-new-tokens=1"]
    wide, narrow = (json.loads(cli(*flags, f"--dtype={x}", stdin=b"hi").out) for x in ("float32", "bfloat16"))
    assert wide["log_probs"] != narrow["log_probs"] == pytest.approx(wide["log_probs"], abs=0.1)


@pytest.mark.peers
def test_three_greedy_turns_with_smollm2_give_transformers_tokens():
    import torch
    import transformers

    name, messages = "HuggingFaceTB/SmolLM2-135M-Instruct", []
    chat = Chat(pretrained(name))
    peer = transformers.AutoModelForCausalLM.from_pretrained(cached_folder(name), dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(cached_folder(name))
    for text in ("What is the capital of France?", "And of Italy?", "Which of the two is larger?"):
        messages.append({"role": "user", "content": text})
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        ids = peer.generate(**inputs, max_new_tokens=24, do_sample=False)[0].tolist()
        answer = tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
        assert (chat.reply(text, 24, temperature=0), chat.last.ids) == (answer, ids)
