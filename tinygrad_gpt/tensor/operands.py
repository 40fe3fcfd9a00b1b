"""What an op does with anything but Tensors on the CPU and Python's numbers: lists, arrays, devices and keywords."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array, DeviceError, device_of, is_array, is_float, owner, to_device, to_numpy
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.backend.memory import is_lent, loans
from tinygrad_gpt.backend.trees import tree_map
from tinygrad_gpt.tensor.pending import unfinished
from tinygrad_gpt.tensor.spellings import Size, translated
from tinygrad_gpt.tensor.tensor import Tensor, Version


class Compared(Version):
    """Of outside memory that a user's op was given. Nothing says when that is written to, so its bytes are compared."""

    def __init__(self, array: Array) -> None:
        self.array, self.before = array, to_numpy(array).tobytes()

    @property
    def replaced(self) -> float:  # type: ignore[override]
        return math.inf if self.array is not None and to_numpy(self.array).tobytes() != self.before else -1


def prepared(op: Any, inputs: Sequence[Any], options: dict[str, Any]) -> tuple[Any, dict[str, Any], str]:
    """The inputs and options as the op is to get them, and their device."""
    if not op.respelled.isdisjoint(options):
        options = translated(op.definition, options)
    is_formula = not (op.on_arrays or op.is_built_in or any(op.kernels.values()))  # a user's, which may take anything
    if any(isinstance(value, Tensor) for value in options.values()):
        call = bound(op, inputs, options)
        call.apply_defaults()
        inputs, options = call.args, call.kwargs
        for name, value in options.items():
            if isinstance(value, Tensor) and not is_formula:
                remedy = "give a number, or a tuple of them" if op.is_built_in else "make it a positional input"
                raise TypeError(f"option '{name}' of '{op.name}' got a Tensor; {remedy}")

    tensors = [x for x in inputs if isinstance(x, Tensor)]
    devices = list(dict.fromkeys([x.device for x in tensors])) or [
        next(map(device_of, filter(is_array, inputs)), "cpu")
    ]
    if len(devices) > 1:
        raise DeviceError(f"'{op.name}' got tensors on both {' and '.join(devices)}; move one with .to()")
    has_graph = context().grad_enabled and any([x.node for x in tensors])

    def taken(value: Any) -> Any:
        if isinstance(value, Tensor):
            return _safe(op, value) if has_graph and op.keeps_inputs and not is_formula and is_exposed(value) else value
        if isinstance(value, np.generic | Size):  # neither a scalar nor a list changes a float's precision
            return np.asarray(value).item()
        if isinstance(value, list) and not (is_formula and not _is_data(value)):
            floats = [x.dtype for x in tensors if is_float(x.dtype)]
            return Tensor(value, dtype=floats[0] if floats and _has_floats(value) else None, device=devices[0])
        if not is_array(value):
            return value
        if (op.is_built_in or not op.on_arrays) and (has_graph or unfinished or not op.keeps_inputs or is_formula):
            return Tensor(value, device=devices[0])  # a copy, since the caller may overwrite it before it is read
        shared = Tensor.wrap(to_device(value, devices[0]))  # a user's op may write to its array
        return _safe(op, shared) if has_graph and shared._data is value else shared

    return tuple(map(taken, inputs)), options, devices[0]


def is_exposed(x: Tensor) -> bool:
    """Can its memory be written to without a word to the Tensor?"""
    return x.version.is_gradient or (bool(loans) and is_array(x._data) and is_lent(x._data))


def _safe(op: Any, x: Tensor) -> Tensor:
    """In the place of a Tensor that might be overwritten before the op's backward reads it."""
    if op.is_built_in or x.version.is_gradient:
        return x.copy()
    same = Tensor.wrap(x._data)
    same.node, same.version = x.node, Compared(x._data)
    return same


def _is_data(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_data, value))
    return isinstance(value, int | float | np.generic) or is_array(value)


def _has_floats(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not value or any(map(_has_floats, value))
    return isinstance(value, float) or (hasattr(value, "dtype") and is_float(value.dtype))


def checked_result(name: str, inputs: Sequence[Any], result: Any) -> tuple[Any, ...]:
    """Of a user's op. A value on an input's memory is copied, or a write to one would reach the other unseen."""
    if type(result) is not tuple or len(result) < 2:
        raise TypeError(f"'{name}' must return its value, then a backward function or None for each input")
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    for x in tensors:
        if type(x.version) is Compared and x.version.replaced > 0:
            x.version.array = None  # the op itself keeps state there, and later calls may change it again

    def own(value: Any) -> Any:
        if isinstance(value, Tensor):
            raise TypeError(
                "an @op or a kernel works on arrays, but this one returned a Tensor; use @fused for Tensors"
            )
        return value.copy() if is_array(value) and any(owner(value) is owner(x._data) for x in tensors) else value

    return (tree_map(own, result[0]), *result[1:])


def bound(op: Any, inputs: Sequence[Any], options: dict[str, Any]) -> inspect.BoundArguments:
    signature = inspect.signature(op.definition)
    try:
        return signature.bind(*inputs, **options)
    except TypeError as error:
        raise TypeError(f"{op.name}({', '.join(signature.parameters)}): {error}") from None
