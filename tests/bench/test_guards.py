"""A benchmark must fail, and not report a slow path as ours."""

import itertools

import pytest

from bench.harness.cases import Case
from bench.sides import ours
from tinygrad_gpt import Tensor, nn
from tinygrad_gpt.nn import functional as F

TRAINING = Case("", "train", (), "mini", 1, 8, captured=True)
DECODING = Case("", "decode", (), "mini", 1, 8)


@pytest.fixture(autouse=True)
def small_ids(monkeypatch):
    monkeypatch.setattr(ours, "prompt_and_count", lambda case: ([[1]], 9))


@pytest.mark.parametrize("case", [TRAINING, DECODING])
def test_a_kernel_that_accepts_nothing(case, monkeypatch):
    ours.prepare(case, "ours", "cpu")()
    refusing = [kernel._replace(accepts=lambda *_: False) for kernel in F.linear.kernels["cpu"]]
    monkeypatch.setitem(F.linear.kernels, "cpu", refusing)
    with pytest.raises(RuntimeError, match="no kernel ran for linear"):
        ours.prepare(case, "ours", "cpu")


@pytest.mark.filterwarnings("ignore:capture cannot replay", "ignore:generation reads the whole window")
@pytest.mark.parametrize("case", [TRAINING, DECODING])
def test_a_lost_replay(case, monkeypatch):
    sizes = itertools.count(1)
    monkeypatch.setattr(nn.GELU, "forward", lambda self, x: F.gelu(x + Tensor([0.0] * next(sizes))[0]))
    with pytest.raises(RuntimeError, match="0 steps were replayed"):
        ours.prepare(case, "ours", "cpu")
