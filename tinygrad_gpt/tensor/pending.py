"""Values that are not there yet. Inside `@fused` and `capture`, the fast half puts work off so as to do it in one go.

Without the fast half nothing is ever pending, and `computed(array)` is `array`.
"""

from typing import Any, Protocol

import numpy as np

from tinygrad_gpt.backend import Array, Shape


class Pending:
    """Stands in the place of an array. Ops and routines take it as they take one."""

    __slots__ = ("__weakref__", "device", "dtype", "shape", "size")
    shape: Shape
    size: int
    dtype: np.dtype[Any]
    device: str

    def result(self, briefly: bool) -> Array:
        """Do the work. What this gives may be pending too."""
        raise NotImplementedError


class Work(Protocol):
    def finish_with(self, array: Array, to_write: bool) -> None:
        """Do what is yet to write to this array, and with `to_write` what is yet to read it. None stands for all."""

    def finish_nodes(self) -> None:
        """Give each node that has been made its inputs and its backward."""


unfinished: list[Work] = []  # of every thread, the innermost last


def computed(array: Array, *, to_write: bool = False, briefly: bool = False) -> Array:
    """The array with its values in it. If the caller keeps no reference to it, `briefly` may save a copy."""
    while isinstance(array, Pending):
        array = array.result(briefly)
    for work in unfinished[::-1]:
        work.finish_with(array, to_write)
    return array


def finish() -> None:
    """For work that writes to bare arrays, which a user may read at any time with no word to anyone."""
    computed(None)


def finish_nodes() -> None:
    for work in unfinished[::-1]:
        work.finish_nodes()
