"""Every option of every layer: assigning it gives the layer that was built with it, or an error."""

import copy
import dataclasses
import inspect

import numpy as np
import pytest

import tinygrad_gpt as tg
from tests.models.families import some_ids, tiny
from tinygrad_gpt import nn
from tinygrad_gpt.backend.random import seeded

LAYERS = [kind for kind in vars(nn).values() if isinstance(kind, type) and issubclass(kind, nn.Module)]
HOLDERS = (nn.Module, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict, nn.Sequential, nn.Identity)
SIZES = "in_features out_features in_channels out_channels embed_dim ff_dim num_features num_channels embedding_dim"
# For each argument: what a required one starts as, and another value.
VALUES = {
    **dict.fromkeys([*SIZES.split(), "num_embeddings", "normalized_shape"], (8, 4)),
    **dict.fromkeys(["num_heads", "num_groups", "head_dim"], (4, 2)),
    **dict.fromkeys(["kernel_size", "output_size", "length", "rank"], (3, 2)),
    **dict.fromkeys(["stride", "dilation", "groups", "num_kv_heads", "window", "start_dim"], (None, 2)),
    **dict.fromkeys(["ignore_index", "end_dim"], (None, 1)),
    **dict.fromkeys(["eps", "norm_eps", "layer_norm_eps", "momentum", "dropout", "p", "label_smoothing"], (None, 0.3)),
    **dict.fromkeys(["alpha", "beta", "delta", "threshold", "negative_slope", "min_val", "max_val"], (None, 0.4)),
    **dict.fromkeys(["weight", "pos_weight"], (None, tg.arange(8.0))),
    **{"axis": (None, 1), "padding_idx": (None, -1), "base": (None, 3.0), "frequencies": (None, [1.0, 0.5])},
    **{"approximate": (None, "tanh"), "activation": (None, "relu"), "reduction": (None, "sum")},
    **{"padding": (None, 0), "padding_mode": (None, "reflect"), "distance_bias": (None, tg.arange(8.0))},
    **{"device": (None, "cpu"), "dtype": (None, "float64")},
}


def arguments_of(kind):
    parameters = inspect.signature(getattr(kind, "_function", kind)).parameters.values()
    return {x.name: x.default for x in parameters if not hasattr(kind, "_function") or x.kind is x.KEYWORD_ONLY}


def built(kind, **changes):
    arguments = arguments_of(kind)
    given = {name: VALUES[name][0] for name, default in arguments.items() if default is inspect.Parameter.empty}
    given |= {"stride": 1, "padding": 1} if "stride" in arguments else {}  # so that the options of the edges show
    with seeded(0):
        return kind(**given | ({"base": nn.Linear(8, 8)} if kind is nn.LoRALinear else {}) | changes)


def outcome(layer):
    """What it gives, its gradients, and its state afterwards."""
    with seeded(1):
        x = tg.randn(*[8] * (4 if type(layer).__name__.endswith("2d") or type(layer) is nn.Flatten else 3))
        ids, chances = tg.randint(0, 8, (8, 8)), x.sigmoid()
        if isinstance(layer, nn.Embedding | nn.RotaryEmbedding):
            x = ids
        inputs = [x.copy()]
        if hasattr(layer, "_function"):
            inputs = [chances, ids if isinstance(layer, nn.CrossEntropyLoss | nn.NLLLoss) else chances.flip(0)]
        y = layer(*inputs)
    y = y[0] if isinstance(y, tuple) else y
    if y.requires_grad:
        (y * y).sum().backward()
    found = [y, inputs[0], *(weight.grad for weight in layer.parameters() if weight.requires_grad)]
    return [each.numpy() for each in (*found, *([] if len(inputs) > 1 else layer.buffers()))]


@pytest.mark.parametrize("kind", [kind for kind in LAYERS if kind not in HOLDERS], ids=lambda kind: kind.__name__)
def test_an_option_that_is_assigned_takes_effect_or_is_refused(kind):
    for name, default in arguments_of(kind).items():
        layer, value = built(kind), not default if isinstance(default, bool) else VALUES[name][1]
        with tg.reference():
            try:
                setattr(layer, name, value)
                found = outcome(layer)
            except (AttributeError, TypeError, ValueError) as error:
                assert name in str(error) or "shape" in str(error), (name, error)
                continue
            expected = built(kind, **{name: value})
            if name == "padding_idx":  # only a new layer's row starts as zeros
                expected.load_state_dict(layer.state_dict())
            np.testing.assert_equal(found, outcome(expected), err_msg=name)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_fields_of_a_config_are_refused_on_a_model_that_is_built(kind):
    model = tiny(kind)
    for field in dataclasses.fields(model.config):
        with pytest.raises((AttributeError, TypeError), match=field.name):
            setattr(model, field.name, 3)
    with pytest.raises(AttributeError, match="reads dropout only when it is built"):
        model.config = model.config.replace(dropout=0.5)


def test_a_config_follows_layers_that_were_taken_out(tmp_path):
    model = tiny()
    model.blocks, model.config = model.blocks[:1], model.config.replace(num_layers=1)
    model.save_pretrained(tmp_path)
    np.testing.assert_array_equal(type(model).from_pretrained(tmp_path)([1, 2]).numpy(), model([1, 2]).numpy())


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_window_that_is_assigned_reaches_replays_and_generation(kind):
    model, expected, ids = tiny(kind), tiny(kind, attention_windows=(2,)), some_ids(1, 8)
    forward = tg.capture(tg.no_grad()(model))
    before = [forward(ids).numpy() for _ in range(3)][-1]
    model.generate([1], 7, temperature=0)
    for block in model.blocks:
        block.attention.window = 2
    np.testing.assert_allclose(forward(ids).numpy(), expected(ids).numpy(), atol=1e-5)
    assert np.abs(before - expected(ids).numpy()).max() > 0.01
    found, wanted = (each.generate([1], 7, temperature=0, details=True).log_probs for each in (model, expected))
    assert found == pytest.approx(wanted, abs=1e-5)


def test_sizes_follow_the_weights_and_may_be_said_again():
    linear, embedding, conv = nn.Linear(4, 3, bias=False), nn.Embedding(3, 2, 0), nn.Conv1d(2, 4, 3, bias=False)
    for layer in (linear, embedding, conv):
        layer.weight = nn.Parameter(layer.weight[:2])
    linear.out_features = embedding.num_embeddings = conv.out_channels = 2
    assert (repr(linear), embedding([1]).shape, conv.out_channels) == ("Linear(4, 2, bias=False)", (1, 2), 2)


def test_what_only_looks_like_an_option_is_refused():
    for layer, name, value, cause in [
        (nn.Softmax(dim=0), "dim", 1, "`axis`"),
        (nn.Linear(1, 1, bias=False), "bias", tg.ones(1), "nn.Parameter or None"),
        (nn.AvgPool1d(2), "dilation", 2, "only when it is built"),
        (nn.RotaryEmbedding(2, frequencies=[1.0]), "base", 3.0, "frequencies"),
    ]:
        with pytest.raises((AttributeError, TypeError), match=cause):
            setattr(copy.deepcopy(layer), name, value)


def test_a_subclass_and_a_name_of_ones_own_are_free():
    class Mine(nn.Linear):
        def __init__(self):
            self.in_features = 7
            super().__init__(2, 3)

    mine, linear = Mine(), nn.Linear(1, 1)
    mine.dtype, linear.is_residual = "float64", True
    assert (mine.in_features, mine.out_features, mine.dtype, linear.is_residual) == (7, 3, "float64", True)


def test_dropout_in_place_writes_to_its_input():
    x = (weight := tg.ones(99, requires_grad=True)) * 1
    assert nn.Dropout(0.5, inplace=True)(x) is x
    x.sum().backward()
    assert x.tolist() == weight.grad.tolist() and set(x.tolist()) == {0, 2}


def test_a_stream_refuses_the_option_that_it_cannot_follow():
    with pytest.raises(TypeError, match=r"generate\(\.\.\., details=True\)"):
        tiny().stream([1], details=True)


@pytest.mark.parametrize("layer", [nn.ReLU, nn.SiLU, nn.LeakyReLU, nn.ELU, nn.Hardtanh])
def test_an_activation_in_place_writes_to_its_input_and_keeps_its_gradient(layer):
    results = []
    for inplace in (False, True):
        x = (weight := tg.tensor([-2.0, -0.5, 0.5, 2.0], requires_grad=True)) * 1
        y = layer(inplace=inplace)(x)
        (x if inplace else y).sum().backward()
        results.append(((x if inplace else y).tolist(), weight.grad.tolist()))
    assert results[0] == results[1]


def test_a_write_that_would_reach_the_model_in_pytorch_is_refused_on_a_copy():
    state = (layer := nn.Linear(1, 1)).state_dict()
    with pytest.raises(RuntimeError, match="named_state"):
        state["weight"].copy_(tg.ones(1, 1))
    state["weight"] += 1
    assert state["weight"].item() == pytest.approx(layer.weight.item() + 1)
