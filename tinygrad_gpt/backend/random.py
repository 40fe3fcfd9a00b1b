"""Randomness is a seed and a counter that each draw advances, so any draw can be made again."""

from __future__ import annotations  # or the annotations would load numpy.random, which is slow

import os
import threading
from typing import Any

import numpy as np

from tinygrad_gpt.backend.arrays import Array, Shape
from tinygrad_gpt.backend.context import Switch, context, switched


class Stream:
    def __init__(self, *seed: int) -> None:
        self._lock = threading.Lock()
        self.reset(*seed)

    def reset(self, *seed: int) -> None:
        parts = [np.asarray(part).item() if isinstance(part, np.ndarray) else part for part in seed]
        for part in parts:
            if isinstance(part, bool) or not isinstance(part, int | np.integer) or part < 0:
                raise ValueError(f"a seed must be a whole number, 0 or more; got {part!r}")
        self.seed, self.counter = tuple(parts), 0

    def advance(self) -> np.random.SeedSequence:
        with self._lock:
            self.counter += 1
            return np.random.SeedSequence(self.seed, spawn_key=(self.counter,))


_global = Stream(int.from_bytes(os.urandom(8)))


def manual_seed(seed: int) -> None:
    """Make every later draw repeatable: initial weights, dropout, and sampling that has no seed of its own."""
    _global.reset(seed)


def seeded(*seed: int) -> Switch:
    """Within the block, draws come from a stream of its own. The trainer opens one for each step."""
    return switched(stream=Stream(*seed))


def current_stream() -> Stream:
    stream: Stream = context().stream or _global
    return stream


def generator() -> np.random.Generator:
    """One draw, as a generator of any amount of numbers on the host."""
    return np.random.default_rng(current_stream().advance())


def next_key() -> int:
    """One draw, as a number of 32 bits."""
    return int(current_stream().advance().generate_state(1)[0])


def random_bits(xp: Any, seed: Array, shape: Shape) -> Array:
    """32 bits an element: a hash of the seed and its flat index, so a kernel can redo any one of them alone."""
    u32 = np.uint32
    index = seed.flat_index(shape) if hasattr(seed, "flat_index") else xp.arange(int(np.prod(shape)), dtype=u32)
    bits = index * u32(0x9E3779B9) + seed
    bits = (bits ^ (bits >> u32(16)) ^ seed) * u32(0x85EBCA6B)  # the constants are MurmurHash3's
    bits = (bits ^ (bits >> u32(13))) * u32(0xC2B2AE35)
    return (bits ^ (bits >> u32(16))).reshape(shape)


def drop_threshold(p: float) -> int:
    """`random_bits` falls below this with probability `p`."""
    return min(int(p * 2**32), 2**32 - 1)
