"""Check the CUDA back end on this machine's GPU and time it, with no download."""

import argparse
import importlib.metadata
import platform
import shutil
import signal
import sys
import time
import traceback
import zipfile
from collections.abc import Sequence
from pathlib import Path

from bench.gpu_check import packages
from bench.gpu_check.parts import PARTS, SHAKESPEARE, TIMINGS, Outcome, run_together, stages
from tinygrad_gpt.backend import choose_device, device_module
from tinygrad_gpt.backend.gpu import gpu_name
from tinygrad_gpt.backend.host import thread_count

LIBRARIES = ("cupy", "cuda", "nvidia", "torch", "triton", "transformers", "numpy")
REPORTS = ("summary.txt", "benchmarks.json", "benchmarks.png", TIMINGS, *(f"{part}.log" for part in PARTS))


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--out", type=Path, default=Path("bench/results/gpu_check"), metavar="FOLDER")
    parser.add_argument("--shakespeare", type=Path, metavar="FILE", help="Tiny Shakespeare, for the part of that name")
    arguments, start = parser.parse_args(words), time.monotonic()
    if arguments.shakespeare and not arguments.shakespeare.is_file():
        parser.error(f"there is no file {arguments.shakespeare}")
    if reason := choose_device("auto")[1]:
        sys.exit(f"Nothing was checked: {reason}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the parts are stopped too
    folder = arguments.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    for name in REPORTS:  # or an earlier card's would go into the archive
        (folder / name).unlink(missing_ok=True)
    if arguments.shakespeare and arguments.shakespeare.resolve() != folder / SHAKESPEARE:
        shutil.copyfile(arguments.shakespeare, folder / SHAKESPEARE)
    machine = [*_machine(), *packages.costs(arguments.only)]
    print(*machine, sep="\n", flush=True)

    outcomes: list[Outcome] = []
    try:
        for parts, end in stages(arguments.only, folder):
            for outcome in run_together(parts, folder, start + end):
                print(f"\n== {outcome}\n{outcome.output}", end="", flush=True)
                outcomes.append(outcome)
    finally:  # also after Ctrl-C
        summary = ["", "== Summary", *map(str, outcomes), "", *_figures(folder), verdict(outcomes, arguments.only)]
        (folder / "summary.txt").write_text("\n".join([*machine, *summary, ""]), encoding="utf-8")
        with zipfile.ZipFile(folder / "gpu_check.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name in filter(lambda name: (folder / name).exists(), REPORTS):
                archive.write(folder / name, name)
        print(*summary, f"\nThe logs, the profiles and the figures are all in {archive.filename}.", sep="\n")
    sys.exit(not summary[-1].startswith("PASSED"))


def verdict(outcomes: Sequence[Outcome], chosen: Sequence[str]) -> str:
    passed = {outcome.name for outcome in outcomes if outcome.verdict == "ok"}
    if failed := [outcome.name for outcome in outcomes if outcome.failed]:
        return f"FAILED: {', '.join(failed)}."
    if not passed or len(outcomes) < len(set(chosen)):
        return "NO VERDICT: it was stopped." if passed else "NO VERDICT: no part could run."
    left = [part for part in chosen if part not in passed]
    return f"PASSED on {gpu_name()}" + (f", without {', '.join(left)}." if left else ".")


def _machine() -> list[str]:
    cuda = device_module("cuda").cuda
    installed = (f"{each.name} {each.version}" for each in importlib.metadata.distributions())
    return [
        f"GPU: {gpu_name()}, sm_{cuda.Device().compute_capability}, {cuda.runtime.memGetInfo()[1] / 1e9:.0f} GB",
        f"Host: {platform.system()} {platform.machine()}, {thread_count()} threads, Python {platform.python_version()}",
        ", ".join(sorted({line for line in installed if line.lower().startswith(LIBRARIES)})),
    ]


def _figures(folder: Path) -> list[str]:
    """A fault here must not cost the archive. If a part has left timings, the packages that read them are there."""
    if not (folder / TIMINGS).exists():
        return []
    lines = []
    try:
        from bench.gpu_check import targets
        from bench.harness import report

        timings = targets.load(folder)
        lines += [report.table(timings, ["cpu", "cuda"]), "", *targets.verdicts(timings, gpu_name()), ""]
        report.write_json(timings, folder / "benchmarks.json")
        if not packages.is_missing("matplotlib"):
            importlib.import_module("bench.harness.chart").draw(timings, folder / "benchmarks.png")
    except Exception:
        lines.append(traceback.format_exc())
    return lines


if __name__ == "__main__":
    main()
