"""Nothing leaves the state dict in silence."""

import warnings
from collections import OrderedDict

import numpy as np
import pytest

import tinygrad_gpt as tg
from tinygrad_gpt import nn, optim


class Tracker(nn.Module):
    def __init__(self):
        self.mean, self.steps, self.named = nn.Buffer([1.0]), nn.Buffer(0), {"total": nn.Buffer([0.0])}

    def forward(self, x):
        self.mean = 0.5 * self.mean + x
        self.steps += 1
        self.named["total"] += x
        return self.mean


def test_a_buffer_that_is_given_new_values_stays_a_buffer():
    tracker, x = Tracker(), tg.Tensor([2.0], requires_grad=True)
    with warnings.catch_warnings(action="error"):
        tracker(x).backward()
    assert x.grad.item() == 1
    assert {name: x.item() for name, x in tracker.state_dict().items()} == {"mean": 2.5, "steps": 1, "named.total": 2}
    tracker.mean, tracker.steps = np.array([7.0]), 0
    assert [(x.item(), x.dtype) for x in tracker.buffers()[:2]] == [(7, "float32"), (0, "int64")]


@pytest.mark.parametrize("frozen", [False, True])
def test_scaling_a_layers_weight_changes_the_very_parameter(frozen):
    linear = nn.Linear(2, 2).requires_grad_(not frozen)
    weight, before = linear.weight, linear.weight.numpy()
    linear.weight *= 0.5
    with tg.no_grad():
        linear.weight /= 4
    assert linear.weight is weight and weight.requires_grad != frozen
    np.testing.assert_array_equal(linear.state_dict()["weight"].numpy(), before / 8)


@pytest.mark.parametrize("state", [nn.Parameter([1.0]), nn.Parameter([1.0], False), nn.Buffer([1.0])])
def test_scaling_a_variable_changes_what_it_names(state):
    x = state
    x *= 0.5
    assert x is state and state.item() == 0.5


def test_a_computed_weight_is_saved_and_its_gradient_reaches_its_source():
    linear, source = nn.Linear(1, 1, bias=False), tg.Tensor([[2.0]], requires_grad=True)
    linear.weight = source * 3
    linear(tg.ones(1)).backward()
    assert linear.state_dict()["weight"].item() == 6 and source.grad.item() == 3
    with pytest.raises(TypeError, match="leaf"):
        optim.SGD(linear.parameters())


def test_plain_values_in_the_place_of_a_parameter_are_trained():
    linear = nn.Linear(1, 1)
    linear.weight = tg.ones(1, 1)
    assert linear.parameters()[0] is linear.weight and linear.weight.requires_grad
    linear.bias = None
    assert list(linear.state_dict()) == ["weight"]


@pytest.mark.parametrize("new", [lambda weight: weight * 0.5, lambda weight: weight.detach() * 0.5, tg.Tensor.numpy])
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_weight_that_others_hold_is_not_replaced_behind_their_backs(new, is_tied):
    linear, other = nn.Linear(1, 1), nn.Linear(1, 1)
    if is_tied:
        other.weight = linear.weight
    else:
        other = optim.SGD(linear.parameters())
    before = linear.weight
    with pytest.raises(ValueError, match=r"weight\.assign\(values\)"):
        linear.weight = new(linear.weight)
    assert linear.weight is before


def test_an_optimizer_refuses_to_step_a_weight_that_has_been_replaced():
    linear = nn.Linear(1, 1)
    optimizer = optim.SGD(linear.parameters())
    linear.weight = nn.Parameter([[1.0]])
    linear(tg.ones(1)).backward()
    with pytest.raises(RuntimeError, match="replaced"):
        optimizer.step()


@pytest.mark.parametrize("new", [lambda old: old * 2, lambda old: old.numpy() * 2, lambda _: 2.0])
@pytest.mark.parametrize("container", [list, dict, OrderedDict])
def test_a_buffer_in_a_container_that_is_assigned_again_is_still_saved(container, new):
    class Holder(nn.Module):
        def __init__(self):
            self.means = [None] if container is list else container()
            self.means[0] = nn.Buffer([1.0])

    holder = Holder()
    holder.means[0] = new(holder.means[0])
    assert holder.state_dict()["means.0"].item() == 2


@pytest.mark.parametrize("holder", [nn.ParameterList, lambda items: nn.ParameterDict({"0": items[0]})])
def test_a_weight_in_a_container_is_not_replaced_behind_its_optimizers_back(holder):
    weights = holder([tg.ones(1)])
    key, _ = 0 if isinstance(weights, nn.ParameterList) else "0", optim.SGD(weights.parameters())
    with pytest.raises(ValueError, match=r"assign\(values\)"):
        weights[key] = weights[key] * 0.5
    weights[key] *= 0.5
    assert weights[key].item() == 0.5 and weights[key].is_optimized


def test_loading_that_is_not_strict_reports_the_names_and_still_checks_shapes():
    linear = nn.Linear(1, 1)
    assert linear.load_state_dict({"bias": [5.0], "other": [1.0]}, strict=False) == (["weight"], ["other"])
    with pytest.raises(ValueError, match="weight has shape"):
        linear.load_state_dict({"bias": [6.0], "weight": [1.0]}, strict=False)
    with pytest.raises(ValueError, match=r"nothing would be loaded.*module\.bias"):
        linear.load_state_dict({"module.bias": [7.0]}, False)
    assert linear.bias.item() == 5


def test_a_tied_weight_loads_under_either_name_or_both():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model[1].weight = model[0].weight
    for value, names in enumerate([["1.weight"], ["0.weight", "1.weight"]]):
        model.load_state_dict({name: [[value]] for name in names})
        assert model[0].weight.item() == value
    with pytest.raises(ValueError, match="values differ"):
        model.load_state_dict({"0.weight": [[1.0]], "1.weight": [[2.0]]})


def test_containers_name_their_items_as_pytorch_does():
    model = nn.ModuleDict({"head": nn.Linear(1, 1, bias=False), "gains": nn.ParameterList([tg.ones(1), tg.ones(2)])})
    model["more"] = nn.ParameterDict({"shift": tg.ones(1)})
    model.gains[0] = tg.zeros(1)
    model.eval()
    assert list(model.state_dict()) == ["head.weight", "gains.0", "gains.1", "more.shift"]
    assert list(model) == ["head", "gains", "more"] and "head" in model and model["head"] is model.head
    assert model.get_parameter("gains.1") is model.gains[1] and model.get_submodule("more") is model.pop("more")
    for key in ("train", "a.b", 3):
        with pytest.raises(KeyError, match="no dot"):
            model[key] = nn.ReLU()
    with pytest.raises(TypeError, match="holds Modules"):
        model["f"] = len


def test_apply_visits_children_first_and_each_once():
    shared, visited = nn.ReLU(), []
    model = nn.Sequential(inner := nn.Sequential(shared), shared, last := nn.Linear(1, 1))
    last.parent = model
    assert model.apply(visited.append) is model and visited == [shared, inner, last, model]
    assert model.children() == [inner, shared, last] and model.parameters(recurse=False) == []


def test_registered_buffers_are_moved_and_saved_unless_told_not_to_be():
    module = nn.Module()
    module.register_buffer("saved", tg.ones(1))
    module.register_buffer("unsaved", tg.ones(1), persistent=False)
    assert list(module.double().state_dict()) == ["saved"] and module.unsaved.dtype == "float64"


def test_a_notebook_shows_the_tree_with_names_as_text():
    page = nn.ModuleDict({"<b>": nn.Sequential(nn.Linear(2, 3), nn.Linear(2, 3))})._repr_html_()
    assert "<b>" not in page and "&lt;b&gt;" in page
    assert "0-1: Linear(2, 3)" in page and "9 parameters each" in page and "shape (3, 2)" in page
