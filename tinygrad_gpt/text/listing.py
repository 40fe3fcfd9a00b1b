"""Which files a source stands for, and the report of what was taken from them and what was passed over."""

import os
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tinygrad_gpt.text.decoding import STANDARD_INPUT, opened
from tinygrad_gpt.text.sources import Source

SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "$recycle.bin", "icon\r"}
NOT_TEXT = {  # any other binary file is known by a NUL byte, but these need not have one
    *(".jpg", ".jpeg", ".png", ".gif", ".webp", ".mp3", ".mp4", ".pdf", ".doc", ".docx", ".odt", ".epub"),
    *(".xls", ".xlsx", ".ods", ".parquet", ".zip", ".bz2", ".xz", ".zst"),
}
OUR_FOLDERS = (("run.json", "recipe.toml"), ("tokens.json", "tokens.bin"))  # `train .` must not read its own output
MOST_NAMES = 10


class Report:
    """Names, in groups that each get a line."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._names: dict[str, list[str]] = defaultdict(list)

    def took(self, name: object, how: str) -> None:
        self._add(f"Took {how}", name)

    def passed_over(self, name: object, why: str) -> None:
        self._add(f"Passed over {why}", name)

    def _add(self, group: str, name: object) -> None:
        self._counts[group] += 1
        if self._counts[group] <= MOST_NAMES:
            self._names[group].append(str(name))

    def lines(self) -> Iterator[str]:
        for group in sorted(self._counts, key=lambda group: not group.startswith("Took")):
            more = self._counts[group] - MOST_NAMES
            yield f"{group}: {'; '.join(self._names[group])}" + f"; and {more:,} more" * (more > 0)


@dataclass(frozen=True)
class TextFile:
    path: Path
    name: str  # for messages
    in_folder: bool = False  # then nobody chose it, and it may be passed over


def why_passed_over(path: Path) -> str | None:
    """By the name alone, for what lies in a folder."""
    if path.name.startswith((".", "~$")) or path.name.endswith("~") or path.name.lower() in SYSTEM_FILES:
        return "hidden, system and backup files"
    return "what is not text" if path.suffix.lower() in NOT_TEXT and not path.is_dir() else None


def list_files(source: Source, report: Report | None = None) -> list[Path]:
    """A file, or those that a folder holds at any depth, in an order that no system changes."""
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {source}; check the path")
    if not path.is_dir():
        return [path]
    if found := list(_files_below(path, {path.resolve()}, report := report or Report())):
        return found
    raise ValueError(". ".join([f"the folder {source} has no text files; give one that has", *report.lines()]))


def _files_below(folder: Path, seen: set[Path], report: Report) -> Iterator[Path]:
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if why := why_passed_over(path):
            report.passed_over(path, why)
        elif path.is_file():
            yield path
        elif not path.is_dir():
            report.passed_over(path, "broken links, pipes and devices")
        elif any(all((path / name).exists() for name in names) for names in OUR_FOLDERS):
            report.passed_over(path, "runs and token folders")
        elif path.resolve() in seen:  # links may go in a circle
            report.passed_over(path, "folders that were read under another name")
        else:
            seen.add(path.resolve())
            yield from _files_below(path, seen, report)


def is_stream(source: Source) -> bool:
    """Can it be read only once?"""
    path = Path(source).expanduser()
    return source == STANDARD_INPUT or (path.exists() and not path.is_file() and not path.is_dir())


def is_repeat(path: Path, seen: set[object], report: Report) -> bool:
    """Was this file listed before, under any name? Read twice, it would be both held out and trained on."""
    status = path.stat()
    if repeat := (key := (status.st_dev, status.st_ino or path.resolve())) in seen:
        report.passed_over(path, "files that were read under another name")
    seen.add(key)
    return repeat


@contextmanager
def text_files(sources: Sequence[Source], report: Report | None = None) -> Iterator[list[TextFile]]:
    """The files behind `sources`, each once. Pipes are copied aside, since a text is read more than once."""
    with ExitStack() as stack:
        files, seen, report = [], set[object](), report or Report()
        for source in dict.fromkeys(sources):
            if is_stream(source):
                copy = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)), "input")
                with opened(os.fspath(source)) as stream, copy.open("wb") as file:
                    shutil.copyfileobj(stream, file)
                files.append(TextFile(copy, name_of(source)))
            else:
                paths = (path for path in list_files(source, report) if not is_repeat(path, seen, report))
                files += [TextFile(path, str(path), Path(source).expanduser().is_dir()) for path in paths]
        yield files


def name_of(source: Source) -> str:
    return "standard input" if source == STANDARD_INPUT else str(source)
