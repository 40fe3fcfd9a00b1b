"""What a Mac would meet, on stand-ins: a BLAS that is far faster than ours, and an LLVM that lists no features."""

import runpy
import time

import numpy as np
import pytest
from llvmlite import binding

import tinygrad_gpt as tg
from tests.op_table import assert_close
from tinygrad_gpt.kernels.cpu.products import blas, dots, gemm
from tinygrad_gpt.kernels.cpu.runtime import cache, native
from tinygrad_gpt.models import GPT2


@pytest.mark.parametrize(("ours", "theirs", "verdict"), [(0.02, 0, True), (0.02, 0.02, False)])
def test_the_measurement_is_made_once_and_kept(ours, theirs, verdict, monkeypatch, tmp_path):
    monkeypatch.setenv("TINYGRAD_GPT_CACHE", str(tmp_path))
    monkeypatch.setattr(np, "matmul", lambda *_: time.sleep(theirs))
    assert blas.is_faster_than(lambda *_: time.sleep(ours)) == verdict
    assert blas.is_faster_than(lambda *_: 1 / 0) == verdict


def test_with_nowhere_to_keep_it_nothing_is_measured(monkeypatch, tmp_path):
    monkeypatch.setenv("TINYGRAD_GPT_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "is_writable", lambda: False)
    assert not blas.is_faster_than(lambda *_: 1 / 0)


def test_training_on_blas_agrees_with_ours_and_repeats_bit_for_bit(monkeypatch):
    def losses(wrap):
        tg.manual_seed(0)
        model, ids = GPT2.from_preset("mini", num_layers=1), np.random.default_rng(0).integers(0, 256, (6, 65))
        optimizer = tg.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step():
            optimizer.zero_grad()
            for _ in range(2):
                (loss := model.loss(ids[:, :-1], ids[:, 1:]) * 0.5).backward()
            optimizer.step()
            return loss

        return [step().item() for _ in range(4)]

    ours, products, multiply = losses(tg.capture), [], blas.multiply
    monkeypatch.setattr(blas, "is_faster_than", lambda _: True)
    monkeypatch.setattr(gemm.blas, "multiply", lambda *operands: products.append(1) or multiply(*operands))
    captured, plain = losses(tg.capture), losses(lambda step: step)
    assert captured == plain and len(products) == 2 * 4 * 2 * 5 * 3  # ways, steps, passes, layers, products
    assert_close(plain, ours, 1e-5)


@pytest.mark.parametrize("listing", [lambda: binding.FeatureMap(), lambda: (_ for _ in ()).throw(RuntimeError())])
def test_a_mac_gets_sdot(listing, monkeypatch):
    monkeypatch.setattr(binding, "get_process_triple", lambda: "arm64-apple-darwin24.0.0")
    monkeypatch.setattr(binding, "get_host_cpu_name", lambda: "apple-m1")
    monkeypatch.setattr(binding, "get_host_cpu_features", listing)
    for name in ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"):
        monkeypatch.delenv(name, raising=False)
    binding.initialize_all_targets(), binding.initialize_all_asmprinters()
    on_a_mac = runpy.run_path(native.__file__)
    for name in ("FEATURES", "LANES"):
        monkeypatch.setattr(native, name, on_a_mac[name])
    lanes, dot = dots.available(dots.INT8_DOTS)[0]
    code = binding.parse_assembly(gemm.tiles.tile("entry", lanes, dot, "i32").source())
    assert dot.name == "sdot" and "sdot" in on_a_mac["_compiler"].emit_assembly(code)
