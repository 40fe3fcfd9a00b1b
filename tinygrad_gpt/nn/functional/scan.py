"""The linear scan: the recurrence inside minGRU, Mamba and their kin."""

import math

import numpy as np

from tinygrad_gpt import tensor
from tinygrad_gpt.backend import Array, array_module, widened
from tinygrad_gpt.nn.functional.losses import as_operand
from tinygrad_gpt.tensor import Operand, Rule, Tensor, concatenate, op
from tinygrad_gpt.tensor.ops.arithmetic import float_dtype, widest_float


def linear_scan(a: Operand, b: Tensor, initial: Operand | None = None, *, axis: int = 1) -> Tensor:
    """h[t] = a[t] * h[t-1] + b[t] for every t along `axis`, which is the time of (batch, time, ...) by default.

    `a` and `b` broadcast. `initial` is h[-1], without the time axis. If there is none, h[0] is b[0].
    """
    a = as_operand(a, b)
    shape, dtype = np.broadcast_shapes(a.shape, b.shape), widest_float([float_dtype(a), float_dtype(b)])
    axis = np.lib.array_utils.normalize_axis_index(axis, len(shape))
    before, time, after = shape[:axis], shape[axis], shape[axis + 1 :]

    def in_three_axes(x: Tensor, shape: tuple[int, ...], time: int) -> Tensor:
        x = x.to(dtype) if x.shape == shape else x.to(dtype).broadcast_to(shape)
        return x.reshape(math.prod(before), time, math.prod(after))

    a, b = in_three_axes(a, shape, time), in_three_axes(b, shape, time)
    if initial is not None:
        start = initial if isinstance(initial, Tensor) else Tensor(initial, dtype=dtype, device=b.device)
        step = (*before, *after)
        if start.ndim > len(step) or any(x not in (1, y) for x, y in zip(start.shape[::-1], step[::-1], strict=False)):
            raise ValueError(f"a scan of shape {shape} along axis {axis} needs an initial of {step}; got {start.shape}")
        b = concatenate([a[:, :1] * in_three_axes(start, step, 1) + b[:, :1], b[:, 1:]], 1)
    return scan(a, b).reshape(shape)


@op
def scan(a: Array, b: Array) -> Rule:
    """a and b are (batch, time, width)."""
    h, xp = _recur(a, b), tensor if isinstance(b, Tensor) else array_module(b)

    def of_b(grad: Array) -> Array:  # g[t] = a[t+1] * g[t+1] + grad[t] is a scan too, from the end
        return _recur(xp.concatenate([a[:, :1], a[:, :0:-1]], 1), grad[:, ::-1])[:, ::-1]

    def of_a(grad: Array) -> Array:
        return xp.concatenate([xp.zeros_like(h[:, :1]), of_b(grad)[:, 1:] * h[:, :-1]], 1)

    return h, of_a, of_b


def _recur(a: Array, b: Array) -> Array:
    if isinstance(a, Tensor):  # under `grad`
        return scan(a, b)
    a, h = widened(a), widened(b).copy()
    for t in range(1, h.shape[1]):
        h[:, t] += a[:, t] * h[:, t - 1]
    return h.astype(b.dtype, copy=False)
