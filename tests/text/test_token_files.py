import json
import pickle
import random
import tracemalloc

import numpy as np
import pytest

from tests.text.sentencepiece import END, START, sentencepiece
from tinygrad_gpt.text import ByteTokenizer, Tokenizer, pieces, train_bpe
from tinygrad_gpt.text.listing import Report, text_files
from tinygrad_gpt.text.preparing import write_tokens
from tinygrad_gpt.text.reading import Text
from tinygrad_gpt.text.token_files import Tokens, holds_tokens, open_tokens

PARTS = ["the", " cat", "'s", " ", "   ", "\n", "\n\n", " \n ", "你好", "。", "123", "aaaa", "<|endoftext|>", "!!"]


def noise(parts, count):
    return "".join(random.Random(0).choices(parts, k=count))


def variant(tokenizer, **changes):
    description = json.loads(tokenizer.description)
    return Tokenizer(json.dumps({**description, "pre_tokenizer": {**description["pre_tokenizer"], **changes}}))


BPE = train_bpe(noise(PARTS, 2000), 400)


def prepared(folder, tokenizer, *contents, **options):
    paths = [folder / f"{index}.txt" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content.encode())
    with text_files(paths) as files:
        write_tokens(Text(files, **options), tokenizer, folder / "tokens")
    return open_tokens([folder / "tokens"])


def ids(tokens):
    return tokens.read(0, len(tokens)).tolist()


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    "parts",
    [PARTS, ["你好", "。"], ["a"], ["the", "aaaa", "cat"], [" "]],
    ids=["words", "no spaces", "one letter", "one word", "spaces"],
)
@pytest.mark.parametrize("changes", [{}, {"add_prefix_space": True}], ids=["plain", "prefix space"])
def test_streamed_ids_equal_those_of_the_whole_text(tmp_path, monkeypatch, changes, parts, special):
    monkeypatch.setattr("tinygrad_gpt.text.decoding.BLOCK_BYTES", 701)
    monkeypatch.setattr(pieces, "PIECE_LENGTH", 1500)
    tokenizer, text = variant(BPE, **changes), noise(parts, 12_000) + "."
    assert ids(prepared(tmp_path, tokenizer, text, special=special).tokens) == tokenizer.encode(text, special=special)


def test_memory_does_not_grow_with_the_text(tmp_path):
    peaks = []
    for megabytes in (2, 16):
        (tmp_path / "a.txt").write_text("word " * 200_000 * megabytes)
        tracemalloc.start()
        with text_files([tmp_path / "a.txt"]) as files:
            write_tokens(Text(files), ByteTokenizer(), tmp_path / "tokens")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("tokenizer", [train_bpe(noise("ACGT ", 5000), 300), sentencepiece()], ids=["bpe", "pieces"])
@pytest.mark.parametrize("form", ["%s", '{"text": "%s"}', '{"prompt": "", "completion": "%s"}'])
def test_one_long_line_reaches_the_tokenizer_in_pieces(tmp_path, monkeypatch, tokenizer, form):
    line, lengths, encode_batch = noise("ACGT", 200_000), [], tokenizer.encode_batch
    monkeypatch.setattr(
        tokenizer, "encode_batch", lambda texts, **k: lengths.extend(map(len, texts)) or encode_batch(texts, **k)
    )
    assert line in tokenizer.decode(ids(prepared(tmp_path, tokenizer, form % line).tokens)) and max(lengths) < 100_000


@pytest.mark.parametrize("metaspace", [False, True])
def test_each_text_begins_with_the_start_token(tmp_path, metaspace):
    tokenizer = sentencepiece(metaspace)
    first, second = tokenizer.encode("ok"), tokenizer.encode("no")
    assert ids(prepared(tmp_path, tokenizer, "ok", "no").tokens) == [START, *first, END, START, *second]


@pytest.mark.parametrize("metaspace", [False, True])
@pytest.mark.parametrize(
    ("prompt", "completion"),
    [("ok:", " no"), ("ok:", "no"), ("ok: ", "no"), ("ok n", "o"), ("ok:\n", "no"), ("", "no")],
)
def test_a_completion_goes_on_from_its_prompt_with_no_space_added(tmp_path, metaspace, prompt, completion):
    tokenizer = sentencepiece(metaspace)
    corpus = prepared(tmp_path, tokenizer, json.dumps({"prompt": prompt, "completion": completion}))
    ((start, middle, end),) = corpus.examples.tolist()
    assert ids(corpus.tokens)[start:middle] == [START, *tokenizer.encode(prompt)]
    assert tokenizer.decode(ids(corpus.tokens)[1:end]) == f"{prompt}{completion}</s>"


def test_documents_are_parted_by_the_end_of_text_token_or_else_a_line_end(tmp_path):
    assert ids(prepared(tmp_path, BPE, "the", " cat").tokens) == BPE.encode("the<|endoftext|> cat", special=True)
    assert bytes(ids(prepared(tmp_path, ByteTokenizer(), "a", "b\n", "c").tokens)) == b"a\nb\nc"


def test_examples_record_where_each_completion_lies(tmp_path):
    lines = '{"prompt": "ab", "completion": "cde"}\n{"prompt": "", "completion": "f"}\n'
    corpus = prepared(tmp_path, ByteTokenizer(), lines)
    assert bytes(ids(corpus.tokens)) == b"abcde\nf"
    assert corpus.examples.tolist() == [[0, 2, 5], [5, 6, 7]]
    with pytest.raises(ValueError, match="mixes"):
        prepared(tmp_path, ByteTokenizer(), lines, "plain")


def test_blank_text_and_damaged_folders_are_refused(tmp_path):
    with pytest.raises(ValueError, match="blank"):
        prepared(tmp_path, BPE, " \n\n")
    prepared(tmp_path, ByteTokenizer(), "abcdef")
    (tmp_path / "tokens/tokens.bin").write_bytes(b"abc")
    with pytest.raises(ValueError, match=r"tokens\.bin has 3 bytes"):
        open_tokens([tmp_path / "tokens"])
    (tmp_path / "tokens/tokens.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        open_tokens([tmp_path / "tokens"])


def test_nanogpt_files_open_with_their_characters_and_no_unpickling(tmp_path, monkeypatch):
    np.array([0, 1, 2, 1], np.uint16).tofile(tmp_path / "train.bin")
    np.array([2, 0], np.uint16).tofile(tmp_path / "val.bin")
    (tmp_path / "input.txt").write_text("nanoGPT leaves the text beside them")
    meta = {"vocab_size": 3, "itos": dict(enumerate("\naé")), "stoi": {c: i for i, c in enumerate("\naé")}}
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps(meta))
    monkeypatch.setattr(pickle, "loads", None)
    monkeypatch.setattr(pickle, "load", None)
    assert holds_tokens(tmp_path)
    for sources in ([tmp_path], [tmp_path / "train.bin", tmp_path / "val.bin"]):
        corpus = open_tokens(sources)
        assert (corpus.tokenizer.decode(ids(corpus.tokens)), ids(corpus.held_out)) == ("\naéa", [2, 0])


@pytest.mark.parametrize(
    ("dtype", "vocab_size"), [("<u2", 4), ("<u2", 65), ("<u2", 50257), ("<u4", 65), ("<u4", 128256), ("<i8", 50257)]
)
def test_files_with_no_header_are_read_at_their_own_width(tmp_path, dtype, vocab_size):
    values = np.random.default_rng(0).integers(0, vocab_size, 64)
    values.astype(dtype).tofile(tmp_path / "train.bin")
    values[:3].astype(dtype).tofile(tmp_path / "val.bin")
    corpus = open_tokens([tmp_path])
    assert (ids(corpus.tokens), ids(corpus.held_out)) == (values.tolist(), values[:3].tolist())


@pytest.mark.parametrize("names", [["train.bin", "test.bin"], ["test.bin"]])
def test_token_files_beside_a_text_say_which_was_taken(tmp_path, names):
    for name in (*names, "input.txt"):
        (tmp_path / name).write_bytes(b"abcd")
    open_tokens([tmp_path], report := Report())
    took, *passed_over = report.lines()
    assert took == f"Took as uint16 token ids: {tmp_path / names[0]}"
    assert all(name in "".join(passed_over) for name in ("input.txt", *names[1:]))


@pytest.mark.parametrize(("magic", "version", "dtype"), [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
def test_llmc_shards_are_read_as_one(tmp_path, magic, version, dtype):
    for name, values in {"web_train_000002": [4, 5], "web_train_000001": [1, 2, 50256], "web_val_000000": [9]}.items():
        header = np.zeros(256, "<i4")
        header[:3] = magic, version, len(values)
        (tmp_path / f"{name}.bin").write_bytes(header.tobytes() + np.array(values, dtype).tobytes())
    corpus = open_tokens([tmp_path])
    assert (ids(corpus.tokens), ids(corpus.held_out)) == ([1, 2, 50256, 4, 5], [9])


def test_any_range_of_several_arrays_is_that_of_their_concatenation():
    tokens = Tokens(np.split(np.arange(9), [2, 2, 3, 7]))
    for start in range(9):
        for stop in range(start + 1, 10):
            assert tokens.read(start, stop).tolist() == ids(tokens.slice(start, stop)) == list(range(start, stop))
