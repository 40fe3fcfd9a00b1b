"""The parts of the check. Each is a process with a time limit, so that a crash or a hang hides nothing else."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.gpu_check.packages import TIMED, missing_for
from tinygrad_gpt.backend.host import thread_count

ROOT = Path(__file__).parents[2]
TIMINGS, SHAKESPEARE = "timings.jsonl", "shakespeare.txt"  # in the folder
SKIPPED = 77  # the exit status of a part that lacks what it needs
# The stages, the most valuable first, each with its seconds. The parts of one stage time nothing, and run side by
# side. A stage also gets the time that those before it have left, so all of them together keep to the sum.
STAGES = [
    (("kernels", "training", "decoding"), 240),  # most of it is compiling, when no cache has the kernels yet
    (("ours",), 70),
    (("cpu",), 45),
    (("profile",), 25),
    (("torch.compile",), 120),
    (("shakespeare",), 45),
    (("mini", "memcheck", "racecheck"), 50),
    (("transformers",), 25),
]
PARTS = [name for names, _ in STAGES for name in names]
BUDGET_SECONDS = sum(seconds for _, seconds in STAGES)
PEERS = ("torch.compile", "transformers")
MANY_CORES, FEW_CORES_TIMES = 8, 3  # with fewer cores, as in Colab, every limit is this many times as long


@dataclass(frozen=True)
class Part:
    name: str
    command: Sequence[str]
    seconds: float


@dataclass(frozen=True)
class Outcome:
    name: str
    verdict: str
    seconds: float
    output: str

    @property
    def failed(self) -> bool:
        """A peer that takes too long is no fault of ours."""
        return self.verdict not in ("ok", "skipped") and (self.name not in PEERS or self.verdict != "OUT OF TIME")

    def __str__(self) -> str:
        return f"{self.name}: {self.verdict} ({self.seconds:.0f} s)"


def _skipping(reason: str) -> list[str]:
    return [sys.executable, "-c", f"print({reason!r}); raise SystemExit({SKIPPED})"]


def _command(name: str, folder: Path) -> list[str]:
    if missing := missing_for(name):
        return _skipping(f"it needs {', '.join(missing)}")
    python = [sys.executable, "-u", "-X", "faulthandler"]
    if name in TIMED:
        return [*python, "-m", "bench.gpu_check.speed", name, str(folder)]
    check = [*python, "-m", "bench.gpu_check.parity"]
    if name not in ("memcheck", "racecheck"):
        return [*check, name]
    toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
    if sanitizer := shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit):
        return [sanitizer, "--tool", name, "--error-exitcode", "1", "--report-api-errors", "no", *check, "unpooled"]
    return _skipping("compute-sanitizer is not installed")


def stages(chosen: Collection[str], folder: Path) -> Iterator[tuple[list[Part], float]]:
    """The parts of each stage, and the second of the whole check by which they must end."""
    times = 1 if thread_count() >= MANY_CORES else FEW_CORES_TIMES
    end = BUDGET_SECONDS - sum(seconds for names, seconds in STAGES if set(names) & set(chosen))
    for names, seconds in STAGES:
        if parts := [Part(name, _command(name, folder), times * BUDGET_SECONDS) for name in names if name in chosen]:
            end += seconds
            yield parts, times * end


def run_together(parts: Sequence[Part], folder: Path, deadline: float) -> Iterator[Outcome]:
    """A part that is stopped keeps what it had printed."""
    start, running = time.monotonic(), {}
    try:
        for part in parts:
            with (folder / f"{part.name}.log").open("wb") as log:
                process = subprocess.Popen(part.command, stdout=log, stderr=log, cwd=ROOT, start_new_session=True)
            running[process] = part
        while running:
            time.sleep(0.05)
            for process, part in list(running.items()):
                status, now = process.poll(), time.monotonic()
                if status is not None or now > min(start + part.seconds, deadline):
                    _stop(process)
                    del running[process]
                    verdicts = {0: "ok", SKIPPED: "skipped", None: "OUT OF TIME"}
                    output = (folder / f"{part.name}.log").read_text(encoding="utf-8", errors="replace")
                    yield Outcome(part.name, verdicts.get(status, f"FAILED with status {status}"), now - start, output)
    finally:
        for process in running:
            _stop(process)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """With the processes that it started, which would keep the card's memory."""
    if process.poll() is None:
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
        else:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
