import gc
import weakref

import pytest

import tinygrad_gpt as tg
from tinygrad_gpt import nn


class Scale(nn.Module):
    def forward(self, x, by=2, *, plus=0):
        return x * by + plus


class Two(nn.Module):
    def forward(self, x, count, y):
        return x * y, count, x + y


def leaf(*values):
    return tg.Tensor(list(values), requires_grad=True)


def test_a_pre_hook_replaces_the_inputs_and_forward_hooks_see_the_new_ones():
    layer, seen = Scale(), []
    layer.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0].item()))
    with layer.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1):
        assert layer(tg.ones(1)).item() == 4
    assert layer(tg.ones(1)).item() == 2 and seen == [2, 1]


def test_hooks_can_have_the_keyword_arguments():
    layer = Scale()
    layer.register_forward_pre_hook(lambda module, args, kwargs: (args, kwargs | {"plus": 10}), with_kwargs=True)
    layer.register_forward_hook(lambda module, args, kwargs, output: output + kwargs["plus"], with_kwargs=True)
    assert layer(tg.ones(1), by=3).item() == 23


def test_backward_hooks_see_and_replace_gradients():
    layer, seen, x, y = Two(), [], leaf(2.0), leaf(3.0)

    def hook(module, grad_input, grad_output):
        seen.extend([None if grad is None else grad.item() for grad in grads] for grads in (grad_input, grad_output))
        return grad_input[0] * 0, None, grad_input[2]

    layer.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 10, None, grads[2]))
    layer.register_full_backward_hook(hook)
    product, count, _ = layer(x, 7, y)
    (product + x).backward()
    assert count == 7 and seen == [[30, None, 20], [10, None, 0]]
    assert (x.grad.item(), y.grad.item()) == (1, 20)


def test_a_backward_hook_runs_where_no_input_needs_a_gradient():
    layer, seen = nn.Linear(2, 1), []
    layer.register_full_backward_hook(lambda module, grad_input, grad_output: seen.append((grad_input, grad_output)))
    (layer(tg.ones(2)) * 3).backward()
    assert seen[0][0] == (None,) and seen[0][1][0].tolist() == [3] and layer.weight.grad.tolist() == [[3, 3]]
    with tg.no_grad():
        assert not layer(tg.ones(2)).requires_grad


def test_a_gradient_that_a_hook_keeps_is_not_overwritten():
    layer, kept, x = Scale(), [], leaf(1.0)
    layer.register_full_backward_hook(lambda module, grad_input, _: kept.append(grad_input[0]))
    (layer(x) + layer(x) + layer(x)).backward()
    assert [grad.item() for grad in kept] == [2, 2, 2] and x.grad.item() == 6


def test_a_graph_with_a_backward_hook_is_freed_at_once():
    layer = Scale()
    layer.register_full_backward_hook(lambda *_: None)
    gc.disable()
    try:
        output = layer(x := leaf(1.0) * 2, leaf(3.0))
        array = weakref.ref(x.data)
        del x, output
        assert array() is None
    finally:
        gc.enable()


def test_a_backward_hook_that_returns_other_shapes_is_refused():
    layer = Scale()
    layer.register_full_backward_hook(lambda module, grad_input, _: (grad_input[0].sum(),))
    with pytest.raises(ValueError, match=r"shapes \[\(2,\)\]"):
        layer(leaf(1.0, 2.0)).sum().backward()


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_new_hook_is_called_in_every_captured_step(kind):
    model, x, calls = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), tg.ones(3, 2), []

    @tg.capture
    def step(x):
        model(x).sum().backward()
        model.zero_grad()

    for _ in range(4):
        step(x)
    assert step.replays == 2
    getattr(model[1], f"register_{kind}_hook")(lambda *_: calls.append(1))
    for _ in range(5):
        step(x)
    assert len(calls) == 5 and not model[1].is_stock(nn.Linear)
