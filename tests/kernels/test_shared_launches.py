"""Launches that do several jobs, cut for any number of threads, against the definitions."""

import itertools

import numpy as np
import pytest

from tests.op_table import assert_close
from tinygrad_gpt import Tensor, nn, optim, profile, reference
from tinygrad_gpt.kernels.cpu.products import gemm
from tinygrad_gpt.kernels.cpu.runtime import threads
from tinygrad_gpt.nn import functional as F


@pytest.fixture(params=[1, 2, 6, 64], autouse=True)
def tasks(request, monkeypatch):
    for module in (gemm, threads):
        monkeypatch.setattr(module, "thread_count", lambda: request.param)
    monkeypatch.setattr(threads._pool, "wake", lambda: None)  # the work is cut for them, but no more are started


def both_ways(compute):
    with profile() as ran:
        got = compute()
    assert {row.name for row in ran.rows if row.implementation == "definition"} <= {"cast", "copy"}
    with reference():
        for actual, expected in zip(got, compute(), strict=True):
            assert_close(actual, expected, 1e-5)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize(("rows", "inner", "outer"), [(2003, 33, 50), (37, 3100, 45), (29, 70, 3100)])
def test_whichever_gradients_of_a_linear_are_needed_add_up_over_passes(rows, inner, outer):
    values = normal(rows, inner), normal(outer, inner), normal(outer)

    def gradients(needed):
        inputs = [Tensor(value, need) for value, need in zip(values, needed, strict=True)]
        for _ in range(2):
            F.linear(*inputs).backward(normal(rows, outer))
        return [x.grad.numpy() for x in inputs if x.requires_grad]

    for needed in filter(any, itertools.product([False, True], repeat=3)):
        both_ways(lambda needed=needed: gradients(needed))


def test_clipping_and_adam_over_arrays_of_unlike_sizes_and_ages():
    def weights():
        parameters = [nn.Parameter(normal(*shape)) for shape in [(3,), (301, 257), (1,), (), (70001,), (5, 2)]]
        optimizer = optim.AdamW(parameters, lr=0.1)
        for step in range(3):
            for parameter in parameters[2 - step :]:
                parameter.grad = normal(*parameter.shape) + step
            optim.clip_grad_norm(parameters, 1.0)
            optimizer.step()
        return [parameter.numpy() for parameter in parameters]

    both_ways(weights)
