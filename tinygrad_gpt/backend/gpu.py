"""Opening the GPU, and what can be asked of it. CuPy is imported when the GPU is first wanted, and not before."""

import contextlib
import ctypes
import functools
import importlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

from tinygrad_gpt.backend.context import Switch, switched

# Two builds of CuPy break each other, and in Colab the one that is there is older than the driver.
INSTALL = 'in the checkout, pip install ".[cuda13]"; or ".[cuda12]" if cupy-cuda12x is there or the driver is for 12'

graph_pools: list[tuple["weakref.ref[Any]", Any]] = []  # CUDA graphs, and the pool of memory that is theirs alone
_opened: set[Any] = set()  # CuPy, once it has been seen to work
_chosen_card: int | None = None


class DeviceError(RuntimeError):
    """A device is unknown or unusable, or two operands are on different ones."""


def _one_line(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if any(map(str.isalpha, line))]
    return lines[0] if lines else type(error).__name__


def open_gpu() -> Any:
    """CuPy, if it can compute. Otherwise a DeviceError of one line, with what is missing and what to do."""
    if sys.modules.get("cupy") in _opened:
        return sys.modules["cupy"]
    try:
        cupy = importlib.import_module("cupy")
    except Exception as error:  # a broken installation raises more than ImportError
        try:
            ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        except OSError:
            raise DeviceError("this machine has no NVIDIA GPU, or no driver for it") from None
        raise DeviceError(f"device 'cuda' needs CuPy, which did not import ({_one_line(error)}); {INSTALL}") from None
    try:
        if not (count := cupy.cuda.runtime.getDeviceCount()):
            raise RuntimeError("the driver lists none")
        if _chosen_card is not None:
            cupy.cuda.runtime.setDevice(_chosen_card % count)
    except Exception as error:
        cause = _one_line(error).partition(":")[0]  # CUDA gives the error's name, and then the same in words
        raise DeviceError(f"no usable GPU ({cause}); check the card and its driver with nvidia-smi") from None
    try:
        (cupy.zeros(1, "float32") + 1).get()  # this compiles a kernel, so it needs NVRTC and the headers
    except Exception as error:
        raise DeviceError(f"device 'cuda' has a GPU, but CuPy cannot use it ({_one_line(error)}); {INSTALL}") from None
    with contextlib.suppress(ValueError):  # within a user's `using_allocator`
        cupy.cuda.set_allocator(functools.partial(_allocate, cupy.cuda.get_allocator()))
    _opened.add(cupy)
    return cupy


def use_gpu(index: int) -> None:
    """Make "cuda" mean this card, counted around those that are visible. Call it before making any array there.

    It opens nothing, so it can come before `choose_device`, which would leave a context on the first card.
    """
    global _chosen_card
    _chosen_card = index
    if sys.modules.get("cupy") in _opened:
        runtime = sys.modules["cupy"].cuda.runtime
        runtime.setDevice(index % runtime.getDeviceCount())


def _allocate(malloc: Callable[[int], Any], size: int) -> Any:
    """A pool that runs out of memory gives back only its own unused blocks, and the other pools have some too."""
    try:
        return malloc(size)
    except MemoryError:
        free_unused_memory()
    return malloc(size)


@functools.cache
def _lasting_pool(cupy: Any) -> Any:
    return cupy.cuda.MemoryPool()


def lasting(xp: Any) -> contextlib.AbstractContextManager[Any]:
    """For arrays that are made in a step and outlive it, such as an optimizer's state. `xp` is numpy or CuPy.

    CuPy would cut them out of a large free block, such as that of the logits, and the next step would need another.
    """
    allocate = hasattr(xp, "cuda") and functools.partial(_allocate, _lasting_pool(xp).malloc)
    return xp.cuda.using_allocator(allocate) if allocate else contextlib.nullcontext()


def pools() -> list[Any]:
    cupy = open_gpu()
    return [cupy.get_default_memory_pool(), _lasting_pool(cupy), *(pool for _, pool in graph_pools)]


def free_unused_memory() -> None:
    """Not from the pool of a graph that lives, since each launch uses the blocks that look free there."""
    free_dropped_graphs()
    for pool in pools()[:2]:
        pool.free_all_blocks()


def free_dropped_graphs(*_: object) -> None:
    """CuPy does not give a pool's memory back to the GPU when the pool is dropped, so it is kept until it is empty."""
    for graphs, pool in list(graph_pools):
        if graphs() is None:
            pool.free_all_blocks()
    graph_pools[:] = [(graphs, pool) for graphs, pool in graph_pools if graphs() or pool.total_bytes()]


@functools.cache
def gpu_name() -> str:
    cuda = open_gpu().cuda
    name: str = cuda.runtime.getDeviceProperties(cuda.Device().id)["name"].decode()
    return name


def supports_bfloat16(device: str) -> bool:
    """Is bfloat16 fast there? It is from Ampere on. It works everywhere, more slowly."""
    return device != "cpu" and int(open_gpu().cuda.Device().compute_capability) >= 80


def free_memory(device: str) -> int | None:
    """The bytes of the GPU that neither CuPy's pool nor anyone else has taken. None for the CPU."""
    return None if device == "cpu" else int(open_gpu().cuda.runtime.memGetInfo()[0])


def peak_memory(device: str) -> int | None:
    """The bytes that CuPy's pools have taken from the GPU, which they keep until memory runs out. None for the CPU."""
    return None if device == "cpu" else sum(int(pool.total_bytes()) for pool in pools())


def synchronize() -> None:
    """Wait for the work that has been sent to the GPU, if one is in use."""
    if sys.modules.get("cupy") in _opened:
        sys.modules["cupy"].cuda.get_current_stream().synchronize()


def tf32(enabled: bool = True) -> Switch:
    """Within the block, float32 products on a GPU round their inputs to 10 bits, for the tensor cores."""
    return switched(tf32=enabled)
