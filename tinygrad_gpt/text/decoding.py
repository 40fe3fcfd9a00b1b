"""From the bytes of a file to clean text, a block at a time."""

import codecs
import contextlib
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

BLOCK_BYTES = 1 << 16
STANDARD_INPUT = "-"
BYTE_ORDER_MARKS = {  # UTF-32's comes first, since it begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}; use a name such as utf-8, cp1252 or shift_jis") from None


def read_blocks(
    path: Path | str, name: str, encoding: str | None = None, on_read: Callable[[int], None] | None = None
) -> Iterator[str]:
    """The text with every line end as "\\n". A byte order mark outranks `encoding`, which is UTF-8 by default."""
    check_encoding(encoding := encoding or "utf-8")
    blocks = _raw_blocks(path, name, on_read)
    block = next(blocks, b"")
    mark = next((mark for mark in BYTE_ORDER_MARKS if block.startswith(mark)), b"")
    encoding = BYTE_ORDER_MARKS.get(mark, encoding)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    end, block = len(block), block[len(mark) :]
    while True:
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            offset = end - len(error.object) + error.start if isinstance(error, UnicodeDecodeError) else 0
            raise _undecodable(name, encoding, offset, bool(mark)) from None
        if "\0" in text:
            offset = end - len(block) + block.find(0)
            raise _undecodable(name, encoding, offset, bool(mark), ": it has a NUL byte, as binary files do")
        if text:
            yield text
        if not block:
            return
        block = next(blocks, b"")
        end += len(block)


def is_binary(path: Path, name: str, encoding: str | None) -> bool:
    """By a NUL byte near its start, which text has only in the encodings that give each letter several bytes."""
    check_encoding(encoding := encoding or "utf-8")
    block = next(_raw_blocks(path, name, None), b"")
    return 0 in block and not block.startswith(tuple(BYTE_ORDER_MARKS)) and 0 not in "a".encode(encoding)


def lines(blocks: Iterable[str], name: str, longest: int) -> Iterator[str]:
    """Not `splitlines`, which also breaks at characters that a line may hold."""
    started: list[str] = []
    for block in blocks:
        *whole, rest = block.split("\n")
        for line in whole:
            yield "".join([*started, line, "\n"])
            started = []
        started.append(rest)
        if sum(map(len, started)) > longest:
            raise ValueError(f"{name} has a line that is longer than the {longest:,} characters that one may have")
    yield "".join(started)


def opened(path: Path | str) -> contextlib.AbstractContextManager[Any]:
    """A file or standard input, for reading bytes."""
    if path != STANDARD_INPUT:
        return Path(path).expanduser().open("rb")
    if sys.stdin is None:
        raise ValueError("standard input is closed, so there is nothing to read")
    file: Any = sys.stdin.buffer
    return contextlib.nullcontext(file if hasattr(file, "peek") else io.BufferedReader(file))


def _raw_blocks(path: Path | str, name: str, on_read: Callable[[int], None] | None) -> Iterator[bytes]:
    with opened(path) as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        read, position = stream.read if file.seekable() else stream.read1, 0  # a pipe gives what it has so far
        try:
            while block := read(BLOCK_BYTES):
                if on_read:
                    on_read(file.tell() - position)
                    position = file.tell()
                yield block
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{name} is a damaged gzip file ({error}); fetch or compress it again") from None


def _undecodable(name: str, encoding: str, offset: int, marked: bool, detail: str = "") -> ValueError:
    problem = f"{name} is not valid {encoding.upper()} text at byte offset {offset}{detail}"
    if marked:
        return ValueError(f"{problem}, though its byte order mark says so; repair it there, or save it again")
    return ValueError(
        f"{problem}; save that file as UTF-8, or name its encoding with --encoding, which applies to every file"
    )
