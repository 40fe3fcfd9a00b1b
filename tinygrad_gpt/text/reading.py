"""Documents from files as people have them: plain text, tables and JSON."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tinygrad_gpt.text import fields
from tinygrad_gpt.text.conversations import Conversation, read_conversation
from tinygrad_gpt.text.decoding import is_binary, read_blocks
from tinygrad_gpt.text.fields import CONVERSATION, DEFAULT_FIELD, has_field
from tinygrad_gpt.text.listing import NOT_TEXT, Report, TextFile, is_stream, list_files, name_of
from tinygrad_gpt.text.records import Record, Table, find_table, json_records, table_records
from tinygrad_gpt.text.sources import Source

NO_FIELD = "none"
JSON_SUFFIXES, TABLE_SUFFIXES = {".json", ".jsonl", ".ndjson"}, {".csv", ".tsv"}
PROSE_SUFFIXES = {".txt", ".text", ".md"}
STARTS_AS_JSON = re.compile(r'\s*[\[{][\s\[{]*"')
MAX_SMALL_FILE = 10_000_000  # characters
# The columns beside a plain text are metadata, whatever their names, except these.
BESIDE_A_TEXT = ("train", "loss_mask", "system", "completion", *fields.REASONING)
OnRead = Callable[[int], None] | None  # is told of each amount of bytes that is read


class Example(NamedTuple):
    """A document of which only the completion is learned."""

    prompt: str
    completion: str


Document = Iterable[str] | Example | Conversation  # plain text comes in blocks, so that no file need fit in memory


def read_text(source: Source, encoding: str | None = None) -> str:
    """One small file in full, such as a prompt. It may be empty, and is never taken for records."""
    text = ""
    for path in [os.fspath(source)] if is_stream(source) else list_files(source):
        for block in read_blocks(path, name_of(path), encoding):
            if len(text := text + block) > MAX_SMALL_FILE:
                raise ValueError(f"{name_of(source)} has more than {MAX_SMALL_FILE:,} characters; give a shorter file")
    return text


class Text(NamedTuple):
    """Files, and how to read them."""

    files: Sequence[TextFile]
    encoding: str | None = None
    field: str = DEFAULT_FIELD
    special: bool = False  # whether "<|endoftext|>" in the text is that token
    ignore_fields: Collection[str] = ()

    @property
    def size(self) -> int:
        return sum(file.path.stat().st_size for file in self.files)

    def documents(self, on_read: OnRead = None, report: Report | None = None) -> Iterator[Document]:
        """A plain file is one document, and so is a record. Use up each before asking for the next."""
        for file in self.files:
            yield from self._read(file, on_read, report or Report())

    def _read(self, file: TextFile, on_read: OnRead, report: Report) -> Iterator[Document]:
        encoding, field = self.encoding, self.field
        suffix = Path(file.path.name.lower().removesuffix(".gz")).suffix
        if suffix in NOT_TEXT and not file.in_folder:
            raise ValueError(f"{file.name} is not text; save or unpack it as plain text, CSV or JSON")
        named_as_text = suffix in PROSE_SUFFIXES | JSON_SUFFIXES | TABLE_SUFFIXES
        if file.in_folder and not named_as_text and is_binary(file.path, file.name, encoding):
            report.passed_over(file.name, "what is not text")
            return
        read = partial(read_blocks, file.path, file.name, encoding)
        start = next(read(), "")
        if not start and not file.in_folder:
            raise ValueError(f"{file.name} is empty; give a file that holds text")
        if not start:
            report.passed_over(file.name, "empty files")
        elif field != NO_FIELD and (kind := _json_kind(suffix, start, json_records(file.name, read()), field)):
            if kind == "settings" and file.in_folder:
                report.passed_over(file.name, f"lone JSON objects with no field {field!r}")
            else:
                yield from _documents(file.name, json_records(file.name, read(on_read)), self, report)
        elif field != NO_FIELD and (table := _as_table(file.name, suffix, start, field)):
            yield from _documents(file.name, table_records(file.name, read(on_read), table, report), self, report)
        else:
            report.took(file.name, "as plain text")
            yield read(on_read)


def _json_kind(suffix: str, start: str, records: Iterator[Record], field: str) -> str | None:
    """ "records", "settings" such as a package.json, or None for a text that is no JSON though it may begin like it."""
    # What has no name to go by may also have a comment or a fence of Markdown on its first line.
    looks_like_json = STARTS_AS_JSON.match(start) or (not suffix and STARTS_AS_JSON.match(start.partition("\n")[2]))
    if suffix in JSON_SUFFIXES - {".json"} or not looks_like_json:
        return "records" if suffix in JSON_SUFFIXES else None
    try:
        is_alone = not has_field(next(records)[1], field) and next(records, None) is None
    except ValueError:  # if it is meant as records, reading it in earnest will raise this again
        return "records" if suffix in (".json", "") or f'"{field}"' in start else None
    return "settings" if is_alone and start.lstrip().startswith("{") else "records"


def _as_table(name: str, suffix: str, start: str, field: str) -> Table | None:
    """A name tells only sometimes: a pipe has none, and spreadsheets save tables as .txt."""
    table = find_table(start, field)
    was_asked_for = has_field(table.header, field) and (field != DEFAULT_FIELD or not (suffix or table.titles))
    may_be_prose = suffix and any(cell.startswith(" ") for cell in table.header)  # "Yes, sir", or Markdown's tables
    if not (suffix in TABLE_SUFFIXES or was_asked_for or (table.is_evident and not may_be_prose)):
        return None
    _taken_fields(name, table.header, field)
    return table


def _taken_fields(where: str, names: Iterable[str], field: str) -> list[str]:
    try:
        taken = fields.fields_to_take(names := list(names), field)
    except ValueError as error:
        raise ValueError(f"{where} {error}") from None
    if not taken:
        others = ", nor 'prompt' and 'completion', nor 'messages', 'conversations', or 'instruction' and 'output'"
        raise ValueError(
            f"{where} has no field {field!r}{others * (field == DEFAULT_FIELD)}; "
            f"its fields are {[name[:40] for name in names[:50]]}. "
            f"Name the one that holds the text with --field, or train on the file as it stands with --field {NO_FIELD}"
        )
    return taken


def _documents(name: str, records: Iterable[Record], text: Text, report: Report) -> Iterator[Document]:
    counts: Counter[tuple[str, ...]] = Counter()  # by the fields that were taken
    field, taken, had_conversation = text.field, [text.field], False
    for line, record in records:
        where = f"{name}, line {line}"
        taken = [field] if field in record else _taken_fields(f"{where},", record, field)
        if isinstance(document := _document(record, taken, text, where), str):
            report.passed_over(where, document)
        else:
            had_conversation |= not counts and isinstance(document, list) and has_field(record, CONVERSATION)
            counts[tuple(taken)] += 1
            yield document
    for keys, count in (counts or {tuple(taken): 0}).items():
        fields = " and the field ".join(map(repr, keys))
        report.took(f"{name} ({count:,} record{'s' * (count != 1)})", f"the field {fields}")
    if had_conversation and field == DEFAULT_FIELD:
        report.passed_over(name, f"the conversations beside that (--field {CONVERSATION} takes them)")


def _document(record: fields.Fields, taken: list[str], text: Text, where: str) -> Document | str:
    """What a record holds, or why it is passed over."""
    rest = fields.by_plain_names(record, [*text.ignore_fields, *taken])
    document: Document
    if _is_conversation(record, taken, text.field):
        rest |= {key: record[key] for key in taken}
        document = read_conversation(rest, taken, where, text.ignore_fields)
        used: Sequence[str] = [message["content"] for message in document.messages]
        if text.field != DEFAULT_FIELD:  # the user has chosen among the forms of the record
            rest = fields.by_plain_names(rest, [DEFAULT_FIELD, *fields.PAIR])
        elif any(str(rest.get("prompt", "")) in content for content in used):  # many sets repeat the question there
            rest.pop("prompt", None)
        if not document.answers:
            return "conversations in which the assistant says nothing"
    elif len(texts := [fields.checked_string(record[key], key, where) for key in taken]) > 1:
        document, used = Example(*texts), texts
    elif not texts[0]:
        return "records with no text"
    else:
        document, used = texts, texts[0]
        rest = {
            key: value for key, value in rest.items() if key in BESIDE_A_TEXT or (key == "label" and value is False)
        }
    if not fields.is_learned(rest, where):
        return "records that are marked as not to be learned"
    fields.check_unused(rest, where, used)
    return document


def _is_conversation(record: dict[str, Any], taken: list[str], field: str) -> bool:
    names = tuple(name.strip().casefold() for name in taken)
    if names == (field.strip().casefold(),):  # the field that was asked for may hold plain text, whatever its name
        value = record[taken[0]]
        if isinstance(value, list):
            return all(isinstance(message, dict) for message in value)
        return names in fields.CONVERSATION_FORMS and bool(STARTS_AS_JSON.match(str(value)))
    return names in fields.CONVERSATION_FORMS
