"""The table, the chart and the verdicts, on made-up timings."""

import sys
import time

import pytest

from bench import __main__ as command
from bench.gpu_check import parts, targets
from bench.harness import chart, report
from bench.harness.cases import SUITES, Case
from bench.harness.peaks import flops_of
from bench.harness.runner import Timing

CASE = Case("train", "train", ("pytorch",), "small", 2, 50)
TIMINGS = [
    Timing(CASE, "ours", "cpu", [1.0], 2_000_000),
    Timing(CASE, "pytorch", "cpu", [1.5], 3_000_000),
    Timing(CASE, "ours", "cuda", [0.1], 4_000_000),
    Timing(CASE, "pytorch", "cuda", problem="torch is not installed"),
]


def test_the_table_puts_the_devices_side_by_side(monkeypatch):
    monkeypatch.setattr(report, "peak_flops", lambda device, _: flops_of(CASE) * {"cpu": 2, "cuda": 40}[device])
    titles, _, ours, theirs, problem = report.table(TIMINGS, ["cpu", "cuda"]).splitlines()
    assert titles.split() == ["CPU", "GPU"]
    assert " ".join(ours.split()) == "train ours 1,000.0 100.0 50% 2 100.0 1,000.0 25% 4 10.00x"
    assert " ".join(theirs.split()) == "pytorch 1,500.0 66.7 33% 3 1.50x -"
    assert problem == "train, pytorch on cuda: torch is not installed"


def test_training_gpt2_small_takes_about_six_flops_a_weight():
    assert flops_of(CASE) / CASE.units == pytest.approx(6 * 124e6, rel=0.01)


@pytest.mark.parametrize(("count", "drawn"), [(1, False), (2, True), (4, True)])
def test_the_chart_needs_something_to_compare(tmp_path, count, drawn):
    assert chart.draw(TIMINGS[:count], tmp_path / "chart.png") == (tmp_path / "chart.png").exists() == drawn


@pytest.mark.parametrize(("features", "left_out"), [("+avx2", 2), ("+avx2,+avx512bf16", 0)])
def test_pytorch_is_timed_in_bfloat16_only_on_a_cpu_that_has_it(monkeypatch, features, left_out):
    monkeypatch.setattr(command.dots.native, "FEATURES", features)
    monkeypatch.setattr(command, "measure", lambda entries, device, _: [Timing(*e, device, [1.0]) for e in entries])
    cases = [case for case in SUITES["training"] if "small, 4 x 64" in case.name]
    timings = command._measure_on("cpu", {key: [] for key in SUITES} | {"training": cases}, list(command.SIDES), 1)
    assert len(timings) == 8
    assert [each.case.precision for each in timings if each.problem] == ["bfloat16"] * left_out


def test_each_side_is_judged_at_its_best_batch(tmp_path):
    large, small, decode = targets.SMALL_64, targets.SMALL, targets.DECODE
    for timing in [
        Timing(large, "ours", "cuda", [0.16], 30_000_000),
        Timing(small, "ours", "cuda", [0.1], 20_000_000),
        Timing(decode, "ours", "cuda", [0.1]),
        Timing(large, "torch.compile", "cuda", problem="OutOfMemoryError"),
        Timing(small, "torch.compile", "cuda", [0.09], 19_000_000),
    ]:
        targets.save(timing, tmp_path)
    lines = list(targets.verdicts(targets.load(tmp_path)))
    assert [line[:12].strip() for line in lines] == [
        "met",
        "MISSED",
        "not measured",
        "MISSED",
        "MISSED",
        "not measured",
    ]
    assert "409,600 against 364,089" in lines[0]


def test_a_crash_or_a_hang_hides_no_other_part(tmp_path):
    scripts = {
        "crash": ("import os; print('so far'); os.kill(os.getpid(), 9)", 60),
        "hang": ("import time; time.sleep(60)", 0.2),
        "fine": ("print('done')", 60),
    }
    chosen = [parts.Part(name, [sys.executable, "-u", "-c", code], limit) for name, (code, limit) in scripts.items()]
    outcomes = {each.name: each for each in parts.run_together(chosen, tmp_path, time.monotonic() + 60)}
    assert [(outcomes[name].verdict, outcomes[name].output) for name in scripts] == [
        ("FAILED with status -9", "so far\n"),
        ("OUT OF TIME", ""),
        ("ok", "done\n"),
    ]
