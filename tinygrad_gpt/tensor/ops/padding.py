"""`pad`, in numpy's modes."""

from typing import Any

import numpy as np

from tinygrad_gpt.backend import is_float
from tinygrad_gpt.tensor.ops.constructors import arange, full
from tinygrad_gpt.tensor.ops.views import along, concatenate
from tinygrad_gpt.tensor.tensor import Tensor

COPYING = ("edge", "reflect", "symmetric", "wrap")
STATISTICS = {"maximum": "max", "minimum": "min", "mean": "mean", "median": "median"}
MODES = ("empty", "constant", "linear_ramp", *COPYING, *STATISTICS)


def pad(x: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0, end_values: Any = 0) -> Tensor:
    """Widen the axes, as numpy's `pad` does. `pad_width` has a pair (before, after) for each axis, the first first.

    One number or one pair serves all axes. So it is with `constant_values`, and with the `end_values` of a ramp.
    """
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}; got {mode!r}")
    widths = _pairs(pad_width, x, "pad_width")
    if not all(type(width) is int and width >= 0 for pair in widths for width in pair):
        raise ValueError(f"pad_width must be whole numbers, 0 or more; got {pad_width}. To cut, use a slice")
    values = _pairs(end_values if mode == "linear_ramp" else constant_values, x, "the values to pad with")
    x = x if any(map(any, widths)) else x.copy()
    for axis, (before, after) in enumerate(widths):
        if before or after:
            if not x.shape[axis] and mode not in ("constant", "empty"):
                raise ValueError(f"mode {mode!r} cannot widen axis {axis} of shape {x.shape}, which is empty")
            first = [_border(x, axis, before, 0, mode, values[axis][0])] if before else []
            last = [_border(x, axis, after, -1, mode, values[axis][1])] if after else []
            x = concatenate([*first, x, *last], axis)
    return x


def _pairs(given: Any, x: Tensor, what: str) -> Any:
    if isinstance(given, Tensor):
        raise TypeError(f"{what} must be numbers; to pad with a Tensor, use concatenate")
    try:
        return np.broadcast_to(np.array(given), (x.ndim, 2)).tolist()
    except ValueError:
        raise ValueError(
            f"{what} must be a number, a pair, or a pair (before, after) for each axis of {x.shape}; got {given}"
        ) from None


def _border(x: Tensor, axis: int, width: int, side: int, mode: Any, value: float) -> Tensor:
    """What goes before the first element if `side` is 0, or after the last if it is -1."""
    shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
    if mode in ("constant", "empty"):
        return full(shape, value, dtype=x.dtype, device=x.device)
    if mode in COPYING:
        sources = np.pad(np.arange(x.shape[axis]), width, mode).tolist()
        return x[along(axis, sources[-width:] if side else sources[:width])]
    if mode == "linear_ramp":
        steps = arange(width, dtype="float64", device=x.device).reshape(width, *[1] * (x.ndim - axis - 1))
        border = value + (steps.flip(0) if side else steps) * ((x[along(axis, [side])].to("float64") - value) / width)
        return (border if is_float(x.dtype) else border.floor()).to(x.dtype)
    summary: Tensor = getattr(x, STATISTICS[mode])(axis, keepdims=True)
    return (summary if is_float(x.dtype) else summary.round()).to(x.dtype).broadcast_to(shape)
