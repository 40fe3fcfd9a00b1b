"""cuDNN's flash attention, which never writes the scores to memory: its graphs, and how to run them."""

import contextlib
import functools
import importlib
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from tinygrad_gpt.backend import Array
from tinygrad_gpt.backend.gpu import INSTALL, lasting
from tinygrad_gpt.backend.profiling import KernelWarning
from tinygrad_gpt.kernels.cuda.launch import BFLOAT16, FLOAT32
from tinygrad_gpt.kernels.loading import Declined
from tinygrad_gpt.kernels.state import this_thread

Q, K, V, OUT, STATS, GRAD_OUT, GRAD_Q, GRAD_K, GRAD_V, SEED, OFFSET = range(1, 12)  # how the graphs know their tensors
SLOWER = "so attention runs as its formula: the same results, more slowly and in more memory"


class Problem(NamedTuple):
    """In memory every tensor is (batch, time, heads, size). If `packed`, a token's q, k and v lie side by side."""

    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    size: int
    packed: bool
    is_causal: bool
    scale: float
    dropout: float = 0.0
    deterministic: bool = True  # so that a resumed run repeats bit for bit


def describe(cudnn: Any, problem: Problem, **options: Any) -> tuple[Any, Any]:
    """The forward and the backward graph, not yet built."""
    batch, queries, keys, heads, key_heads, size = problem[:6]
    wide, narrow = cudnn.data_type.FLOAT, cudnn.data_type.BFLOAT16

    def layout(uid: int) -> tuple[list[int], list[int], Any]:
        if uid in (SEED, OFFSET):
            return [1] * 4, [1] * 4, cudnn.data_type.INT64
        if uid == STATS:
            return [batch, heads, queries, 1], [heads * queries, queries, 1, 1], wide
        count, time = (key_heads, keys) if uid in (K, V, GRAD_K, GRAD_V) else (heads, queries)
        token = count * size * (3 if problem.packed and uid not in (OUT, GRAD_OUT) else 1)
        return [batch, count, time, size], [time * token, size, token, 1], narrow

    def graph_with(*uids: int) -> tuple[Any, list[Any], dict[str, Any]]:
        graph = cudnn.pygraph(io_data_type=narrow, intermediate_data_type=wide, compute_data_type=wide, **options)
        settings: dict[str, Any] = {"attn_scale": problem.scale, "use_causal_mask": problem.is_causal}
        if problem.dropout:
            settings["dropout"] = problem.dropout, *(graph.tensor(*layout(uid), uid=uid) for uid in (SEED, OFFSET))
        return graph, [graph.tensor(*layout(uid), uid=uid) for uid in uids], settings

    def give(tensors: Sequence[Any], *uids: int) -> None:
        for tensor, uid in zip(tensors, uids, strict=True):
            dim, stride, data_type = layout(uid)
            tensor.set_uid(uid).set_output(True).set_dim(dim).set_stride(stride).set_data_type(data_type)

    forward, inputs, settings = graph_with(Q, K, V)
    give(forward.sdpa(*inputs, generate_stats=True, **settings), OUT, STATS)
    backward, inputs, settings = graph_with(Q, K, V, OUT, GRAD_OUT, STATS)
    grads = backward.sdpa_backward(*inputs, use_deterministic_algorithm=problem.deterministic, **settings)
    give(grads, GRAD_Q, GRAD_K, GRAD_V)
    return forward, backward


def import_front_end() -> Any:
    """It imports PyTorch where that is installed, which takes seconds and serves a part that we do not use."""
    hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        return importlib.import_module("cudnn")
    finally:
        if hidden:
            del sys.modules["torch"]


@functools.cache
def library() -> tuple[Any, int] | None:
    """The front end, and a handle."""
    try:
        # cuDNN opens these by their bare names, which finds those that pip installed only if they are loaded already.
        for name in ("cudart", "nvrtc", "cublasLt", "cudnn"):
            importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name)
        cudnn = import_front_end()
        return cudnn, cudnn.create_handle()
    except Exception as error:
        message = f"cuDNN did not load ({type(error).__name__}: {error}), {SLOWER}. To fix it: {INSTALL}"
        warnings.warn(message, KernelWarning, stacklevel=2)
        return None


def keys_multiple() -> int:
    """Up to cuDNN 9.15.0, other lengths upload from memory that is freed at once, and a CUDA graph reads it later."""
    return 128 if (loaded := library()) and loaded[0].backend_version() <= 91500 else 1


class Plan:
    """With dropout, both passes take the same `seed`: an int64 on the GPU, from which cuDNN makes a mask of its own."""

    _lock = threading.Lock()  # a handle serves one thread at a time

    def __init__(self, cudnn: Any, handle: int, problem: Problem) -> None:
        self.cudnn, self.handle, self.problem = cudnn, handle, problem
        self.graphs = describe(cudnn, problem, handle=handle)
        with self._on_this_stream():  # the handle's last one may have gone with its CUDA graph
            for graph in self.graphs:
                graph.validate()
                graph.build_operation_graph()
                graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
                graph.check_support()
                graph.build_plans()

    @contextlib.contextmanager
    def _on_this_stream(self) -> Iterator[None]:
        with self._lock:
            self.cudnn.set_stream(self.handle, cupy.cuda.get_current_stream().ptr)
            yield

    def _execute(self, graph: Any, arrays: Sequence[Array], seed: Array | None) -> None:
        workspace = cupy.empty(max(1, graph.get_workspace_size()), "uint8")
        tensors = dict(enumerate(arrays, Q))
        if self.problem.dropout:
            tensors[SEED], tensors[OFFSET] = seed, _zero()
        if recording := this_thread.recording:  # its kernels go with this plan, which `plan_for` may forget
            recording.graph.kept.append(self)
        with self._on_this_stream():
            graph.execute({uid: x.data.ptr for uid, x in tensors.items()}, workspace.data.ptr, handle=self.handle)

    def forward(self, q: Array, k: Array, v: Array, seed: Array | None = None) -> tuple[Array, Array]:
        """The output, and the log of each query's mass, which `backward` needs."""
        batch, time, _, heads, _, size = self.problem[:6]
        out, stats = cupy.empty((batch, time, heads, size), BFLOAT16), cupy.empty((batch, heads, time), FLOAT32)
        self._execute(self.graphs[0], [q, k, v, out, stats], seed)
        return out, stats

    def backward(self, *arrays: Array, seed: Array | None = None) -> None:
        """The first nine tensors, in the order of their numbers. The last three are filled."""
        self._execute(self.graphs[1], arrays, seed)


@functools.cache
def _zero() -> Array:
    with lasting(cupy):
        return cupy.zeros(1, np.int64)


@functools.lru_cache(maxsize=256)
def plan_for(problem: Problem) -> Plan | Declined:
    if (loaded := library()) is None:
        return Declined("cuDNN did not load")
    refusals = []
    for deterministic in dict.fromkeys((problem.deterministic, False)):
        try:
            plan = Plan(*loaded, problem._replace(deterministic=deterministic))
        except Exception as error:
            refusals.append(error)
            continue
        if refusals:  # as on Blackwell, with dropout or before cuDNN 9.18
            message = (
                f"cuDNN has no deterministic attention here ({refusals[0]}), so two runs may differ in their last bits"
            )
            warnings.warn(message, stacklevel=2)
        return plan
    warnings.warn(f"cuDNN declined {problem} ({refusals[-1]}), {SLOWER}", KernelWarning, stacklevel=2)
    return Declined("cuDNN declined these shapes")
