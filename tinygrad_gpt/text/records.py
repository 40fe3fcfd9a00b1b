"""Records from tables and JSON, one at a time, each with the number of its line."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tinygrad_gpt.text.decoding import lines
from tinygrad_gpt.text.fields import has_field
from tinygrad_gpt.text.listing import Report
from tinygrad_gpt.text.parsing import MAX_DEPTH, TOO_DEEP, parsed

MAX_RECORD = 100_000_000  # characters: a record is held whole
TOO_LONG = f"is longer than the {MAX_RECORD:,} characters that a record may have; split it, or save it as plain text"
DELIMITERS = ",;\t|"
ONE_COLUMN = "\x1f"  # a delimiter that text does not hold
FIRST_ROWS = 20  # the header is among them
COLUMN_NAME = re.compile(r"[\w#%$(][\w ()\[\]/#%$&+?'*.:-]{0,60}(?<![.:])| +[^\W\d]\w* *")
BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # files joined with `cat` keep their byte order marks
Record = tuple[int, dict[str, Any]]


def json_records(name: str, blocks: Iterable[str]) -> Iterator[Record]:
    """Objects one after another, as in JSON Lines, or in an array. Either may be indented."""
    decoder, blocks = json.JSONDecoder(strict=False), iter(blocks)
    text, at, line, in_array = "", 0, 1, False
    while True:
        start = BETWEEN_RECORDS.match(text, at).end()  # type: ignore[union-attr]
        line, at, end = line + text.count("\n", at, start), start, start + 1
        try:
            if text[at:end] == "[]"[in_array]:
                in_array = not in_array
            elif text[at:end] not in ("{", ""):
                found = f'it begins with {text[at : at + 20]!r}, and a record is in braces: {{"name": "..."}}'
                raise ValueError(TOO_DEEP if text.startswith("[" * MAX_DEPTH, at) else found)
            else:
                record, end = decoder.raw_decode(text, at)
                yield line, parsed(dict, record)
        except json.JSONDecodeError as error:
            is_cut_short = error.pos > len(text) - 10 or error.msg.startswith("Unterminated")  # no literal is longer
            if is_cut_short and len(text) - at > MAX_RECORD:
                raise ValueError(f"{name}, line {line}, {TOO_LONG}") from None
            if is_cut_short and (more := _at_least(min(len(text) - at, MAX_RECORD // 8), blocks)):
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and not in_array:
                return
            raise ValueError(f"{name}, line {line}, is not JSON ({error.msg}); repair or remove that record") from None
        except (ValueError, RecursionError) as error:
            reason = TOO_DEEP if isinstance(error, RecursionError) else error
            raise ValueError(f"{name}, line {line}, is no JSON object that can be read: {reason}") from None
        line, at = line + text.count("\n", at, end), end


def _at_least(length: int, blocks: Iterator[str]) -> str:
    """Reading as much again as there is keeps a long record from being parsed once for each block."""
    taken = [next(blocks, "")]
    while taken[-1] and (length := length - len(taken[-1])) > 0:
        taken.append(next(blocks, ""))
    return "".join(taken)


class Table(NamedTuple):
    """One way to read the start of a file."""

    delimiter: str
    rows: list[list[str]]  # from the header on
    titles: int  # the rows above the header

    @property
    def header(self) -> list[str]:
        return self.rows[0]

    @property
    def is_evident(self) -> bool:
        """Prose has commas too, but not a row of names above rows of the same width."""
        rows, names = [row for row in self.rows if _width(row)], [name for name in self.header if name]
        widths = {len(row) for row in rows[:-1] if len(rows) > 2} or {len(row) for row in rows}  # the last may be cut
        are_names = all(map(COLUMN_NAME.fullmatch, names)) and len(set(names)) == len(names) > 1
        has_word = any(character.isalpha() for name in names for character in name)
        return are_names and has_word and len(rows) > 1 and len(widths) == 1 and self.titles < FIRST_ROWS // 2


def find_table(start: str, field: str) -> Table:
    """The reading whose header has the field, or else the one that looks most like a table."""
    readings = []
    for delimiter in (ONE_COLUMN, *DELIMITERS):
        rows = list(itertools.islice(_reader(io.StringIO(start), delimiter), FIRST_ROWS))
        widest_above = 0
        for number, row in enumerate(rows):
            # Titles are narrower than a header, except above a single column.
            if _width(row) > widest_above or (_width(row) == widest_above == 1 and _are_titles(rows[:number])):
                readings.append(Table(delimiter, rows[number:], number))
                widest_above = _width(row)
    return max(
        readings or [Table(ONE_COLUMN, [[]], 0)],
        key=lambda table: (has_field(table.header, field), table.is_evident, -table.titles, _width(table.header)),
    )


def _are_titles(rows: list[list[str]]) -> bool:
    """A phrase and then a gap. Below a single word, which names a column, a gap is only an empty cell."""
    lines = ["".join(row).strip() for row in rows]
    return lines[-1].startswith("sep=") or (" " in next(filter(None, lines)) and not lines[-1])


def table_records(name: str, blocks: Iterable[str], table: Table, report: Report) -> Iterator[Record]:
    typed_by_hand = {cell[:1] for cell in table.header[1:]} == {" "}  # as in: 1, "some text"
    reader = _reader(lines(blocks, name, MAX_RECORD), table.delimiter, skipinitialspace=typed_by_hand, strict=True)
    header, line = [cell.strip() for cell in table.header], 1
    try:
        for index, row in enumerate(reader):
            if index == table.titles or not _width(row):
                pass
            elif index < table.titles or _repeats(header, row):
                report.passed_over(f"{name}, line {line}", "titles and repeated headers")
            elif _width(row) > len(header) or len(row) < _width(header):
                raise csv.Error(f"it has {len(row)} cells, and the header has {len(header)}")
            else:
                yield line, dict(zip(table.header, row, strict=False))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{name}, line {line}, is no row of the table ({error}); a cell that holds the separator, a line break or "
            'a quote must stand in quotes, with each " in it doubled'
        ) from None


def _repeats(header: list[str], row: list[str]) -> bool:
    """As in files joined with `cat`. One cell alone may just as well be a value, unless it starts a file."""
    return [cell.strip("\ufeff \t") for cell in row] == header and (_width(row) > 1 or row[0].startswith("\ufeff"))


def _reader(lines: Iterable[str], delimiter: str, **options: Any) -> Any:
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    return csv.reader(lines, delimiter=delimiter, **options)


def _width(row: Sequence[str]) -> int:
    """Without the empty cells that spreadsheets add at the end."""
    return next((width for width in range(len(row), 0, -1) if row[width - 1].strip()), 0)
