"""The kernels in a real process: threads, forks, the cache on disk, and life without numba."""

import importlib
import itertools
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.op_table import all_ops
from tinygrad_gpt import KernelWarning, manual_seed, profile
from tinygrad_gpt.backend import host
from tinygrad_gpt.models import GPT2, Llama

STEP = """
import numpy as np
from tinygrad_gpt import manual_seed, optim
from tinygrad_gpt.models import GPT2

def step(_=None):
    manual_seed(0)
    model, ids = GPT2.from_preset("mini", num_layers=1), np.arange(8 * 64).reshape(8, 64) % 251
    optimizer = optim.AdamW(model.parameters())
    model.loss(ids, ids).backward()
    optim.clip_grad_norm(model.parameters(), 1.0)
    optimizer.step()
    return model.loss(ids, ids).item()
"""


def run(code, before="", **environment):
    script = before + STEP + textwrap.dedent(code)
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | environment, timeout=600
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def loss():
    return float(run("print(step())", OMP_NUM_THREADS="2").stdout)


@pytest.mark.parametrize(
    "make", [lambda: GPT2.from_preset("mini", dropout=0.1), lambda: Llama.from_preset("llama-mini")]
)
def test_a_model_runs_on_kernels(make):
    model, ids = make(), np.zeros((2, 16), int)
    with profile() as ran:
        model.loss(ids, ids).backward()
        model.generate([1, 2], 2)
    plain = {row.name.removesuffix(" backward") for row in ran.rows if row.implementation == "definition"}
    assert plain <= {
        "add",
        "maximum",
        "index",
        "reshape",
        "swapaxes",
        "split_at",
        "cast",
        "multiply",
        "sin",
        "cos",
    }


def test_python_threads_compute_at_once_and_get_the_same_bits():
    def make():
        manual_seed(0)
        return GPT2.from_preset("mini", num_layers=1)

    def work(model):
        ids = np.arange(256).reshape(4, 64)
        for _ in range(5):
            model.loss(ids, ids).backward()
        return model.head.weight.grad.tolist(), shared.generate([1, 2, 3], 30, seed=0)

    shared, models = make(), [make() for _ in range(4)]
    alone = work(make())
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, models)) == [alone] * 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_computes(loss):
    code = """
        import multiprocessing
        step()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(*pool.map(step, range(2)), step())
    """
    assert list(map(float, run(code, OMP_NUM_THREADS="2").stdout.split())) == [loss] * 3


@pytest.mark.parametrize("threads", [1, 7, 64])
def test_any_number_of_threads(threads, loss):
    result, count = run(
        "import threading; print(step(), threading.active_count())", OMP_NUM_THREADS=str(threads)
    ).stdout.split()
    assert (float(result), int(count)) == (pytest.approx(loss, abs=1e-5), threads)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_affinity_sets_the_thread_count():
    code = """
        import os
        from tinygrad_gpt.backend.host import thread_count
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(thread_count())
    """
    assert run(code, OMP_NUM_THREADS="").stdout == "1\n"


@pytest.mark.parametrize(
    ("limit", "alone", "halved"), [("250000 100000", 3, 2), ("max 100000", 64, 64), (None, 64, 64)]
)
def test_a_containers_quota_limits_the_threads(limit, alone, halved, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(host, "allowed_cores", lambda: set(range(64)))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if limit:
        (tmp_path / "cpu.max").write_text(limit)
    assert (host.thread_count.__wrapped__(), host.within_quota(64, sharers=2)) == (alone, halved)


def test_without_numba_the_definitions_run_with_one_notice(loss):
    result = run("print(step())", before="import sys; sys.modules['numba'] = None")
    assert float(result.stdout) == pytest.approx(loss, abs=1e-5)
    assert result.stderr.count("KernelWarning:") == 1
    assert "pip install numba" in result.stderr


def test_a_kernel_that_fails_to_load_warns_once_with_the_cause(loss):
    result = run("step(); print(step())", before="import sys; sys.modules['tinygrad_gpt.kernels.cpu.ops.loss'] = None")
    assert float(result.stdout) == pytest.approx(loss, abs=1e-5)
    assert result.stderr.count("KernelWarning:") == 1
    assert "ModuleNotFoundError" in result.stderr


def test_where_numbas_private_names_have_moved_the_definitions_run(loss, tmp_path):
    before = "import numba; del numba.core.compiler_lock"
    result = run("print(step())", before=before, TINYGRAD_GPT_CACHE=str(tmp_path))
    assert float(result.stdout) == pytest.approx(loss, abs=1e-5) and "KernelWarning" in result.stderr


def test_importing_and_small_arithmetic_load_nothing_heavy():
    small = "import sys, tinygrad_gpt; x = tinygrad_gpt.ones(3, 3); (x @ x * x + x).tanh()"
    loaded = run(f"{small}; print(*sys.modules)").stdout.split()
    assert not {"numba", "scipy", "torch", "transformers", "tokenizers", "huggingface_hub", "matplotlib"} & set(loaded)


BOTH_KINDS = """
    from tinygrad_gpt import nn, ones
    x = nn.functional.embedding([0], ones(1, 64, requires_grad=True))
    print(round(nn.GELU()(x)[0, 0].item(), 4))
"""


def cache_state(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_a_cache_is_used_read_only_and_mended_when_damaged(tmp_path):
    def compiles(before=""):
        state, result = cache_state(tmp_path), run(BOTH_KINDS, before, TINYGRAD_GPT_CACHE=str(tmp_path))
        assert (result.stdout, "Warning" in result.stderr) == ("0.8413\n", False)
        assert ("Compiling" in result.stderr) == (cache_state(tmp_path) != state)
        return "Compiling" in result.stderr

    assert compiles()
    assert not compiles("import os, tempfile; os.access = lambda *_: False; tempfile.mkdtemp = None")
    damages = itertools.cycle(
        [lambda b: b[:40], lambda b: b[:100] + bytes(4096) + b[4196:], lambda b: b[:-8] + b"12345678"]
    )
    for path, damage in zip((tmp_path / "kernels").iterdir(), damages, strict=False):
        path.write_bytes(damage(path.read_bytes()))
    assert compiles()
    assert not compiles()


@pytest.mark.slow
def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    result = run(BOTH_KINDS, TINYGRAD_GPT_CACHE=str(tmp_path / "file"))
    assert "TINYGRAD_GPT_CACHE" in result.stderr
    assert ("Warning" in result.stderr, result.stdout) == (False, "0.8413\n")


@pytest.mark.parametrize(("module", "name"), [("decode", "_store_and_attend"), ("linear", "_few_rows")])
def test_a_decoding_kernel_that_does_not_compile_gives_a_warning_and_the_definition(module, name, monkeypatch):
    model = GPT2.from_preset("mini", num_layers=1)
    expected = model.generate([1, 2], 10, seed=0)
    kernels = importlib.import_module(f"tinygrad_gpt.kernels.cpu.ops.{module}")

    def broken(*arguments):
        open(arguments)  # noqa: SIM115, PTH123

    kernel = kernels.parallel(getattr(kernels, name).body)  # takes the same arguments, and is not compiled yet
    kernel.body = broken
    monkeypatch.setattr(kernels, name, kernel)
    for op in all_ops().values():
        monkeypatch.setattr(op, "kernels", dict(op.kernels))
    with pytest.warns(KernelWarning, match="broken did not compile"):
        assert model.generate([1, 2], 10, seed=0) == expected


@pytest.mark.slow
def test_kernels_compiled_for_a_cpu_without_wide_registers(loss, tmp_path):
    code = "from tinygrad_gpt.kernels.cpu.runtime.simd import LANES; print(LANES, step())"
    lanes, result = run(code, NUMBA_CPU_NAME="generic", TINYGRAD_GPT_CACHE=str(tmp_path)).stdout.split()
    assert (lanes, float(result)) == ("4", pytest.approx(loss, abs=1e-5))


@pytest.mark.slow
def test_kernels_laid_out_for_the_other_of_avx2_and_avx_512(loss, tmp_path):
    """The vectors are portable, so any CPU can run either layout."""
    other = "from tinygrad_gpt.kernels.cpu.runtime import native; native.LANES = 8 if native.LANES == 16 else 16"
    result = run("print(step())", before=other, TINYGRAD_GPT_CACHE=str(tmp_path))
    assert float(result.stdout) == pytest.approx(loss, abs=1e-5)
