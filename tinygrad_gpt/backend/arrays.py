"""Arrays and their element types. numpy's arrays live on the CPU, and CuPy's on the GPU."""

import importlib
import math
import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt.backend import bad_ids
from tinygrad_gpt.backend.gpu import DeviceError, open_gpu

Array: TypeAlias = Any  # numpy.ndarray or cupy.ndarray
Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = str | type | np.dtype[Any]
bases: dict[int, Array] = {}  # by the id of a CuPy array that was made from an address, and so has no `base`
_DLPACK_CUDA = (2, 13)  # kDLCUDA and kDLCUDAManaged


def _on_gpu(value: object) -> bool:
    cupy = sys.modules.get("cupy")  # no CuPy array can exist before someone imports it
    return cupy is not None and isinstance(value, cupy.ndarray)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or _on_gpu(value)


def device_of(array: Array) -> str:
    return "cpu" if type(array) is np.ndarray or not _on_gpu(array) else "cuda"


def array_module(array: Array) -> Any:
    """The module, numpy or cupy, whose functions take this array."""
    return np if type(array) is np.ndarray or not _on_gpu(array) else sys.modules["cupy"]


def device_module(device: str) -> Any:
    """The module, numpy or cupy, that makes arrays on this device."""
    if device == "cpu":
        return np
    if device != "cuda":
        raise DeviceError(f"unknown device {device!r}; use 'cpu' or 'cuda'")
    return open_gpu()


def choose_device(device: str) -> tuple[str, str | None]:
    """Resolve "auto" to a working device. Also gives the reason, if it passed over the GPU."""
    try:
        device_module("cuda" if device == "auto" else device)
    except DeviceError as error:
        if device != "auto":
            raise
        return "cpu", str(error)
    return "cuda" if device == "auto" else device, None


def to_numpy(array: Array) -> NDArray[Any]:
    """The array on the host. It is copied only if it is elsewhere."""
    if not _on_gpu(array):
        return np.asarray(array)
    bad_ids.raise_if_noted()
    return np.asarray(array.get())


def to_device(array: Array, device: str) -> Array:
    if device == device_of(array):
        return array
    return to_numpy(array) if device == "cpu" else device_module(device).asarray(array)


def from_dlpack(source: Any) -> Array:
    """Another library's array as one of ours, on the same memory."""
    if not hasattr(source, "__dlpack_device__"):
        raise TypeError(f"from_dlpack needs an array that offers __dlpack__; got {type(source).__name__}")
    return device_module("cuda" if source.__dlpack_device__()[0] in _DLPACK_CUDA else "cpu").from_dlpack(source)


def owner(array: Array) -> Array:
    """The array that all views of this memory keep alive."""
    while True:
        base = getattr(array, "base", None)
        if base is None and (not bases or (base := bases.get(id(array))) is None):
            return array
        if not hasattr(base, "base"):  # a buffer of another kind
            return array
        array = base


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.type.__name__ == "bfloat16")


def wide_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type that sums and optimizer state are kept in: float32 for a float of 16 bits."""
    return np.dtype(np.float32) if dtype.itemsize == 2 and is_float(dtype) else dtype


def as_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype is float:
        return np.dtype(np.float32)
    if isinstance(dtype, str) and dtype == "bfloat16":
        import ml_dtypes  # numpy lacks it

        dtype = ml_dtypes.bfloat16
    result: np.dtype[Any] | None
    try:
        result = np.dtype(dtype)
    except TypeError:
        result = None
    if result is None or not (result.kind in "biu" or is_float(result)):
        raise TypeError(
            f"a Tensor cannot hold dtype {str(dtype)!r}; use a float, integer or bool type such as 'float32'"
        )
    return result


def widened(array: Array) -> Array:
    """Floats of 16 bits as float32, in which sums are taken. Any other array as it is."""
    return array.astype(wide_dtype(array.dtype), copy=False) if array.itemsize == 2 else array


def sum_to_shape(array: Array, shape: Shape) -> Array:
    """Undo broadcasting: sum over the axes that an array of `shape` lacks, and over those that it has only once."""
    added = array.ndim - len(shape)
    stretched = (added + axis for axis, size in enumerate(shape) if size == 1)
    return widened(array).sum(axis=(*range(added), *stretched)).reshape(shape)


def product(a: Array, b: Array) -> Array:
    """`a @ b`. In bfloat16, numpy's would return float32, and CuPy's is wrong above two axes."""
    return a @ b if a.itemsize != 2 else (widened(a) @ widened(b)).astype(a.dtype)


def erf(array: Array) -> Array:
    if hasattr(array, "erf"):  # it is no array
        return array.erf()
    if _on_gpu(array):
        return importlib.import_module("cupyx.scipy.special").erf(array)
    values = map(math.erf, np.ravel(array).astype(float).data)  # numpy lacks it
    return np.fromiter(values, float).reshape(np.shape(array))


def scatter_add(target: Array, index: Any, values: Array) -> None:
    """`target[index] += values`, except that a repeated index adds every time."""
    wide = widened(target)
    array_module(target).add.at(wide, index, widened(values))
    if wide is not target:
        target[...] = wide
