"""Values that are nested in tuples, lists and dicts."""

from collections.abc import Callable
from typing import Any


def tree_map(change: Callable[[Any], Any], tree: Any) -> Any:
    """The same containers, with `change` applied to all else."""
    if isinstance(tree, dict):
        return {key: tree_map(change, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        kind = getattr(tree, "_make", tuple if isinstance(tree, tuple) else list)  # a NamedTuple stays one
        return kind([tree_map(change, item) for item in tree])
    return change(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    tree_map(found.append, tree)
    return found
