"""Is numpy's BLAS far faster than our product? Apple's should be, as it alone reaches the matrix unit of a Mac.

The answer is measured once and kept on disk, so that every later run rounds in the same way.
"""

import functools
import timeit
from collections.abc import Callable

import numpy as np

from tinygrad_gpt.backend import Array
from tinygrad_gpt.backend.host import thread_count
from tinygrad_gpt.kernels.cpu.runtime import cache, native
from tinygrad_gpt.kernels.state import working

CLEARLY = 2  # times as fast. A busy machine can make it seem a little so, and two pools of threads cost something
SIDE = 512  # of the matrices that are timed
LEAST_PRODUCTS = 1 << 22  # in a large product


@functools.cache
def is_faster_than(ours: Callable[[Array, Array, Array], object]) -> bool:
    key = cache.digest("BLAS", native.TARGET, np.__version__, np.__file__, thread_count())
    if cache.read(key) is None and cache.is_writable():
        operands = np.ones((3, SIDE, SIDE), np.float32)

        def seconds(product: Callable[..., object]) -> float:
            return min(timeit.repeat(lambda: product(*operands), number=1, repeat=6))

        with working():  # it is no part of a recording
            cache.write(key, bytes([all(seconds(ours) > CLEARLY * seconds(np.matmul) for _ in range(3))]))
    return cache.read(key) == b"\1"


def multiply(a: Array, b: Array, out: Array, bias: Array | None = None, accumulate: bool = False) -> None:
    if accumulate:
        out += np.matmul(a, b)
    else:
        np.matmul(a, b, out)
    if bias is not None and bias.size:
        out += bias
