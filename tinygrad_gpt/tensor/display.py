"""A Tensor as text, and as a table in a notebook."""

import html
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array, is_float

EDGE = 5  # a notebook shows this many rows and columns from each end


def _facts(x: Any) -> list[str]:
    facts = [f"shape={x.shape}", f"dtype={x.dtype}"]
    if x.device != "cpu":
        facts.append(f"device={x.device!r}")
    if x.node:
        facts.append(f"op={x.node.op}" if x.node.op else "requires_grad=True")
    return facts


def as_text(x: Any, values: Array) -> str:
    name = type(x).__name__
    text = np.array2string(values, precision=4, threshold=64, separator=", ", prefix=f"{name}(")
    return f"{name}({', '.join([text, *_facts(x)])})"


def as_html(x: Any, values: Array) -> str | None:
    """A summary of all the values, and the corners of the first matrix, shaded by sign and size."""
    if x.size < 2:
        return None  # the text says it all
    values = values.astype(np.float32) if is_float(values.dtype) and values.itemsize == 2 else values
    finite = values[np.isfinite(values)].astype(np.float64)
    notes, scale = [], float(np.abs(finite).max(initial=0)) or 1.0
    if finite.size:
        unit = finite / scale  # so that no sum overflows
        notes = [f"from {finite.min():.4g} to {finite.max():.4g}", f"mean {unit.mean() * scale:.4g}"]
        notes.append(f"std {unit.std() * scale:.4g}")
    notes += [
        f"{count:,} {kind}"
        for kind, test in (("NaN", np.isnan), ("infinite", np.isinf))
        if (count := test(values).sum())
    ]
    if values.ndim > 2:
        notes.append(f"showing [{'0, ' * (values.ndim - 2)}:, :]")
    matrix = np.atleast_2d(values[(0,) * (values.ndim - 2)])
    rows, columns = ([*range(EDGE), None, *range(n - EDGE, n)] if n > 2 * EDGE + 1 else range(n) for n in matrix.shape)
    table = "".join(
        "<tr>"
        + "".join("<td>…</td>" if i is None or j is None else _cell(matrix[i, j].item(), scale) for j in columns)
        + "</tr>"
        for i in rows
    )
    title = html.escape(f"{type(x).__name__}({', '.join(_facts(x))})")
    return f"<div><code>{title}</code><br><small>{', '.join(notes)}</small><table>{table}</table></div>"


def _cell(value: Any, scale: float) -> str:
    shade = 0.5 * min(1.0, abs(value) / scale)
    colour = "255,160,0" if value != value else "66,133,244" if value < 0 else "234,67,53"
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return f'<td style="text-align:right;background:rgba({colour},{shade:.2f})">{text}</td>'
