"""Time training and generation beside every peer that is installed. Prints a table and writes JSON and a chart."""

import argparse
import itertools
import sys
from pathlib import Path

from bench.harness import card, chart, report
from bench.harness.cases import FLOOR, FOUR_BITS, PYTORCH, SUITES, Case
from bench.harness.runner import SIDES, Timing, measure
from tinygrad_gpt.backend import DeviceError, choose_device
from tinygrad_gpt.backend.gpu import gpu_name
from tinygrad_gpt.kernels.cpu.products import dots

CPU_ONLY = ("ctranslate2", "llama.cpp", "jax", "openvino", FOUR_BITS, FLOOR)
NO_BFLOAT16 = "left out, as PyTorch is many times slower than in float32 on a CPU without bfloat16 instructions"


def _crawls(case: Case, side: str) -> bool:
    """One such step of GPT-2 Small can take minutes, and it would not show the peer at its best."""
    has_instruction = dots.available(dots.BFLOAT16_DOTS)[0][1].needs
    return case.precision == "bfloat16" and side in (*PYTORCH, "transformers") and not has_instruction


def _work(case: Case) -> object:
    """Cases of the same work take turns together, so that precisions can be compared too, if they fit in memory."""
    is_large = case.request or (case.kind == "train" and case.model == "small")
    return case if is_large else (case.kind, case.model, case.batch, case.length)


def _measure_on(device: str, chosen: dict[str, list[Case]], sides: list[str], rounds: int) -> list[Timing]:
    sides = ["ours", *(side for side in sides if device == "cpu" or side not in CPU_ONLY)]
    every = chosen["training"] + chosen["generation"]
    every += card.fitted(chosen["gpu"]) if device == "cuda" else chosen["guessing"]
    every = [case for case in every if device == "cpu" or not case.precision.startswith("bfloat16")]
    every = [case for case in every if device == "cpu" or case.kind != "fine-tune"]
    timings: list[Timing] = []
    for cases in (list(group) for _, group in itertools.groupby(every, _work)):
        print(f"Measuring on {device}:", "; ".join(case.name for case in cases), file=sys.stderr)
        entries = [(case, side) for case in cases for side in ("ours", *case.peers) if side in sides]
        timings += measure([entry for entry in entries if not _crawls(*entry)], device, rounds)
        timings += [Timing(*entry, device, problem=NO_BFLOAT16) for entry in entries if _crawls(*entry)]
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="(default: both, side by side)")
    parser.add_argument("--only", nargs="+", metavar="WORD", help=f"{', '.join(SUITES)}, or part of a case's name")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES), help="ours always runs")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each side takes (default: 5)")
    parser.add_argument("--json", type=Path, default=Path("bench/results/latest.json"), metavar="FILE")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="(default: a PNG beside the JSON)")
    arguments = parser.parse_args()
    try:
        best, no_gpu = choose_device(arguments.device or "auto")
    except DeviceError as error:
        parser.error(str(error))
    chosen = {
        suite: [case for case in cases if any(word == suite or word in case.name for word in arguments.only or [""])]
        for suite, cases in SUITES.items()
    }
    if not any(chosen.values()) or arguments.rounds < 1:
        parser.error("nothing to run: --only matches no case, or --rounds is below 1")

    columns = [arguments.device] if arguments.device else ["cpu", "cuda"]
    timings: list[Timing] = []
    for device in columns if best == "cuda" else ["cpu"]:
        timings += _measure_on(device, chosen, arguments.sides, arguments.rounds)
    if not timings:
        parser.error(f"nothing to run: these cases need a GPU{f', and {no_gpu}' if no_gpu else ''}")

    print(report.environment(), report.table(timings, columns), sep="\n")
    if "cuda" in columns:
        print(f"The GPU's columns are empty: {no_gpu}." if no_gpu else f"GPU: {gpu_name()}")
    report.write_json(timings, arguments.json)
    picture = arguments.chart or arguments.json.with_suffix(".png")
    print(f"Wrote {arguments.json}" + (f" and {picture}" if chart.draw(timings, picture) else ""), file=sys.stderr)
    sys.exit(any(timing.side == "ours" and timing.problem for timing in timings))


if __name__ == "__main__":
    main()
