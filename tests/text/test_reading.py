import codecs
import gzip
import io
import json
import sys

import pytest

from tinygrad_gpt.text.decoding import BLOCK_BYTES
from tinygrad_gpt.text.listing import Report, text_files
from tinygrad_gpt.text.reading import Example, Text, read_text

TEXT = "café 你好 🙂\n\nsecond line\u2028still the second\n"
FORMS = {
    "plain": lambda text: text.encode(),
    "utf-8 bom": lambda text: text.encode("utf-8-sig"),
    "utf-16 le": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "utf-16 be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-16"), mtime=0),
}


@pytest.fixture
def write(tmp_path):
    def write(content, name="input.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def documents(*sources, report=None, **options):
    with text_files(sources, report) as files:
        found = Text(files, **options).documents(report=report)
        return [document if isinstance(document, Example) else "".join(document) for document in found]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_text(write, form):
    assert documents(write(FORMS[form](TEXT))) == [TEXT]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_json_lines_gives_its_records(write, form):
    lines = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n\n" for text in (TEXT, "a\r\nb", ""))
    assert documents(write(FORMS[form](lines), "input.jsonl.gz")) == [TEXT, "a\nb"]


@pytest.mark.parametrize("shift", range(1, 7))
def test_a_character_or_line_end_may_straddle_two_blocks(write, shift):
    start = "a" * (BLOCK_BYTES - shift)
    assert documents(write(start + "🙂\r\nb")) == [start + "🙂\nb"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("He ordered a café crème, and left.\n", "cp1252"),
        ("Все счастливые семьи похожи друг на друга, каждая несчастливая семья несчастлива по-своему.\n" * 5, "cp1251"),  # noqa: RUF001
        ("吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。\n" * 5, "shift_jis"),
        ("Plain words, with no byte order mark.\n" * 5, "utf-16-le"),
        ("Plain words on one line, with no byte order mark.", "utf-16-be"),
    ],
)
def test_another_encoding_is_refused_with_no_guess_and_read_once_it_is_named(write, text, encoding):
    path = write(text.encode(encoding))
    with pytest.raises(
        ValueError, match=r"input\.txt .* offset \d+.*as UTF-8, or .*--encoding, which applies to every"
    ):
        documents(path)
    assert documents(path, encoding=encoding) == [text]


@pytest.mark.parametrize("name", ["b.txt", "b"])
@pytest.mark.parametrize("odd", ["café".encode("cp1252"), "café".encode()[:-1], b"caf\xff and more"])
def test_the_odd_file_of_a_folder_is_named(write, tmp_path, odd, name):
    write("café", "a.txt"), write(odd, name)
    with pytest.raises(ValueError, match=f"{name} is not valid UTF-8 text at byte offset 3; save that file as UTF-8"):
        documents(tmp_path)


def test_the_offset_counts_from_the_start_of_the_file(write):
    with pytest.raises(ValueError, match=f"offset {3 * BLOCK_BYTES + 3};"):
        documents(write("é".encode() * (3 * BLOCK_BYTES // 2) + b"caf\xe9 au lait\n"))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (b"", "a.txt", "a.txt is empty"),
        (codecs.BOM_UTF8, "a.txt", "a.txt is empty"),
        (bytes(range(256)) * 20, "a.dat", "a.dat .* offset 128"),
        (b"%PDF-1.4", "a.pdf", "a.pdf is not text"),
        (b"text\0\0\0\0" * 20, "a.txt", "binary"),
        (b"some text\0 and more", "a.txt", "offset 9: it has a NUL"),
        (gzip.compress(TEXT.encode() * 50, mtime=0)[:-12], "a.gz", "damaged gzip"),
        ('{"text": "a"}\n{"text": \n', "a.jsonl", "line 2, is not JSON"),
        ('{"body": "a"}\n', "a.jsonl", r"line 1, .*\['body'\].*--field"),
        ('{"text": null}\n', "a.jsonl", "must be a string"),
        ('{"text": "\\ud83d"}\n', "a.jsonl", "half a character"),
        ('["a"]\n', "a.jsonl", "no JSON object"),
    ],
)
def test_bad_input_is_refused_by_name(write, content, name, message):
    with pytest.raises(ValueError, match=message):
        documents(write(content, name))


def test_an_unknown_encoding_and_a_missing_file_are_named(write, tmp_path):
    with pytest.raises(ValueError, match="unknown encoding 'klingon'"):
        documents(write("a"), encoding="klingon")
    with pytest.raises(FileNotFoundError, match="absent"):
        documents(tmp_path / "absent")


def test_a_folder_is_read_in_order_without_its_hidden_and_empty_files(write, tmp_path):
    for name, content in {"b.txt": "b", "a/z.md": "a", ".git/x": b"\0", "Thumbs.db": b"\0", "c.txt": ""}.items():
        write(content, name)
    assert documents(tmp_path) == ["a", "b"]


def test_what_a_folder_holds_besides_text_is_passed_over_and_named(write, tmp_path):
    others = {"cover.jpg": b"\xff\xd8\xff", "~$a.docx": "me", "Desktop.ini": "[x]", "a.txt~": "old", "empty.txt": ""}
    others |= {"program": b"\x7fELF\0", "package.json": '{\n "name": "x"\n}'}
    for name, content in {"a.txt": "a", "wide": "b".encode("utf-16"), **others}.items():
        write(content, name)
    (tmp_path / "link.txt").symlink_to(tmp_path / "absent")
    report = Report()
    assert documents(tmp_path, report=report) == ["a", "b"]
    took, *passed_over = report.lines()
    assert took == f"Took as plain text: {tmp_path / 'a.txt'}; {tmp_path / 'wide'}"
    assert [name for name in (*others, "link.txt") if name not in "".join(passed_over)] == []


def test_a_folder_is_read_through_links_and_without_the_runs_in_it(write, tmp_path):
    for name in ("text/runs/first/run.json", "text/runs/first/recipe.toml", "elsewhere/a.txt"):
        write(name, name)
    (tmp_path / "text/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/circle").symlink_to(tmp_path / "text")
    assert documents(tmp_path / "text") == ["elsewhere/a.txt"]


def test_standard_input_may_be_gzipped_json_lines(monkeypatch):
    content = gzip.compress(b'{"prompt": "2+2=", "completion": "4"}\n', mtime=0)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert documents("-") == [Example("2+2=", "4")]


def test_a_record_may_be_longer_than_a_block_and_use_another_field(write):
    text = "long " * BLOCK_BYTES
    assert documents(write(json.dumps({"body": text}), "no-suffix"), field="body") == [text]


def test_a_prompt_past_the_limit_is_refused(write):
    with pytest.raises(ValueError, match="more than 10,000,000 characters"):
        read_text(write(gzip.compress(b"a" * 10_000_001, 1, mtime=0)))


def test_a_prompt_is_read_as_it_stands_even_if_it_looks_like_a_record(write):
    assert read_text(write(b'\xef\xbb\xbf{"text": "a"}\r\n')) == '{"text": "a"}\n'
    assert read_text(write("")) == ""
