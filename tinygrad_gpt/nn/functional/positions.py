"""Ways to tell a token's position that need no learned table."""

import functools

import numpy as np

from tinygrad_gpt.backend import DType, to_device
from tinygrad_gpt.tensor import Operand, Tensor, concatenate, fused, stack

Rotation = tuple[Tensor, Tensor]  # cosines and sines: (batch or 1, time, head size / 2)


@functools.cache
def position_frequencies(size: int, base: float) -> tuple[float, ...]:
    """Radians a position. Each pair of features is a clock hand, turning more slowly than the one before."""
    return tuple((base ** (-np.arange(0, size, 2) / size)).tolist())


@functools.cache
def _in_float64(values: tuple[float, ...], device: str) -> Tensor:
    return Tensor.wrap(to_device(np.array(values, np.float64), device))


def position_angles(positions: Tensor, size: int, base: float, frequencies: tuple[float, ...] | None = None) -> Tensor:
    """(...) -> (..., size / 2). `frequencies`, one for each pair, replace those that `base` gives."""
    return positions[..., None] * _in_float64(frequencies or position_frequencies(size, base), positions.device)


def sinusoidal_positions(positions: Operand, size: int, base: float = 10000.0, dtype: DType = "float32") -> Tensor:
    """The original Transformer's embedding: (...) -> (..., size), with sines and cosines in turn."""
    angles = position_angles(positions if isinstance(positions, Tensor) else Tensor(positions), size, base)
    return stack([angles.sin(), angles.cos()], -1).reshape(*angles.shape[:-1], -1)[..., :size].to(dtype)


@fused
def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (x[i], x[i + size / 2]) by its angle, so that a dot product sees only the distance.

    x is (batch, time, heads, size); cos and sin are (batch or 1, time, size / 2).
    """
    if x.ndim != 4 or cos.shape[1:] != (x.shape[1], x.shape[3] / 2) or sin.shape != cos.shape:
        raise ValueError(
            f"rotary got x {x.shape}, cos {cos.shape} and sin {sin.shape}; "
            "they must be (batch, time, heads, size) and twice (batch or 1, time, size / 2)"
        )
    first, second = x.split(2, axis=-1)
    cos, sin = cos[:, :, None], sin[:, :, None]
    return concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).to(x.dtype)
