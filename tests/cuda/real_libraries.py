"""The bodies of test_real_libraries.py: `python -m tests.cuda.real_libraries NAME [ARGUMENT]`."""

import ctypes
import itertools
import math
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]


ARCHITECTURES = ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"]


def check_compiles(name, source, architecture, options, wide=None):
    """With no warning and no spill. A pack must become one `wide` load, or memory is read far more slowly."""
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy_backends.cuda.libs import nvrtc

    from tinygrad_gpt.kernels.cuda import launch

    program, headers = nvrtc.createProgram(source, name, (), ()), find_nvidia_header_directory("cudart")
    try:
        nvrtc.compileProgram(
            program, [f"-arch={architecture}", f"-I{headers}", *options, "-ftz=true", "--ptxas-options=-v"]
        )
    except nvrtc.NVRTCError:
        raise AssertionError(nvrtc.getProgramLog(program)) from None
    log = f"{name} on {architecture}\n{nvrtc.getProgramLog(program)}"
    assert nvrtc.getCUBIN(program) and "warning" not in log, log
    assert set(re.findall(r"entry function '(\w+)'", log)) == set(launch.signatures(source)), log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
    assert not wide or re.search(rf"ld\.global\S*\.({wide})".encode(), nvrtc.getPTX(program)), log


def compile_all(*architectures):
    from tinygrad_gpt.kernels.cuda import launch

    generated = generated_sources()
    for architecture in architectures:
        for path, dtype in itertools.product(sorted(launch.FOLDER.glob("*.cu")), (launch.FLOAT32, launch.BFLOAT16)):
            text = path.read_text()
            for pack in {1, launch.pack_for(dtype, 64) if "PACK" in text else 1}:
                name, source = f"{path.stem}_{dtype}_{pack}.cu", launch.source_of(text, dtype, pack)
                check_compiles(name, source, architecture, launch.OPTIONS, "v4|v2.[ub]64" * (pack > 1))
        for index, (code, pack) in enumerate(generated):
            loads_a_pack = pack > 1 and bool(re.search(r"^Stored<.*> p\d+ = ", code, re.MULTILINE))
            source, wide = launch.source_of(code, launch.FLOAT32, 1), "v4|v2|[ub]64" * loads_a_pack
            check_compiles(f"generated_{index}.cu", source, architecture, launch.FORMULA_OPTIONS, wide)


def generated_sources():
    """The library's formulas and some random ones. They run on the CPU, and each program is also written for CUDA."""
    from tests.formulas.random_formulas import check
    from tinygrad_gpt import fused, optim, randn
    from tinygrad_gpt.kernels.cpu import writer as cpu_writer
    from tinygrad_gpt.kernels.cuda import writer
    from tinygrad_gpt.kernels.norms import standardize
    from tinygrad_gpt.kernels.generator.program import Program
    from tinygrad_gpt.nn import functional as F

    found, build = set(), Program.__init__

    def launcher(program, kinds, _):
        pack = 1 if math.gcd(program.multiple, program.stride_multiple) % writer.PACK else writer.PACK
        code = writer.code(program.schedule, kinds + "q" * (len(program.sizes) + 1), program.first_size, pack)
        found.add((code, pack))
        return None, code

    def build_both(self, shape, stores, _, *rest):
        build(self, shape, stores, SimpleNamespace(**vars(writer) | {"launcher": launcher}), *rest)
        build(self, shape, stores, cpu_writer, *rest)

    Program.__init__ = build_both
    for dtype in ("float32", "bfloat16"):
        x, y, gain = (randn(shape, dtype=dtype, requires_grad=True) for shape in ((9, 64), (9, 64), 64))
        results = [F.gelu(x), F.gelu(x, "tanh"), F.swiglu(x, y), F.squared_relu(x), F.softmax(x), F.dropout(x)]
        norm = fused(lambda x, gain, centred: standardize(x, eps=1e-5, centred=centred) * gain + gain)  # as on a GPU
        for result in (*results, F.log_softmax(x), norm(x, gain, True), norm(x, gain, False)):
            result.backward(y.detach())
        x.grad = y.detach()
        for optimizer in (optim.AdamW([x]), optim.SGD([x], momentum=0.9)):
            optimizer.step(unless=x.sum().isnan())
    for seed in range(4):
        check(seed)
    return sorted(found)


def validate_graphs():
    from tinygrad_gpt.kernels.cuda.flash import Problem, describe, import_front_end

    cudnn = import_front_end()

    gpt2 = Problem(8, 1024, 1024, 12, 12, 64, packed=True, is_causal=True, scale=0.125)
    llama = gpt2._replace(heads=9, key_heads=3, packed=False)
    mini = gpt2._replace(queries=64, keys=64, heads=4, key_heads=4, size=32)
    others = (
        llama._replace(is_causal=False, queries=9, keys=70),
        llama._replace(dropout=0.1),
        mini._replace(dropout=0.2),
    )
    for version, problem in itertools.product((80, 90), (gpt2, llama, mini, *others)):
        for graph in describe(cudnn, problem, sm_version=version, handle=0):
            graph.validate()
    with pytest.raises(cudnn.cudnnGraphNotSupportedError):
        describe(cudnn, gpt2._replace(size=60), sm_version=90, handle=0)[0].validate()
    dropping = gpt2._replace(dropout=0.1)  # this is why a plan is tried again without determinism
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="Deterministic"):
        describe(cudnn, dropping, sm_version=100, handle=0)[1].validate()
    describe(cudnn, dropping._replace(deterministic=False), sm_version=100, handle=0)[1].validate()
    assert "torch" not in sys.modules


def describe_products():
    """The library checks each attribute's number and size, and gives back what it was told."""
    from tinygrad_gpt.kernels.cuda import cublas

    a, b = cublas.Layout(2, 16, 24, 16, 384, 32, True), cublas.Layout(2, 16, 8, 16, 128, 32, False)
    product = cublas.Product(a, b, cublas.Layout(4, 24, 8, 24, 192, 32, False), 3, has_bias=True, tf32=False)
    value, written = ctypes.c_int64(), ctypes.c_size_t()
    read = cublas.load_library().cublasLtMatrixLayoutGetAttribute
    assert not read(product.layouts[0].pointer, 6, ctypes.byref(value), ctypes.c_size_t(8), ctypes.byref(written))
    assert value.value == 384
    with pytest.raises(RuntimeError, match="status 7"):
        product.operation.set(cublas.MATMUL_DESC_TRANSA, ctypes.c_int64(1))


def train_beside_cupy():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from tests.cuda.models import batch, built
    from tinygrad_gpt import backend, optim, profile

    device, reason = backend.choose_device("auto")
    assert device == "cpu" and "no usable GPU" in reason and "cupy" in sys.modules
    model = built("gpt2", device)
    with profile():
        before = model.loss(*batch(8))
        before.backward()
        optim.AdamW(model.parameters()).step()
    assert model.loss(*batch(8)).item() < before.item() and len(model.generate([1], 10)) == 11


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
