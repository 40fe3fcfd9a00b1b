"""Memory for large results on the CPU. A training step would otherwise page-fault all its activations anew."""

import bisect
import contextlib
import ctypes
import math
import mmap
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt.backend import owner
from tinygrad_gpt.kernels.state import this_thread

FLOAT32 = np.dtype(np.float32)
SMALL_BYTES = 1 << 16  # the C allocator reuses smaller blocks by itself
CHUNK_BYTES = 1 << 25
LINE = 64  # of the cache
STAGGER = 5 * LINE  # between blocks, or those whose sizes are powers of two would fight for the same cache sets
IDLE_SECONDS = 30


class Chunk:
    def __init__(self, size: int) -> None:
        self.memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # private, also after a fork
        with contextlib.suppress(AttributeError, OSError):  # only Linux has it
            self.memory.madvise(mmap.MADV_HUGEPAGE)
        self.size, self.gaps, self.last_used = size, [(0, size)], time.monotonic()
        self.buffer: Callable[[], Any] = lambda: None  # a weak reference to what all its arrays refer to

    def take(self, size: int) -> int | None:
        """The start of the first gap that is large enough."""
        for index, (start, stop) in enumerate(self.gaps):
            if stop - start >= size:
                self.gaps[index : index + 1] = [(start + size, stop)] if stop - start > size else []
                return start
        return None

    def put_back(self, start: int, stop: int) -> None:
        """Gaps that touch become one, so any later size can use them."""
        gaps = self.gaps
        first = last = bisect.bisect(gaps, (start,))
        if last < len(gaps) and gaps[last][0] == stop:
            stop, last = gaps[last][1], last + 1
        if first and gaps[first - 1][1] == start:
            start, first = gaps[first - 1][0], first - 1
        gaps[first:last] = [(start, stop)]

    def is_idle(self) -> bool:
        return self.gaps == [(0, self.size)]


class Block(weakref.ref):  # type: ignore[type-arg]
    """A weak reference to an array, which knows the chunk and the offset where that lies."""

    __slots__ = ("place",)
    place: tuple[Chunk, int]


class Arena:
    """Cuts arrays out of large chunks. An array's block is free again when the last view of it has gone.

    A free block waits for the next array of its size. Before the arena grows, all such blocks are joined into gaps.
    An idle chunk goes back to the system unless it is within the `allowance`, which grows by whatever had to be
    fetched again after it was given back. So a loop keeps its memory from its second turn on, and a one-off does not.
    """

    def __init__(self, gives_back: bool = True) -> None:
        self.chunks: list[Chunk] = []
        self.gives_back, self.allowance, self.given_back = gives_back, 2 * CHUNK_BYTES, 0
        self.lock = threading.Lock()
        self._blocks: dict[tuple[Chunk, int], Block] = {}
        self._free: dict[int, list[Block]] = defaultdict(list)  # by size

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> NDArray[Any]:
        with self.lock:
            free = self._free[size]
            chunk, start = place = free.pop().place if free else self._cut(size)
            buffer = chunk.buffer()
            array = np.ndarray(shape, dtype, self._open(chunk) if buffer is None else buffer, start)
            block = self._blocks[place] = Block(array, free.append)
            block.place = place
        return array

    def untracked(self, array: NDArray[Any]) -> NDArray[Any]:
        """A view of the same memory. If that is this arena's, the view does not keep it from being used again."""
        buffer = owner(array).base
        for chunk in self.chunks if buffer is not None else ():
            if chunk.buffer() is buffer:
                offset = array.ctypes.data - ctypes.addressof(buffer)
                return np.ndarray(array.shape, array.dtype, chunk.memory, offset, array.strides)
        return array.view()

    def trim(self) -> None:
        with self.lock:
            self._join_free_blocks()
            self.chunks = [chunk for chunk in self.chunks if not chunk.is_idle()]

    def _open(self, chunk: Chunk) -> Any:
        buffer = (ctypes.c_char * chunk.size).from_buffer(chunk.memory)
        arena, own = weakref.ref(self), weakref.ref(chunk)  # or the chunk would keep both alive

        def on_idle(_: object) -> None:
            if (alive := arena()) and (idle := own()):
                alive._on_idle(idle)

        chunk.buffer = weakref.ref(buffer, on_idle)
        return buffer

    def _cut(self, size: int) -> tuple[Chunk, int]:
        size += -size % LINE + STAGGER
        # Free blocks are worth keeping while all fits in the first chunk. Beyond it, memory matters more than time.
        if self.chunks and (start := self.chunks[0].take(size)) is not None:
            return self.chunks[0], start
        self._join_free_blocks()
        for chunk in self.chunks:
            if (start := chunk.take(size)) is not None:
                return chunk, start
        if self.gives_back:  # whatever lies idle was too small
            self.chunks = [chunk for chunk in self.chunks if not chunk.is_idle()]
        try:
            self.chunks.append(chunk := Chunk(max(size, CHUNK_BYTES, min(4 * CHUNK_BYTES, 8 * size))))
        except (OSError, OverflowError):
            raise MemoryError(f"cannot allocate {size:,} bytes; use a smaller batch or context") from None
        regretted = min(chunk.size, self.given_back)
        self.allowance, self.given_back = self.allowance + regretted, self.given_back - regretted
        return chunk, chunk.take(size) or 0

    def _join_free_blocks(self) -> None:
        for size, free in self._free.items():
            while free:
                chunk, start = self._blocks.pop(free.pop().place).place
                chunk.put_back(start, start + size + -size % LINE + STAGGER)

    def _on_idle(self, idle: Chunk) -> None:
        """This may run in any thread, and even in the middle of `empty`, so it never waits for the lock."""
        if not self.gives_back or self.lock.locked():
            return
        with self.lock:
            idle.last_used = now = time.monotonic()
            total = sum(chunk.size for chunk in self.chunks)
            for chunk in self.chunks[:0:-1]:
                if chunk.buffer() is None and (total > self.allowance or now - chunk.last_used >= IDLE_SECONDS):
                    self._join_free_blocks()
                    self.chunks.remove(chunk)
                    self.allowance -= chunk.size * (total <= self.allowance)  # it was not needed for a long time
                    self.given_back, total = self.given_back + chunk.size, total - chunk.size


shared_arena = Arena()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(shared_arena, "lock", threading.Lock()))
# Once glibc has freed a block this large, it reuses smaller ones too, and stops mapping each one afresh. That does for
# numpy's temporaries what the arena does for the kernels. The memory is never touched.
np.empty(30 << 20, np.uint8)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any] = FLOAT32) -> NDArray[Any]:
    """An uninitialised array, in reused memory if it is large."""
    size = dtype.itemsize * math.prod(shape)
    if size < SMALL_BYTES:
        return np.empty(shape, dtype)
    recording = this_thread.recording
    arena: Arena = shared_arena if recording is None else recording.arena
    return arena.empty(shape, dtype, size)
