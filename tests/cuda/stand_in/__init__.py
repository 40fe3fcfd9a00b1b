"""A strict stand-in for CuPy, cuBLASLt and cuDNN, so that the CUDA path runs on a machine with no GPU.

It is here for values, and offers only what the package uses. Types, memory and launches are checked in no_device/.
"""

import functools
import sys
from types import ModuleType, SimpleNamespace

import scipy.special

from tests.cuda.stand_in import arrays, cublaslt, cudnn, device, emulator
from tests.cuda.stand_in.device import card


def _module(name, **contents):
    module = ModuleType(name)
    vars(module).update(contents)
    return module


_runtime = _module(
    "cupy.cuda.runtime",
    getDeviceCount=lambda: 1,
    setDevice=lambda index: None,
    memGetInfo=lambda: (8 << 30, 8 << 30),
    getDeviceProperties=lambda index: {"name": b"stand-in on the CPU"},
)
_cuda = _module(
    "cupy.cuda",
    runtime=_runtime,
    Device=lambda: SimpleNamespace(id=0, compute_capability="90"),
    Stream=device.Stream,
    MemoryPool=device.MemoryPool,
    using_allocator=device.using_allocator,
    get_allocator=lambda: None,
    set_allocator=lambda allocator: None,
    get_current_stream=lambda: card.streams[-1],
)
cupy = _module(
    "cupy", cuda=_cuda, RawModule=emulator.RawModule, get_default_memory_pool=device.MemoryPool, **arrays.NAMES
)
MODULES = {
    "cupy": cupy,
    "cupyx.scipy.special": _module("cupyx.scipy.special", erf=functools.partial(arrays.compute, scipy.special.erf)),
    "cuda.pathfinder": _module("cuda.pathfinder", load_nvidia_dynamic_lib=lambda name: None),
    "cudnn": cudnn,
}


def install(monkeypatch):
    for name, module in MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr("tinygrad_gpt.kernels.cuda.cublas.load_library", lambda: cublaslt.library)
    card.reset()
