"""Choosing a device, mixing two, bad ids that only the GPU has seen, and kernels that fail on an unknown card."""

import contextlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tinygrad_gpt as tg
from tests.cuda import stand_in
from tests.cuda.models import batch, built
from tests.op_table import assert_close
from tinygrad_gpt import KernelWarning, Tensor, backend, nn, optim, profile
from tinygrad_gpt.backend import DeviceError, choose_device, gpu
from tinygrad_gpt.nn import functional as F


@contextlib.contextmanager
def checked_anew(kernel):
    from tinygrad_gpt.kernels.cuda.ops.first_use import CHECKS

    CHECKS[kernel].cache_clear()
    try:
        yield
    finally:
        CHECKS[kernel].cache_clear()


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("card", "^this machine has no NVIDIA GPU, or no driver for it$"),
        ("import", r'needs CuPy.*pip install ".\[cuda13\]"; or ".\[cuda12\]" if cupy-cuda12x is there'),
        ("driver", "no usable GPU.*InsufficientDriver.*nvidia-smi"),
        ("compiler", r"cannot use it \(Failed to find CUDA headers\); in the checkout, pip install"),
    ],
)
def test_auto_says_in_one_line_why_not_and_cuda_raises(fault, message, monkeypatch):
    monkeypatch.setattr(gpu, "_opened", set())
    monkeypatch.setitem(sys.modules, "cupy", None if fault in ("card", "import") else stand_in.cupy)
    monkeypatch.setattr("ctypes.CDLL", raising(OSError("no libcuda")) if fault == "card" else str)
    if fault == "driver":
        monkeypatch.setattr(stand_in.cupy.cuda.runtime, "getDeviceCount", raising(RuntimeError("InsufficientDriver")))
    monkeypatch.setattr(stand_in.cupy, "zeros", raising(RuntimeError("\n====\nFailed to find CUDA headers\nMore.")))
    with pytest.raises(DeviceError, match=message) as raised:
        Tensor([1.0], device="cuda")
    assert choose_device("auto") == ("cpu", str(raised.value)) and "\n" not in str(raised.value)


def test_auto_takes_a_working_gpu(cupy):
    assert choose_device("auto") == ("cuda", None)
    assert backend.free_memory("cuda") > 0 and backend.free_memory("cpu") is None
    assert not backend.supports_bfloat16("cpu")


def test_mixing_devices_names_both(cupy):
    here, there = nn.Parameter([1.0]), nn.Parameter([1.0], device="cuda")
    here.grad = there.grad = [1.0]
    both = [here, there]
    for mix in (lambda: here + there, optim.AdamW(both).step, lambda: optim.clip_grad_norm(both, 1.0)):
        with pytest.raises(DeviceError, match="both cpu and cuda"):
            mix()
    with pytest.raises(DeviceError, match=r"cuda.*cpu|cpu.*cuda"):
        built("gpt2", "cuda")([1], cache=built("gpt2", "cpu").new_cache())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_dlpack_shares_memory_both_ways(cupy, device):
    xp = backend.device_module(device)
    theirs = xp.zeros(3, "float32")
    ours = tg.from_dlpack(theirs)
    xp.from_dlpack(ours)[1] = 5
    assert ours.device == device and ours.tolist() == backend.to_numpy(theirs).tolist() == [0, 5, 0]
    with pytest.raises(TypeError, match="__dlpack__"):
        tg.from_dlpack([1.0])


@pytest.mark.parametrize("bad", [70, -1])
@pytest.mark.parametrize("kernels", [profile, tg.reference])
def test_a_bad_id_on_the_gpu_blocks_the_update_and_raises_at_the_next_read(cupy, bad, kernels):
    with pytest.raises(ValueError) as on_cpu:
        built("gpt2", "cpu")([3, bad])
    model = built("gpt2", "cuda", num_layers=1)
    with pytest.raises(ValueError, match=str(on_cpu.value)):
        model([3, bad])
    before, optimizer = model.norm.bias.numpy(), optim.AdamW(model.parameters())
    with kernels():
        loss = model.loss(Tensor([3, bad], device="cuda"), [1, 2])
    loss.backward()
    optimizer.step()
    with pytest.raises(ValueError, match=str(on_cpu.value)):
        loss.item()
    np.testing.assert_array_equal(model.norm.bias.numpy(), before)
    model.loss(*batch(4)).backward()
    optimizer.step()
    assert (model.norm.bias.numpy() != before).any()


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("a * cosine - b * sine", "a * cosine + b * sine", "failed its first-use check in float32.*is off by"),
        ("direction * sines", "sines", "failed its first-use check in float32.*is off by"),
        ("Pack first", "Pak first", "did not compile"),
    ],
    ids=["value", "gradient", "syntax"],
)
def test_a_faulty_kernel_is_named_once_and_the_definition_runs(cupy, monkeypatch, right, wrong, cause):
    from tinygrad_gpt.kernels.cuda import launch
    from tinygrad_gpt.kernels.cuda.ops import rotary

    read = launch._read
    monkeypatch.setattr(launch, "_read", lambda file: read(file).replace(right, wrong))
    monkeypatch.setattr(rotary._rotary, "_variants", {})
    inputs = [tg.randn(1, 3, 2, 4), tg.randn(1, 3, 2), tg.randn(1, 3, 2)]
    with checked_anew(rotary.rotary_kernel):
        with pytest.warns(KernelWarning, match=f"kernel rotary.* {cause}"):
            y = F.rotary(*(x.to("cuda") for x in inputs))
        assert_close(y.numpy(), F.rotary(*inputs).numpy(), 1e-6)
        with profile() as ran:
            F.rotary(*(x.to("cuda") for x in inputs))
    assert ("rotary", "definition") in {(row.name, row.implementation) for row in ran.rows}


def test_a_generator_that_gives_wrong_values_is_not_used(cupy, monkeypatch):
    from tinygrad_gpt.kernels.cuda import writer

    monkeypatch.setattr(writer, "_compiled", writer._compiled.__wrapped__)
    monkeypatch.setitem(writer.OPERATORS, "subtract", "+")
    with pytest.warns(KernelWarning, match="generated cuda kernel failed its first-use check"):
        assert not writer.is_sound()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_optimizers_kernel_that_gives_wrong_values_is_not_used(cupy, monkeypatch, dtype):
    from tinygrad_gpt.kernels import updates
    from tinygrad_gpt.kernels.cuda import writer

    def after_a_step(device):
        weight = nn.Parameter(np.arange(64), dtype=dtype, device=device)
        weight.grad = np.cos(np.arange(64))
        optim.AdamW([weight], lr=2).step()
        return weight.numpy()

    assert updates.writer_for("cuda")
    monkeypatch.setattr(updates, "_program", updates._program.__wrapped__)
    monkeypatch.setattr(writer, "_compiled", writer._compiled.__wrapped__)
    monkeypatch.setitem(writer.NAMES, "power", "Max()")  # only the optimizers' formulas have one in float64
    with checked_anew(updates.update_weights_kernel), pytest.warns(KernelWarning, match="update_weights.*is off by"):
        assert_close(after_a_step("cuda"), after_a_step("cpu"), 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_without_cublaslt_cupy_multiplies(cupy, monkeypatch, dtype):
    from tinygrad_gpt.kernels.cuda import gemm

    monkeypatch.setattr(gemm, "_product", raising(OSError("no libcublasLt")))
    with checked_anew(gemm.cublas_gemm), pytest.warns(KernelWarning, match="cublas_gemm.*no libcublasLt"):
        loss = built("gpt2", "cuda", dtype).loss(*batch(8))
    assert loss.item() == pytest.approx(built("gpt2", "cpu").loss(*batch(8)).item(), rel=5e-3)


@pytest.mark.parametrize("fault", ["did not load", "declined"])
def test_without_flash_falls_back(cupy, monkeypatch, fault):
    from tinygrad_gpt.kernels.cuda import flash

    qkv = tg.randn(3, 1, 2, 64, 8)
    monkeypatch.setattr(flash, "plan_for", flash.plan_for.__wrapped__)
    if fault == "declined":
        monkeypatch.setattr(flash, "Plan", raising(RuntimeError("not supported")))
    else:
        monkeypatch.setattr(flash, "library", flash.library.__wrapped__)
        monkeypatch.setitem(sys.modules, "cudnn", None)
    with pytest.warns(KernelWarning, match=f"cuDNN {fault}"):
        y = F.scaled_dot_product_attention(*qkv.to("cuda", "bfloat16"), is_causal=True)
    assert_close(y.numpy(), F.scaled_dot_product_attention(*qkv, is_causal=True).numpy(), 2e-2)


def test_nccl_gets_the_arrays_address_and_type(card, cupy, monkeypatch):
    from tinygrad_gpt.backend.nccl import Communicator

    calls = []
    communicator = SimpleNamespace(allReduce=lambda *arguments: calls.append(arguments))
    nccl = SimpleNamespace(available=True, NcclCommunicator=lambda size, unique_id, rank: communicator)
    monkeypatch.setitem(sys.modules, "cupy.cuda.nccl", nccl)
    array = tg.ones(2, 3, device="cuda", dtype="bfloat16").data
    Communicator(2, b"id", 0).sum(array)
    assert calls == [(array.data.ptr, array.data.ptr, 6, 9, 0, 0)]
    with pytest.raises(ValueError, match="contiguous"):
        Communicator(2, b"id", 0).sum(array.T)


def test_a_missing_driver_is_told_in_a_short_line(monkeypatch):
    error = RuntimeError("cudaErrorInsufficientDriver: CUDA driver version is insufficient for CUDA runtime version")
    monkeypatch.setattr(gpu, "_opened", set())
    monkeypatch.setitem(sys.modules, "cupy", stand_in.cupy)
    monkeypatch.setattr(stand_in.cupy.cuda.runtime, "getDeviceCount", raising(error))
    reason = choose_device("auto")[1]
    assert "cudaErrorInsufficientDriver" in reason and len(reason) < 100
