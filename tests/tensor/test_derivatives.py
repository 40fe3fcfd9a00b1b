"""`grad`, and the ways to keep or watch a gradient in the backward pass."""

import math
import threading
import warnings

import numpy as np
import pytest
import scipy.special

import tinygrad_gpt as tg
from tinygrad_gpt import Tensor, array_module, capture, fused, grad, nn, no_grad, op
from tinygrad_gpt.models import GPT2, Llama
from tinygrad_gpt.nn import functional as F


def leaf(data):
    return Tensor(data, requires_grad=True, dtype="float64")


def nested(f, order):
    return nested(grad(f), order - 1) if order else f


@pytest.mark.parametrize(
    ("f", "at", "derivatives"),
    [
        (lambda x: x**3, 2.0, [12, 12, 6, 0, 0]),
        (lambda x: x**3, 0.0, [0, 0, 6, 0]),
        (Tensor.sin, 0.0, [1, 0, -1, 0, 1]),
        (Tensor.tanh, 0.0, [1, 0, -2, 0]),
        (Tensor.sigmoid, 0.0, [1 / 4, 0, -1 / 8, 0]),
        (lambda x: tg.logaddexp(x, 0), 0.0, [1 / 2, 1 / 4, 0, -1 / 8]),
        (Tensor.arctan, 1.0, [1 / 2, -1 / 2, 1 / 2]),
        (Tensor.arcsinh, 0.0, [1, 0, -1]),
        (lambda x: tg.stack([x, x, x + 1]).prod(), 0.0, [0, 2, 6, 0]),
        (lambda x: x.broadcast_to(3)[[0, 0, 2]].exp().sum(), 0.0, [3, 3, 3]),
    ],
)
def test_it_nests_to_any_order(f, at, derivatives):
    actual = [nested(f, order + 1)(leaf(at)).item() for order in range(len(derivatives))]
    assert actual == pytest.approx(derivatives, abs=1e-12)


def test_a_mixed_derivative_of_a_power_at_exponent_zero():
    assert grad(grad(lambda a, b: a**b), 1)(leaf(2.0), leaf(0.0)).item() == 0.5


def test_a_variable_that_f_closes_over_is_a_constant_to_the_inner_derivative():
    assert grad(lambda x: x * grad(lambda y: x + y)(x))(3.0).item() == 1
    assert grad(lambda x: x * grad(lambda y: x * y)(x))(3.0).item() == 6
    assert [x.item() for x in grad(lambda a, b: a * b * b, (0, 1))(*[leaf(3.0)] * 2)] == [9, 18]


def test_the_gradient_has_the_form_of_the_argument_and_no_leaf_is_changed():
    weights = {"w": [leaf([1.0, 2.0]), leaf(3.0)], "unused": (np.ones((2, 2), np.float32),)}
    found = grad(lambda p, *, scale: (p["w"][0] * p["w"][1]).sum() * scale)(weights, scale=2)
    assert [x.tolist() for x in found["w"]] == [[6, 6], 6]
    assert (found["unused"][0].tolist(), found["unused"][0].dtype) == ([[0, 0], [0, 0]], np.float32)
    assert weights["w"][0].grad is None
    assert grad(lambda x: (x * x).sum())([1.0, 2.0]).tolist() == [2, 4]


def test_under_no_grad_the_gradient_is_right_and_outside_the_graph():
    with no_grad():
        slope = grad(lambda x: x * x)(leaf(3.0))
    assert (slope.item(), slope.requires_grad) == (6, False)


@pytest.mark.parametrize(("family", "preset"), [(GPT2, "mini"), (Llama, "llama-mini")])
def test_a_models_hessian_times_a_vector_is_the_change_of_its_gradient(family, preset):
    model, ids = family.from_preset(preset, num_layers=1), np.random.default_rng(0).integers(256, size=(2, 9))
    steps = {name: tg.randn_like(weight) * 0.02 for name, weight in model.named_parameters()}

    def loss(model):
        return model.loss(ids[:, :-1], ids[:, 1:])

    product = grad(lambda model: sum((x * steps[name]).sum() for name, x in grad(loss)(model).items()))(model)
    model.to("float64")
    sides = []
    for distance in (1e-5, -2e-5):
        for name, weight in model.named_parameters():
            weight.data += distance * steps[name].data.astype(np.float64)
        model.zero_grad()
        loss(model).backward()
        sides.append({name: weight.grad.numpy() for name, weight in model.named_parameters()})
    for name, actual in product.items():
        np.testing.assert_allclose(actual.numpy(), (sides[0][name] - sides[1][name]) / 2e-5, atol=2e-5, rtol=1e-3)


def test_meta_learning_through_a_layers_weights():
    layer, x = nn.Linear(3, 1).to("float64"), tg.randn(5, 3, dtype="float64")

    def loss(weight):
        layer.weight = weight
        return layer(x).tanh().square().mean()

    assert tg.gradcheck(lambda weight: loss(weight - 0.5 * grad(loss)(weight)), tg.randn(1, 3))


def test_a_fused_op_is_differentiated_as_its_formula_even_if_it_has_a_kernel():
    cube = fused(lambda x: x * x * x)
    cube.kernel("cpu")(lambda x: (x**3, lambda grad: grad * 3 * x * x))
    second = grad(lambda x: grad(lambda x: cube(x).sum())(x).sum())
    for run in (second, fused(lambda x: second(x * 1) + 0)):
        assert run(tg.full((200, 100), 2.0)).tolist() == np.full((200, 100), 12).tolist()


def test_a_users_op_on_numpys_functions_has_higher_derivatives():
    @op
    def softplus(x):
        y = array_module(x).logaddexp(x, 0)
        return y, lambda grad: grad * np.exp(x - y)

    assert nested(softplus, 2)(0.0).item() == pytest.approx(0.25)


def written_in_place(x):
    def backward(grad):
        result = np.zeros(x.shape)
        result[...] = grad * 2 * x
        return result

    return x * x, backward


def through_asarray(x):
    return x * x, lambda grad: grad * 2 * np.asarray(x)


def through_a_float(x):
    return x * x, lambda grad: grad * 2 * float(x.sum())


def through_scipy(x):
    return scipy.special.gammaln(x), lambda grad: grad * scipy.special.digamma(x)


def with_its_own_noise(x):
    noise = np.random.default_rng().random(x.shape) + np.arange(next(CALLS), 100)[0]
    return x * noise, lambda grad: grad * noise


CALLS = iter(range(0, 100, 2))


@pytest.mark.parametrize(
    "definition", [written_in_place, through_asarray, through_a_float, through_scipy, with_its_own_noise]
)
def test_a_users_op_that_cannot_run_on_tensors_is_named(definition):
    with pytest.raises(NotImplementedError, match=f"'{definition.__name__}'.*on_tensors"):
        nested(lambda x: op(definition)(x).sum(), 2)(leaf([1.5]))


def test_a_rule_on_tensors_stands_in_for_the_definition():
    square = op(written_in_place)
    square.on_tensors(lambda x: (square(x), lambda grad: grad * 2 * x))
    assert nested(square, 2)(1.5).item() == 2


def in_a_thread(x):
    results = []
    thread = threading.Thread(target=lambda: results.append(x * x))
    thread.start()
    thread.join()
    return results[0] + x


def changing_a_constant(x):
    y = x * (factor := tg.ones(()))
    factor.assign(5)
    return y


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: grad(tg.ones(())), TypeError, r"grad\(f\)\(x\)"),
        (lambda: grad(lambda x: x)(tg.ones(2)), ValueError, r"\(2,\); sum"),
        (lambda: grad(lambda x: x.item())(1.0), TypeError, "float, which is outside"),
        (lambda: grad(lambda x: x)(2), TypeError, "int64"),
        (lambda: grad(lambda x: x, 1)(1.0), TypeError, "argnums=1"),
        (lambda: grad(in_a_thread)(1.0), RuntimeError, "another thread"),
        (lambda: grad(changing_a_constant)(1.0), RuntimeError, "was changed"),
        (lambda: leaf(1.0).backward(create_graph=True), TypeError, r"grad\(f\)"),
        (lambda: tg.ones(1).retain_grad(), RuntimeError, "requires_grad"),
    ],
)
def test_misuse_is_explained(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_parameters_that_f_reaches_only_through_their_module_are_not_given_zeros():
    layer = nn.Linear(2, 1)
    with pytest.raises(ValueError, match="pass the Module itself"):
        grad(lambda parameters: layer(tg.ones(2)).sum())(layer.parameters())


def test_zeros_come_with_a_warning_if_f_took_its_value_from_outside():
    x = leaf(3.0)
    y = x * x
    for f in (lambda _: y, lambda _: x * x):
        with pytest.warns(UserWarning, match="ignores its argument"):
            assert grad(f)(x).item() == 0
    with warnings.catch_warnings(action="error"):
        assert grad(lambda a, b: b * b)(x, leaf(2.0)).item() == nested(lambda x: x * x, 3)(x).item() == 0


def test_a_copy_that_leaves_the_graph_is_warned_of():
    x = leaf([1.0, 2.0])
    with pytest.warns(UserWarning, match=r"x\.copy\(\)"):
        assert not Tensor(x * 2).requires_grad
    with warnings.catch_warnings(action="error"):
        assert Tensor(x * 2, requires_grad=True).is_leaf and not Tensor(x).requires_grad
        tg.zeros(2).assign(x * 2)
        tg.full_like(x, x[0]).sum().backward()
    assert x.grad.tolist() == [2, 0]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_step_with_a_gradient_penalty_is_replayed(device, request):
    if device == "cuda":
        request.getfixturevalue("cupy")
    critic = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 1)).to(device)

    def step(x):
        grad(lambda x: critic(x)[[0, 0, 3]].sum())(x).norm(axis=-1).mean().backward()
        slope = critic[0].weight.grad
        critic.zero_grad()
        return slope

    captured = capture(step)
    for _ in range(4):
        x = tg.randn(4, 8, device=device)
        np.testing.assert_array_equal(captured(x).numpy(), step(x).numpy())
    assert captured.replays == 2, captured.obstacle


# Keeping and watching


@pytest.mark.parametrize("make", [Tensor.exp, F.silu, lambda x: x[::-1], lambda x: x.split(1, axis=0)[0]])
@pytest.mark.parametrize("size", [2, 20000])
def test_retain_grad_works_after_the_tensor_was_used_and_adds_up(make, size):
    x, plain = (tg.ones(size, requires_grad=True) for _ in range(2))
    h = make(x)
    y = (h * 3 + h).sum()
    h.retain_grad()
    h.retain_grad()
    y.backward(retain_graph=True)
    y.backward()
    (make(plain) * 8).sum().backward()
    assert h.grad.tolist() == [8] * size
    np.testing.assert_allclose(x.grad.numpy(), plain.grad.numpy(), rtol=1e-6)
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        y.backward()
    h.grad = None
    assert h.grad is None


def test_a_value_inside_a_kernel_is_watched_at_once_or_later():
    @fused
    def both(x, at_once):
        h = x * 2
        if at_once:
            h.retain_grad()
        return h, h * h

    for at_once in (True, False):
        h, y = both(tg.ones(100, requires_grad=True), at_once)
        if not at_once:
            h.retain_grad()
        y.sum().backward()
        assert h.grad.tolist() == [4] * 100


def test_a_hook_sees_the_whole_gradient_of_each_pass_and_may_replace_it():
    x, seen = leaf([1.0, 2.0]), []
    x.grad = [100, 100]
    h = x * x
    h.register_hook(lambda grad: -grad)
    with x.register_hook(lambda grad: seen.append(grad.tolist()) or grad * 10):
        (h + h + x).sum().backward()
    x.sum().backward()
    assert (seen, x.grad.tolist()) == ([[-3, -7]], [71, 31])


def test_a_hook_inside_f_changes_what_grad_gives():
    def reversed_gradient(x):
        (h := x * x).register_hook(lambda grad: -grad)
        return h + x

    assert grad(reversed_gradient)(3.0).item() == -5


def test_a_bad_hook_is_explained_and_the_leaf_keeps_what_it_had():
    x = leaf([1.0])
    x.grad = [7]
    x.register_hook(lambda grad: tg.ones(3))
    with pytest.raises(ValueError, match=r"shape \(1,\)"):
        x.sum().backward()
    assert x.grad.tolist() == [7]


def test_a_new_hook_is_called_in_every_replay():
    layer, seen = nn.Linear(2, 2), []

    @capture
    def step(x):
        layer(x).sum().backward()
        layer.zero_grad()

    for _ in range(3):
        step(tg.ones(1, 2))
    layer.bias.register_hook(lambda grad: seen.append(grad.tolist()))
    for _ in range(8):
        step(tg.ones(1, 2))
    assert (step.replays, seen) == (7, [[1, 1]] * 8)


# Memory that is overwritten between the two passes


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[::-1, ::2], lambda x: x[:1]])
def test_a_write_through_data_does_not_reach_a_kernel_that_computes_its_forward_pass_again(view):
    noise = tg.randn(200, 200)
    x = tg.zeros(view(noise).shape, requires_grad=True)
    y = fused(lambda x, noise: (x + noise).tanh())(x, view(noise)) + x.tanh()
    expected = 2 - np.tanh(view(noise).numpy()) ** 2
    noise.data[...] = x.data[...] = 5
    y.sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), expected, rtol=1e-5)


def test_a_gradient_that_a_formula_reads_may_grow_before_its_backward():
    weight, x = (tg.zeros(100, requires_grad=True) for _ in range(2))
    weight.sum().backward()
    y = fused(lambda x, slope: (x + slope).tanh())(x, weight.grad)
    weight.sum().backward()
    y.sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), 1 - math.tanh(1) ** 2, rtol=1e-6)


def test_a_formula_may_update_a_running_average():
    @fused
    def tracked(x, average):
        y = x.tanh()
        with no_grad():
            average.assign(0.9 * average + 0.1 * y)
        return y

    x = tg.zeros(100, requires_grad=True)
    tracked(x, tg.ones(100)).sum().backward()
    assert x.grad.tolist() == [1] * 100


def test_an_overwritten_numpy_operand_gives_the_old_gradient_or_an_error():
    @op
    def times(x, factor):
        return x * factor, lambda grad: grad * factor, None

    x, array = leaf([1.0]), np.array([2.0])
    ours, users = x * array + np.dot(x, array) + tg.einsum("i,i", x, array), times(x, array)
    array[0] = 9
    ours.backward()
    with pytest.raises(RuntimeError, match="'times' was changed"):
        users.backward()
    assert x.grad.tolist() == [6]


def test_a_users_op_may_keep_state_in_a_numpy_operand():
    @op
    def counted(x, count):
        count += 1
        return x, lambda grad: grad, None

    x, count = leaf(1.0), np.zeros(1)
    counted(counted(x, count), count).backward()
    assert (x.grad.item(), count[0]) == (1, 2)


def test_a_list_of_tensors_stays_in_the_graph():
    x, log = leaf([1.0, 2.0]), []
    product = fused(lambda xs, log, scale: log.append(1) or xs[0] * xs[1] * scale.sum())([x[0], x[1]], log, [1, 2])
    (Tensor([[x[0], 5.0], [x[1], x[1]]]).sum() + (x * [x[1], 0.0]).sum() + product).backward()
    assert (x.grad.tolist(), log) == ([1 + 2 + 6, 2 + 1 + 3], [1])
    assert Tensor([x[0], x[1]], requires_grad=True).is_leaf
