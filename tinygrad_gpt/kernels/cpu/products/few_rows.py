"""`x @ weight.T` for a few rows of x, as in decoding. The time is that of reading the weights once.

A core reads several distant streams faster than one, so each loop walks through distant rows of the weight at once.
Both loops add in the same order, so a row's result does not depend on how many rows there are.
"""

from tinygrad_gpt.kernels.cpu.runtime.compiler import Matrix, MatrixOut, Strided, Task, f32, helper, inlined, share
from tinygrad_gpt.kernels.cpu.runtime.simd import LANES, add_product, itemsize, load, prefetch, repeat, total

MAX_ROWS = 16  # with more, packing the weights for `gemm` pays
LINES_AHEAD = 12


@inlined
def _finish(x: Matrix, weight: Matrix, bias: Strided, out: MatrixOut, row: int, column: int, sums: object) -> None:
    result = total(sums) + (f32(bias[0, column]) if bias.size else f32(0))
    for k in range(x.shape[1] // LANES * LANES, x.shape[1]):
        result += x[row, k] * f32(weight[column, k])
    out[row, column] = result


@helper
def _one_row(x: Matrix, weight: Matrix, bias: Strided, out: MatrixOut, start: int, stop: int) -> None:
    stride, line = (stop - start + 3) // 4, 64 // itemsize(weight)
    for w0 in range(start, start + stride):
        w1, w2, w3 = min(w0 + stride, stop - 1), min(w0 + 2 * stride, stop - 1), min(w0 + 3 * stride, stop - 1)
        s0 = s1 = s2 = s3 = repeat(0, LANES)
        for first in range(0, x.shape[1] - LANES + 1, line):
            for row in (w0, w1, w2, w3):
                prefetch(weight, row, first + LINES_AHEAD * line)
            for i in range(line // LANES):
                k = first + i * LANES
                if k + LANES <= x.shape[1]:
                    values = load(x, 0, k, LANES)
                    s0 = add_product(s0, load(weight, w0, k, LANES), values)
                    s1 = add_product(s1, load(weight, w1, k, LANES), values)
                    s2 = add_product(s2, load(weight, w2, k, LANES), values)
                    s3 = add_product(s3, load(weight, w3, k, LANES), values)
        for column, sums in ((w0, s0), (w1, s1), (w2, s2), (w3, s3)):
            _finish(x, weight, bias, out, 0, column, sums)


@helper
def _several_rows(x: Matrix, weight: Matrix, bias: Strided, out: MatrixOut, start: int, stop: int) -> None:
    """Tiles of three weight rows by four rows of x. The next weight rows are fetched during the arithmetic."""
    stride, last = (stop - start + 2) // 3, len(x) - 1
    for w0 in range(start, start + stride):
        w1, w2 = min(w0 + stride, stop - 1), min(w0 + 2 * stride, stop - 1)
        for x0 in range(0, len(x), 4):
            x1, x2, x3 = min(x0 + 1, last), min(x0 + 2, last), min(x0 + 3, last)
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = c0 = c1 = c2 = c3 = repeat(0, LANES)
            passes = (len(x) + 3) // 4
            ahead, pace = x.shape[1] + x0 // 4 * x.shape[1] // passes, LANES // passes
            for k in range(0, x.shape[1] - LANES + 1, LANES):
                prefetch(weight, w0, ahead)
                prefetch(weight, w1, ahead)
                prefetch(weight, w2, ahead)
                ahead += pace
                a, b, c = load(weight, w0, k, LANES), load(weight, w1, k, LANES), load(weight, w2, k, LANES)
                values = load(x, x0, k, LANES)
                a0, b0, c0 = add_product(a0, a, values), add_product(b0, b, values), add_product(c0, c, values)
                values = load(x, x1, k, LANES)
                a1, b1, c1 = add_product(a1, a, values), add_product(b1, b, values), add_product(c1, c, values)
                values = load(x, x2, k, LANES)
                a2, b2, c2 = add_product(a2, a, values), add_product(b2, b, values), add_product(c2, c, values)
                values = load(x, x3, k, LANES)
                a3, b3, c3 = add_product(a3, a, values), add_product(b3, b, values), add_product(c3, c, values)
            for row, sums in ((x0, (a0, b0, c0)), (x1, (a1, b1, c1)), (x2, (a2, b2, c2)), (x3, (a3, b3, c3))):
                for i, column in enumerate((w0, w1, w2)):
                    _finish(x, weight, bias, out, row, column, sums[i])


@inlined
def share_of_product(task: Task, x: Matrix, weight: Matrix, bias: Strided, out: MatrixOut) -> None:
    """This task's columns of `out`. The weight may be float32, bfloat16 or int8."""
    start, stop = share(task, len(weight))
    if len(x) == 1:
        _one_row(x, weight, bias, out, start, stop)
    else:
        _several_rows(x, weight, bias, out, start, stop)
