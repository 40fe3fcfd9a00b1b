"""Gradient clipping by global norm."""

import math
from collections.abc import Iterable

import numpy as np

from tinygrad_gpt.backend import Array, DeviceError, array_module, widened
from tinygrad_gpt.tensor import Tensor
from tinygrad_gpt.tensor.operation import routine
from tinygrad_gpt.tensor.tensor import gradient


@routine
def global_norm(arrays: list[Array]) -> Array:
    """In float64, since the squares of large float32 values overflow."""
    xp = array_module(arrays[0])
    return xp.asarray(xp.sqrt(sum(xp.square(array, dtype=np.float64).sum() for array in arrays)))


@routine
def scale_all(arrays: list[Array], factor: Array) -> None:
    for array in arrays:
        array[...] = widened(array) * factor


def clip_grad_norm(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Shrink all gradients alike, so that as one long vector they are no longer than `max_norm`.

    Returns their length before that. If it is not finite, they are left as they are.
    """
    if not max_norm > 0:
        raise ValueError(f"max_norm must be above 0; got {max_norm}")
    unique = dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters)
    having = [parameter for parameter in unique if gradient(parameter) is not None]
    if not having:
        return Tensor(0.0)
    if len(devices := {parameter.device for parameter in having}) > 1:
        raise DeviceError("clip_grad_norm got gradients on both cpu and cuda; move the parameters with .to()")
    norm = global_norm(grads := list(map(gradient, having)))
    if max_norm < math.inf:
        scale_all(grads, shrinkage(norm, Tensor(max_norm, dtype="float64", device=devices.pop())))
    return Tensor.wrap(norm).to(np.result_type(having[0].dtype, np.float32))


@routine
def shrinkage(norm: Array, max_norm: Array) -> Array:
    xp = array_module(norm)
    return xp.asarray(max_norm / xp.where(xp.isfinite(norm) & (norm > max_norm), norm + 1e-6, max_norm))


global_norm.is_watched = scale_all.is_watched = True
