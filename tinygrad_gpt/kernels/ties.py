"""Hand-written code stands in for a definition only while that is the one that it was tested against.

tested.json lists, for each such op, the names that its definition reads, at any depth, each with a digest of its
source. When a user has edited or patched one of them, the definition runs. `python -m tests.ties` writes the file.
"""

import contextlib
import functools
import hashlib
import importlib
import inspect
import json
import operator
import re
from pathlib import Path
from typing import Any

from tinygrad_gpt.backend.profiling import note_slow_path
from tinygrad_gpt.tensor.operation import is_ours, op

TESTED = Path(__file__).with_name("tested.json")


@functools.cache
def tested() -> dict[str, Any]:
    found: dict[str, Any] = json.loads(TESTED.read_text(encoding="utf-8"))
    return found


def digest_of_text(source: str) -> str:
    """Comments and empty lines do not count."""
    lines = [re.sub(r"\s*(^|\s)#.*", "", line) for line in source.splitlines()]
    return hashlib.sha256("\n".join(filter(str.strip, lines)).encode()).hexdigest()[:12]


def digest(value: Any) -> str | None:
    """Of a constant, or of one of the library's functions. None for anybody else's."""
    value = value.definition if isinstance(value, op) else getattr(value, "fget", value)
    if not callable(value):
        return digest_of_text(repr(value))
    if not is_ours(value):
        return None
    inner = getattr(value, "__wrapped__", None)  # such as the function under `takes_dim`
    return _of_code(value.__code__) if inner is None else digest(inner)


@functools.cache
def _of_code(code: Any) -> str | None:
    with contextlib.suppress(OSError):
        return digest_of_text(inspect.getsource(code))
    return None


def place_of(name: str) -> tuple[Any, str]:
    """From "nn.layers:Linear.forward" to the namespace that holds it, and its key there."""
    module, _, path = name.partition(":")
    *classes, key = path.split(".")
    return vars(functools.reduce(getattr, classes, importlib.import_module(f"tinygrad_gpt.{module}"))), key


class Tie:
    def __init__(self, name: str) -> None:
        self.name, self.names = name, tested()["reads"][name]
        self.namespaces: list[Any] = []
        self.keys: list[str] = []
        self.values: list[Any] | None = None
        self.changed: str | None = None

    def holds(self) -> bool:
        """It is asked on each call, so the sources are compared only when some object is another than last time."""
        try:
            if list(map(operator.getitem, self.namespaces, self.keys)) != self.values:
                self._compare()
        except (AttributeError, KeyError, ImportError, ValueError):  # a name has gone
            self.values, self.changed = None, "its module"
        if self.changed:
            note_slow_path(f"'{self.name}' runs as defined, as {self.changed} has been edited or patched")
        return not self.changed

    def _compare(self) -> None:
        places = list(map(place_of, self.names))
        values = [namespace[key] for namespace, key in places]
        digests = zip(self.names, map(digest, values), strict=True)
        changed = next((name.partition(":")[2] for name, found in digests if found != tested()["digests"][name]), None)
        places += [(vars(value), "definition") for value in values if isinstance(value, op)]
        self.changed, self.values = changed, [namespace[key] for namespace, key in places]
        self.namespaces, self.keys = [namespace for namespace, _ in places], [key for _, key in places]
