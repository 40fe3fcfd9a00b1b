"""Loss curves."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tinygrad_gpt.text.writing import check_ours, replacing, signature
from tinygrad_gpt.training.run_folder import RECORD, read_metrics

MOST_POINTS = 400  # a longer curve is drawn as the means of runs of steps


def plot_losses(runs: Sequence[Path], out: Path) -> None:
    """A line for each run's training loss, and dots for its held-out loss. The suffix of `out` picks the format."""
    if (format := out.suffix[1:].lower() or "png") not in ("png", "svg", "pdf"):
        raise ValueError(f"a plot is written as .png, .svg or .pdf; got {out}")
    if out.name != "loss.png" or not out.with_name(RECORD).is_file():
        check_ours(out)
    metrics = [read_metrics(run) for run in runs]
    above = os.path.commonpath([run.resolve().parent for run in runs])  # the legend leaves that out
    from matplotlib.figure import Figure  # not pyplot, which would look for a display

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, (run, rows) in enumerate(zip(runs, metrics, strict=True)):
        if not rows:
            raise ValueError(f"{run} has not logged a step yet; try again once it has")
        name = f"{run.resolve().relative_to(above)}: " if len(runs) > 1 else ""
        name = name.encode(errors="replace").decode().replace("$", r"\$").lstrip("_")
        training, held_out = (
            np.array([(row["step"], row[key]) for row in rows if row.get(key) is not None]).reshape(-1, 2)
            for key in ("loss", "val_loss")
        )
        if len(training) > MOST_POINTS:
            parts = np.array_split(training, math.ceil(len(training) / math.ceil(len(training) / MOST_POINTS)))
            training = np.array([part.mean(axis=0) for part in parts])
        axes.plot(*training.T, color=f"C{index}", alpha=0.5, linewidth=1, label=f"{name}training")
        if len(held_out):
            axes.plot(*held_out.T, "o--", color=f"C{index}", label=f"{name}held out, {held_out[-1, 1]:.3f} at last")
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.grid(alpha=0.3)
    axes.legend()
    with replacing(out.parent) as aside:
        figure.savefig(aside / out.name, dpi=120, format=format, metadata={"Creator": signature(out)})
