"""The one way to write files: whole or not at all, keeping the mode, and never over what another program wrote."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

ASIDE = ".partial-"  # how the name begins of a folder that is being written or deleted
LAST = ("config.json", "adapter_config.json", "tokens.json", "run.json")  # each makes its folder what it is


@contextlib.contextmanager
def replacing(folder: Path, stale: Iterable[str] = ()) -> Iterator[Path]:
    """Gives an empty folder to write in. At the end, all that is in it replaces its namesake in `folder`.

    Files are renamed and never opened in place, so other links to an old one keep their contents. Whatever matches a
    pattern in `stale`, and was not written again, is deleted.
    """
    with folder_made(folder), tempfile.TemporaryDirectory(dir=folder, prefix=ASIDE) as name:
        yield (aside := Path(name))
        for path in aside.rglob("*"):
            sync(path)
        old = {path for pattern in stale for path in folder.glob(pattern)}
        for path in sorted(aside.iterdir(), key=lambda path: path.name in LAST):
            if (target := folder / path.name).is_file():  # a file that has other names may only get more private
                mask = path.stat().st_mode if path.stat().st_nlink > 1 else 0o777
                path.chmod(target.stat().st_mode & mask & 0o777)
            old.discard(path.replace(target))
        for path in old:
            remove(path)
    sync(folder)


def signature(path: Path) -> str:
    """What a page, a plot or a GGUF file of ours says about itself."""
    return f"A {path.suffix.lower() or 'plain'} file written by tinygrad_gpt"


def check_ours(path: Path, sign: str | None = None) -> None:
    """Raise if a file is there that has neither `sign` nor our signature near its start or its end."""
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(8192)
            file.seek(max(0, path.stat().st_size - 8192))
            if not head or (sign or signature(path)).encode() in head + file.read():
                return
    raise FileExistsError(f"{path} was not written by tinygrad_gpt, and would be lost; remove it, or write elsewhere")


def check_no_strays(folder: Path, patterns: Iterable[str]) -> None:
    """For files that would be overwritten, or be read as a part of what is about to be written."""
    if path := next((path for pattern in patterns for path in folder.glob(pattern)), None):
        raise FileExistsError(f"{path} would be lost, or be read with what is saved; remove it, or write elsewhere")


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk. Not every file system can."""
    with contextlib.suppress(PermissionError):  # as for a folder on Windows
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    """A folder first loses its name, so that no part of it is ever taken for the whole."""
    if path.is_dir():
        shutil.rmtree(path.rename(path.with_name(f"{ASIDE}{os.urandom(4).hex()}")))
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def folder_made(folder: Path) -> Iterator[Path]:
    """Makes it, with its parents. Those that were not there before, and are still empty at the end, go again."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    finally:
        for path in missing:
            with contextlib.suppress(OSError):
                path.rmdir()
