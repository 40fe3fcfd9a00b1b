"""Timings as a table and as JSON."""

import dataclasses
import json
import platform
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from bench.harness.cases import Case
from bench.harness.peaks import flops_of, peak_flops
from bench.harness.runner import Timing
from tinygrad_gpt.backend.gpu import gpu_name
from tinygrad_gpt.backend.host import thread_count

COLUMNS = ["ms", "per second", "of peak", "peak MB", "ours is"]
PACKAGES: tuple[str, ...] = (
    "tinygrad-gpt",
    "numpy",
    "numba",
    "torch",
    "transformers",
    "ctranslate2",
    "llama-cpp-python",
)
PACKAGES += ("jax", "openvino-genai")


def environment() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next(
        (line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.processor()
    )
    installed = {found.name.lower().replace("_", "-"): found.version for found in metadata.distributions()}
    versions = {
        name: version
        for name, version in installed.items()
        if name in PACKAGES or name.startswith(("cupy", "nvidia-cudnn"))
    }
    return {
        "date": time.strftime("%Y-%m-%d"),
        "cpu": cpu,
        "threads": thread_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {"python": platform.python_version(), **dict(sorted(versions.items()))},
    }


def _speedup(faster: Timing | None, slower: Timing | None) -> float | None:
    if faster and slower and faster is not slower and faster.samples and slower.samples:
        return slower.seconds / faster.seconds
    return None


def find(timings: Sequence[Timing], case: Case, side: str, device: str) -> Timing | None:
    return next((each for each in timings if (each.case, each.side, each.device) == (case, side, device)), None)


def our_speedup(timing: Timing, timings: Sequence[Timing]) -> float | None:
    """Their time over ours, on the same case and device."""
    return _speedup(find(timings, timing.case, "ours", timing.device), timing)


def gpu_speedup(timing: Timing, timings: Sequence[Timing]) -> float | None:
    """The same side's time on the CPU over this one."""
    return _speedup(timing, find(timings, timing.case, timing.side, "cpu"))


def share_of_peak(timing: Timing) -> float | None:
    flops = flops_of(timing.case)
    if not (flops and timing.samples) or timing.case.request or timing.side == "memory floor":
        return None
    peak = peak_flops(timing.device, timing.case.precision)
    return peak and flops / timing.seconds / peak


def _ratio(value: float | None) -> str:
    return f"{value:.2f}x" if value else ""


def _figures(timing: Timing | None, timings: Sequence[Timing]) -> list[str]:
    if timing is None or not timing.samples:
        return ["-"] + [""] * (len(COLUMNS) - 1)
    share, rate = share_of_peak(timing), timing.case.units / timing.seconds
    figures = [f"{timing.seconds * 1e3:,.1f}", f"{rate:,.1f}", f"{share:.0%}" if share else ""]
    return [*figures, f"{timing.peak_bytes / 1e6:,.0f}", _ratio(our_speedup(timing, timings))]


def table(timings: Sequence[Timing], devices: Sequence[str]) -> str:
    """A row for each case and side, with the devices side by side. What failed is listed below it."""
    both = len(devices) > 1
    rows = [["work", "side", *(COLUMNS * len(devices)), *["GPU / CPU"] * both]]
    cases = list(dict.fromkeys(timing.case for timing in timings))
    for case, side in sorted(dict.fromkeys((x.case, x.side) for x in timings), key=lambda pair: cases.index(pair[0])):
        found = [find(timings, case, side, device) for device in devices]
        figures = [cell for timing in found for cell in _figures(timing, timings)]
        across = _ratio(gpu_speedup(found[-1], timings) if found[-1] else None)
        rows.append([case.name if side == "ours" else "", side, *figures, *[across] * both])
    titles = [cell for device in devices for cell in ("CPU" if device == "cpu" else "GPU", *[""] * (len(COLUMNS) - 1))]
    rows.insert(0, ["", "", *titles, *[""] * both])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(f"{cell:{'<' if at < 2 else '>'}{widths[at]}}" for at, cell in enumerate(row)).rstrip()
        for row in rows
    ]
    return "\n".join(lines + [f"{x.case.name}, {x.side} on {x.device}: {x.problem}" for x in timings if x.problem])


def write_json(timings: Sequence[Timing], path: Path) -> None:
    results = [
        dataclasses.asdict(timing)
        | {"seconds": timing.seconds if timing.samples else None, "our_speedup": our_speedup(timing, timings)}
        | {"gpu_speedup": gpu_speedup(timing, timings), "share_of_peak": share_of_peak(timing)}
        for timing in timings
    ]
    gpu = {"gpu": gpu_name()} if any(timing.device == "cuda" for timing in timings) else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"format": 1, **environment(), **gpu, "results": results}, indent=2) + "\n")
