"""A run's folder: who may write to it, what it began with, and its metrics. docs/formats.md describes it."""

import contextlib
import itertools
import json
import math
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tinygrad_gpt.text import writing
from tinygrad_gpt.text.parsing import read_object, write_object
from tinygrad_gpt.text.sources import Source, anchored, shareable
from tinygrad_gpt.text.terminal import quoted
from tinygrad_gpt.training.recipe import Recipe

FORMAT = 2
RECORD, RECIPE, METRICS, TOKENS, LOCK = "run.json", "recipe.toml", "metrics.jsonl", "tokens", ".lock"
HELD_OUT_TOKENS = "held-out-tokens"
SET_UP = (RECORD, TOKENS, HELD_OUT_TOKENS, RECIPE, "tokenizer.json", "tokenizer_config.json")  # before the first step
Row = dict[str, Any]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """The system drops the lock when its process dies, so a killed run leaves none behind."""
    import filelock

    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise BlockingIOError(f"another process is training in {folder}; stop it, or choose another --out") from None
    try:
        for leftover in list(folder.glob(f"{writing.ASIDE}*")):
            writing.remove(leftover)
        yield folder
    finally:
        lock.release()


@contextlib.contextmanager
def claimed(out: Path | None) -> Iterator[Path]:
    """Hold a folder for a new run. If the run is refused before it has begun, what it made there is removed."""
    if out is None and Path("runs").is_file():
        raise FileExistsError("`runs` is a file, so no run can go in it; choose a folder with --out")
    if out is not None:
        _check_unused(out)
    with writing.folder_made(out or Path("runs")):
        folder, made = out or _dated_folder(), list[str]()
        new_lock = [] if (folder / LOCK).exists() else [LOCK]
        try:
            with locked(folder):
                _check_unused(folder)  # another run may have come and gone since
                (folder / METRICS).touch()  # while this is empty, the folder may be claimed again
                for name in SET_UP:
                    writing.remove(folder / name)
                made = [*SET_UP, METRICS, *new_lock]
                yield folder
        except BaseException as error:
            if os.name == "nt":  # it deletes no file that is mapped, as those in the failed calls' variables are
                traceback.clear_frames(error.__traceback__)
            for name in () if (folder / RECORD).exists() else made:
                with contextlib.suppress(OSError):  # the refusal matters more
                    writing.remove(folder / name)
            if out is None and not any(folder.iterdir()):
                folder.rmdir()
            raise


def _dated_folder() -> Path:
    """runs/<date and time>, made at once, so that two runs of the same second get one each."""
    name = time.strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := Path("runs", name if attempt == 1 else f"{name}_{attempt}")).mkdir(parents=True)
            break
    return folder


def _check_unused(folder: Path) -> None:
    """It must be empty but for hidden files, or hold only what a run made that was killed before its first step."""
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file; give --out a new folder")
    names = {path.name for path in folder.glob("[!.]*")}
    lock, metrics = ((folder / name).stat().st_size if (folder / name).is_file() else None for name in (LOCK, METRICS))
    if lock == metrics == 0 and names <= {*SET_UP, METRICS}:
        return
    if RECORD in names:
        raise FileExistsError(f"{folder} already holds a run; continue it with --resume, or choose another --out")
    if names or lock:  # locking another program's file would empty it
        raise FileExistsError(f"{folder} is not empty, and a run never overwrites; choose another --out")


def write_record(folder: Path, record: dict[str, Any], recipe: Recipe) -> None:
    """From then on the run can be resumed. It goes on with `recipe`, and began with the record's."""
    with writing.replacing(folder) as aside:
        (aside / RECIPE).write_text(recipe.with_paths(shareable, folder).to_toml(), encoding="utf-8")
        write_object(aside / RECORD, _with_paths(record, shareable, folder))


def read_record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD).is_file():
        raise FileNotFoundError(f"there is no run to resume in {folder}; check --out, or leave out --resume")
    record = read_object(folder / RECORD, f"start a new run with --init {quoted(folder)}")
    if record.get("format") not in (1, FORMAT):
        raise ValueError(f"{folder} is a run of format {record.get('format')}, not {FORMAT}; upgrade tinygrad_gpt")
    return _with_paths(record, anchored, folder)


def _with_paths(record: dict[str, Any], change: Callable[[str, Path], Source], folder: Path) -> dict[str, Any]:
    listed = {key: record[key] for key in ("data", "held_out") if key in record}
    listed = {key: [file | {"path": str(change(file["path"], folder))} for file in listed[key]] for key in listed}
    return record | listed | {"recipe": Recipe().replace(record.get("recipe")).with_paths(change, folder).flat()}


def run_of(model: Path) -> Path | None:
    """The run that a model belongs to, if it is RUN, RUN/best or RUN/checkpoints/step-N."""
    folders = [model, *[model.parent] * (model.name == "best"), *[model.parent.parent] * model.match("checkpoints/*")]
    return next((folder for folder in folders if (folder / RECORD).is_file()), None)


def delete_copies(folder: Path) -> None:
    """The tokens of a finished run's text, since people upload that folder. A run of format 1 keeps its own."""
    for name in read_record(folder).get("copies", ()):
        writing.remove(folder / name)


def append_metrics(folder: Path, rows: Sequence[Row]) -> None:
    """JSON has no NaN, so a value that is not finite is null."""
    cleaned = ({key: value if math.isfinite(value) else None for key, value in row.items()} for row in rows)
    with (folder / METRICS).open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in cleaned)


def _whole_rows(path: Path) -> Iterator[tuple[Row, int]]:
    """Each row and its length. A crash can leave the last one unfinished."""
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                return
            if not (line.endswith(b"\n") and isinstance(row, dict) and "step" in row):
                return
            yield row, len(line)


def read_metrics(folder: Path) -> list[Row]:
    path = folder if folder.is_file() else folder / METRICS
    if not path.is_file():
        raise FileNotFoundError(f"{folder} has no {METRICS}; give a run folder")
    return [row for row, _ in _whole_rows(path)]


def rewind_metrics(folder: Path, step: int) -> None:
    """Drop the rows after `step`, since those steps will be taken again."""
    with (folder / METRICS).open("ab") as file:
        file.truncate(sum(length for row, length in _whole_rows(folder / METRICS) if row["step"] <= step))
