"""Paths as users give them, and finding the folder of a model, on the disk or on the Hugging Face hub."""

import contextlib
import errno
import os
import re
from collections.abc import Sequence
from pathlib import Path

from tinygrad_gpt.text.parsing import read_object

Source = str | os.PathLike[str]
HUB_ID = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w./-]+))?")
LOCAL_NAME = re.compile(  # a name with no owner, the usual names of folders, and the suffixes of files
    r"(?!(distil)?gpt2(-medium|-large|-xl)?$)[^/]*"
    r"|(run|model|out|output|result|checkpoint|ckpt|adapter|experiment|export|weight|save|saved|data|tmp)s?/.*"
    r"|.*/(best|final|latest|(step|checkpoint)-\d+)|.*\.(safetensors|json|toml|gguf|bin|pth?|ckpt|txt)",
    re.IGNORECASE,
)
WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
GENERATION = "generation_config.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
SMALL_FILES = ("config.json", *TOKENIZER_FILES, GENERATION, SHARD_INDEX, ADAPTER_CONFIG)
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


def as_sources(text: Source | Sequence[Source]) -> list[str]:
    return [os.fspath(source) for source in ([text] if isinstance(text, str | os.PathLike) else text)]


def check_name(path: Source) -> None:
    """TOML and safetensors take only names that are text."""
    try:
        os.fspath(path).encode()
    except UnicodeEncodeError:
        raise ValueError(f"the name {os.fsencode(path)!r} is not UTF-8; rename it") from None


def shareable(path: Source, folder: Path) -> str:
    """How a file in `folder` names `path` without telling where either lies. `anchored` reads it again."""
    path, home = Path(path), Path.home().resolve()
    if path.is_relative_to(home) and not folder.resolve().is_relative_to(home):
        return f"~/{path.relative_to(home).as_posix()}"
    if path.drive != folder.resolve().drive:  # no relative path leads from one of Windows' drives to another
        return str(path)
    relative = Path(os.path.relpath(path, folder.resolve())).as_posix()
    return relative if relative.startswith("../") else f"./{relative}"


def anchored(name: Source, folder: Path = Path()) -> Path:
    """The absolute path. A file keeps its own name though it is a link, since its suffix says how to read it."""
    path = folder / Path(name).expanduser()
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def hub_id(source: Source, revision: str | None = None) -> re.Match[str] | None:
    """None for what is a path, or may be a mistyped one, which the hub must not hear of."""
    match = HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if not match or Path(match["name"].partition("/")[0]).exists():
        return None
    return match if revision or match["revision"] or not LOCAL_NAME.fullmatch(match["name"]) else None


def model_folder(source: Source, revision: str | None = None, weights: bool = False) -> Path:
    """The folder itself, or that of one commit of a hub model, whose weights are fetched only if they are wanted."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise ValueError(f"{source} is a folder, and only a model on the hub has revisions; leave out revision")
        return folder
    if folder.exists():
        raise NotADirectoryError(f"{source} is a file; give the model's folder")
    if not (match := hub_id(source, revision)):
        raise FileNotFoundError(
            f"there is no folder {source}; give a model folder, a run folder, or a hub id as OWNER/NAME. "
            "An id that looks like a path needs its revision, as in OWNER/NAME@main"
        )
    return _snapshot(match["name"], revision or match["revision"], weights)


def weight_files(folder: Path) -> list[str]:
    """The names of the model's shards, or of its one file, whether or not they are there."""
    index = folder / SHARD_INDEX
    if (folder / WEIGHTS).is_file() or not index.is_file():
        return [WEIGHTS]
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        names = sorted(set(read_object(index)["weight_map"].values()))
        if all(Path(name).name == name for name in names):
            return names
    raise ValueError(f"{index} has no valid weight_map of files beside it; fetch or save the model again")


def _snapshot(name: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import try_to_load_from_cache

    def missing_weights(folder: Path) -> list[str]:
        names = [*weight_files(folder), *[ADAPTER_WEIGHTS] * (folder / ADAPTER_CONFIG).is_file()] if weights else []
        return [name for name in names if not (folder / name).is_file()]

    def mark(folder: Path) -> Path:
        """It says that all of a commit's small files are there. Another program may have cached only some."""
        return folder.parents[1] / ".no_exist" / folder.name / "tinygrad_gpt"

    # So that a model seen before starts at once. A revision that is named is looked up, since it may have moved.
    cached = None if revision else try_to_load_from_cache(name, "config.json")
    is_usable = isinstance(cached, str) and not missing_weights(folder := Path(cached).parent)
    if is_usable and mark(folder).exists():
        return folder
    with contextlib.suppress(OSError) if is_usable else contextlib.nullcontext():  # offline, what is there must do
        folder = _download(name, revision, SMALL_FILES, force=is_usable)
        with contextlib.suppress(OSError):
            mark(folder).mkdir(parents=True)
    return _download(name, folder.name, missing) if (missing := missing_weights(folder)) else folder  # the same commit


def _download(name: str, revision: str | None, patterns: Sequence[str], force: bool = False) -> Path:
    """Offline, the hub's library gives what its cache holds, or with `force` an error."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns), force_download=force))
    except Exception as error:
        if cause := next((os.strerror(code) for code in DISK_ERRORS if os.strerror(code) in str(error)), None):
            raise OSError(
                f"{name} could not be stored ({cause}); make room, or set HF_HOME to another folder"
            ) from error
        remedies = {
            errors.GatedRepoError: "It is gated: accept its terms on its page, and log in with `hf auth login`",
            errors.RevisionNotFoundError: f"It has no revision {revision!r}: give a branch, a tag or a commit",
            errors.RepositoryNotFoundError: "Check the name, and if it is private, log in with `hf auth login`",
            Exception: "Check the name and the network, or give a folder that holds the model's files",
        }
        raise FileNotFoundError(
            f"{name} is not a folder, and could not be fetched from the Hugging Face hub ({type(error).__name__}). "
            + next(remedy for kind, remedy in remedies.items() if isinstance(error, kind))
        ) from error
