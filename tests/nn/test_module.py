import copy

import numpy as np
import pytest

import tinygrad_gpt as tg
from tests.op_table import assert_close
from tinygrad_gpt import nn, optim


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 2)
        self.rest = [nn.Sequential(nn.Linear(2, 2, bias=False), nn.Dropout(0.5)), {"again": self.first}]
        self.rest[0][0].weight = self.first.weight
        self.gain = nn.Parameter([1.0])
        self.seen = nn.Buffer([0])
        self.constant = tg.ones(1)
        self.first.parent = self

    def forward(self, x):
        return self.rest[0](self.first(x)) * self.gain


def test_attributes_are_walked_and_what_is_shared_counts_once():
    net = Net()
    assert [name for name, _ in net.named_parameters()] == ["first.weight", "first.bias", "gain"]
    assert list(net.state_dict()) == ["first.weight", "first.bias", "gain", "seen"]
    assert net.num_parameters() == 7


def test_train_and_eval_reach_every_module():
    net = Net().eval()
    assert not any(module.training for module in net.modules())
    with nn.evaluating():
        assert not net.train().rest[0][1].training
    assert net.rest[0][1].training


def test_a_state_dict_is_a_copy_and_loading_keeps_ties():
    net, other = Net(), Net()
    state = net.state_dict()
    net.gain.data += 1
    other.load_state_dict({name: tensor.numpy() for name, tensor in state.items()})
    assert other.gain.item() == 1
    assert other.rest[0][0].weight.tolist() == net.first.weight.tolist()


def test_loading_is_strict_and_changes_nothing_when_it_fails():
    net = Net()
    state = Net().state_dict() | {"first.bias": tg.ones(3), "extra": tg.ones(1)}
    del state["gain"]
    before = net.first.weight.tolist()
    with pytest.raises(
        ValueError, match=r"gain is missing; extra is unexpected; first.bias has shape \(3,\), not \(2,\)"
    ):
        net.load_state_dict(state)
    assert net.first.weight.tolist() == before


def test_to_converts_floats_in_place_and_training_goes_on():
    net = Net()
    optimizer = optim.AdamW(net.parameters())
    for dtype in ("float32", "float64", "float32"):
        net.to(dtype)(tg.ones(4, 2, dtype=dtype)).sum().backward()
        optimizer.step()
        assert [str(x.dtype) for x in (net.gain, net.gain.grad, net.constant, net.seen)] == [dtype] * 3 + ["int64"]


def test_a_deep_copy_is_independent_and_keeps_ties():
    net = Net()
    twin = copy.deepcopy(net)
    twin(tg.ones(1, 2)).sum().backward()
    assert twin.first.weight is twin.rest[0][0].weight
    assert net.gain.grad is None
    assert twin.gain.grad is not None


def test_the_printed_tree_folds_equal_items():
    assert (
        repr(nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.ReLU()))
        == "Sequential(\n  (0): Linear(2, 3)\n  (1-2): ReLU()\n)"
    )


@pytest.mark.parametrize(
    "call",
    [
        "Conv2d(3, 4, (3, 2), padding=(1, 1), bias=False)",
        "Conv1d(3, 4, 3, padding='same')",
        "Embedding(3, 4, padding_idx=0)",
        "LayerNorm((4, 4), eps=0.1)",
        "GELU(approximate='tanh')",
        "GroupNorm(2, 4)",
        "Softmax(axis=1)",
        "ReLU(inplace=True)",
    ],
)
def test_a_layer_prints_as_the_call_that_builds_it(call):
    assert repr(eval(call, vars(nn))) == call


def test_a_hook_can_replace_the_output_and_be_removed():
    layer = nn.ReLU()
    handle = layer.register_forward_hook(lambda module, inputs, output: output + inputs[0])
    assert layer(tg.ones(1)).item() == 2
    handle.remove()
    assert layer(tg.ones(1)).item() == 1


def test_the_post_norm_block_is_the_papers_formula():
    block, x = nn.TransformerBlock(8, 2, activation="relu", norm_first=False, is_causal=False), tg.randn(2, 5, 8)
    h = block.attention_norm(x + block.attention(x))
    np.testing.assert_array_equal(block(x).numpy(), block.feed_forward_norm(h + block.feed_forward(h)).numpy())


@pytest.mark.parametrize(
    "layer", [lambda: nn.TransformerBlock(4, 2, dropout=0.2), lambda: nn.GroupedQueryAttention(8, 4, 2, qk_norm=True)]
)
def test_whole_layers_pass_gradcheck(layer):
    layer = layer().to("float64")
    assert tg.gradcheck(layer, tg.randn(1, 3, layer.parameters()[0].shape[-1]))


def test_lora_starts_as_the_model_trains_only_adapters_and_merges():
    model, x = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 2)), tg.randn(4, 6)
    before, frozen = model(x).numpy(), model[0].weight.numpy()
    nn.add_lora(model, rank=2, alpha=4)
    np.testing.assert_array_equal(model(x).numpy(), before)
    optimizer = optim.AdamW(model.parameters(), lr=0.1)
    model(x).sum().backward()
    optimizer.step()
    assert {name[2:] for name, p in model.named_parameters() if p.grad is not None} == {"lora_a", "lora_b"}
    assert len(optimizer.state) == 4
    merged = nn.merged_lora(model)
    assert type(merged[0]) is nn.Linear
    assert_close(merged(x).numpy(), model(x).numpy(), 1e-6)
    assert abs(model(x).numpy() - before).max() > 0.01
    np.testing.assert_array_equal(model[0].weight.numpy(), frozen)


def test_weights_are_not_rounded_to_integers():
    layer = nn.Linear(2, 2).requires_grad_(False)
    with pytest.raises(TypeError, match="quantize"):
        layer.to("int8")
    assert layer.weight.dtype == "float32"


def test_a_slice_or_a_sum_of_containers_is_one_too():
    layers = nn.ModuleList(nn.Linear(1, 1) for _ in range(3))
    assert ([layers[2]] + layers[:1] + layers[1:2]).parameters()[2:] == layers[:2].parameters()  # noqa: RUF005
    assert nn.Sequential(nn.ReLU(), nn.Linear(2, 2))[:1](tg.Tensor([-1.0, 2.0])).tolist() == [0, 2]


@pytest.mark.parametrize("kind", [nn.MultiHeadAttention, nn.GroupedQueryAttention])
def test_attention_called_with_three_inputs_says_what_to_do(kind):
    x = tg.ones(1, 4, 4)
    with pytest.raises(TypeError, match="self-attention"):
        kind(4, 2)(x, x, x)


@pytest.mark.parametrize("size", [2, 300])
def test_a_wrong_keyword_is_reported_by_the_op_whatever_the_size(size):
    with pytest.raises(TypeError, match=r"softmax.*'axes'"):
        nn.functional.softmax(tg.ones(size, size), axes=0)


def test_pytorchs_idioms_for_initialising_and_loading_work():
    model = nn.Sequential(nn.LayerNorm(2), nn.RMSNorm(2))
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            assert nn.init.constant_(module.bias, val=3) is module.bias
    model.load_state_dict(state_dict=model.state_dict())
    assert not model.requires_grad_(requires_grad=False)[0].bias.requires_grad
    assert model[0].bias.tolist() == [3, 3]


def test_a_handle_removes_its_own_registration_only():
    layer, calls = nn.ReLU(), []

    def hook(*_):
        calls.append(1)

    first, second = layer.register_forward_hook(hook), layer.register_forward_hook(hook)
    first.remove()
    first.remove()
    layer(tg.ones(1))
    assert len(calls) == 1 and not layer.is_stock(nn.ReLU)
    second.remove()
    assert layer.is_stock(nn.ReLU)


def test_a_handle_removes_a_hook_that_an_adapter_took_over():
    model = nn.Sequential(nn.Linear(2, 2))
    handle = model[0].register_forward_hook(lambda module, inputs, output: output * 0)
    assert not nn.add_lora(model, 1)(tg.ones(2)).any()
    handle.remove()
    assert model(tg.ones(2)).all()


@pytest.mark.parametrize("name", ["q_norm", "k_norm"])
def test_a_norm_of_only_the_queries_or_only_the_keys_is_called(name):
    attention, x = nn.GroupedQueryAttention(4, 2), tg.randn(1, 3, 4)
    before = attention(x)
    setattr(attention, name, nn.RMSNorm(2))
    assert (attention(x) != before).any()
