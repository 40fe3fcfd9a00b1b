"""A `@fused` function behaves as its plain Python does."""

import asyncio
import copy
import gc
import pickle
import threading

import numpy as np
import pytest

import tinygrad_gpt as tg
from tests.op_table import assert_close
from tinygrad_gpt import Tensor, fused, nn, no_grad, op, profile, reference
from tinygrad_gpt.nn import functional as F


def both_ways(make, calls=3):
    """`make()` gives a function of x with state of its own. It must do the same fused, over several calls."""

    def results(wrap):
        function, found = wrap(make()), []
        for call in range(calls):
            x = Tensor(np.random.default_rng(call).standard_normal((9, 20), np.float32), requires_grad=True)
            y = function(x)
            y.sum().backward()
            found += [y.numpy(), x.grad.numpy()]
        return found

    for actual, expected in zip(results(fused), results(lambda function: function), strict=True):
        assert_close(actual, expected, 1e-5)


def test_a_closure_a_branch_and_a_side_effect():
    def make():
        calls = []

        def function(x):
            calls.append(x)
            return (x * len(calls)).tanh() if len(calls) % 2 else x.exp() - len(calls)

        return function

    both_ways(make)


def test_a_branch_on_a_value():
    both_ways(lambda: lambda x: x * 2 if (y := x.tanh()).mean() > 0 else y * y, calls=6)


def test_ops_outside_the_scope_simply_run():
    def function(x):
        first, second = (x * 2).split(2, axis=-1)
        h = (first.sigmoid() * second) @ x[:, :10].T.tanh()
        return h.sum(0).exp().log() + (h * h).sum(-1) + h[2].cumsum()

    both_ways(lambda: function)


def test_an_array_that_is_overwritten_in_the_middle():
    def function(x):
        buffer, weight = np.ones(20, np.float32), tg.ones(20)
        with no_grad():
            before = x * weight
        y = x * buffer
        buffer += 1
        weight.data += 1
        return y * buffer + before

    both_ways(lambda: function)


def test_no_grad_and_detach_in_the_middle():
    def function(x):
        h = x.tanh()
        with no_grad():
            scale = (h * h).mean(-1, keepdims=True)
        assert (h.shape, h.dtype, h.device, h.ndim, h.size, len(h)) == ((9, 20), "float32", "cpu", 2, 180, 9)
        return h * scale + h.detach() * x

    both_ways(lambda: function)


def test_a_value_that_escapes_has_its_values_and_its_own_graph():
    kept = []

    @fused
    def function(x):
        kept.append(x * 3)
        return x.exp(), x > 0

    x = tg.zeros(100, requires_grad=True)
    y, flags = function(x)
    y.sum().backward()
    kept[0].sum().backward()
    assert (x.grad.tolist(), flags.requires_grad) == ([4] * 100, False)


def test_a_users_op_runs_its_python_each_time():
    factors = []

    @op
    def scaled(x):
        factors.append(len(factors) + 2)
        return x * factors[-1], lambda grad: grad

    function = fused(lambda x: scaled(x + 1) + 1)
    assert [function(tg.zeros(100))[0].item() for _ in range(3)] == [3, 4, 5]


def test_a_users_kernel_for_a_primitive_is_used_inside_a_formula(monkeypatch):
    monkeypatch.setattr(tg.tanh, "kernels", {"cpu": [], "cuda": []})
    monkeypatch.setattr(tg.tanh, "has_users_kernel", False)
    monkeypatch.setattr(tg.tanh, "least_size", 0)
    tg.tanh.kernel("cpu")(lambda x: (x * 0 + 7, lambda grad: grad))
    assert fused(lambda x: (x + 1).tanh() * 2)(tg.zeros(100))[0].item() == 14


def test_a_method_sees_changed_attributes_and_weights():
    class Scaled(nn.Module):
        def __init__(self):
            self.factor, self.gain = 2.0, nn.Parameter(tg.ones(100))

        @fused
        def forward(self, x):
            return x * self.gain * self.factor

    layer, x = Scaled(), tg.ones(100)
    first = layer(x)
    layer.factor, layer.gain = 3, nn.Parameter(tg.full(100, 5.0))
    assert (first[0].item(), layer(x)[0].item()) == (2, 15)


def test_editing_a_library_formula_changes_what_runs(monkeypatch):
    x = tg.ones(10, 10)
    nn.GELU()(x)
    monkeypatch.setattr(F.gelu, "definition", lambda x, approximate: x * 7)
    with profile() as ran:
        assert nn.GELU()(x).tolist() == (x * 7).tolist()
    assert ("gelu", "generated cpu kernel") in {(row.name, row.implementation) for row in ran.rows}


def test_a_patched_norm_is_reached_by_both_norms_of_a_block(monkeypatch):
    calls, forward = [], nn.LayerNorm.forward
    monkeypatch.setattr(nn.LayerNorm, "forward", lambda self, x: calls.append(1) or forward(self, x))
    nn.TransformerBlock(16, 2)(tg.randn(1, 8, 16))
    assert len(calls) == 2


def test_errors_are_the_definitions_and_leave_nothing_behind():
    with pytest.raises(ValueError, match="broadcast"):
        fused(lambda a, b: a.exp() + b)(tg.ones(10, 10), tg.ones(7))
    with pytest.raises(OverflowError):
        fused(lambda x: x + 300)(tg.ones(100, dtype="uint8"))
    assert (tg.ones(100) * 2).data.sum() == 200


def test_a_weight_changed_before_backward_is_an_error():
    x = tg.ones(100, requires_grad=True)
    y = F.silu(x).sum()
    x.data += 1
    with pytest.raises(RuntimeError, match="'silu' was changed"):
        y.backward()


def test_a_long_loop_is_cut_into_kernels():
    def function(x):
        y = x
        for _ in range(300):
            y = y * 0.99 + x * 0.01
        return y

    both_ways(lambda: function, calls=1)


def test_a_pending_value_can_be_pickled_and_copied():
    @fused
    def copies(x):
        doubled = x * 2
        return pickle.loads(pickle.dumps(doubled)) + copy.deepcopy(doubled) + copy.copy(doubled)

    assert copies(tg.ones(100)).tolist() == [6] * 100


def test_ever_new_strides_take_no_more_memory():
    formula, sizes = fused(lambda x: (x * 2).tanh()), []
    for width in range(100, 500):
        formula(tg.ones(4, width)[:, :64])
        if width in (299, 499):
            gc.collect()
            sizes.append(len(gc.get_objects()))
    assert sizes[1] - sizes[0] < 200


def test_reference_turns_it_off():
    with reference(), profile() as ran:
        F.silu(tg.ones(200, 200)) * 2
    assert {row.implementation for row in ran.rows} == {"definition"}


def test_another_thread_may_read_a_pending_value():
    seen = []

    @fused
    def function(x):
        y = x + 1
        thread = threading.Thread(target=lambda: seen.append((y * 2).sum().item()))
        thread.start()
        thread.join()
        return y * y

    assert (function(tg.ones(100)).sum().item(), seen) == (400, [400])


def test_no_grad_in_one_asyncio_task_leaves_the_others_recording():
    x = tg.ones(1, requires_grad=True)

    async def quiet():
        with no_grad():
            await asyncio.sleep(0.01)
            return (x * 2).requires_grad

    async def recording():
        await asyncio.sleep(0)
        return (x * 2).requires_grad

    async def both():
        return await asyncio.gather(quiet(), recording())

    assert asyncio.run(both()) == [False, True]
