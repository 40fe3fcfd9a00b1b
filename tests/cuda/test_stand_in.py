"""The checks without a GPU are only worth what they can catch, so here they are given bugs."""

import numpy as np
import pytest

from tests.cuda.stand_in.emulator import KernelFault
from tinygrad_gpt.backend import as_dtype
from tinygrad_gpt.kernels.cuda.graphs import Graph, Graphs

ROW_SUMS = """
KERNEL row_sums(const real* x, float* out, int width) {
  __shared__ float of_warp[32];
  float sum = 0;
  for (int at = threadIdx.x * PACK; at < width; at += blockDim.x * PACK) {
    Pack values = load(x + blockIdx.x * width + at);
    EACH(i) sum += values[i];
  }
  sum = warp_reduce(sum, Sum());
  if (lane() == 0) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = warp_reduce(lane() < blockDim.x / 32 ? of_warp[lane()] : 0.0f, Sum());
  if (threadIdx.x == 0) out[blockIdx.x] = sum;
}
"""


def sums_are_right(cupy, code, width=np.int32):
    from tinygrad_gpt.kernels.cuda import launch

    kernel = cupy.RawModule(code="#define PACK 4\n" + launch._read("common.cuh") + code).get_function("row_sums")
    x, results = np.random.default_rng(0).standard_normal((3, 400), np.float32), []
    on_card = cupy.asarray(x)
    for _ in range(2):  # launches take the threads in one order and the other, in turn
        out = cupy.empty(3, np.float32)
        kernel((3,), (128,), (on_card, out, width(400)))
        results.append(out.get())
    return np.allclose(results, x.sum(1), atol=1e-4)


def recorded(function):
    with (graph := Graph(Graphs(), room=0)):
        result = function()
    return result, graph.launch


def test_the_sound_kernel_passes(card, cupy):
    assert sums_are_right(cupy, ROW_SUMS)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("__syncthreads();", ""),
        ("lane() < blockDim.x / 32 ? of_warp[lane()] : 0.0f", "of_warp[lane()]"),
        ("if (threadIdx.x == 0) out", "if (threadIdx.x == 0 && blockIdx.x) out"),
    ],
    ids=["missing barrier", "unset shared memory", "unwritten output"],
)
def test_a_planted_bug_gives_wrong_values(card, cupy, right, wrong):
    assert not sums_are_right(cupy, ROW_SUMS.replace(right, wrong))


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("float sum = 0;", "float sum = 0; if (threadIdx.x * PACK >= width) return;", "reached a shuffle"),
        ("__syncthreads();", "if (threadIdx.x < 64) __syncthreads();", "reached a barrier"),
        ("at < width;", "at <= width;", "out of bounds"),
        ("* width + at", "* (width - 1) + at", "misaligned"),
    ],
)
def test_a_planted_bug_faults(card, cupy, right, wrong, fault):
    with pytest.raises(KernelFault, match=fault):
        sums_are_right(cupy, ROW_SUMS.replace(right, wrong))


def test_a_python_int_is_too_wide_for_an_int(card, cupy):
    with pytest.raises(KernelFault, match="bytes"):
        sums_are_right(cupy, ROW_SUMS, int)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda cupy, x: x + np.ones(2),
        lambda cupy, x: np.ones(2) * x,
        lambda cupy, x: cupy.exp(np.ones(2)),
        lambda cupy, x: np.asarray(x),
        lambda cupy, x: x.__setitem__(0, np.ones(2)),
        lambda cupy, x: x @ x,
        lambda cupy, x: cupy.add.at(x, 0, 1),
        lambda cupy, x: cupy.errstate,
    ],
)
def test_the_stand_in_refuses_what_cupy_cannot_do(card, cupy, misuse):
    with pytest.raises((TypeError, AttributeError)):
        misuse(cupy, cupy.ones((2, 2, 2), as_dtype("bfloat16")))


@pytest.mark.parametrize(
    "misuse", [lambda cupy, x: x.get(), lambda cupy, x: x[x > 0], lambda cupy, x: cupy.asarray([1]), lambda _, x: x @ x]
)
def test_capture_refuses_the_host_and_cupys_cublas(card, cupy, misuse):
    x = cupy.ones((2, 2))
    with pytest.raises(RuntimeError, match="capturing"):
        recorded(lambda: misuse(cupy, x))


def test_a_recording_runs_nothing_until_it_is_replayed(card, cupy):
    x = cupy.ones(2)
    result, launch = recorded(lambda: x * 2)
    x += 1
    assert np.isnan(result.get()).all()
    launch()
    assert result.get().tolist() == [4, 4]


def test_the_launcher_holds_arguments_to_the_signature(cupy):
    from tinygrad_gpt.kernels.cuda.columns import _finish_sums

    x = cupy.ones((4, 4), np.float32)
    for arguments, message in [
        ((x, x.T, 4, 4, 0), "'partial' of kernel finish_sums needs a contiguous"),
        ((x, x.astype(np.float64), 4, 4, 0), "GPU array of float32; got .* of float64"),
        ((x, x.get(), 4, 4, 0), "got numpy.ndarray"),
        ((x, x, 4, 4.0, 0), "'width' of kernel finish_sums needs a number that fits int64"),
        ((x, x, 4, 4), "takes 5 arguments"),
    ]:
        with pytest.raises(TypeError, match=message):
            _finish_sums(1, 32, *arguments)
    with pytest.raises(OverflowError):
        _finish_sums(1, 32, x, x, 2**31, 4, 0)
