"""What the fast half is in the middle of, in this thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tinygrad_gpt.backend import Array, to_device

Result = TypeVar("Result")


class _State(threading.local):
    formula: Any = None  # the `@fused` call that is collecting ops: see formulas.py
    call: Any = None  # the captured call that is putting work off: see capture/calls.py
    recording: Any = None  # what is writing launches down: see capture/recording.py
    batch: list[Any] | None = None  # CPU launches that wait for the end of `in_one_go`
    is_working = False  # is it running work that was put off?


this_thread = _State()


@contextmanager
def working(recording: Any = None) -> Iterator[None]:
    """Within the block nothing is put off. It is for a kernel's own use of ops and routines."""
    before = dict(vars(this_thread))
    vars(this_thread).update(formula=None, call=None, recording=recording, is_working=True)
    try:
        yield
    finally:
        vars(this_thread).clear()
        vars(this_thread).update(before)


@contextmanager
def in_one_go() -> Iterator[None]:
    """The block's CPU launches run at its end. Python is slow once a kernel has evicted it from the caches."""
    this_thread.batch = batch = list[Any]()
    try:
        yield
    finally:
        this_thread.batch = None
    if batch:
        batch[0][0](b"".join([packed for _, packed, _ in batch]))


def repeated(function: Callable[..., Result], *arguments: Any) -> Result:
    """For numpy's work inside a CPU kernel. A replay calls it again, and writes the result into the first one."""
    recording = this_thread.recording
    result: Result = function(*arguments) if recording is None else recording.repeat(function, arguments)
    return result


def upload(array: Array) -> Array:
    """A copy on the GPU. In a recording it is made before the graph starts, which can read nothing from the host."""
    recording = this_thread.recording
    return to_device(array.copy(), "cuda") if recording is None else recording.graph.upload(array)
