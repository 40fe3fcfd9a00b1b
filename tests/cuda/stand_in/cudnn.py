"""The attention of the cuDNN front end, on bare memory with the strides that the graph was told."""

import math
import sys
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.cuda.stand_in.device import at_address, card

data_type = SimpleNamespace(FLOAT=np.float32, BFLOAT16=ml_dtypes.bfloat16, INT64=np.int64)
heur_mode = SimpleNamespace(A="A", FALLBACK="FALLBACK")
_STAGES = ["validate", "build_operation_graph", "create_execution_plans", "check_support", "build_plans"]
_streams = {}


def backend_version():
    return 92700


def create_handle():
    _streams[len(_streams) + 1] = 0
    return len(_streams)


def set_stream(handle, stream):
    _streams[handle] = stream


class _Tensor:
    def __getattr__(self, name):
        if name not in ("set_uid", "set_output", "set_dim", "set_stride", "set_data_type"):
            raise AttributeError(name)
        return lambda value: setattr(self, name.removeprefix("set_"), value) or self


def _scores(q, k, scale, causal):
    scores = q @ k.swapaxes(2, 3) * scale
    return np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf) if causal else scores


def _mask(shape, p, *seed_and_offset):
    return (np.random.default_rng([int(x.item()) for x in seed_and_offset]).random(shape) >= p) / (1 - p)


class pygraph:
    _workspace = 0

    def __init__(self, *, io_data_type, intermediate_data_type, compute_data_type, handle):
        self._stages_left, self._handle = list(_STAGES), handle

    def __getattr__(self, name):
        if name not in _STAGES:
            raise AttributeError(name)
        assert name == self._stages_left.pop(0)
        assert _streams[self._handle] == sys.modules["cupy"].cuda.get_current_stream().ptr, "built on another stream"
        return lambda *_: None

    def tensor(self, dim, stride, data_type, *, uid):
        return _Tensor().set_dim(dim).set_stride(stride).set_data_type(data_type).set_uid(uid)

    def _define(self, function, inputs, count):
        self._function, self._inputs, self._outputs = function, inputs, [_Tensor() for _ in range(count)]
        return self._outputs

    def sdpa(self, q, k, v, *, generate_stats, attn_scale, use_causal_mask, dropout=(0,)):
        def forward(q, k, v, *state):
            k, v = (np.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
            scores = _scores(q, k, attn_scale, use_causal_mask)
            stats = np.logaddexp.reduce(scores, axis=3, keepdims=True)
            return (np.exp(scores - stats) * _mask(scores.shape, dropout[0], *state)) @ v, stats

        return self._define(forward, (q, k, v, *dropout[1:]), 2)

    def sdpa_backward(
        self, q, k, v, o, dO, stats, *, attn_scale, use_causal_mask, use_deterministic_algorithm, dropout=(0,)
    ):
        def backward(q, k, v, out, grad, stats, *state):
            grouped = (len(k), k.shape[1], -1, *k.shape[2:])
            k, v = (np.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
            weights = np.exp(_scores(q, k, attn_scale, use_causal_mask) - stats)
            mask = _mask(weights.shape, dropout[0], *state)
            slopes = weights * (grad @ v.swapaxes(2, 3) * mask - (grad * out).sum(3, keepdims=True)) * attn_scale
            shared = slopes.swapaxes(2, 3) @ q, (weights * mask).swapaxes(2, 3) @ grad
            return slopes @ k, *(x.reshape(grouped).sum(2) for x in shared)

        if use_deterministic_algorithm:  # as on Hopper, which both pretend cards are: a bfloat16 for each score
            self._workspace = 2 * math.prod(q.dim[:3]) * k.dim[2]
        return self._define(backward, (q, k, v, o, dO, stats, *dropout[1:]), 3)

    def get_workspace_size(self):
        return self._workspace

    def execute(self, tensor_to_device_buffer, workspace, handle):
        addresses = tensor_to_device_buffer
        assert not self._stages_left and set(addresses) == {each.uid for each in (*self._inputs, *self._outputs)}
        assert all(type(address) is int and address % 16 == 0 for address in (*addresses.values(), workspace))
        assert all(each.output for each in self._outputs)
        inputs, outputs = (
            [at_address(addresses[each.uid], each.data_type, each.dim, each.stride) for each in tensors]
            for tensors in (self._inputs, self._outputs)
        )

        plan = weakref.ref(self)  # a CUDA graph does not keep it, nor its kernels
        uploads = len(outputs) == 3 and inputs[1].shape[2] % 128 and backend_version() <= 91500
        assert not (uploads and card.recorded is not None), "a graph would read host memory that has been freed"

        @np.errstate(all="ignore")
        def run():
            card.launched["cudnn"] += 1
            for output, values in zip(outputs, plan()._function(*(x.astype(np.float64) for x in inputs)), strict=True):
                output[...] = values

        card.enqueue(run, _streams[handle])
