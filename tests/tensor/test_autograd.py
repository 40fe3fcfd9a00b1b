"""The backward pass: sharing, depth, freeing, staleness."""

import gc
import pickle
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import tinygrad_gpt as tg
from tinygrad_gpt import Tensor, nn, no_grad, optim
from tinygrad_gpt.backend import owner
from tinygrad_gpt.models import GPT2
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.tensor.operation import VJP


def leaf(data):
    return Tensor(data, requires_grad=True)


def test_a_value_used_twice():
    x = leaf(2.0)
    h = x * x
    (h * h + h).backward()
    assert x.grad.item() == 36
    with pytest.warns(UserWarning, match="retain_grad"):
        assert h.grad is None


def test_a_second_backward_says_the_graph_was_freed_and_changes_nothing():
    x = leaf(3.0)
    h = x * x
    h.backward()
    for again in (h, h + x):
        with pytest.raises(RuntimeError, match="graph was freed"):
            again.backward()
    assert x.grad.item() == 6


def test_a_deep_graph():
    x = y = leaf(1.0)
    for _ in range(5000):
        y = y + 1
    y.backward()
    assert x.grad.item() == 1


def test_dropping_a_deep_graph_unused_does_not_overflow_the_stack():
    y = leaf(1.0)
    for _ in range(100_000):
        y = -y
    alive = weakref.ref(y)
    del y
    assert alive() is None


def test_a_repeated_index_adds():
    table = leaf(np.ones((3, 2)))
    table[[1, 1, 2]].sum().backward()
    assert table.grad.tolist() == [[0, 0], [2, 2], [1, 1]]


def test_gradients_accumulate_and_never_alias():
    a, b, upstream = leaf([1.0, 2.0]), leaf([3.0, 4.0]), np.ones(2, np.float32)
    (a + b).backward(upstream)
    earlier = a.grad.numpy()
    (a * 2).backward(upstream)
    assert (a.grad.tolist(), b.grad.tolist(), earlier.tolist(), upstream.tolist()) == ([3, 3], [1, 1], [1, 1], [1, 1])


def test_a_kernel_adds_into_the_gradient_buffer():
    layer, x = nn.Linear(8, 8), tg.randn(20, 8)
    layer(x).sum().backward()
    buffer, once = layer.weight.grad.data, layer.weight.grad.numpy()
    layer(x).sum().backward()
    assert layer.weight.grad.data is buffer
    np.testing.assert_allclose(buffer, 2 * once, rtol=1e-6)


def test_one_tensor_as_two_inputs_of_a_kernel():
    w = leaf(np.random.default_rng(0).standard_normal((20, 20), np.float32))
    for _ in range(2):
        F.linear(w, w).sum().backward()
    np.testing.assert_allclose(w.grad.numpy(), np.broadcast_to(4 * w.numpy().sum(0), (20, 20)), atol=1e-4)


@pytest.mark.parametrize("other", [2.0, np.float64(2), np.full(2, 2, np.float32), [2.0, 2.0], np.array([2, 2])])
def test_mixed_operands_on_either_side(other):
    x = leaf([1.0, 4.0])
    y = other * x + (other - x) + other / x + x**other + (x + other)
    y.sum().backward()
    assert y.dtype == np.float32
    assert x.grad.tolist() == [2, 9.875]


def test_an_array_on_the_left_of_matmul_and_comparisons():
    x = leaf([[1.0], [2.0]])
    (np.ones((3, 2), np.float32) @ x).sum().backward()
    assert x.grad.tolist() == [[3], [3]]
    assert (np.full((2, 1), 1.5) < x).tolist() == [[False], [True]]


def optimizer_step(layer):
    layer.weight.grad = tg.ones_like(layer.weight)
    optim.SGD([layer.weight], lr=0.1).step()


def write_data(layer):
    layer.weight.data -= 1


@pytest.mark.parametrize(
    "change", [optimizer_step, write_data, lambda layer: layer.load_state_dict(layer.state_dict())]
)
@pytest.mark.parametrize("use", [lambda w: w, lambda w: w.T, lambda w: w.detach(), lambda w: w.detach().T[:2]])
def test_changing_a_weight_between_forward_and_backward_is_an_error(change, use):
    layer, x = nn.Linear(2, 2), leaf([[1.0, 2.0]])
    loss = (x @ use(layer.weight)).sum()
    change(layer)
    with pytest.raises(RuntimeError, match="changed after the forward pass"):
        loss.backward()
    assert x.grad is None


def test_stepping_another_model_is_no_error():
    layer, other = nn.Linear(2, 2), nn.Linear(2, 2)
    loss = layer(tg.ones(1, 2)).sum()
    optimizer_step(other)
    loss.backward()
    assert layer.weight.grad.tolist() == [[1, 1], [1, 1]]


def test_no_grad_is_per_thread_and_is_restored():
    x, seen = leaf(1.0), []
    with pytest.raises(KeyError), no_grad():
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        seen.append((x * 2).requires_grad)
        raise KeyError
    assert [*seen, (x * 2).requires_grad] == [True, False, True]


def test_backward_explains_misuse():
    with pytest.raises(ValueError, match=r"scalar, not shape \(2,\)"):
        leaf([1.0, 2.0]).backward()
    with pytest.raises(ValueError, match=r"shape \(3,\) for a Tensor of shape \(2,\)"):
        leaf([1.0, 2.0]).backward([1, 2, 3])
    with pytest.raises(RuntimeError, match="requires_grad=True"):
        Tensor(1.0).backward()


def test_memory_is_released_after_backward_with_the_collector_off():
    model, ids, activations = GPT2.from_preset("mini", num_layers=1), np.zeros((1, 4), int), []
    model.blocks[0].feed_forward.up.register_forward_hook(
        lambda _, __, out: activations.append(weakref.ref(owner(out._data)))
    )
    model.loss(ids, ids).backward()  # loading the kernels leaves garbage of its own
    gc.collect()
    gc.disable()
    try:
        loss = model.loss(ids, ids)
        assert activations[-1]() is not None
        loss.backward()
        assert activations[-1]() is None
        model.loss(ids, ids)  # a graph that is dropped unused
        assert activations[-1]() is None
        assert gc.collect() == 0
    finally:
        gc.enable()


def test_new_data_for_a_gradient_reaches_the_leaf():
    x = leaf([1.0, 2.0])
    (x * x).sum().backward()
    x.grad.data = x.grad.data.clip(0, 3)
    x.grad.data *= 2
    assert x.grad.tolist() == [4, 6]
    assert repr(x.grad).startswith("Tensor(")


def test_new_data_stays_a_float_array():
    x = leaf(1.0)
    x.data = x.data - 0.5
    x.data[...] *= 4
    with pytest.raises(TypeError, match="int64"):
        x.data = np.array(1)
    assert (x.item(), x.dtype) == (2, "float32")


def test_what_builds_its_own_graph_works_under_no_grad():
    layer = nn.Linear(1, 1)
    y = nn.recompute(layer, Tensor([3.0])).sum()
    with no_grad():
        y.backward()
        assert tg.gradcheck(lambda x: x * x, Tensor([1.0]))
    assert layer.weight.grad.item() == 3


def test_a_backward_that_failed_leaves_nothing_behind_for_the_next():
    failures = [KeyboardInterrupt]

    @tg.op
    def flaky(a, b):
        def second(grad):
            if failures:
                raise failures.pop()
            return grad

        return a + b, lambda grad: grad, second

    x = tg.ones(2, requires_grad=True)
    y = flaky(x * 2, x * 3)
    with pytest.raises(KeyboardInterrupt):
        y.backward([1.0, 1.0])
    y.backward([1.0, 1.0])
    assert x.grad.tolist() == [5, 5]


def test_an_input_given_twice_is_offered_no_buffer_to_add_to():
    offered = []

    @tg.op
    def three(a, b, c):
        return a + b + c, VJP(lambda grad, _, into: offered.extend(into) or [grad.copy() for _ in into])

    x, other = tg.ones(2, requires_grad=True), tg.ones(2, requires_grad=True)
    x.grad = other.grad = [1, 1]
    three(x, x, other).sum().backward()
    assert [buffer is None for buffer in offered] == [True, True, False]
    assert (x.grad.tolist(), other.grad.tolist()) == ([3, 3], [2, 2])


def test_a_changed_weight_that_is_pickled_works_in_another_process():
    weight = tg.ones(2, requires_grad=True)
    for _ in range(50):
        weight.data += 1
    code = "import pickle, sys; w = pickle.load(sys.stdin.buffer); (w * w).sum().backward(); print(w.grad.tolist())"
    done = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(weight), capture_output=True, timeout=120)
    assert done.stdout.strip() == b"[102.0, 102.0]", done.stderr


def test_a_retained_gradient_follows_a_write():
    y = Tensor([1.0], requires_grad=True) * 1
    y.retain_grad()
    y *= 2
    (y * y).sum().backward()
    assert y.grad.tolist() == [4]
