"""Settings in JSON and TOML, nested no deeper than the code that walks them can follow."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

MAX_DEPTH = 100
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def parsed(parse: Callable[..., Any], *arguments: Any) -> Any:
    """`parse(*arguments)`, or a ValueError if that is nested too deep."""
    try:
        value = parse(*arguments)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [child for some in children for child in some if isinstance(child, dict | list)]):
            return value
    raise ValueError(TOO_DEEP)


def read_object(path: Path, remedy: str = "fetch or save it again") -> dict[str, Any]:
    """A file that holds one JSON object."""
    try:
        if not isinstance(value := parsed(json.loads, path.read_bytes()), dict):
            raise ValueError(f"it holds a {type(value).__name__}")
    except ValueError as error:
        raise ValueError(f"{path} is not a JSON object ({error}); {remedy}") from None
    return value


def read_optional(path: Path) -> dict[str, Any]:
    """The same for a file that need not be there."""
    return read_object(path) if path.is_file() else {}


def write_object(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
