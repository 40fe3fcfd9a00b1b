"""`x @ weight.T` for a few rows of x, as in decoding. The time is that of reading the weights once.

A core reads several distant streams faster than one, so each loop walks through distant rows of the weight at once.
Both loops add in the same order, so a row's result does not depend on how many rows there are.
"""

from typing import Any

from tinygrad_gpt.kernels.cpu.runtime.compiler import Matrix, MatrixOut, Strided, Task, f32, helper, inlined, share
from tinygrad_gpt.kernels.cpu.runtime.simd import LANES, add_product, itemsize, joined, load, prefetch, repeat, totals

MAX_ROWS = 16  # with more, packing the weights for `gemm` pays
LINES_AHEAD = 12
TILE = 4 * LANES
Four = tuple[int, int, int, int]


@helper
def _with_rest(x: Matrix, weight: Matrix, row: int, column: int, result: float) -> float:
    for k in range(x.shape[1] // LANES * LANES, x.shape[1]):
        result += x[row, k] * f32(weight[column, k])
    return result


@inlined
def _finish(x: Matrix, weight: Matrix, bias: Strided, out: MatrixOut, rows: Four, columns: Four, sums: object) -> None:
    """`sums` has a register for each of four results. They lack the bias, and the products that fill no register."""
    for i, result in enumerate(totals(sums)):
        added = f32(bias[0, columns[i]]) if bias.size else f32(0)
        if x.shape[1] % LANES:
            added = _with_rest(x, weight, rows[i], columns[i], added)
        out[rows[i], columns[i]] = result + added


@inlined
def _load_four(array: Matrix, rows: Four, k: int) -> Any:
    first = joined(load(array, rows[0], k, LANES), load(array, rows[1], k, LANES))
    return joined(first, joined(load(array, rows[2], k, LANES), load(array, rows[3], k, LANES)))


@helper
def _one_row(x: Matrix, weight: Matrix, bias: Strided, out: MatrixOut, start: int, stop: int) -> None:
    stride, line = (stop - start + 3) // 4, 64 // itemsize(weight)
    for w0 in range(start, start + stride):
        columns = w0, min(w0 + stride, stop - 1), min(w0 + 2 * stride, stop - 1), min(w0 + 3 * stride, stop - 1)
        sums, rows = repeat(0, TILE), (0, 0, 0, 0)
        for first in range(0, x.shape[1] - LANES + 1, line):
            for column in columns:
                prefetch(weight, column, first + LINES_AHEAD * line)
            for i in range(line // LANES):
                k = first + i * LANES
                if k + LANES <= x.shape[1]:
                    sums = add_product(sums, _load_four(weight, columns, k), _load_four(x, rows, k))
        _finish(x, weight, bias, out, rows, columns, sums)


@helper
def _several_rows(x: Matrix, weight: Matrix, bias: Strided, out: MatrixOut, start: int, stop: int) -> None:
    """Tiles of three weight rows by four rows of x. The next weight rows are fetched during the arithmetic."""
    stride, last, pace = (stop - start + 2) // 3, len(x) - 1, LANES // ((len(x) + 3) // 4)
    for w0 in range(start, start + stride):
        w1, w2, ahead = min(w0 + stride, stop - 1), min(w0 + 2 * stride, stop - 1), x.shape[1]
        first, second, third = (w0, w0, w0, w0), (w1, w1, w1, w1), (w2, w2, w2, w2)
        for x0 in range(0, len(x), 4):
            rows = x0, min(x0 + 1, last), min(x0 + 2, last), min(x0 + 3, last)
            a = b = c = repeat(0, TILE)
            for k in range(0, x.shape[1] - LANES + 1, LANES):
                for column in (w0, w1, w2):
                    prefetch(weight, column, ahead)
                ahead += pace
                values = _load_four(x, rows, k)
                a = add_product(a, _load_four(weight, first, k), values)
                b = add_product(b, _load_four(weight, second, k), values)
                c = add_product(c, _load_four(weight, third, k), values)
            _finish(x, weight, bias, out, rows, first, a)
            _finish(x, weight, bias, out, rows, second, b)
            _finish(x, weight, bias, out, rows, third, c)


@inlined
def share_of_product(task: Task, x: Matrix, weight: Matrix, bias: Strided, out: MatrixOut) -> None:
    """This task's columns of `out`. The weight may be float32, bfloat16 or int8."""
    start, stop = share(task, len(weight))
    if len(x) == 1:
        _one_row(x, weight, bias, out, start, stop)
    else:
        _several_rows(x, weight, bias, out, start, stop)
