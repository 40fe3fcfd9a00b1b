"""Ways to make a Tensor. All take `dtype`, `device` and `requires_grad`. Floats are float32 by default."""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack, cast

import numpy as np

from tinygrad_gpt import backend
from tinygrad_gpt.backend import DType, as_dtype, random
from tinygrad_gpt.backend.memory import borrow
from tinygrad_gpt.tensor.operation import filled, routine
from tinygrad_gpt.tensor.spellings import as_shape, takes_dim
from tinygrad_gpt.tensor.tensor import Tensor

Shape = int | Sequence[int]


class Options(TypedDict, total=False):
    dtype: DType | None
    device: str | None
    requires_grad: bool


def _make(values: Any, default: DType, options: Options) -> Tensor:
    if unknown := options.keys() - Options.__annotations__:
        raise TypeError(
            f"there is no option {min(unknown)}=; give sizes by position, then dtype=, device= or requires_grad="
        )
    x = values if isinstance(values, Tensor) else Tensor.wrap(np.asarray(values))
    x = x.to(default if (dtype := options.get("dtype")) is None else dtype).to(options.get("device"))
    x.requires_grad = options.get("requires_grad") or False
    return x


def _like(x: Tensor, options: Options) -> Options:
    """An option that is None takes its default."""
    given = cast(Options, {key: value for key, value in options.items() if value is not None})
    return Options(dtype=x.dtype, device=x.device) | given


def as_tensors(*operands: Any) -> list[Tensor]:
    """Those that are no Tensors yet go to the device of the first that is one."""
    device = next((x.device for x in operands if isinstance(x, Tensor)), None)
    return [x if isinstance(x, Tensor) else Tensor(x, device=device) for x in operands]


def from_dlpack(source: Any) -> Tensor:
    """A Tensor on the very memory of another library's array, on the CPU or the GPU."""
    array = backend.from_dlpack(source)
    as_dtype(array.dtype)
    return Tensor.wrap(borrow(array))


@takes_dim
def full(shape: Shape, value: float | Tensor, **options: Unpack[Options]) -> Tensor:
    if np.ndim(value) == 0 and not isinstance(value, Tensor) and not backend.is_array(value):
        return _filled(as_shape([shape]), value, options)
    x = as_tensors(value)[0].to(options.get("device"), options.get("dtype")).broadcast_to(shape).copy()
    return x if x.requires_grad else _make(x, x.dtype, options)


def _filled(shape: backend.Shape, value: Any, options: Options) -> Tensor:
    dtype = as_dtype(Tensor(value).dtype if (given := options.get("dtype")) is None else given)
    values = filled(shape=shape, dtype=dtype, device=options.get("device") or "cpu", value=value)
    return _make(Tensor.wrap(values), dtype, options)


def zeros(*shape: Shape, **options: Unpack[Options]) -> Tensor:
    return _filled(as_shape(shape), 0.0, options)


def ones(*shape: Shape, **options: Unpack[Options]) -> Tensor:
    return _filled(as_shape(shape), 1.0, options)


def zeros_like(x: Tensor, **options: Unpack[Options]) -> Tensor:
    return _filled(x.shape, 0, _like(x, options))


def ones_like(x: Tensor, **options: Unpack[Options]) -> Tensor:
    return _filled(x.shape, 1, _like(x, options))


@takes_dim
def full_like(x: Tensor, value: float | Tensor, **options: Unpack[Options]) -> Tensor:
    return full(x.shape, value, **_like(x, options))


@routine
def numbered(*, start_stop_step: tuple[float, ...], device: str) -> backend.Array:
    return backend.device_module(device).arange(*start_stop_step)


def arange(*start_stop_step: float, **options: Unpack[Options]) -> Tensor:
    numbers = tuple([x.item() if hasattr(x, "item") else x for x in start_stop_step])
    values = numbered(start_stop_step=numbers, device=options.get("device") or "cpu")
    return _make(Tensor.wrap(values), "int64" if values.dtype.kind == "i" else "float32", options)


@takes_dim
def linspace(start: float, stop: float, num: int = 50, **options: Unpack[Options]) -> Tensor:
    return _make(np.linspace(start, stop, num), "float32", options)


def eye(size: int, columns: int | None = None, **options: Unpack[Options]) -> Tensor:
    return _make(np.eye(size, columns), "float32", options)


def rand(*shape: Shape, **options: Unpack[Options]) -> Tensor:
    """Uniform in [0, 1)."""
    return _make(random.generator().random(as_shape(shape), np.float32), "float32", options)


def randn(*shape: Shape, **options: Unpack[Options]) -> Tensor:
    """Normal, with mean 0 and variance 1."""
    return _make(random.generator().standard_normal(as_shape(shape), np.float32), "float32", options)


def rand_like(x: Tensor, **options: Unpack[Options]) -> Tensor:
    return rand(x.shape, **_like(x, options))


def randn_like(x: Tensor, **options: Unpack[Options]) -> Tensor:
    return randn(x.shape, **_like(x, options))


@takes_dim
def randint(low: int, high: Any = None, shape: Shape | None = None, **options: Unpack[Options]) -> Tensor:
    """Whole numbers from `low` up to, but not including, `high`. `randint(high, shape)` starts at 0."""
    if shape is None and isinstance(high, Sequence):
        high, shape = None, high
    if shape is None:
        raise TypeError("randint needs a shape, as in randint(0, 10, (3,)) or randint(10, (3,))")
    return _make(random.generator().integers(low, high, shape), "int64", options)
