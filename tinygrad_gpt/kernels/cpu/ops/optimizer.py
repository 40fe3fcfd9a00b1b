"""Clipping: one launch for all the arrays, and one pass over each, with no temporaries."""

import itertools
import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from numba import types
from numpy.typing import NDArray

from tinygrad_gpt.backend import Array
from tinygrad_gpt.kernels.cpu.arena import FLOAT32
from tinygrad_gpt.kernels.cpu.runtime.compiler import Task, Vector, inlined, parallel, share
from tinygrad_gpt.kernels.cpu.runtime.simd import elements_of
from tinygrad_gpt.kernels.cpu.runtime.threads import tasks_for
from tinygrad_gpt.kernels.state import repeated, this_thread
from tinygrad_gpt.optim.clipping import global_norm, scale_all

Totals = Annotated[NDArray[np.float64], types.float64[::1]]
Table = Annotated[NDArray[np.int64], types.int64[:, ::1]]


def _all_dense(arrays: list[Array], *_: object) -> bool:
    """Each is one writable run, and all are float32 or all bfloat16."""
    dtype = arrays[0].dtype
    is_dense = all([type(x) is np.ndarray and x.dtype == dtype and x.flags.carray and x.size for x in arrays])
    return is_dense and (dtype == FLOAT32 or dtype.kind == "V")


def _table_of(arrays: Sequence[Array]) -> tuple[int, Table, Array]:
    """Their tasks; a row of their ids, then one of where they end; and a sample of their dtype."""
    arrays = this_thread.recording.keep(arrays) if this_thread.recording else arrays
    ends = list(itertools.accumulate([array.size for array in arrays]))
    return tasks_for(ends[-1]), np.array([list(map(id, arrays)), ends], np.int64), np.empty(0, arrays[0].dtype)


@inlined
def _part(task: Task, table: Table, index: int) -> tuple[int, int]:
    """The elements of one array that fall to this task, when all are laid end to end."""
    start, stop = share(task, table[-1, -1])
    begin = table[-1, index - 1] if index else 0
    first = max(0, start - begin)
    return first, max(first, min(stop, table[-1, index]) - begin)


@parallel
def _sum_squares(task: Task, table: Table, like: Vector, totals: Totals) -> None:
    total = 0.0
    for index in range(table.shape[1]):
        x = elements_of(table[0, index], like, _part(task, table, index))
        for i in range(len(x)):
            total += np.float64(x[i]) * np.float64(x[i])
    totals[task[0]] = total


@global_norm.kernel("cpu", accepts=_all_dense)
def global_norm_kernel(arrays: list[Array]) -> Array:
    tasks, table, like = _table_of(arrays)
    _sum_squares(tasks, table, like, totals := np.empty(tasks))
    return repeated(lambda: np.array(math.sqrt(sum(totals.tolist()))))


@parallel
def _scale(task: Task, table: Table, like: Vector, factors: Totals) -> None:
    factor = factors[0]
    for index in range(table.shape[1] if factor != 1 else 0):
        x = elements_of(table[0, index], like, _part(task, table, index))
        for i in range(len(x)):
            x[i] *= factor


@scale_all.kernel("cpu", accepts=_all_dense)
def scale_all_kernel(arrays: list[Array], factor: Array) -> None:
    _scale(*_table_of(arrays), factor.reshape(1))
