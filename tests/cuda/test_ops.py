"""The table of ops on the CUDA path, against the definitions in float64 on the CPU."""

import importlib
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.op_table import (
    TABLE,
    Draw,
    all_ops,
    as_tensors,
    as_tuple,
    assert_close,
    check_replay,
    check_retained_graph,
    value_and_gradients,
)
from tinygrad_gpt import Tensor, fused, grad, profile, reference
from tinygrad_gpt.backend import as_dtype, is_float, tf32
from tinygrad_gpt.kernels import cuda
from tinygrad_gpt.kernels.dispatch import MODULES
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.tensor.operation import op

CUDA_MODULES = {path.stem for path in Path(cuda.__file__).parent.glob("ops/*.py")}
KERNEL_NAMES = {name for name, op in all_ops().items() if CUDA_MODULES & set(MODULES.get(name, ()))} - {
    "rounded_int8_linear"
}
FORMULAS = {name for name, op in all_ops().items() if isinstance(op, fused) and name not in MODULES}
BFLOAT16 = as_dtype("bfloat16")
pytestmark = pytest.mark.usefixtures("cupy")


def converted(inputs, dtype):
    return [x.astype(dtype) if isinstance(x, np.ndarray) and is_float(x.dtype) else x for x in inputs]


def compare(row, dtype, large, examples):
    """Gives the ways in which the op ran."""
    implementations = set()

    @settings(max_examples=examples)
    @given(data=st.data())
    def run(data):
        inputs, options = row.draw(Draw(data, large=large))
        inputs = converted(inputs, dtype)
        if row.op == "rotary":  # as models keep them
            inputs[1:] = converted(inputs[1:], np.float32)
        with profile() as ran:
            results = value_and_gradients(row, inputs, options, "cuda")
        implementations.update(entry.implementation for entry in ran.rows if entry.name == row.op)
        with reference():
            expected = value_and_gradients(row, converted(inputs, np.float64), options)
        for actual, wanted in zip(results, expected, strict=True):
            assert_close(actual, wanted, 1e-5 if dtype == np.float32 else 3e-2)

    run()
    return implementations


@pytest.mark.parametrize("row", TABLE, ids=str)
def test_every_op_in_float32(row):
    assert compare(row, np.float32, large=False, examples=4)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("row", [row for row in TABLE if row.op in KERNEL_NAMES | FORMULAS], ids=str)
@pytest.mark.slow
def test_kernels_match_their_definitions_across_tiles(row, dtype, monkeypatch):
    # cuDNN draws a mask of its own, so test_fast_paths.py checks its dropout in another way.
    monkeypatch.setattr("tinygrad_gpt.kernels.cuda.ops.attention.dropout_is_sound", lambda: False)
    implementations = compare(
        row, dtype, large=True, examples=settings().max_examples // (4 if row.op in FORMULAS else 1)
    )
    # These have no kernel of their own for training on such shapes: their definitions are products and a formula.
    if row.op in FORMULAS or (row.op == "attend" and row.variant != "cached-inference"):
        assert "generated cuda kernel" in implementations
    elif row.has_kernel:
        assert ("cuda kernel" in implementations) != (row.op == "dot_products" and dtype == np.float32)


def check_writes(row, draw):
    """Neither pass changes the op's inputs or its values, and a write to those in between changes no gradient."""
    inputs, options = row.draw(draw)
    inputs, gradients = [np.array(x) if isinstance(x, np.ndarray) else x for x in inputs], []
    for writes in (False, True):
        given = as_tensors(inputs, row.differentiable, "cuda")
        tensors = [x for x in given if isinstance(x, Tensor)]
        before = [x.numpy() for x in tensors]
        outputs = as_tuple(row.call(*given, **options))
        before += [y.numpy() for y in outputs]
        total = sum((y * np.asarray(np.cos(np.arange(y.size)).reshape(y.shape), y.dtype)).sum() for y in outputs)
        for x in (*tensors, *outputs) if writes else ():
            x.detach()[(0,) * x.ndim if x.size else ...].zero_()
        if row.differentiable:
            total.backward()
        if not writes:
            np.testing.assert_equal([x.numpy() for x in (*tensors, *outputs)], before)
        gradients.append([None if x.grad is None else x.grad.numpy() for x in tensors])
    np.testing.assert_equal(*gradients)


class InBfloat16(Draw):
    def array(self, *shape, **options):
        return super().array(*shape, **options).astype(BFLOAT16)


def check_graphs(row, new_draw):
    check_writes(row, new_draw())
    check_replay(row, new_draw(), "cuda")
    if row.differentiable:
        check_retained_graph(row, new_draw(), "cuda")


@pytest.mark.parametrize("row", TABLE, ids=str)
@settings(max_examples=2)
@given(data=st.data())
def test_a_write_a_replay_and_a_second_backward_change_nothing(row, data):
    check_graphs(row, lambda: Draw(data))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Draw, InBfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("row", [row for row in TABLE if row.op in KERNEL_NAMES | FORMULAS], ids=str)
@settings(max_examples=3)
@given(data=st.data())
def test_nor_do_they_where_a_kernel_runs_across_tiles(row, kind, data):
    check_graphs(row, lambda: kind(data, large=True))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("row", [row for row in TABLE if row.op != "cast"], ids=str)
@pytest.mark.slow
@settings(max_examples=5)
@given(data=st.data())
def test_every_definition_keeps_bfloat16(row, device, data):
    inputs, options = row.draw(Draw(data))
    inputs = converted(inputs, BFLOAT16)
    with reference():
        results = value_and_gradients(row, inputs, options, device)
        expected = as_tuple(row.call(*as_tensors(converted(inputs, np.float64)), **options))
    for actual, wanted in zip(results, expected, strict=False):
        assert actual.dtype in (bool, np.float32 if row.op.endswith(("_entropy", "_products")) else BFLOAT16)
        assert_close(actual, wanted.numpy(), 3e-2)
    assert all(gradient.dtype == BFLOAT16 for gradient in results[len(expected) :])


def test_every_kernel_is_checked_on_first_use_and_every_cu_kernel_is_launched():
    names = [module.name for module in pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")]
    modules = list(
        map(importlib.import_module, [*names, "tinygrad_gpt.kernels.updates", "tinygrad_gpt.optim.elementwise"])
    )
    ops = {x.name: x for module in modules for x in vars(module).values() if isinstance(x, op)}
    assert {name for name, op in ops.items() if op.kernels["cuda"]} >= KERNEL_NAMES
    assert {kernel.run for op in ops.values() for kernel in op.kernels["cuda"]} == set(cuda.ops.first_use.CHECKS)
    launched = {
        (x.file, x.name) for module in modules for x in vars(module).values() if type(x) is cuda.launch.Launcher
    }
    files = cuda.launch.FOLDER.glob("*.cu")
    assert launched == {(path.name, name) for path in files for name in re.findall(r"KERNEL (\w+)", path.read_text())}


@pytest.mark.parametrize(
    "x", [[-200, 200, 0, 1e30], [1e6, 1e6 + 1, 1e6 - 2, 1e6], [3e30, -1e30, 2e30, 0], [7, 7, 7, 7]]
)
@pytest.mark.parametrize(
    "function",
    [F.gelu, lambda x: F.gelu(x, "tanh"), F.silu, lambda x: F.layer_norm(x, 4), lambda x: F.cross_entropy(x, [1])],
    ids=["gelu", "gelu_tanh", "silu", "layer_norm", "cross_entropy"],
)
def test_values_far_from_zero_give_what_float64_gives(function, x):
    results = []
    for device, dtype in (("cuda", "float32"), ("cpu", "float64")):
        leaf = Tensor(np.array([x], np.float32), True, dtype=dtype, device=device)
        y = function(leaf)
        y.backward(np.arange(1, 1 + y.size).reshape(y.shape))
        results.append((y.numpy(), leaf.grad.numpy()))
    for actual, wanted in zip(*results, strict=True):
        assert_close(actual, wanted, 1e-5)


ROWS = {
    "normal": np.random.default_rng(0).standard_normal(96),
    "far from zero": [30000, 30001, 30002],
    "one place apart": [1e6] * 95 + [1e6 + 1 / 16],
    "the same": [1e30] * 3,
    "zeros": [0] * 3,
    "huge": [3e38, -1e38, 3e38],
    "one huge": [-200, 200, 1e30],
    "tiny": [1e-30, -3e-30, 4e-30],
}
NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[-1]),
    "rms": lambda x: F.rms_norm(x, x.shape[-1]),
    "layer, with a tiny eps": lambda x: F.layer_norm(x, x.shape[-1], eps=1e-30),
}


@pytest.mark.parametrize("copies", [1, 32], ids=["by CuPy", "generated"])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("row", ROWS)
def test_a_norm_in_float32_is_within_a_few_places_of_float64(row, norm, copies):
    results = []
    for device, dtype in (("cuda", "float32"), ("cpu", "float64")):
        leaf = Tensor(np.tile(np.array(ROWS[row], np.float32), (1, copies)), True, dtype=dtype, device=device)
        y = NORMS[norm](leaf)
        y.backward(np.cos(np.arange(y.size)).reshape(y.shape).astype(np.float32))
        results.append((y.numpy(), leaf.grad.numpy()))
    for actual, wanted in zip(*results, strict=True):  # a GPU may take what is below 1e-37 for zero
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=2e-6 * abs(wanted).max() + 1e-37)


@pytest.mark.parametrize(
    "row", [[0.1] * 7, [1e8, 1, -1e8, 1e-3], [3e38, 3e38, 1e-3], [1, np.inf, 2], [np.inf, -np.inf], [np.nan, 1]]
)
def test_a_generated_sum_is_within_a_few_places_of_one_in_float64(row):
    x = np.tile(np.array(row, np.float32), (2, 1001))
    with np.errstate(all="ignore"):
        expected = x.mean(-1, np.float64, keepdims=True).astype(np.float32)
    mean = fused(lambda x: x.mean(-1, keepdims=True))(Tensor(x, device="cuda"))
    np.testing.assert_allclose(mean.numpy(), expected, rtol=3e-7)


@pytest.mark.parametrize("function", [*NORMS.values(), F.softmax, F.log_softmax])
def test_no_float64_is_used_for_each_element(function):
    x = Tensor(np.ones((4, 64), np.float32), True, device="cuda")
    with profile() as ran:
        function(x).backward(x.detach())
    loops = re.findall(r"^for \(int i = 0.*?^}", "\n".join(row.source for row in ran.rows), re.MULTILINE | re.DOTALL)
    assert len(loops) >= 4
    for loop in loops:  # the compiler drops a value that nothing reads
        assert not [name for name in re.findall(r"double (v\d+)", loop) if len(re.findall(rf"\b{name}\b", loop)) > 1]


def test_a_norm_has_a_second_derivative_and_follows_a_patch(monkeypatch):
    def curvature(device):
        x = Tensor(np.cos(np.arange(128, dtype=np.float32)).reshape(2, 64), device=device)
        return grad(lambda x: grad(lambda x: (F.layer_norm(x, 64) ** 3).sum())(x).square().sum())(x).numpy()

    assert_close(curvature("cuda"), curvature("cpu"), 1e-4)
    monkeypatch.setattr(F.norms, "float_dtype", lambda x: np.float64)
    assert F.rms_norm(Tensor(np.ones((2, 64), np.float32), device="cuda"), 64).dtype == np.float64


def test_all_targets_ignored_gives_zeros():
    x, weight = (Tensor(np.ones(shape, np.float32), True, device="cuda") for shape in ((3, 8), (5, 8)))
    loss = F.linear_cross_entropy(x, weight, None, [-100] * 3)
    loss.backward()
    assert loss.item() == 0 and not x.grad.numpy().any() and not weight.grad.numpy().any()


def test_tf32_rounds_only_when_asked():
    a = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    x, exact = Tensor(a, device="cuda"), a.astype(np.float64) @ a
    with tf32():
        rounded = (x @ x).numpy()
    assert abs((x @ x).numpy() - exact).max() < 2e-4 < abs(rounded - exact).max() < 0.3


@pytest.mark.parametrize("largest", [True, False])
def test_the_top_few_of_a_long_row(largest):
    x = Tensor(np.random.default_rng(0).standard_normal((2, 300), np.float32))
    assert x.to("cuda").topk(3, largest=largest).indices.tolist() == x.topk(3, largest=largest).indices.tolist()
