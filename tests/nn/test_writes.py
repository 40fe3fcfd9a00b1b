"""The writes that PyTorch's users make around a model."""

import pytest

import tinygrad_gpt as tg
from tinygrad_gpt import nn


def test_a_hook_writes_to_the_output():
    def hook(module, inputs, output):
        output += 10

    linear = nn.Linear(1, 1)
    before = linear(tg.ones(1)).item()
    linear.register_forward_hook(hook)
    (y := linear(tg.ones(1))).backward()
    assert y.item() == pytest.approx(before + 10) and linear.weight.grad.item() == 1


def test_a_loop_writes_to_its_items_and_to_gradients():
    xs, w = [tg.zeros(1), tg.ones(1)], tg.Tensor([3.0], requires_grad=True)
    for x in xs:
        x += 1
    (w * w).backward()
    for g in [w.grad]:
        g *= 0.5
    assert [x.item() for x in xs] == [1, 2] and w.grad.item() == 3


def test_a_step_by_hand_changes_the_very_weight():
    w = same = tg.Tensor([3.0, 1.0], requires_grad=True)
    (w * w).sum().backward()
    with tg.no_grad():
        w -= 0.25 * w.grad
        w[1] = 7
    assert w is same and w.is_leaf and w.requires_grad and w.tolist() == [1.5, 7]


def test_a_write_through_data_leaves_the_gradient_of_the_old_value():
    x = tg.Tensor([4.0], requires_grad=True)
    y = x * x
    x.data[0] = 7
    y.backward()
    assert (x.item(), x.grad.item()) == (7, 8)
