"""Matrix multiplication: `out = scale * (a @ b)`, plus a bias or what `out` held.

It is cut to fit the memory hierarchy. A block of `b` stays in the L2 cache and a few rows of `a` in L1, and they meet
one tile of `out` at a time, in registers. `a` is read where it lies if each row is one run of memory.

The blocks are the same for every dtype, since their depth counts 32-bit words. Only the packing and the tile differ.
"""

from typing import Annotated, Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from tinygrad_gpt.backend.host import thread_count
from tinygrad_gpt.kernels.cpu.products import blas, tiles
from tinygrad_gpt.kernels.cpu.products.tiles import HAS_BFLOAT16, LANES, PANEL_ROWS, TILE_COLUMNS, TILE_ROWS
from tinygrad_gpt.kernels.cpu.runtime.arrays import absent
from tinygrad_gpt.kernels.cpu.runtime.compiler import (
    Heads,
    HeadsOut,
    MatrixOut,
    Strided,
    StridedOut,
    Task,
    f32,
    helper,
    inlined,
    parallel,
    share,
    subroutine,
)
from tinygrad_gpt.kernels.cpu.runtime.simd import address_of, free, itemsize, malloc, memset, poke
from tinygrad_gpt.kernels.state import repeated
from tinygrad_gpt.models.quantized import INT8_GROUP

BLOCK_ROWS = 96
BLOCK_DEPTH, BLOCK_COLUMNS = (384, 256) if LANES == 16 else (192, 384)  # CPUs with AVX-512 have the larger L2 cache
SUM_ROWS = 1152  # of a bfloat16 result wait in float32 at once, so that each value is rounded only once
MIN_PRODUCTS_PER_TASK = 1 << 17

# A matrix of any dtype, so that the product is compiled once: address, rows, columns, the two strides and item size.
Block = Annotated[tuple[int, int, int, int, int, int], types.UniTuple(types.int64, 6)]


@inlined
def block(x: NDArray[Any]) -> Block:
    return address_of(x), x.shape[0], x.shape[1], x.strides[0], x.strides[1], itemsize(x)


@helper
def _part(x: Block, top: int, bottom: int, left: int, right: int) -> Block:
    address, rows, columns, down, across, size = x
    return address + top * down + left * across, min(bottom, rows) - top, min(right, columns) - left, down, across, size


@subroutine
def _multiply(a: Block, b: Block, out: Block, scale: float, scales: Block, bias: Block, accumulate: bool) -> None:
    """`a`'s values are times `scale`, or if they are int8, times the one of `scales` for their row and group."""
    of_a, rows, inner, a_down, a_along, a_size = a
    of_b, _, columns, b_down, b_across, b_size = b
    of_out, _, _, out_down, _, out_size = out
    per_word = 4 if a_size == 1 else 2 if HAS_BFLOAT16 and a_size == b_size == 2 else 1
    lines = min(inner, BLOCK_DEPTH) + LANES + 1  # of a panel: a turned square may reach past its end
    a_pitch, b_pitch, sums_down = 4 * PANEL_ROWS * lines, 4 * TILE_COLUMNS * lines, 4 * BLOCK_COLUMNS + 64
    a_bytes, b_bytes = BLOCK_ROWS // PANEL_ROWS * a_pitch, (min(columns, BLOCK_COLUMNS) // TILE_COLUMNS + 1) * b_pitch
    is_one_pass = inner <= per_word * BLOCK_DEPTH and inner % per_word == 0
    sum_rows = 0 if out_size == 4 else TILE_ROWS if is_one_pass else rows
    memory = malloc(128 + 4 * BLOCK_COLUMNS + a_bytes + b_bytes + sum_rows * sums_down)
    if not memory:
        raise MemoryError
    of_scale = memory + -memory % 64
    first_row = of_scale + 64
    packed_b = first_row + 4 * BLOCK_COLUMNS
    packed_a = packed_b + b_bytes
    sums = packed_a + a_bytes
    poke(of_scale, scale)
    for left in range(0, columns, BLOCK_COLUMNS):
        width, of_bias, k = min(BLOCK_COLUMNS, columns - left), first_row, 0
        if bias[1] <= 0:
            memset(first_row, 0, 4 * width)
        elif bias[5] == 2:
            tiles.widen_rows(bias[0] + 2 * left, 0, first_row, 0, 1, width)
        else:
            of_bias = bias[0] + 4 * left
        while k < inner:
            group = per_word if inner - k >= per_word else 1  # an odd bfloat16 at the end is widened
            depth, source = min(BLOCK_DEPTH, (inner - k) // group), of_b + k * b_down + left * b_across
            if group == 4:
                tiles.pack_int8(source, b_down, b_across, depth, width, packed_b, b_pitch)
            elif group == 2:
                tiles.pair_b(source, b_down, b_across, depth, width, packed_b, b_pitch)
            elif b_size == 2:
                tiles.widen_b(source, b_down, b_across, depth, width, packed_b, b_pitch)
            else:
                tiles.pack_b(source, b_down, b_across, depth, width, packed_b, b_pitch)
            is_packed = a_along != a_size or group * a_size != 4
            for top in range(0, rows, TILE_ROWS):
                source, down, height = of_a + top * a_down + k * a_along, a_down, min(TILE_ROWS, rows - top)
                if is_packed and top % BLOCK_ROWS == 0:
                    layout = source, a_along, a_down, depth, min(BLOCK_ROWS, rows - top), packed_a, a_pitch
                    if group == 2:
                        tiles.pair_a(*layout)
                    elif a_size == 2:
                        tiles.widen_a(*layout)
                    else:
                        tiles.pack_a(*layout)
                if is_packed:
                    source, down = packed_a + top % BLOCK_ROWS // PANEL_ROWS * a_pitch + 4 * (top % PANEL_ROWS), 4
                result = target = of_out + top * out_down + out_size * left
                target_down = out_down
                if out_size == 2:
                    target, target_down = sums + (0 if is_one_pass else top) * sums_down, sums_down
                    if accumulate and not k:
                        tiles.widen_rows(result, out_down, target, sums_down, height, width)
                start, start_down = (target, target_down) if accumulate or k else (of_bias, 0)
                for j in range(0, width, TILE_COLUMNS):
                    factors = int(is_packed), source, down, packed_b + j // TILE_COLUMNS * b_pitch, depth
                    places = target + 4 * j, target_down, start + 4 * j, start_down, height, width - j
                    if group == 4:
                        own = scales[0] + top * scales[3] + k // INT8_GROUP * 4
                        tiles.int8_tile(*factors + places + (own, scales[3]))
                    elif group == 2:
                        tiles.bfloat16_tile(*factors + places + (of_scale, 0))
                    else:
                        tiles.float32_tile(*factors + places + (of_scale, 0))
                if out_size == 2 and k + group * depth == inner:
                    tiles.round_rows(target, sums_down, result, out_down, height, width)
            k += group * depth
    free(memory)


@subroutine
def multiply_blocks(
    index: int, count: int, a: Block, b: Block, out: Block, scale: float, scales: Block, bias: Block, accumulate: bool
) -> None:
    """One of `count` parts of the product. The parts are cut so as to read the least of `a` and `b`."""
    height, inner, width = a[1], a[2], b[2]
    across, least = count, height + width / count
    if width < count * BLOCK_COLUMNS // 2 or height >= width:  # else whole blocks of columns, each packed only once
        for cuts in range(count - 1, 0, -1):
            reads = height * cuts / count + width / cuts
            if count % cuts == 0 and reads <= least:
                across, least = cuts, reads
    first, last = share((index // across, count // across), (height + TILE_ROWS - 1) // TILE_ROWS)
    left, right = share((index % across, across), (width + TILE_COLUMNS - 1) // TILE_COLUMNS)
    left, right, step = left * TILE_COLUMNS, right * TILE_COLUMNS, SUM_ROWS if out[5] == 2 else height + TILE_ROWS
    b, bias = _part(b, 0, inner, left, right), _part(bias, 0, 1, left, right)
    for top in range(first * TILE_ROWS, min(last * TILE_ROWS, height), step):
        bottom = min(top + step, last * TILE_ROWS)
        own_a, own_scales = _part(a, top, bottom, 0, inner), _part(scales, top, bottom, 0, inner)
        _multiply(own_a, b, _part(out, top, bottom, left, right), scale, own_scales, bias, accumulate)


@inlined
def multiply_share(
    index: int, count: int, a: Strided, b: Strided, out: StridedOut, scale: float, bias: Strided, accumulate: bool
) -> None:
    """Each may be float32 or bfloat16. The rows of `out` and of `bias` (one row, or none) are adjacent in memory."""
    multiply_blocks(index, count, block(a), block(b), block(out), scale, block(bias), block(bias), accumulate)


@inlined
def multiply(a: Strided, b: Strided, out: StridedOut, scale: float, bias: Strided, accumulate: bool) -> None:
    """The whole product on one thread."""
    multiply_share(0, 1, a, b, out, scale, bias, accumulate)


@parallel
def _gemm(task: Task, a: Strided, b: Strided, out: StridedOut, bias: Strided) -> None:
    multiply_share(task[0], task[1], a, b, out, f32(1), bias, False)


def tasks_for_product(rows: int, inner: int, columns: int) -> int:
    """One a thread; or one for each block of a wide result, so that a slow core holds nobody up."""
    threads = min(thread_count(), rows * inner * columns // MIN_PRODUCTS_PER_TASK) or 1
    return columns // BLOCK_COLUMNS if columns >= 4 * threads * BLOCK_COLUMNS else threads


def gemm(a: Strided, b: Strided, out: MatrixOut, bias: Strided | None = None) -> MatrixOut:
    """The product on all threads. No side may be empty."""
    if goes_to_blas(a, b):
        repeated(blas.multiply, a, b, out, bias)
    else:
        _ours(a, b, out, bias)
    return out


def _ours(a: Strided, b: Strided, out: MatrixOut, bias: Strided | None = None) -> None:
    _gemm(tasks_for_product(len(a), *b.shape), a, b, out, absent(out) if bias is None else bias)


def goes_to_blas(a: Strided, b: Strided) -> bool:
    return a.itemsize == b.itemsize == 4 and a.size * b.shape[1] >= blas.LEAST_PRODUCTS and blas.is_faster_than(_ours)


@parallel
def _gemm_batch(task: Task, a: Heads, b: Heads, out: HeadsOut) -> None:
    for item in range(*share(task, a.shape[0] * a.shape[1])):
        i, j = divmod(item, a.shape[1])
        multiply(a[i, j], b[i, j], out[i, j], f32(1), a[i, j, :0], False)


def gemm_batch(a: Heads, b: Heads, out: MatrixOut) -> None:
    """One product for each index of the first two axes. `out` is contiguous."""
    out = out.reshape(*a.shape[:3], b.shape[3])
    count, threads = a.shape[0] * a.shape[1], tasks_for_product(a.size, b.shape[3], 1)
    if count >= threads:
        _gemm_batch(threads, a, b, out)
    else:
        for index in np.ndindex(a.shape[:2]):
            gemm(a[index], b[index], out[index])
