"""The one thread pool, through which every CPU kernel launches.

A launch posts its tasks on a shared board, and the caller and the workers claim them one at a time. The caller
never waits for a worker that has not started, so a busy machine costs no more than the cores that it takes. A
result depends on how the work was cut, never on who ran it.

A launch is plain bytes: its length, the address of `entry(arguments, task, tasks)`, how many tasks, and the arguments.
numba's own pools do not fit: `workqueue` aborts when two Python threads enter it, and OpenMP kills a forked child.
"""

import atexit
import ctypes
import os
import struct
import sys
import threading
from collections.abc import Sequence
from ctypes import CFUNCTYPE, c_char_p, c_int64, c_void_p
from pathlib import Path
from typing import Any

from tinygrad_gpt.backend import Array
from tinygrad_gpt.backend.host import thread_count
from tinygrad_gpt.kernels.cpu.runtime import native
from tinygrad_gpt.kernels.state import this_thread

POLLS_BEFORE_SLEEP = 1 << 17  # a few milliseconds: longer than the Python between two kernels
MIN_VALUES_PER_TASK = 8192  # below this, handing work over costs more than doing it
WRONG_ARRAY = 2  # what an entry may return, beside 0 and 1
PAUSES = {"x86_64": "call void @llvm.x86.sse2.pause()", "aarch64": "call void @llvm.aarch64.hint(i32 1)"}
PAUSES["arm64"] = PAUSES["aarch64"]  # Apple's name for it

_source = Path(__file__).with_name("pool.ll").read_text(encoding="utf-8")
_addresses = native.address_of(_source.replace("  PAUSE", PAUSES.get(native.TRIPLE.split("-")[0], "")), "run", "serve")
_run = CFUNCTYPE(c_int64, c_void_p, c_char_p, c_int64)(_addresses[0])
_serve = CFUNCTYPE(None, c_void_p, c_int64)(_addresses[1])
if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield


def tasks_for(values: int) -> int:
    """How many tasks a pass over this many values is worth."""
    return max(1, min(thread_count(), values // MIN_VALUES_PER_TASK))


def launch(layout: struct.Struct, words: Sequence[Any], arrays: Sequence[Array]) -> None:
    """Run one launch. It is `words`, then the arrays' ids: the kernel itself reads where their elements are."""
    if recording := this_thread.recording:
        arrays = recording.keep(arrays)
    packed = layout.pack(layout.size, *words, *map(id, arrays))
    if recording:
        recording.launched(run, packed)
    if this_thread.batch is None:
        run(packed)
    else:
        this_thread.batch.append((run, packed, arrays))


def run(launches: bytes) -> None:
    """Run launches that lie end to end, with no Python between them."""
    pool = _pool
    if pool.in_use.locked():  # another Python thread has the workers: do it all here
        failed = _run(_new_board(), launches, len(launches))
    else:
        with pool.in_use:
            if pool.sleepers or not pool.workers:
                pool.wake()
            failed = _run(pool.board, launches, len(launches))
    if failed & WRONG_ARRAY:
        raise TypeError("a CPU kernel was given an array of another dtype, rank or layout than it was compiled for")
    if failed:  # allocation is the only step of a kernel that can raise
        raise MemoryError("a CPU kernel could not allocate its workspace; use a smaller batch or context")


def _new_board() -> "ctypes.Array[c_void_p]":
    return (c_void_p * 34)(*[0] * 33, ctypes.cast(_yield, c_void_p))


class _Pool:
    def __init__(self) -> None:
        self.board = _new_board()
        self.in_use = threading.Lock()
        self.workers: list[threading.Thread] = []
        self.sleepers: list[threading.Event] = []
        self.closing = False

    def wake(self) -> None:
        while self.sleepers:
            self.sleepers.pop().set()
        while len(self.workers) < thread_count() - 1 and not self.closing:
            self.workers.append(threading.Thread(target=self.work, name="tinygrad_gpt worker", daemon=True))
            self.workers[-1].start()

    def work(self) -> None:
        alarm = threading.Event()
        while not self.closing:
            _serve(self.board, POLLS_BEFORE_SLEEP)
            self.sleepers.append(alarm)
            if not self.closing:
                alarm.wait()
            alarm.clear()

    def close(self) -> None:
        """No worker may be inside compiled code when the interpreter frees it."""
        self.closing = True
        self.wake()
        for worker in self.workers:
            worker.join(timeout=1)


def _replace_pool() -> None:
    global _pool
    _pool = _Pool()


_pool = _Pool()
atexit.register(lambda: _pool.close())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_pool)  # a child inherits no threads
