"""Which functions of the engine and the layers this program has replaced. One that loads its models will lack them."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from tinygrad_gpt.nn.module import Module
from tinygrad_gpt.tensor import op

OWN_CODE = {*sys.stdlib_module_names, "tinygrad_gpt", "numpy"}
LOST = object()  # in the place of a function that was patched before it could be remembered
_stock: dict[Any, dict[str, Any]] = {}


def remember_code() -> None:
    """Of the files that a forward pass may enter, and of their classes and ops."""
    for name, file in list(sys.modules.items()):
        members = vars(file).values() if file and name.startswith("tinygrad_gpt.") else ()
        classes = [x for x in members if isinstance(x, type) and x.__module__ == name]
        if name.startswith(("tinygrad_gpt.tensor", "tinygrad_gpt.nn")) or any(issubclass(x, Module) for x in classes):
            for owner in (file, *classes, *(x for x in members if isinstance(x, op))):
                code = {key: value for key, value in _members(owner).items() if callable(value)}
                _stock[owner] = {key: LOST if _is_a_users(value) else value for key, value in code.items()}


def _members(owner: Any) -> dict[str, Any]:
    bases = owner.__mro__[-2::-1] if isinstance(owner, type) else [owner]
    return {key: value for base in bases for key, value in vars(base).items()}


def _is_a_users(value: Any) -> bool:
    home = getattr(value, "__globals__", {}).get("__name__", "tinygrad_gpt")
    return home.partition(".")[0] not in OWN_CODE and not home.startswith("namedtuple_")


def patches() -> dict[tuple[Any, str], Any]:
    """For each owner and name that has been patched, the library's own function."""
    now = {owner: _members(owner) for owner in _stock}
    return {(owner, key): own for owner in now for key, own in _stock[owner].items() if now[owner].get(key) is not own}


@contextlib.contextmanager
def unpatched() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for (owner, key), own in patches().items():
            if own is LOST:
                raise ValueError(f"{key} was patched before tinygrad_gpt.models was imported; import that first")
            from unittest import mock

            stack.enter_context(mock.patch.object(owner, key, own, create=True))
        yield
