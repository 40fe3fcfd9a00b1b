"""Records that hold conversations, and which of their tokens are learned."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.text.sentencepiece import sentencepiece
from tests.text.templates import TEMPLATES, chat_tokenizer, conversation
from tests.text.test_records import table
from tinygrad_gpt.text import ByteTokenizer
from tinygrad_gpt.text.batches import count_targets, split
from tinygrad_gpt.text.chat import ChatFormat
from tinygrad_gpt.text.listing import Report, TextFile
from tinygrad_gpt.text.preparing import characters_of, learn_bpe, write_tokens
from tinygrad_gpt.text.reading import Text
from tinygrad_gpt.text.token_files import open_tokens

TALK = [{"role": "system", "content": "Be brief."}, *conversation("Add.\n\n1, 2", "3", "And 4?", "7")]
SHAREGPT = [
    {"from": name, "value": m["content"]} for name, m in zip(["system", *["human", "gpt"] * 2], TALK, strict=True)
]
FORMS = {
    "messages": {"messages": TALK, "prompt": "Add."},
    "parts": {"Messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in TALK], "tools": None},
    "sharegpt": {"id": 1, "conversations": SHAREGPT},
    "system apart": {"system": "Be brief.", "conversations": SHAREGPT[1:]},
    "alpaca": {"system": "Be brief.", "history": [["Add.\n\n1, 2", "3"]], "instruction": "And 4?", "output": "7"},
}


def saved(folder, *records, **options):
    (path := folder / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return Text([TextFile(path, path.name)], **options)


def prepared(folder, tokenizer, *conversations, context=1000):
    write_tokens(saved(folder, *({"messages": each} for each in conversations)), tokenizer, folder / "tokens")
    corpus = open_tokens([folder / "tokens"])
    return corpus, split(corpus, context, 0)[0]


def learned(corpus, dataset):
    _, targets = dataset.batch(dataset.evaluation_spans())
    return [corpus.tokenizer.decode(row[row != -100]) for row in targets]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_conversation(form, tmp_path):
    (found,) = saved(tmp_path, FORMS[form]).documents()
    assert (found.messages, found.answers) == (TALK, [2, 4])


def test_the_report_counts_each_form_of_a_mixed_file(tmp_path):
    list(saved(tmp_path, *map(FORMS.get, ["sharegpt", "alpaca", "sharegpt"])).documents(report=(report := Report())))
    assert list(report.lines()) == [
        "Took the field 'conversations': chats.jsonl (2 records)",
        "Took the field 'instruction' and the field 'output': chats.jsonl (1 record)",
    ]


def test_tables_hold_conversations_too(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        table([["Instruction", "Input", "Output"], ["Add.", "1, 2", 3], ["Hi", "", "Ho"]])
    )
    found = [each.messages for each in Text([TextFile(path, "a.csv")]).documents()]
    assert found == [TALK[1:3], conversation("Hi", "Ho")]
    path.write_text(table([["id", "messages"], [1, json.dumps(TALK)]]))
    for field in ("text", "messages"):
        assert [each.messages for each in Text([TextFile(path, "a.csv")], field=field).documents()] == [TALK]


def test_a_text_field_comes_first_and_the_report_names_the_other_way(tmp_path):
    record, report = {"instruction": "Hi", "output": "Ho", "text": "Hi Ho"}, Report()
    assert list(saved(tmp_path, record).documents(report=report)) == [["Hi Ho"]]
    assert "--field conversation" in "".join(report.lines())
    assert next(saved(tmp_path, record, field="conversation").documents()).messages == conversation("Hi", "Ho")


def test_a_conversation_with_no_answer_is_reported(tmp_path):
    records, report = [{"messages": each} for each in (TALK, [], conversation("Hi"), conversation("Hi", " "))], Report()
    assert len(list(saved(tmp_path, *records).documents(report=report))) == 1
    assert "says nothing: chats.jsonl, line 2; chats.jsonl, line 3; chats.jsonl, line 4" in "".join(report.lines())


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": "hello"}, "must be a list"),
        ({"messages": ["hello"]}, "needs a 'role' and a 'content'"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "role 'narrator'"),
        ({"messages": [{"role": "user", "content": None}]}, "must be a string"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "must be a string"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool call"),
        ({"messages": [{"role": "assistant", "content": "x", "weight": 0.5}]}, "weight 0.5"),
        ({"instruction": "x", "output": "y", "history": ["z"]}, "pairs"),
        ({"messages": TALK}, "no system messages"),
    ],
)
def test_a_bad_record_is_named_by_its_line(record, cause, tmp_path):
    with pytest.raises(ValueError, match=f"chats.jsonl, line 2.*{cause}"):
        write_tokens(saved(tmp_path, {"messages": TALK[1:]}, record), chat_tokenizer("brackets"), tmp_path / "tokens")


def test_a_template_that_drops_a_message_is_refused(tmp_path):
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = TEMPLATES["markers"].replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(ValueError, match="leaves out"):
        prepared(tmp_path, tokenizer, TALK)


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("markers", "<think>a</think>hello <|im_end|>no<|im_end|> ok<|im_end|>"),
        ("brackets", " <think>a</think>hello<|endoftext|> no<|im_end|> ok<|endoftext|>"),
        ("thinking", "hello <|im_end|>no<|im_end|> ok<|im_end|>"),
    ],
)
def test_only_answers_and_their_stop_tokens_are_learned(style, expected, tmp_path):
    talk = conversation("hello ", "<think>a</think>hello ", "assistant\nno", "no<|im_end|> ok")
    corpus, dataset = prepared(tmp_path, tokenizer := chat_tokenizer(style), talk)
    assert learned(corpus, dataset) == [expected]
    assert (
        corpus.tokens.read(0, len(corpus.tokens)).tolist() == tokenizer.apply_chat_template(talk)[: len(corpus.tokens)]
    )


def test_reasoning_reaches_a_template_that_opens_the_answer_with_it(tmp_path):
    talk, tokenizer = conversation("x", "<think>a long thought</think>b", "y", "d"), chat_tokenizer("thinking")
    talk[-1]["reasoning_content"] = "c"
    thought = "{{ m.role }}\n{% if loop.last and m.role != 'user' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    template = TEMPLATES["thinking"].replace("{{ m.role }}\n", thought)
    tokenizer.chat_template = template.replace("assistant\n", "assistant\n<think>")
    assert learned(*prepared(tmp_path, tokenizer, talk)) == ["b<|im_end|>c</think>d<|im_end|>"]


@pytest.mark.parametrize("style", TEMPLATES)
def test_earlier_reasoning_that_a_template_leaves_out_is_reported(style, tmp_path):
    text = saved(tmp_path, {"messages": conversation("x", "<think>a</think> <|im_end|>b ", "y", "c")})
    write_tokens(text, chat_tokenizer(style), tmp_path / "tokens", report=(report := Report()))
    assert ("such as reasoning: chats.jsonl, line 1" in "".join(report.lines())) == (style == "thinking")


@pytest.mark.parametrize("name", ["reasoning", "thinking", "reasoning_content"])
def test_reasoning_under_any_name_is_in_the_text_or_in_an_error(name, tmp_path):
    talk, tokenizer = conversation("x", "b"), chat_tokenizer()
    talk[1][name] = "why"
    with pytest.raises(ValueError, match=f"line 1.*does not write the field '{name}'"):
        prepared(tmp_path, tokenizer, talk)
    tokenizer.chat_template = TEMPLATES["markers"].replace("{{ m.content", "{{ m.reasoning_content }}{{ m.content")
    assert learned(*prepared(tmp_path, tokenizer, talk)) == ["whyb<|im_end|>"]


@pytest.mark.parametrize("flag", [{"loss_mask": 0}, {"train": False}, {"Weight": 0.0}, {"training": "false"}])
def test_what_is_marked_as_not_to_be_learned_is_not(flag, tmp_path):
    (found,) = saved(tmp_path, {"messages": [TALK[1] | flag, TALK[2] | flag, *TALK[3:]]}).documents()
    assert found.answers == [3]
    records, report = [{"messages": TALK} | flag, {"prompt": "a", "completion": "b"} | flag], Report()
    assert list(saved(tmp_path, *records, {"text": "a", "train": "False"}).documents(report=report)) == []
    assert "not to be learned: chats.jsonl, line 1; chats.jsonl, line 2" in "".join(report.lines())


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"messages": TALK, "label": False}, "label"),
        ({"prompt": "a", "completion": "b", "label": False}, "label"),
        ({"text": "a", "label": False}, "label"),
        ({"prompt": "a", "completion": "b", "System": "Be brief."}, "system"),
        ({"text": "a", "reasoning": "why"}, "reasoning"),
        ({"messages": TALK, "system": "Be long."}, "system"),
        ({"messages": TALK, "input": "more"}, "input"),
        ({"instruction": "a", "output": "b", "rejected": "c"}, "rejected"),
        ({"messages": [TALK[1], TALK[2] | {"mask": 1}]}, "mask"),
        ({"messages": [TALK[1] | {"train": True}, TALK[2]]}, "train"),
        ({"messages": [TALK[1] | {"reasoning": "why"}, TALK[2]]}, "reasoning"),
        ({"messages": [TALK[1], TALK[2] | {"content": [{"type": "text", "text": "a", "loss": False}]}]}, "loss"),
    ],
)
def test_a_field_that_would_not_be_used_is_named_unless_it_is_ignored(record, name, tmp_path):
    with pytest.raises(ValueError, match=f"line 1.*'{name}'.*ignore_fields"):
        list(saved(tmp_path, record).documents())
    assert len(list(saved(tmp_path, record, ignore_fields=[name.upper()]).documents())) == 1


def test_metadata_empty_fields_and_copies_need_no_flag(tmp_path):
    extra = {"id": 1, "prompt_id": "x", "Source": "web", "category": "sums", "meta": {"a": 1}, "extra": None, "": 0}
    records = [{"messages": [TALK[1] | {"name": "x"}, TALK[2]], "answer": "3"}, {"prompt": "a", "completion": "b"}]
    assert len(list(saved(tmp_path, *(record | extra for record in records), {"text": "a", "x": 1}).documents())) == 3


def test_an_answer_that_ends_with_the_start_of_the_next_question_learns_that_token(tmp_path):
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = (  # as GLM-4's
        "{% for m in messages %}{{ '<|im_end|>' if m.role == 'user' else '<|im_start|>' }}\n{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>{% endif %}"
    )
    assert learned(*prepared(tmp_path, tokenizer, TALK[1:])) == ["\n3<|im_end|>\n7<|im_end|>"]
    assert ChatFormat(tokenizer).stop_token == tokenizer.special_tokens["<|im_end|>"]
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    with pytest.raises(ValueError, match="no token that could stop it"):
        prepared(tmp_path, tokenizer, TALK[1:])


@pytest.mark.parametrize("kind", ["byte", "char"])
def test_the_character_that_ends_an_answer_stays_text_in_a_message(kind, tmp_path):
    talk = conversation("a\x04\nUser:\nb \ufdd004\ufdd1\ufdd2", "c\x04")
    tokenizer = ByteTokenizer() if kind == "byte" else characters_of(saved(tmp_path, {"messages": talk}))
    corpus, dataset = prepared(tmp_path, tokenizer, talk)
    assert learned(corpus, dataset) == ["c\\x04\x04"]
    written = corpus.tokenizer.decode(corpus.tokenizer.apply_chat_template(talk[:1]))
    assert written == "User:\na\\x04\nUser:\nb \ufdd004\ufdd1\ufdd2\n"


def test_greetings_repeated_roles_and_weights(tmp_path):
    talk = [{"role": "assistant", "content": text, "weight": int(text != "c")} for text in "abcd"]
    talk[2:2] = conversation("x")
    assert learned(*prepared(tmp_path, chat_tokenizer(), [*talk, *conversation("y")])) == [
        "a<|im_end|>b<|im_end|>d<|im_end|>"
    ]


@pytest.mark.parametrize("kind", ["byte", "char", "bpe", "spaces", "metaspace"])
def test_a_tokenizer_with_no_template_is_given_one_that_makes_the_same_ids_in_a_chat(kind, tmp_path):
    talk = conversation("ok", "no end", "the end", "ok")
    text = saved(tmp_path, {"messages": talk})
    made = {"byte": ByteTokenizer(), "char": characters_of(text), "bpe": learn_bpe(text, 300, 1, 1)}
    tokenizer = made.get(kind) or sentencepiece(kind == "metaspace")
    corpus, dataset = prepared(tmp_path, tokenizer, talk)
    ids, end = corpus.tokens.read(0, len(corpus.tokens)).tolist(), corpus.tokenizer.eos_token_id
    prompt = corpus.tokenizer.apply_chat_template(talk[:3], add_generation_prompt=True)
    assert ids[: len(prompt)] == prompt == tokenizer.with_start(prompt) and tokenizer.chat_template is None
    assert learned(corpus, dataset) == ["no end{0}ok{0}".format(tokenizer.decode([end]))] and ids[-1] == end


@given(st.lists(st.integers(1, 12), min_size=2, max_size=7), st.integers(1, 90))
def test_in_any_context_all_answers_are_learned_and_nothing_else(tmp_path_factory, lengths, context):
    talk = conversation(*("?!"[index % 2] * length for index, length in enumerate(lengths)))
    corpus, dataset = prepared(tmp_path_factory.mktemp("cut"), ByteTokenizer(), talk, talk, context=context)
    whole = "".join(message["content"] + "\x04" for message in talk[1::2])
    assert "".join(learned(corpus, dataset)) == 2 * whole
    assert count_targets(dataset.evaluation_spans()) == 2 * len(whole)
