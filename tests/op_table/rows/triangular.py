"""The triangular solve."""

import numpy as np

from tests.op_table.row import Row
from tinygrad_gpt import solve_triangular


def system(d):
    batch, n = (d.few(), d.few()), d.size([1, 2, 7, 16, 33])
    a = d.array(*d.narrowed(batch), n, n, scale=0.5 / n) + 2 * np.eye(n, dtype=d.dtype)
    options = {name: d.choice(True, False) for name in ("upper", "unitriangular")}
    return [a, d.array(*d.narrowed(batch), n, d.few())], options


def np_solve(a, b, upper, unitriangular):
    a = np.triu(a) if upper else np.tril(a)
    return np.linalg.solve(np.where(np.eye(a.shape[-1], dtype=bool), 1, a) if unitriangular else a, b)


ROWS = [Row("substitute", solve_triangular, np_solve, system)]
