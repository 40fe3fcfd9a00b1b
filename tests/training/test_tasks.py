"""`eval --task`, against the protocol written out for one example at a time."""

import json
import math

import numpy as np
import pytest

from tests.models.families import KINDS, byte_model, tiny
from tests.text.sentencepiece import START, sentencepiece
from tinygrad_gpt import randn, reference
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.text import Tokenizer
from tinygrad_gpt.training import likelihood
from tinygrad_gpt.training.tasks import Question, _requests, evaluate_task

WORDS = ["a", "bb", "é", "dd d", "the longest of them"]


def saved(folder, *records):
    (path := folder / "task.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def score(model, context, ending):
    ids, count = list((context + ending).encode())[-model.config.max_seq_len - 1 :], len(ending.encode())
    return F.log_softmax(model(ids[:-1]), -1).numpy()[0, -count:][range(count), ids[-count:]].sum()


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(likelihood, "TOKENS_A_BATCH", 70)
    monkeypatch.setattr(likelihood, "LOGIT_ROWS", 5)


@pytest.mark.parametrize("hooked", [False, True])
def test_choices(hooked, tmp_path):
    model, queries = byte_model("llama", max_seq_len=24), ["x" * length + "?" for length in range(12)]
    if hooked:
        model.register_forward_hook(lambda module, inputs, logits: -logits)
    scores = np.array([[score(model, query, f" {word}") for word in WORDS] for query in queries])
    best, best_norm = scores.argmax(1), (scores / [*map(len, WORDS)]).argmax(1)
    assert (best != best_norm).any()
    for gold in (best, best_norm):
        records = ({"query": q, "choices": WORDS, "gold": int(g)} for q, g in zip(queries, gold, strict=True))
        result = evaluate_task(model, saved(tmp_path, *records), "choices")
        assert (result.accuracy, result.accuracy_norm) == ((best == gold).mean(), (best_norm == gold).mean())
        assert (result.examples, result.cut) == (12, 7)


@pytest.mark.parametrize("kind", [*KINDS, "windowed", "biased"])
def test_a_question_is_read_once_and_each_choice_scores_as_it_does_alone(kind, monkeypatch):
    model, read = byte_model(kind if kind in KINDS else "llama"), []
    for block in () if kind in KINDS else model.blocks:
        block.attention.window, block.attention.distance_bias = (30, None) if kind == "windowed" else (None, randn(64))
    queries, before_head = ["x" * length + "?" for length in (0, 5, 20)], likelihood._before_head
    monkeypatch.setattr(likelihood, "_before_head", lambda model, rows: read.extend(rows) or before_head(model, rows))
    requests = [
        each for query in queries for each in _requests(Question(query, WORDS, 0, ""), model.tokenizer, 64, False)
    ]
    found, _ = likelihood.log_likelihoods(model, requests)
    assert found == pytest.approx([score(model, query, f" {word}") for query in queries for word in WORDS], rel=1e-4)
    if kind in KINDS and not any(block.attention.window for block in model.blocks):
        assert sum(len(row.tokens) for row in read) == len("".join([*queries, *WORDS * 3]).encode())


def test_lambada_needs_every_token_of_the_last_word(tmp_path, cli):
    tokenizer = sentencepiece()
    model = tiny(vocab_size=tokenizer.vocab_size, max_seq_len=16)
    no, model.tokenizer = tokenizer.encode("no")[0], tokenizer
    model.norm.weight.assign(np.zeros(16))  # it always says " no"
    model.token_embedding.weight.data[no] = model.norm.bias.numpy() * 9
    model.save_pretrained(tmp_path)
    texts = ["ok no", "the end no\n", "ok not", "no ok", "ok ok"]
    path = saved(tmp_path, *({"text": text} for text in texts))
    chances = F.log_softmax(model([0]), -1).numpy()[0, 0]
    total = sum(chances[tokenizer.encode(text.split()[-1])].sum() for text in texts)
    assert json.loads(cli("eval", tmp_path, path, "--task", "lambada", "--json").out) == {
        **{"format": 1, "task": "lambada", "examples": 5, "cut": 0, "accuracy": 0.4},
        "perplexity": pytest.approx(math.exp(-total / 5), rel=1e-4),
    }
    with reference():  # bfloat16's kernels take long to compile, and have their own tests
        assert "accuracy       40.00%" in cli("eval", tmp_path, path, "--task", "lambada", "--dtype", "bfloat16").out


@pytest.mark.peers
def test_the_benchmark_scores_lambada_in_transformers_as_we_do(tmp_path):
    transformers, model = pytest.importorskip("transformers"), byte_model()
    from bench.suites.lambada import in_transformers

    model.save_pretrained(tmp_path)
    path = saved(tmp_path, *({"text": f"{'so ' * count}{word}"} for count in (1, 9) for word in WORDS[:4]))
    theirs = (
        kind.from_pretrained(tmp_path) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    ours = evaluate_task(model, path, "lambada")
    assert in_transformers(*theirs, path) == pytest.approx((ours.accuracy, ours.perplexity), rel=1e-4)


@pytest.mark.parametrize("query", ["a b", "b"])
def test_a_token_that_spans_the_query_and_a_choice_loses_no_text(query):
    model = {
        "type": "BPE",
        "vocab": {x: i for i, x in enumerate([*"\nabc ", "b ", "b c"])},
        "merges": [["b", " "], ["b ", "c"]],
    }
    tokenizer = Tokenizer(
        json.dumps({"version": "1.0", "added_tokens": [], "decoder": {"type": "Fuse"}, "model": model})
    )
    requests = _requests(Question(query, ["c", "ca", "a"], 0, ""), tokenizer, 9, False)
    assert [tokenizer.decode(ids[-scored:]) for ids, scored in requests] == ["b c", "b ca", "b a"]
    assert {tokenizer.decode(ids[:-scored]) for ids, scored in requests} == {query[:-1] or "\n"}


def test_a_space_after_the_query_is_scored_and_the_start_token_comes_first():
    (request,) = _requests(Question("ok ", ["no"], 0, ""), tokenizer := sentencepiece(), 9, False)
    assert request == ([START, *tokenizer.encode("ok  no")], 2)


@pytest.mark.parametrize("gold", [1, 1.0, "1", "bb"])
def test_gold_is_an_index_or_the_choice(gold, tmp_path):
    model = byte_model()
    for index in (1, 0):
        choices = ["bb", "cc"][:: 1 if index == 0 else -1]
        record = {"Query": "q", "choices": choices, "gold": gold if gold == "bb" or index else 0}
        right = score(model, "q", " bb") > score(model, "q", " cc")
        assert evaluate_task(model, saved(tmp_path, record), "choices").accuracy == right


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        *(({"gold": gold}, "from 0 to 1") for gold in (2, -1, True, None, [0], "c")),
        ({"gold": "1", "choices": ["1", "2"]}, "as a number"),
        ({"choices": "ab"}, "a list of texts"),
        ({"choices": ["a", ""]}, "none empty"),
        ({"choices": ["a", 3]}, "must be a string"),
        ({"choices": ["a", "b" * 64]}, "65 tokens"),
        ({"passage": "Read this first."}, "'passage'"),
        ({"query": None}, "must be a string"),
    ],
)
def test_a_bad_record_is_named_by_its_line(changes, cause, tmp_path):
    good = {"query": "q", "choices": ["a", "b"], "gold": 0}
    with pytest.raises(ValueError, match=f"line 2.*{cause}"):
        evaluate_task(byte_model(), saved(tmp_path, good, good | changes), "choices")


def test_the_wrong_task_and_an_empty_file_are_refused(tmp_path):
    with pytest.raises(ValueError, match="needs one field 'query', and has \\['text'\\]"):
        evaluate_task(byte_model(), saved(tmp_path, {"text": "a b"}), "choices")
    with pytest.raises(ValueError, match="line 1, has no last word after a plain space"):
        evaluate_task(byte_model(), saved(tmp_path, {"text": "a\xa0b"}), "lambada")
    with pytest.raises(ValueError, match="no records"):
        evaluate_task(byte_model(), saved(tmp_path), "lambada")
