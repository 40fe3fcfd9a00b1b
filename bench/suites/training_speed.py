"""What the training loop costs above the bare step, and what a second rank gains: on `mini`.

python -m bench.suites.training_speed CORPUS
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness.process import forbid_fallbacks
from bench.harness.report import environment
from tinygrad_gpt import optim
from tinygrad_gpt.models import GPT2
from tinygrad_gpt.training import Recipe, train
from tinygrad_gpt.training.run_folder import read_metrics


def loop_overhead(corpus: Path, out: Path, steps: int) -> dict[str, float]:
    """A bare step on a second model follows each of the loop's, so that a change in the machine's pace hits both.

    The loop is charged with all of `train`: tokenizing, batches, metrics, evaluations, checkpoints and samples.
    """
    recipe = Recipe.load("gpt2-mini").replace(steps=10 * steps, plot=False)
    model, bare_model = GPT2.from_preset("mini"), GPT2.from_preset("mini")
    parameters = bare_model.parameters()
    bare_optimizer = optim.AdamW(parameters)
    bare_seconds: list[float] = []
    text = np.frombuffer(corpus.read_bytes(), np.uint8)
    rows = text[: len(text) // (12 * 65) * 12 * 65].reshape(-1, 12, 65).astype(np.int64)

    def bare_step() -> None:
        batch, start = rows[len(bare_seconds) % len(rows)], time.perf_counter()
        bare_model.loss(batch[:, :-1], batch[:, 1:]).backward()
        optim.clip_grad_norm(parameters, 1.0)
        bare_optimizer.step()
        bare_optimizer.zero_grad()
        bare_seconds.append(time.perf_counter() - start)

    class Alternating(optim.AdamW):
        def step(self, **options: Any) -> None:
            super().step(**options)
            self.zero_grad()
            bare_step()

    bare_step()  # both load their kernels before the clock starts
    bare_model.generate([10], 70)
    bare_seconds.clear()
    start = time.perf_counter()
    train(model, corpus, recipe, out=out, optimizer=Alternating(model.parameters()), stop_after=steps)
    bare = sum(bare_seconds)
    loop = time.perf_counter() - start - bare
    assert len(bare_seconds) == steps
    return {"bare_step_ms": 1e3 * bare / steps, "loop_step_ms": 1e3 * loop / steps, "overhead": loop / bare - 1}


def rank_speedup(corpus: Path, out: Path, rounds: int) -> dict[str, Any]:
    """One thread a rank, and the same global batch. Two unconnected runs of half the batch show the machine's limit."""
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if mpiexec is None:
        sys.exit("this needs mpiexec: pip install mpi4py mpich")
    sides = {"one_rank": [(1, 12)], "two_ranks": [(2, 12)], "two_halves_apart": [(1, 6), (1, 6)]}  # (ranks, batch)
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    for turn in range(rounds):
        for side, jobs in sides.items():
            folders = [out / f"{side}-{turn}-{index}" for index in range(len(jobs))]
            command = [sys.executable, "-m", "tinygrad_gpt", "train", str(corpus), "--device=cpu", "--stop-after=45"]
            processes = [
                subprocess.Popen(
                    [
                        mpiexec,
                        "-n",
                        str(ranks),
                        *command,
                        "--set=train.plot=false",
                        f"--batch-size={batch}",
                        f"--out={folder}",
                    ],
                    env={**os.environ, "OMP_NUM_THREADS": "1"},
                    stderr=subprocess.PIPE,
                    text=True,
                )
                for (ranks, batch), folder in zip(jobs, folders, strict=True)
            ]
            for process in processes:
                if "KernelWarning" in (said := process.communicate()[1]) or process.returncode:
                    sys.exit(f"{side} failed, or a kernel fell back:\n{said}")
            slowest = min(statistics.median(row["tokens_per_second"] for row in read_metrics(f)[5:]) for f in folders)
            seconds[side].append(64 * jobs[0][1] / slowest)
    one, two, apart = map(statistics.median, seconds.values())
    step_ms = {side: [round(1e3 * value, 1) for value in values] for side, values in seconds.items()}
    return {"step_ms": step_ms, "speedup": one / two, "speedup_without_communication": one / apart}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--only", choices=["loop", "ranks"])
    parser.add_argument("--steps", type=int, default=400, help="of the loop")
    parser.add_argument("--rounds", type=int, default=3, help="of the ranks")
    arguments = parser.parse_args()
    forbid_fallbacks()
    results: dict[str, Any] = {"environment": environment()}
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "ranks":
            results["loop"] = loop_overhead(arguments.corpus, Path(folder, "loop"), arguments.steps)
        if arguments.only != "loop":
            results["ranks"] = rank_speedup(arguments.corpus, Path(folder), arguments.rounds)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
