"""This checkout beside another one, such as the last release. Each has its own process, and they take turns.

git worktree add ../release TAG && python -m bench.suites.against ../release --only small prefill
"""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from bench.harness.cases import SMOL, SUITES, Case
from bench.harness.process import MAXRSS_BYTES
from bench.harness.runner import SETTLE_SECONDS

# It runs in either checkout, so it uses only what every version of the benchmarks has.
SERVE = """
import json, resource, sys, time, types
from bench.sides import ours
case = types.SimpleNamespace(**json.loads(sys.argv[1]))
work = ours.prepare(case, "ours", "cpu")
for _ in sys.stdin:
    start = time.perf_counter()
    seconds = work() or time.perf_counter() - start
    print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, flush=True)
"""


def turn(side: "subprocess.Popen[str]", repeats: int) -> tuple[float, float]:
    """The median seconds, and the peak megabytes so far."""
    assert side.stdin and side.stdout
    time.sleep(SETTLE_SECONDS)
    print("\n" * repeats, end="", file=side.stdin, flush=True)
    replies = [side.stdout.readline().split() or sys.exit("a side failed") for _ in range(repeats)]
    return statistics.median(float(seconds) for seconds, _ in replies), int(replies[-1][1]) * MAXRSS_BYTES / 1e6


def compare(case: Case, other: Path, rounds: int) -> str:
    command = [sys.executable, "-c", SERVE, json.dumps(dataclasses.asdict(case) | {"int8": case.precision == "int8"})]
    sides = [
        subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | {"PYTHONPATH": "."},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for folder in (Path(__file__).parents[2], other)
    ]
    with sides[0], sides[1]:
        for side in sides:  # compilation, and the optimizer's state
            turn(side, 2)
        ours, theirs = zip(*[[turn(side, case.repeats) for side in sides] for _ in range(rounds)], strict=True)
    speedup = statistics.median(b[0] / a[0] for a, b in zip(ours, theirs, strict=True))
    figures = [
        f"{1e3 * statistics.median(x[0] for x in side):,.1f} ms, {side[-1][1]:,.0f} MB" for side in (ours, theirs)
    ]
    return f"{case.name}: {figures[0]} here; {figures[1]} there; {speedup:.2f} times as fast"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--only", nargs="+", metavar="WORD", required=True, help="part of a case's name")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for case in SUITES["training"] + SUITES["generation"]:
        is_everywhere = "bfloat16" not in case.precision and case.model != SMOL  # every version's benchmarks have it
        if is_everywhere and any(word in case.name for word in arguments.only):
            print(compare(case, arguments.checkout, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
