"""Clipping and counting a step, each over all parameters in one or two launches."""

from typing import Any

import cupy
import numpy as np

from tinygrad_gpt.backend import Array
from tinygrad_gpt.kernels.cuda.launch import BFLOAT16, FLOAT32, THREADS, Launcher, blocks_for, threads_for
from tinygrad_gpt.kernels.cuda.ops.first_use import Numbers, checked_kernel
from tinygrad_gpt.kernels.state import upload
from tinygrad_gpt.optim.clipping import global_norm, scale_all
from tinygrad_gpt.optim.elementwise import count_step

_sum_squares = Launcher("optimizer.cu", "sum_squares")
_root_of_sum = Launcher("optimizer.cu", "root_of_sum")
_scale_all = Launcher("optimizer.cu", "scale_all")
_count_step = Launcher("optimizer.cu", "count_step")
CHUNK = 8192  # elements a block


def _table(arrays: list[Array]) -> tuple[Array, int]:
    """The kernels' `Entry` for each tensor, and how many blocks they need. The upload does not wait."""
    table = np.array([(0, array.size, array.data.ptr) for array in arrays], np.int64)
    ends = (-(-table[:, 1] // CHUNK)).cumsum()
    table[1:, 0] = ends[:-1]
    return upload(table), int(ends[-1])


def _accepts_all(arrays: list[Array], *_: Any) -> bool:
    """The table holds bare addresses, so nothing after this checks them."""
    dtype = arrays[0].dtype
    fit = all(isinstance(x, cupy.ndarray) and x.dtype == dtype and x.size and x.flags.c_contiguous for x in arrays)
    return fit and dtype in (FLOAT32, BFLOAT16)


def _some(numbers: Numbers) -> list[Array]:
    return [numbers(3, 5), numbers(CHUNK + 7), numbers(1)]


@checked_kernel(global_norm, _accepts_all, examples=lambda numbers: [((_some(numbers),), {})])
def global_norm_kernel(arrays: list[Array]) -> Array:
    table, blocks = _table(arrays)
    partial, norm = cupy.empty(blocks, np.float64), cupy.empty((), np.float64)
    _sum_squares(blocks, THREADS, table, len(arrays), partial, real=arrays[0].dtype)
    _root_of_sum(1, threads_for(blocks), partial, blocks, norm, real=arrays[0].dtype)
    return norm


@checked_kernel(scale_all, _accepts_all, examples=lambda numbers: [((_some(numbers), np.array(0.3)), {})])
def scale_all_kernel(arrays: list[Array], factor: Array) -> None:
    table, blocks = _table(arrays)
    _scale_all(blocks, THREADS, table, len(arrays), cupy.asarray(factor, np.float64), real=arrays[0].dtype)


@checked_kernel(
    count_step,
    lambda counters, skip: all(isinstance(x, cupy.ndarray) and x.dtype == np.int64 for x in counters),
    examples=lambda _: [(([np.array(0), np.array(3)], skip), {}) for skip in (None, np.array(True))],
)
def count_step_kernel(counters: list[Array], skip: Array | None) -> None:
    _count_step(blocks_for(len(counters)), THREADS, _table(counters)[0], len(counters), skip)
