"""`bench.gpu_check` and the GPU's part of `bench`, on a large card and on a T4, with and without other packages."""

import dataclasses
import functools
import json
import re
import runpy
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest

from bench.gpu_check import __main__ as gpu_check
from bench.gpu_check import packages, parts, targets
from bench.harness.cases import SUITES
from bench.harness.runner import Timing
from tests.cuda.models import built
from tests.training import tiny


@pytest.fixture
def parity(cupy, tmp_path, monkeypatch):
    """On models that are small enough for the emulator."""
    from bench.gpu_check import parity

    text = tmp_path / "corpus.txt"
    text.write_text(tiny.TEXT[:2000], encoding="utf-8")
    models = {name: functools.partial(built, name.lower().replace("-", ""), "cpu") for name in parity.MODELS}
    for name, value in {"MODELS": models, "TIME": 64, "MANY_ROWS": 32, "MINI_STEPS": 2}.items():
        monkeypatch.setattr(parity, name, value)
    monkeypatch.setattr(parity.Recipe, "load", lambda name: tiny.recipe({"data.text": [str(text)]}))
    return parity


@pytest.fixture
def t4(card, cupy, monkeypatch):
    monkeypatch.setattr(cupy.cuda, "Device", lambda: SimpleNamespace(id=0, compute_capability="75"))
    monkeypatch.setattr(cupy.cuda.runtime, "memGetInfo", lambda: (15_000 << 20, 15_360 << 20))


@pytest.mark.slow
@pytest.mark.parametrize("part", ["kernels", "training", "decoding", "mini"])
def test_the_parts_pass(parity, part, capsys):
    assert parity.run(getattr(parity, part)()) and "n/a" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("part", ["kernels", "training", "decoding"])
def test_the_parts_pass_on_a_t4_without_bfloat16(parity, t4, part, capsys):
    assert parity.run(getattr(parity, part)())
    for line in capsys.readouterr().out.splitlines():
        assert line.startswith("n/a" if "bfloat16" in line else "ok"), line


def test_a_failure_is_reported_and_the_next_check_runs(parity, capsys):
    assert not parity.run(iter([("first", lambda: str(1 / 0)), ("second", lambda: "fine")]))
    printed = capsys.readouterr().out
    assert printed.startswith("FAILED first") and "ZeroDivisionError" in printed and "ok     second" in printed


@pytest.mark.parametrize(("gigabytes", "batches"), [(16, [4]), (80, [16]), (2, [])])
def test_a_batch_in_float32_is_halved_until_it_fits(t4, cupy, monkeypatch, gigabytes, batches):
    from bench.harness import card

    monkeypatch.setattr(cupy.cuda.runtime, "memGetInfo", lambda: (0, gigabytes * 10**9))
    *training, decoding = card.fitted(SUITES["gpu"])
    assert [(each.batch, each.name) for each in training] == [(n, f"train small, {n} x 1024") for n in batches]
    assert decoding == SUITES["gpu"][-1]


def test_only_an_h100_is_held_to_its_targets():
    small = dataclasses.replace(targets.SMALL, batch=4)
    timings = [Timing(small, "ours", "cuda", [1.0]), Timing(small, "torch.compile", "cuda", [2.0])]
    lines = list(targets.verdicts(timings, "Tesla T4"))
    assert lines[0].startswith("met") and [line[:3] for line in lines if "H100" in line] == ["n/a"] * 2


@pytest.mark.peers
@pytest.mark.parametrize(("major", "dtype"), [(7, "float32"), (8, "bfloat16")])
def test_a_peer_gets_bfloat16_only_on_a_card_that_has_it(monkeypatch, major, dtype):
    import torch

    from bench.sides import hugging_face

    answers = {"is_available": True, "current_device": 0, "_check_bf16_tensor_supported": True}
    for name, answer in (answers | {"get_device_properties": SimpleNamespace(major=major)}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert torch.cuda.is_bf16_supported()  # by emulation, on the older card

    def to(device, chosen):
        raise SystemExit(str(chosen))

    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_config", lambda _: SimpleNamespace(to=to))
    with pytest.raises(SystemExit, match=f"^torch.{dtype}$"):
        hugging_face.prepare(targets.DECODE, "transformers", "cuda")


def test_a_crash_hides_nothing_and_one_archive_is_left(cupy, tmp_path, monkeypatch):
    """The timed parts only write down a made-up time."""
    save = "from bench.gpu_check.targets import *; save(Timing(MINI, 'ours', '{}', [{}]), Path({!r}))"
    code = {
        "kernels": "1 / 0",
        "ours": save.format("cuda", 1, str(tmp_path)),
        "cpu": save.format("cpu", 8, str(tmp_path)),
    }
    monkeypatch.setattr(parts, "_command", lambda name, _: [sys.executable, "-c", code.get(name, "")])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("bench.harness.report.peak_flops", lambda *_: 1e12)
    (tmp_path / "profile.log").write_text("of an earlier card")
    with pytest.raises(SystemExit, match="True"):
        gpu_check.main(["--only", *code, "--out", str(tmp_path)])
    with zipfile.ZipFile(tmp_path / "gpu_check.zip") as archive:
        summary = archive.read("summary.txt").decode()
        assert "cpu: ok" in summary and "8.00x" in summary and "Traceback" not in summary
        assert summary.endswith("FAILED: kernels.\n") and "benchmarks.png" in archive.namelist()
        assert b"ZeroDivisionError" in archive.read("kernels.log") and "profile.log" not in archive.namelist()


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        (["ok", "ok"], "PASSED on [^,]*$"),
        (["ok", "OUT OF TIME"], "PASSED on .*, without torch.compile"),
        (["OUT OF TIME", "ok"], "FAILED: kernels"),
        (["skipped", "skipped"], "NO VERDICT: no part could run"),
        (["ok"], "NO VERDICT: it was stopped"),
    ],
)
def test_the_verdict(cupy, verdicts, expected):
    chosen = ["kernels", "torch.compile"]
    outcomes = [parts.Outcome(name, verdict, 1, "") for name, verdict in zip(chosen, verdicts, strict=False)]
    assert re.match(expected, gpu_check.verdict(outcomes, chosen))


@pytest.mark.parametrize(("cores", "first", "last"), [(16, 240, 620), (2, 720, 1860)])
def test_the_first_parts_have_time_to_compile(tmp_path, monkeypatch, cores, first, last):
    monkeypatch.setattr(parts, "thread_count", lambda: cores)
    ends = [end for _, end in parts.stages(parts.PARTS, tmp_path)]
    assert (ends[0], ends[-1]) == (first, last)


def test_it_imports_nothing_that_windows_lacks(monkeypatch):
    for name in ("resource", "fcntl"):
        monkeypatch.setitem(sys.modules, name, None)
    for path in (*parts.ROOT.glob("bench/gpu_check/*.py"), *parts.ROOT.glob("bench/harness/*.py")):
        if path.stem != "parity":  # it needs CuPy
            runpy.run_path(path)


def without(modules, code):
    """Runs it on the stand-in, in a process in which these cannot be imported."""
    start = "import pytest, sys; from tests.cuda import stand_in; stand_in.install(pytest.MonkeyPatch())\n"
    command = [sys.executable, "-c", f"{start}sys.modules.update(dict.fromkeys({modules}))\n{code}"]
    return subprocess.run(command, capture_output=True, text=True, cwd=parts.ROOT, timeout=600)


OTHERS = [*packages.PACKAGES, "llvmlite", "typer", "jinja2", "huggingface_hub"]


def test_with_only_numpy_and_cupy_it_starts_and_says_what_that_costs(card, tmp_path):
    done = without(OTHERS, f"from bench.gpu_check.__main__ import main; main(['--out', {str(tmp_path)!r}])")
    assert "tomli-w is not installed, which costs the parts shakespeare, mini." in done.stdout, done.stderr
    assert "matplotlib is not installed, which costs the chart." in done.stdout
    assert "kernels: skipped (0 s)\nit needs ml_dtypes" in re.sub(r"\d+ s", "0 s", done.stdout)
    assert "NO VERDICT" in done.stdout and done.returncode == 1 and not done.stderr


@pytest.mark.slow
def test_the_gpus_answers_are_checked_with_no_other_package_than_ml_dtypes(card):
    code = """
from bench.gpu_check import parity
from tests.cuda.models import SHAPE
parity.MODELS = {"GPT-2": lambda **changes: parity.GPT2.from_preset("mini", **SHAPE | changes | {"vocab_size": 700})}
parity.TIME = 64
checks = [next(parity.kernels()), next(parity.training()), list(parity.decoding())[-1]]
sys.exit(not parity.run(iter(checks)))"""
    done = without([name for name in OTHERS if name not in ("ml_dtypes", "cudnn")], code)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_notebook_stores_no_output_and_names_no_address():
    text = (parts.ROOT / "examples" / "cpu_and_gpu.ipynb").read_text(encoding="utf-8")
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in json.loads(text)["cells"])
    assert "://" not in text
