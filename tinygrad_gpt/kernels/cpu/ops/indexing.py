"""Adding at integer indices. numpy's `add.at` is quick only for one index into a vector."""

import math
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array
from tinygrad_gpt.kernels.cpu.arena import empty
from tinygrad_gpt.kernels.cpu.ops.embedding import _add_rows
from tinygrad_gpt.kernels.cpu.runtime.arrays import all_float32
from tinygrad_gpt.kernels.cpu.runtime.threads import tasks_for
from tinygrad_gpt.kernels.generator.arrays import contiguous
from tinygrad_gpt.tensor.ops.indexing import add_many

NARROW = 8  # shorter rows are not worth sharing among threads


def _accepts(total: Array, at: tuple[Any, ...], values: Array) -> bool:
    is_whole = all(isinstance(part, np.ndarray) and part.dtype != bool for part in at)
    return is_whole and all_float32(total, values) and total.flags.c_contiguous


@add_many.kernel("cpu", accepts=_accepts)
def add_many_kernel(total: Array, at: tuple[Array, ...], values: Array) -> None:
    """The indexed axes are taken as one, which numbers the rows."""
    leading, width = total.shape[: len(at)], math.prod(total.shape[len(at) :])
    rows = np.arange(math.prod(leading)).reshape(leading)[at].reshape(-1)  # this also checks the indices
    if width == 1:
        np.add.at(total.reshape(-1), rows, values.reshape(-1))
    else:
        tasks = 1 if width < NARROW else tasks_for(values.size)
        sums = empty((tasks, width + 16))  # with a cache line between tasks
        order, parts = rows.argsort(kind="stable"), contiguous(values).reshape(-1, width)
        _add_rows(tasks, rows, order, parts, sums, total.reshape(-1, width))
