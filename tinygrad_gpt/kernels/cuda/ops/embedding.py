"""Embedding, and the check of ids that are already on the device."""

from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from tinygrad_gpt.backend import Array
from tinygrad_gpt.backend.bad_ids import Check
from tinygrad_gpt.kernels.cuda.arrays import all_real, dense, destination
from tinygrad_gpt.kernels.cuda.launch import THREADS, Launcher, blocks_for, pack_for
from tinygrad_gpt.kernels.cuda.ops.first_use import Example, Numbers, checked_kernel
from tinygrad_gpt.nn.functional.layers import embedding_lookup
from tinygrad_gpt.tensor.operation import VJP
from tinygrad_gpt.tensor.ops.indexing import note_bad_ids

_note_bad_ids = Launcher("embedding.cu", "note_bad_ids")
_lookup = Launcher("embedding.cu", "lookup")
_choose_owners = Launcher("embedding.cu", "choose_owners")
_clear_sums = Launcher("embedding.cu", "clear_sums")
_add_rows = Launcher("embedding.cu", "add_rows")
_add_sums = Launcher("embedding.cu", "add_sums")


@checked_kernel(
    note_bad_ids,
    lambda *_, **__: True,
    examples=lambda _: [
        ((np.array([3, -100, 9, 0]), np.zeros(2, np.int64)), {"number": 2, "check": Check("id", 9, -100)})
    ],
)
def note_bad_ids_kernel(ids: Array, note: Array, *, number: int, check: Check) -> Array:
    safe, bounds = cupy.empty(ids.shape, np.int64), (check.least, check.limit, check.ignore or 0)
    _note_bad_ids(blocks_for(ids.size), THREADS, dense(ids), safe, note, ids.size, *bounds, number)
    return safe


def _examples(numbers: Numbers) -> Iterator[Example]:
    yield (numbers(5, 16), numbers.ids(4, 2, 6)), {}
    yield (numbers(9, 3), numbers.ids(5, 7)), {}


@checked_kernel(
    embedding_lookup,
    lambda weight, ids: all_real(weight) and weight.ndim == 2 and ids.size and ids.dtype == np.int64,
    examples=_examples,
)
def embedding_lookup_kernel(weight: Array, ids: Array) -> tuple[Array, VJP]:
    ids, width = dense(ids), weight.shape[1]
    y = cupy.empty((*ids.shape, width), weight.dtype)
    variant: dict[str, Any] = {"pack": pack_for(weight.dtype, width), "real": weight.dtype}  # one module serves all
    _lookup.per_pack(y, dense(weight), ids, y, y.size, width, width=width)

    def backward(grad: Array, needed: Sequence[bool], into: Sequence[Array | None]) -> list[Array]:
        (table, adding), blocks = destination(into[0], weight), blocks_for(grad.size)
        if not adding:
            table.fill(0)
        owners, sums = cupy.empty(len(weight), np.int64), cupy.empty((min(ids.size, len(weight)), width), np.float64)
        shared = ids, owners, sums, grad.size, width, ids.size < len(weight)
        _choose_owners(blocks_for(ids.size), THREADS, ids, owners, ids.size, **variant)
        _clear_sums(blocks, THREADS, *shared, **variant)
        _add_rows(blocks, THREADS, *shared, dense(grad), **variant)
        _add_sums(blocks, THREADS, *shared, table, **variant)
        return [table]

    return y, VJP(backward)
