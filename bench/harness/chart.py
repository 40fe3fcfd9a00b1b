"""The timings as a picture: our speed-up over the fastest peer on each device, and the GPU's over the CPU."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from bench.harness.cases import FLOOR, FOUR_BITS, UNGUESSED
from bench.harness.report import gpu_speedup, our_speedup
from bench.harness.runner import Timing

NO_PEERS = ("ours", "our built-in", UNGUESSED, FLOOR, FOUR_BITS)  # the last is another precision


def draw(timings: Sequence[Timing], path: Path) -> bool:
    """False, and no file, if there is nothing to compare."""
    panels: dict[str, dict[str, float]] = {}
    for case, device in dict.fromkeys((timing.case, timing.device) for timing in timings):
        peers = [x for x in timings if (x.case, x.device) == (case, device) and x.samples and x.side not in NO_PEERS]
        best = min(peers, key=lambda timing: timing.seconds, default=None)
        if best and (ratio := our_speedup(best, timings)):
            title = f"{'CPU' if device == 'cpu' else 'GPU'}: times as fast as the fastest peer"
            panels.setdefault(title, {})[f"{case.name}  vs {best.side}"] = ratio
    for timing in timings:
        if timing.side == "ours" and (ratio := gpu_speedup(timing, timings)):
            panels.setdefault("GPU: times as fast as the CPU", {})[timing.case.name] = ratio
    if not panels:
        return False
    heights = [len(bars) + 2 for bars in panels.values()]
    figure = Figure(figsize=(8, 0.28 * sum(heights) + 0.4), layout="constrained")
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, bars) in zip(column, panels.items(), strict=True):
        colours = ["#2a7ab0" if ratio >= 1 else "#d08a3c" for ratio in bars.values()]
        axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt="{:.2f}x", padding=3)
        axes.axvline(1, color="#444444", linewidth=1, linestyle="--", zorder=0)
        axes.set_title(title, loc="left")
        axes.set(xlim=(0, 1.12 * max(1, *bars.values())), ylim=(len(bars) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    return True
