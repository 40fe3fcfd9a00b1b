"""CUDA graphs: write down the launches that some code makes, then repeat them all with one call."""

import gc
import weakref
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array
from tinygrad_gpt.backend.gpu import free_dropped_graphs, free_unused_memory, graph_pools, lasting, open_gpu

ALIGNMENT = 256  # bytes, which suits every kernel and cuBLASLt


class Graphs:
    """The memory of graphs that share their temporaries, and so run one at a time."""

    def __init__(self) -> None:
        self.cupy = cupy = open_gpu()
        # The default pool knows nothing of graphs, and would hand the temporaries' memory to someone else.
        self.pool, self.stream = cupy.cuda.MemoryPool(_new_block), cupy.cuda.Stream(non_blocking=True)
        self.pool.set_limit(size=0)  # none, since at its limit too a pool frees blocks
        graph_pools.append((weakref.ref(self, free_dropped_graphs), self.pool))


def _new_block(size: int) -> Any:
    """On CUDA's own error, a pool frees its unused blocks and tries again. Here graphs still use those blocks."""
    cuda = open_gpu().cuda
    try:
        return cuda.MemoryPointer(cuda.Memory(size), 0)
    except cuda.runtime.CUDARuntimeError as error:
        raise MemoryError(f"it needs another {size:,} bytes: {error}") from None


class Graph:
    """Within its `with` block nothing runs. The code there must have run before, so that its kernels are checked.

    That code may neither read from the GPU nor upload to it; CuPy raises if it does. What it needs from the host is an
    input: all of a graph's inputs lie side by side, and go to the GPU together.
    """

    def __init__(self, graphs: Graphs, room: int) -> None:
        self.graphs, cupy = graphs, graphs.cupy
        with lasting(cupy):
            self._on_gpu, self._on_host = cupy.empty(room, np.uint8), np.zeros(room, np.uint8)
        self.inputs: list[tuple[Array, Array]] = []  # each one's place on the host, and where it comes from
        self._used = 0
        self.kept: list[Any] = []  # what its launches need besides memory

    def __enter__(self) -> None:
        free_unused_memory()  # what the work took when it ran before; CUDA allows this only outside a graph
        with ExitStack() as stack:
            if gc.isenabled():
                gc.disable()  # freeing an older graph's memory would break this one
                stack.callback(gc.enable)
            stack.enter_context(self.graphs.stream)
            stack.enter_context(self.graphs.cupy.cuda.using_allocator(self.graphs.pool.malloc))
            self.graphs.stream.begin_capture()
            self._stack = stack.pop_all()

    def __exit__(self, failure: object, *_: object) -> None:
        with self._stack, suppress(RuntimeError) if failure else nullcontext():  # the first error has the cause
            self._graph = self.graphs.stream.end_capture()

    def upload(self, array: Array) -> Array:
        """An array on the GPU, which each launch fills from this one."""
        place = slice(self._used, self._used + array.nbytes)
        on_gpu, on_host = (x[place].view(array.dtype).reshape(array.shape) for x in (self._on_gpu, self._on_host))
        self.inputs.append((on_host, array))
        self._used += array.nbytes + -array.nbytes % ALIGNMENT
        return on_gpu

    def launch(self) -> None:
        """The host waits neither for the graph nor for the inputs, which CuPy sends through pinned memory."""
        for place, array in self.inputs:
            place[...] = array
        if self.inputs:
            self._on_gpu[: self._used] = self.graphs.cupy.asarray(self._on_host[: self._used])
        self._graph.launch()
