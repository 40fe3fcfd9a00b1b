"""The pretend card: its memory, its streams and graph capture. It counts what the tests ask about."""

import ctypes
import math
import mmap
from collections import Counter
from contextlib import contextmanager

import numpy as np

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class OutOfMemoryError(MemoryError):
    pass


class Card:
    def __init__(self):
        self.streams, self.allocator, self.recorded = [Stream(null=True)], None, None
        self.reset()

    def reset(self):
        self.waits = 0  # how often the host has waited for the card
        self.launched = Counter()  # by kernel, with "cublas", "cudnn" and "graph"
        self.largest_allocation = math.inf

    def allocate(self, size):
        """Bytes that read as NaN or -1, aligned to 16, and ending at a page that nothing may touch."""
        if size > self.largest_allocation:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        if self.recorded is not None and self.allocator is None:
            raise RuntimeError("memory from the default pool was put into a graph, and the pool will reuse it")
        padded = -(-size // 16) * 16
        usable = -(-padded // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), np.uint8)
        _libc.mprotect(memory.ctypes.data + usable, mmap.PAGESIZE, 0)
        memory[:usable] = 0xFF
        return (self.allocator or (lambda block: block))(memory[usable - padded :][:size])

    def enqueue(self, work, stream=None):
        if stream is not None and stream != self.streams[-1].ptr:
            raise RuntimeError("work was sent to another stream than the current one")
        if self.recorded is None:
            work()
        else:
            self.recorded.append(work)

    def refuse_in_capture(self, what):
        if self.recorded is not None:
            raise RuntimeError(f"the current stream is capturing, so {what} are disallowed")

    def wait(self):
        self.refuse_in_capture("synchronous API calls")
        self.waits += 1


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else id(self)

    def __enter__(self):
        card.streams.append(self)
        return self

    def __exit__(self, *_):
        card.streams.pop()

    def synchronize(self):
        card.wait()

    def begin_capture(self):
        if not self.ptr or self is not card.streams[-1]:
            raise RuntimeError("capture needs a stream that is current and is not the default one")
        card.recorded = []

    def end_capture(self):
        graph, card.recorded = Graph(card.recorded), None
        return graph


class Graph:
    """Like the real one, it holds addresses and keeps no array alive."""

    def __init__(self, work):
        self._work = work

    def launch(self):
        card.launched["graph"] += 1
        for work in self._work:
            work()


class MemoryPool:
    def __init__(self, allocator=None):
        self._blocks = []

    def set_limit(self, size):
        pass

    def malloc(self, block):
        self._blocks.append(block)
        return block

    def free_all_blocks(self):
        self._blocks.clear()

    def total_bytes(self):
        return sum(block.size for block in self._blocks)


@contextmanager
def using_allocator(allocator):
    before, card.allocator = card.allocator, allocator
    try:
        yield
    finally:
        card.allocator = before


def at_address(address, dtype, shape, strides):
    """What a library sees: bare memory, and strides in elements."""
    dtype = np.dtype(dtype)
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (extent * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memory, strides=[stride * dtype.itemsize for stride in strides])


card = Card()
