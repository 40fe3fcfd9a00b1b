"""The least that decoding could take: reading every weight once a token, on all threads, and nothing else."""

import math

import numpy as np

from bench.harness.cases import SMOL, Case
from bench.harness.runner import Work
from tinygrad_gpt import nn
from tinygrad_gpt.backend import as_dtype
from tinygrad_gpt.backend.host import thread_count
from tinygrad_gpt.kernels.cpu.runtime.compiler import Matrix, Task, VectorOut, parallel
from tinygrad_gpt.kernels.cpu.runtime.simd import add_product, load, repeat, total
from tinygrad_gpt.models import GPT2, load_model

LINE = 16


@parallel
def _read(task: Task, streams: Matrix, out: VectorOut) -> None:
    """Four distant streams a core, which is the fastest way to read that we know."""
    first = 4 * task[0]
    a = b = c = d = repeat(0, LINE)
    for i in range(0, streams.shape[1], LINE):
        a, b = add_product(a, load(streams, first, i, LINE), 1), add_product(b, load(streams, first + 1, i, LINE), 1)
        c, d = (
            add_product(c, load(streams, first + 2, i, LINE), 1),
            add_product(d, load(streams, first + 3, i, LINE), 1),
        )
    out[task[0]] = total(a) + total(b) + total(c) + total(d)


def prepare(case: Case, side: str, device: str) -> Work:
    with nn.init.skipped():
        modules = (load_model(SMOL) if case.model == SMOL else GPT2.from_preset(case.model)).modules()
    weights = sum(module.weight.size for module in modules if isinstance(module, nn.Linear))
    size = weights * as_dtype(case.precision.split()[0]).itemsize
    threads = thread_count()
    streams = np.ones((4 * threads, math.ceil(size / 16 / threads / LINE) * LINE), np.float32)
    out = np.empty(threads, np.float32)

    def read() -> None:
        for _ in range(case.length):
            _read(threads, streams, out)

    return read
