"""The matrix product's inner loop: a few rows of `a` times one panel of `b`, with all the sums in registers.

It is written once, over 32-bit words, and `dots.py` says what a word holds. Strides count bytes.
"""

import ctypes
import warnings
from typing import Any

import numpy as np
from llvmlite import binding
from numba import types

from tinygrad_gpt.backend.profiling import KernelWarning
from tinygrad_gpt.kernels.cpu.products import dots, packing
from tinygrad_gpt.kernels.cpu.products.dots import Dot
from tinygrad_gpt.kernels.cpu.runtime import native
from tinygrad_gpt.kernels.cpu.runtime.assembly import Assembly
from tinygrad_gpt.kernels.loading import SLOWER
from tinygrad_gpt.models.quantized import INT8_GROUP

LANES = native.LANES
TILE_ROWS, TILE_COLUMNS = 6, 64 if LANES == 16 else 16  # the sums take 24 registers of AVX-512 or NEON, or 12 of AVX2
PANEL_ROWS = 48  # of `a`, where that is packed: whole tiles, and whole registers
LINE = 64  # bytes
TILE = "i64 %is_packed, ptr %a, i64 %down, ptr %b, i64 %depth, ptr %out, i64 %out_down, "
TILE += "ptr %start, i64 %start_down, i64 %rows, i64 %columns, ptr %scales, i64 %scales_down"


def _write_tile(f: Assembly, dot: Dot, lanes: int, total: str, width: int, along: int) -> None:
    """`out = start + scales * (a @ b)`, for at most TILE_ROWS rows and `width` columns. Most of a step is spent here.

    Floats have one scale, and int8 has one for each row and group.
    `along`, from one column of `a` to the next, is a constant: every instruction counts where two threads share a core.
    """
    a, down, b, depth, out, out_down, start, start_down, rows, columns, scales, scales_down = f.parameters[1:]
    last, registers = f.binary("sub", rows, 1), range(0, width, lanes)
    numbers = [f.call("smin", f"i64 {i}", last) for i in range(TILE_ROWS)]  # missing rows repeat the last
    rows_of_a, rows_of_out = (
        [f.after(x, f.binary("mul", i, step)) for i in numbers] for x, step in ((a, down), (out, out_down))
    )
    for row in rows_of_out:
        for line in range(0, 4 * width, LINE):
            f.prefetch(f.after(row, line))
    vector, count = f"<{lanes} x float>", TILE_ROWS * len(registers)

    def sums_over(first: str, stop: str) -> list[str]:
        sums = [f"<{lanes} x {total}> zeroinitializer"] * count

        def add_outer_product(k: str) -> None:
            in_b, in_a = f.after(b, f.binary("mul", k, 4 * TILE_COLUMNS)), f.binary("mul", k, along)
            row_of_b = [f.load(f"<{lanes} x i32>", f.after(in_b, 4 * j)) for j in registers]
            for i, row in enumerate(rows_of_a):
                word = f.splat(f.load("i32", f.after(row, in_a)), lanes)
                for at, words in enumerate(row_of_b, i * len(registers)):
                    sums[at] = dot.write(f, sums[at], word, words)

        whole = f.binary("sub", stop, f.binary("urem", stop, dot.unroll))
        with f.each(first, whole, dot.unroll, sums) as k:
            for turn in range(dot.unroll):
                add_outer_product(f.binary("add", k, turn))
        with f.each(whole, stop, 1, sums) as k:
            add_outer_product(k)
        return sums

    if total == "float":
        results, scale = sums_over("i64 0", depth), f.splat(f.load("float", scales), lanes)
    else:  # each group's integer sums are scaled, and added to floats that wait on the stack
        places, words = [f.after("ptr %stack", 4 * lanes * at) for at in range(count)], INT8_GROUP // 4
        for place in places:
            f.store(f"{vector} zeroinitializer", place)
        with f.each("i64 0", depth, words) as k:
            sums = sums_over(k, f.call("smin", f.binary("add", k, words), depth))
            for i, number in enumerate(numbers):
                own = f.after(
                    f.after(scales, f.binary("mul", number, scales_down)), f.binary("udiv", k, words), "float"
                )
                scale = f.splat(f.load("float", own), lanes)
                for at in range(i * len(registers), (i + 1) * len(registers)):
                    value = f.convert("sitofp", sums[at], "float")
                    f.store(f.call("fmuladd", value, scale, f.load(vector, places[at])), places[at])
        results, scale = [f.load(vector, place) for place in places], f.splat("float 1.0", lanes)

    for is_whole in (True, False):
        with f.when(f.binary("icmp sge" if is_whole else "icmp slt", columns, width)):
            masks = ["" if is_whole else f.first_lanes(f.binary("sub", columns, j), lanes) for j in registers]
            for i, row in enumerate(rows_of_out):
                with f.when(f.binary("icmp sgt", rows, i)):
                    first = f.after(start, f.binary("mul", start_down, i))
                    for j, mask, value in zip(registers, masks, results[i * len(registers) :], strict=False):
                        before = f.load(vector, f.after(first, 4 * j), mask)
                        f.store(f.call("fmuladd", value, scale, before), f.after(row, 4 * j), mask)


def tile(name: str, lanes: int, dot: Dot, total: str) -> Assembly:
    """A narrow edge takes half the work, and a float `a` may be packed. `total` is the type of the sums."""
    f = Assembly(name, TILE)
    f.lines.append(f"%stack = alloca float, i32 {TILE_ROWS * TILE_COLUMNS}, align 64")
    is_narrow = f.binary("icmp sle", "i64 %columns", TILE_COLUMNS // 2)
    for packed in range(2 if total == "float" else 1):
        with f.when(f.binary("icmp eq", f.parameters[0], packed)):
            for narrow in range(2):
                with f.when(f.binary("icmp eq", is_narrow, narrow)):
                    _write_tile(f, dot, lanes, total, TILE_COLUMNS >> narrow, 4 * PANEL_ROWS if packed else 4)
    return f


def try_tile(lanes: int, dot: Dot, total: str, a: Any, b: Any) -> Any:
    """`a @ b` on one tile. `a` is (TILE_ROWS, depth) words, and `b` is (depth, TILE_COLUMNS) words as packed."""
    out, one = np.zeros((TILE_ROWS, TILE_COLUMNS), np.float32), np.ones(len(b), np.float32)
    run = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 14)(native.address_of(tile("entry", lanes, dot, total).source())[0])
    results = out.ctypes.data, out.strides[0]
    run(0, a.ctypes.data, a.strides[0], b.ctypes.data, len(b), *results, *results, *out.shape, one.ctypes.data, 0)
    return out


def best_int8() -> tuple[int, Dot]:
    """An instruction that has never run on hardware must first agree with its twin."""
    best, twin = (dots.available(dots.INT8_DOTS)[at] for at in (0, -1))
    if not best[1].is_tried:
        draw = np.random.default_rng(0).integers
        a, b = (draw(-127, 128, shape, np.int8) for shape in ((TILE_ROWS, 4 * 7), (7, 4 * TILE_COLUMNS)))
        if not np.array_equal(try_tile(*best, "i32", a, b), try_tile(*twin, "i32", a, b)):
            warnings.warn(f"{best[1].name} is wrong on this CPU, so it is not used: {SLOWER}", KernelWarning, 1)
            return twin
    return best


def _for_numba(*functions: Assembly) -> list[Any]:
    """Kernels call them by name, which keeps addresses, that differ between runs, out of the cached code."""
    addresses = native.address_of("".join(f.source() for f in functions), *(f.name for f in functions))
    for f, address in zip(functions, addresses, strict=True):
        binding.add_symbol(f"tinygrad_gpt_{f.name}", address)
    return [
        types.ExternalFunction(f"tinygrad_gpt_{f.name}", types.int64(*[types.int64] * len(f.parameters)))
        for f in functions
    ]


_bfloat16, _int8 = dots.available(dots.BFLOAT16_DOTS)[0], best_int8()
HAS_BFLOAT16 = bool(_bfloat16[1].needs)  # without the instruction, bfloat16 is widened as it is packed
INT8_SHIFT = _int8[1].shift

float32_tile, bfloat16_tile, int8_tile = _for_numba(
    tile("float32_tile", LANES, dots.FLOAT32, "float"),
    tile("bfloat16_tile", *_bfloat16, "float") if HAS_BFLOAT16 else Assembly("bfloat16_tile", TILE),
    tile("int8_tile", *_int8, "i32"),
)
pack_a, widen_a, pair_a, pack_b, widen_b, pair_b = _for_numba(
    *(
        packing.pack(f"{verb}_{side}", panel, size, group)
        for side, panel in (("a", PANEL_ROWS), ("b", TILE_COLUMNS))
        for verb, size, group in (("pack", 4, 1), ("widen", 2, 1), ("pair", 2, 2))
    )
)
pack_int8, widen_rows, round_rows = _for_numba(
    packing.pack("pack_int8", TILE_COLUMNS, 1, 4, INT8_SHIFT),
    packing.convert("widen_rows", 2),
    packing.convert("round_rows", 4),
)
