"""Memory-mapped token files: our own, nanoGPT's and llm.c's."""

import bisect
import itertools
import pickletools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt.text.listing import Report, is_repeat, list_files
from tinygrad_gpt.text.parsing import read_object
from tinygrad_gpt.text.sources import Source
from tinygrad_gpt.text.tokenizer import CharTokenizer, Ids, Tokenizer, ending_with, read_tokenizer

FORMAT, CONVERSATIONS_FORMAT = 1, "conversations-1"  # a reader of format 1 would learn the user's turns too
MANIFEST, TOKENS, EXAMPLES, GAPS = "tokens.json", "tokens.bin", "examples.bin", "gaps.bin"
LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by the magic number and version that start the header
LLMC_HEADER_BYTES = 1024
HELD_OUT_NAME = re.compile(r"(^|[_.-])val(id|idation)?([_.-]|$)")


class Tokens:
    """Several arrays of ids, read as one."""

    def __init__(self, parts: Sequence[Ids]) -> None:
        self.parts = [part for part in parts if len(part)]
        self._starts = [0, *itertools.accumulate(map(len, self.parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def slice(self, start: int, stop: int) -> "Tokens":
        return Tokens(
            [part[max(0, start - at) : max(0, stop - at)] for at, part in zip(self._starts, self.parts, strict=False)]
        )

    def read(self, start: int, stop: int) -> Ids:
        index = bisect.bisect(self._starts, start) - 1
        if stop <= self._starts[index + 1]:
            return self.parts[index][start - self._starts[index] : stop - self._starts[index]]
        return np.concatenate(self.slice(start, stop).parts)

    def largest(self) -> int:
        return max((int(part.max()) for part in self.parts), default=0)


@dataclass
class Corpus:
    tokens: Tokens
    held_out: Tokens | None = None  # where the files set some aside themselves
    examples: NDArray[np.int64] | None = None  # a row each: where its prompt starts, its completion starts, it ends
    tokenizer: Tokenizer | None = None  # where the files name it
    text_bytes: int | None = None
    gaps: NDArray[np.int64] | None = None  # of conversations: where each prompt between two answers starts and ends

    @property
    def longest_example(self) -> int:
        """The context that it needs, or 0 for running text."""
        return 0 if self.examples is None else int((self.examples[:, 2] - self.examples[:, 0]).max()) - 1


def holds_tokens(source: Source) -> bool:
    path = Path(source).expanduser()
    if not path.is_dir():
        return path.is_file() and _is_token_file(path)
    return (path / MANIFEST).is_file() or any(map(_is_token_file, path.glob("*.bin")))


def _is_token_file(path: Path) -> bool:
    """nanoGPT's have no header, so only their names tell them from any other binary file."""
    named = re.search(r"(^|[_.-])(train|test|tokens)([_.-]|$)", path.stem) or HELD_OUT_NAME.search(path.stem)
    return path.suffix == ".bin" and bool(named or _llmc_header(path))


def token_paths(source: Source) -> list[Path]:
    """The files whose contents are the corpus."""
    path = Path(source).expanduser()
    if path.name == TOKENS and path.with_name(MANIFEST).is_file():
        path = path.parent
    if (path / MANIFEST).is_file():
        return [path / name for name in (TOKENS, EXAMPLES, GAPS) if (path / name).is_file()] or [path / TOKENS]
    return [file for file in list_files(path) if _is_token_file(file) and path in (file, file.parent)]


def files_beside(sources: Sequence[Source]) -> list[Path]:
    """What else the folders of token files hold."""
    folders = (path for source in sources if (path := Path(source).expanduser()).is_dir())
    others = (path for folder in folders for path in sorted({*folder.iterdir()}.difference(token_paths(folder))))
    return [path for path in others if not path.name.startswith((".", "tokenizer", MANIFEST, "meta.pkl"))]


def open_tokens(sources: Sequence[Source], report: Report | None = None, repeats: bool = False) -> Corpus:
    """With `repeats`, a file that is named twice is read twice, as in runs of format 1."""
    seen, report = set[object](), report or Report()
    paths = [path for source in sources for path in token_paths(source) if repeats or not is_repeat(path, seen, report)]
    for other in files_beside(sources):
        report.passed_over(other, "what lies beside the token files (to take a text, name it)")
    if prepared := [path.parent for path in paths if path.name == TOKENS and path.with_name(MANIFEST).is_file()]:
        if paths != token_paths(prepared[0]):
            raise ValueError(f"{prepared[0]} cannot be joined with other data; give all the text to one `prepare`")
        report.took(prepared[0] / TOKENS, "as token ids")
        return _open_prepared(prepared[0])
    tests = [path for path in paths if "test" in re.split(r"[_.-]", path.stem)]
    for path in tests if len(tests) < len(paths) else ():
        paths.remove(path)
        report.passed_over(path, "test sets")
    bare = max((path for path in paths if not _llmc_header(path)), key=lambda path: path.stat().st_size, default=None)
    bare_dtype = _width_of(bare) if bare else "<u2"
    parts = {path: _map_foreign(path, bare_dtype) for path in paths}
    held_out = [path for path in paths if HELD_OUT_NAME.search(path.stem)]
    training = [path for path in paths if path not in held_out]
    for path in paths:
        report.took(path, f"as {parts[path].dtype.name} token ids" + ", held out" * bool(training and path in held_out))
    return Corpus(
        Tokens([parts[path] for path in training or held_out]),
        Tokens([parts[path] for path in held_out]) if training and held_out else None,
        tokenizer=_tokenizer_beside(paths[0].parent),
    )


def _open_prepared(folder: Path) -> Corpus:
    manifest = read_object(folder / MANIFEST, "prepare the text again")
    if (version := manifest.get("format", FORMAT)) not in (FORMAT, CONVERSATIONS_FORMAT):
        raise ValueError(f"{folder} has format {version}, not {FORMAT}; upgrade tinygrad_gpt")
    try:
        dtype, count, examples = np.dtype(manifest["dtype"]).newbyteorder("<"), manifest["tokens"], manifest["examples"]
        gaps = manifest["gaps"] if manifest["format"] == CONVERSATIONS_FORMAT else None
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / MANIFEST} is damaged ({error!r}); prepare the text again") from None
    corpus = Corpus(
        Tokens([_map(folder / TOKENS, dtype, count)]),
        examples=_map(folder / EXAMPLES, "<i8", 3 * examples).reshape(-1, 3) if examples else None,
        tokenizer=ending_with(read_tokenizer(folder / "tokenizer.json"), manifest.get("eos_token_id")),
        text_bytes=manifest.get("text_bytes"),
    )
    if gaps is not None:
        corpus.gaps = _map(folder / GAPS, "<i8", 2 * gaps).reshape(-1, 2) if gaps else np.zeros((0, 2), np.int64)
    return corpus


def _llmc_header(path: Path) -> tuple[str, int] | None:
    """The dtype and the number of tokens."""
    with path.open("rb") as file:
        magic, version, count = np.frombuffer(file.read(12).ljust(12), "<i4").tolist()
    return (LLMC_DTYPES[magic, version], count) if (magic, version) in LLMC_DTYPES else None


def _width_of(path: Path) -> str:
    """With no header, only the values tell: read too narrowly, wide ids leave (almost) zeros between them."""
    for dtype, parts in (("<i8", 4), ("<u4", 2)):
        if path.stat().st_size % (2 * parts) == 0 and path.stat().st_size >= 16 * parts:
            columns = np.fromfile(path, "<u2", 1 << 20).reshape(-1, parts).max(axis=0).tolist()
            if columns[0] > 255 * columns[1] and not any(columns[2:]):
                return dtype
    return "<u2"


def _map_foreign(path: Path, bare_dtype: str) -> Ids:
    if header := _llmc_header(path):
        return _map(path, *header, LLMC_HEADER_BYTES)
    return _map(path, bare_dtype, -(-path.stat().st_size // np.dtype(bare_dtype).itemsize))


def _map(path: Path, dtype: Any, count: int, offset: int = 0) -> NDArray[Any]:
    size, expected = path.stat().st_size, offset + count * np.dtype(dtype).itemsize
    if not count:
        raise ValueError(f"{path} is empty; make it again")
    if size != expected:
        raise ValueError(f"{path} has {size:,} bytes, where {count:,} entries take {expected:,}; make or copy it again")
    return np.asarray(np.memmap(path, dtype, "r", offset))


def _tokenizer_beside(folder: Path) -> Tokenizer | None:
    if (folder / "tokenizer.json").is_file():
        return read_tokenizer(folder / "tokenizer.json")
    if not (folder / "meta.pkl").is_file():
        return None
    # nanoGPT pickles its characters, in order. Listing a pickle's constants runs none of its code.
    try:
        constants = [value for _, value, _ in pickletools.genops((folder / "meta.pkl").read_bytes())]
    except ValueError as error:
        raise ValueError(f"{folder / 'meta.pkl'} is damaged ({error}); make it again") from None
    characters = [value for value in constants if isinstance(value, str) and len(value) == 1]
    return CharTokenizer(characters) if characters else None
