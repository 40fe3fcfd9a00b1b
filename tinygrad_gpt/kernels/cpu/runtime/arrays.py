"""What the kernels' Python halves share: testing arrays, flattening them, and finding a place for a gradient.

A replay repeats only launches, so those halves do no arithmetic and make no copy except through `repeated`.
"""

from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array
from tinygrad_gpt.kernels.cpu.arena import FLOAT32, empty
from tinygrad_gpt.kernels.generator.arrays import contiguous

ABSENT = np.empty((0, 0), FLOAT32)  # in the place of a matrix that a kernel can do without


def absent(like: Array) -> Array:
    """The same, in the dtype of the matrix that it stands for, which saves compiling the kernel once more."""
    return ABSENT if like.dtype == FLOAT32 else ABSENT.astype(like.dtype)


def all_floats(first: Any, *others: Any) -> bool:
    """Are they all float32 or all bfloat16, and do they have elements? Any but the first may be None."""
    dtype = getattr(first, "dtype", None)
    if dtype is None or not (dtype == FLOAT32 or dtype.kind == "V"):
        return False
    for array in (first, *others):
        if array is not None and not (isinstance(array, np.ndarray) and array.dtype == dtype and array.size):
            return False
    return True


def all_float32(*arrays: Any) -> bool:
    """Is each one a float32 array that has elements, or None?"""
    for array in arrays:
        if array is not None and not (isinstance(array, np.ndarray) and array.dtype == FLOAT32 and array.size):
            return False
    return True


def as_rows(array: Array) -> Array:
    """(..., width) -> contiguous (rows, width)"""
    return contiguous(array).reshape(-1, array.shape[-1])


def destination(buffer: Array | None, shape: tuple[int, ...], dtype: Any = FLOAT32) -> tuple[Array, bool]:
    """Where to write a gradient, and whether to add to what is there."""
    if buffer is not None and buffer.flags.c_contiguous and buffer.dtype == dtype:
        return buffer, True
    return empty(shape, dtype), False
