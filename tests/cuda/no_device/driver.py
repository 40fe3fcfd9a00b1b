"""The CUDA driver and runtime, replaced by functions that hand out addresses and count launches."""

import ctypes
import itertools
import mmap
import subprocess
from collections import Counter
from ctypes import c_int, c_size_t, c_uint64
from pathlib import Path
from types import SimpleNamespace

OUT_OF_MEMORY, NOT_WHILE_CAPTURING = 2, 900
COPIES = {1: "upload", 2: "download"}  # by cudaMemcpyKind; any other is on the device
ATTRIBUTES = {1: 1024, 8: 48 << 10, 10: 32, 16: 132, 97: 227 << 10}  # threads, shared memory, warp size, SMs, opt-in
MAJOR, MINOR = 75, 76
WARP_SIZE_OFFSET = 308  # in cudaDeviceProp


class Driver:
    """Each method that begins with `cu` stands for the C function of that name. It gives a status, or None for 0."""

    def __init__(self):
        self.capability, self.memory, self.cards, self.card = 90, 80 << 30, 8, 0
        self.blocks, self.pinned, self.names, self.graphs = {}, {}, {}, {}
        self.capturing = self.last_graph = None
        self.used_cards, self.freed_in_capture = set(), 0
        self._handles, self._next_address = itertools.count(1 << 12, 16), 1 << 44
        self.reset()

    def reset(self):
        self.launched = Counter()  # by the host: kernels by name, "graph", "upload", "download", "copy" and "memset"
        self.waits, self.peak = 0, sum(self.blocks.values())

    def launch(self, name, stream=None):
        if self.capturing is not None and stream not in (None, self.captured_stream):
            return NOT_WHILE_CAPTURING  # the real one would run it at once, before the work that it depends on
        (self.launched if self.capturing is None else self.capturing)[name] += 1
        return None

    def wait(self, *_):
        self.waits += 1
        return None if self.capturing is None else NOT_WHILE_CAPTURING

    def new_handle(self, where, *_):
        c_uint64.from_address(where).value = next(self._handles)

    cudaDeviceSynchronize = cudaStreamSynchronize = cudaEventSynchronize = wait
    cudaStreamCreate = cudaStreamCreateWithFlags = cudaStreamCreateWithPriority = new_handle
    cudaEventCreate = cudaEventCreateWithFlags = cuModuleLoadData = cuCtxGetCurrent = new_handle

    def cudaGetDeviceCount(self, where, *_):
        c_int.from_address(where).value = self.cards

    def cudaGetDevice(self, where, *_):
        c_int.from_address(where).value = self.card

    def cudaSetDevice(self, card, *_):
        self.card = c_int(card).value

    def cudaDriverGetVersion(self, where, *_):
        c_int.from_address(where).value = 13000

    cudaRuntimeGetVersion = cudaDriverGetVersion

    def cudaGetDeviceProperties(self, where, *_):
        ctypes.memset(where, 0, 700)
        ctypes.memmove(where, b"no device", 9)
        c_int.from_address(where + WARP_SIZE_OFFSET).value = 32

    def cudaDeviceGetAttribute(self, where, attribute, *_):
        known = ATTRIBUTES | {MAJOR: self.capability // 10, MINOR: self.capability % 10}
        c_int.from_address(where).value = known.get(c_int(attribute).value, 0)

    def cuFuncGetAttribute(self, where, *_):
        c_int.from_address(where).value = 1024

    def cudaMemGetInfo(self, free, total, *_):
        c_size_t.from_address(free).value = self.memory - sum(self.blocks.values())
        c_size_t.from_address(total).value = self.memory

    def cudaMalloc(self, where, size, *_):
        if (total := sum(self.blocks.values()) + size) > self.memory:
            return OUT_OF_MEMORY
        self.used_cards.add(self.card)
        self.blocks[self._next_address], self.peak = size, max(self.peak, total)
        c_uint64.from_address(where).value = self._next_address
        self._next_address += size + -size % 512 + 512
        return None

    def cudaFree(self, address, *_):
        self.freed_in_capture += self.capturing is not None  # a real one waits for the card, which ends the capture
        self.blocks.pop(address, None)

    def cudaHostAlloc(self, where, size, *_):
        memory = (ctypes.c_char * size).from_buffer(mmap.mmap(-1, size))
        c_uint64.from_address(where).value = address = ctypes.addressof(memory)
        self.pinned[address] = memory

    def cudaFreeHost(self, address, *_):
        del self.pinned[address]

    def cudaPointerGetAttributes(self, where, address, *_):
        ctypes.memset(where, 0, 24)
        c_int.from_address(where).value = 2 if 1 << 44 <= address < self._next_address else address in self.pinned

    def cudaMemcpyAsync(self, target, source, size, kind, stream, *_):
        name = COPIES.get(c_int(kind).value, "copy")
        if name == "download":
            ctypes.memset(target, 0, size)
        return self.launch(name, stream)

    def cudaMemcpy(self, target, source, size, kind, *_):
        return self.wait() or self.cudaMemcpyAsync(target, source, size, kind, 0)

    def cudaMemsetAsync(self, target, value, size, stream, *_):
        return self.launch("memset", stream)

    def cudaMemset(self, *_):
        return self.launch("memset", 0)

    def cuModuleGetFunction(self, where, module, name, *_):
        self.new_handle(where)
        self.names[c_uint64.from_address(where).value] = ctypes.string_at(name).decode()

    def cuLaunchKernel(self, function, *rest):
        return self.launch(self.names[function], rest[7])

    def cudaStreamBeginCapture(self, stream, *_):
        self.capturing, self.captured_stream = Counter(), stream

    def cudaStreamIsCapturing(self, stream, where, *_):
        c_int.from_address(where).value = self.capturing is not None and stream == self.captured_stream

    def cudaStreamEndCapture(self, stream, where, *_):
        self.new_handle(where)
        self.graphs[c_uint64.from_address(where).value], self.capturing = self.capturing, None

    def cudaGraphInstantiate(self, where, graph, *_):
        c_uint64.from_address(where).value = graph

    def cudaGraphLaunch(self, graph, stream, *_):
        self.last_graph = self.graphs[graph]  # its nodes, by name
        return self.launch("graph", stream)

    def _nothing(self, *_):
        pass

    cudaGetLastError = cudaStreamDestroy = cudaStreamQuery = cudaStreamWaitEvent = _nothing
    cudaEventRecord = cudaEventQuery = cudaEventDestroy = cudaGraphDestroy = cudaGraphExecDestroy = _nothing
    cuModuleUnload = cuFuncSetAttribute = _nothing


driver = Driver()
# On x86-64 a function may take more whole numbers than it was given, so one signature serves all.
_SIGNATURE = ctypes.CFUNCTYPE(c_int, *[c_uint64] * 9)
FUNCTIONS = {
    name: _SIGNATURE(lambda *arguments, name=name: getattr(driver, name)(*arguments) or 0)
    for name in vars(Driver)
    if name.startswith("cu")
}


def install():
    """CuPy opens the driver by name. The runtime is linked into it, so each function there gets a jump to ours."""
    open_library = ctypes.CDLL
    ctypes.CDLL = lambda name, *rest, **options: (
        SimpleNamespace(**FUNCTIONS) if name == "libcuda.so.1" else open_library(name, *rest, **options)
    )
    from cupy_backends.cuda.api import runtime

    path, libc = str(Path(runtime.__file__).resolve()), open_library(None)
    maps = Path("/proc/self/maps").read_text().splitlines()
    base = int(next(line for line in maps if line.endswith(path)).partition("-")[0], 16)
    for line in subprocess.run(["nm", path], capture_output=True, text=True, check=True).stdout.splitlines():
        if (name := line.split()[-1]) in FUNCTIONS:
            at, target = base + int(line.split()[0], 16), ctypes.cast(FUNCTIONS[name], ctypes.c_void_p).value
            assert not libc.mprotect(c_uint64(at - at % mmap.PAGESIZE), c_size_t(2 * mmap.PAGESIZE), 7)
            ctypes.memmove(at, b"\x48\xb8" + target.to_bytes(8, "little") + b"\xff\xe0", 12)  # mov rax, target; jmp rax
