"""An id on the GPU cannot be checked without waiting for it. So the GPU notes a bad one, and the host looks later.

While a note stands, optimizers leave the weights alone. The next read of any GPU array raises the error.
"""

import threading
from typing import Any, NamedTuple

import numpy as np

from tinygrad_gpt.backend.gpu import lasting


class Check(NamedTuple):
    what: str  # such as "token id"
    limit: int
    ignore: int | None = None
    least: int = 0  # an index may count from the end

    def error(self, bad_id: int) -> Exception:
        if self.what == "index":
            return IndexError(f"index {bad_id} is out of bounds for an axis of size {self.limit}")
        allowed = f"0 to {self.limit - 1}" + ("" if self.ignore is None else f", or {self.ignore} to ignore")
        return ValueError(f"{self.what} {bad_id} is out of range: there are {self.limit}, so use {allowed}")


class _Note(threading.local):
    array: Any = None  # on the device: the number of the check that failed or else 0, and the bad id
    is_unread = False


_note = _Note()
_numbers: dict[Check, int] = {}


def note_for(xp: Any, check: Check) -> tuple[Any, int]:
    """The note, and the number that this check is to write there."""
    if _note.array is None:
        with lasting(xp):
            _note.array = xp.zeros(2, np.int64)
    _note.is_unread = True
    return _note.array, _numbers.setdefault(check, len(_numbers) + 1)


def unread_note() -> Any:
    """None if nothing has been checked on the GPU since the last read."""
    return _note.array if _note.is_unread else None


def raise_if_noted() -> None:
    if _note.is_unread:
        _note.is_unread = False
        number, bad_id = _note.array.get().tolist()
        if number:
            _note.array.fill(0)
            raise list(_numbers)[number - 1].error(bad_id)
