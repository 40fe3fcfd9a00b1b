import itertools
import threading

import numpy as np
import pytest

from tests.models.families import KINDS, some_ids, tiny
from tinygrad_gpt import Tensor, nn, op, optim, profile, randn
from tinygrad_gpt.analysis import detect_nan, draw_graph, trace
from tinygrad_gpt.backend.profiling import watched
from tinygrad_gpt.nn import functional as F


@pytest.mark.parametrize("kind", KINDS)
def test_a_trace_has_every_activation_and_the_maps_that_made_them(kind):
    model, ids = tiny(kind, dropout=0.5).train(), some_ids(2, 6)
    traced = trace(model, ids)
    assert model.training and all(module.is_stock(type(module)) for module in model.modules())
    np.testing.assert_allclose(traced.output, model.eval()(ids).numpy(), atol=1e-4)
    assert {"token_embedding", "blocks.0.feed_forward.up", "blocks.1", "head"} <= traced.activations.keys()
    assert list(traced.attention) == ["blocks.0.attention", "blocks.1.attention"]
    for name, weights in traced.attention.items():
        _, kv_heads, size = model.cache_shape()
        values = traced.activations.get(f"{name}.v_proj")
        if values is None:  # in NeoX, each head's queries, keys and values lie together
            values = traced.activations[f"{name}.in_proj"].reshape(2, 6, kv_heads if kind == "neox" else 1, 3, -1)[
                ..., 2, :
            ]
        values = values.numpy().reshape(2, 6, kv_heads, size).repeat(weights.shape[1] // kv_heads, axis=2)
        mixed = np.einsum("bhqk,bkhs->bqhs", weights.numpy(), values).reshape(2, 6, -1)
        out_proj = dict(model.named_modules())[name].out_proj
        np.testing.assert_allclose(out_proj(Tensor(mixed)).numpy(), traced.activations[name], atol=1e-4)


def test_maps_follow_a_mask_and_a_cache():
    model, ids = tiny(), some_ids(1, 6)
    padded = trace(model, ids, mask=[[False, False, True, True, True, True]]).attention["blocks.1.attention"]
    np.testing.assert_allclose(padded[..., 2:, 2:], trace(model, ids[:, 2:]).attention["blocks.1.attention"], atol=1e-5)
    cache = model.new_cache()
    trace(model, ids[:, :5], cache=cache)
    last = trace(model, ids[:, 5:], cache=cache).attention["blocks.1.attention"]
    np.testing.assert_allclose(last[..., :6], trace(model, ids).attention["blocks.1.attention"][:, :, 5:], atol=1e-5)


def test_any_module_is_traced_and_repeated_calls_are_numbered():
    @op
    def attend(x):  # not ours
        return x + 1, None

    class Twice(nn.Module):
        def __init__(self):
            self.layer = nn.Linear(3, 3)

        def forward(self, x):
            x = self.layer(self.layer(attend(x)))
            elsewhere = threading.Thread(target=self.layer, args=[x])
            elsewhere.start()
            elsewhere.join()
            return F.scaled_dot_product_attention(x, x, x)

    traced = trace(nn.Sequential(Twice()), randn(2, 3))
    assert list(traced.activations) == ["0.layer", "0.layer#2", "0"] and traced.attention["0"].shape == (2, 2)
    assert "0.layer#2  (2, 3)" in repr(traced)


def test_nothing_is_left_on_after_a_failure():
    model = tiny()
    with pytest.raises(ValueError, match="out of range"), detect_nan():
        trace(model, [99])
    assert watched("add", "definition", print) is print and model.head.is_stock(nn.Linear)


def test_the_first_op_to_give_a_nan_is_named_with_its_module():
    class Log(nn.Module):
        def forward(self, x):
            return (x - 1).log()

    with pytest.raises(FloatingPointError) as error, detect_nan():
        nn.Sequential(nn.ReLU(), Log(), nn.Linear(2, 2))(Tensor([[0.0, 4.0]]))
    assert str(error.value) == "'log' in 1 (Log) produced the first NaN. It got: shape (1, 2), from -1 to 3"


def test_a_nan_in_backward_is_named():
    x = Tensor([0.0, 1.0], requires_grad=True)
    loss = (x.sqrt() * x).sum()
    with pytest.raises(FloatingPointError, match="'sqrt backward' produced the first NaN"), detect_nan():
        loss.backward()


def test_a_nan_in_a_weight_or_an_update_is_told_apart(implementation):
    model = tiny()
    model.blocks[1].feed_forward.up.weight.data[0, 0] = np.nan
    with pytest.raises(FloatingPointError, match=r"blocks.1.feed_forward.* was given a NaN"), detect_nan():
        model(some_ids(1, 4))
    weight = nn.Parameter([1.0])
    weight.grad = [np.inf]
    with pytest.raises(FloatingPointError, match="'adam_update' produced"), detect_nan():
        optim.AdamW([weight]).step()


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_healthy_model_passes_unchanged_and_can_be_profiled_meanwhile(kind, implementation):
    model, ids = tiny(kind), some_ids(2, 6)
    model.loss(ids, ids).backward()
    expected = model.head.weight.grad.numpy()
    model.zero_grad()
    with detect_nan(), profile() as report:
        model.loss(ids, ids).backward()
        model.generate([1, 2], 3)
    np.testing.assert_allclose(model.head.weight.grad, expected, atol=1e-6)
    assert any(row.name.endswith("backward") for row in report.rows)


def lines_of(figure):
    return [" ".join(text.get_text().split()) for text in figure.axes[0].texts]


def test_a_drawing_shows_each_value_with_its_gradient():
    def twice_used(x):
        h = x * x
        return h * h + h

    x = Tensor(2.0, requires_grad=True)
    assert " | ".join(lines_of(draw_graph(twice_used, x=x))) == (
        "x | value 2 | grad 36 | multiply | value 4 | grad 9 | multiply | value 16 | grad 1 | add | value 20 | grad 1"
    )
    assert x.grad is None


def test_a_drawing_names_parameters_and_keeps_its_boxes_apart(tmp_path):
    layer = nn.Linear(3, 2)
    figure = draw_graph(
        lambda layer, x: sum(F.gelu(layer(x)).split(2, axis=0)).sum() * 2, layer=layer, x=[1.0, 2.0, 3.0]
    )
    assert {"layer.weight", "layer.bias", "linear", "gelu", "constant"} <= set(lines_of(figure))
    assert "erf" not in lines_of(figure) and layer.weight.grad is None
    boxes = [patch.get_bbox() for patch in figure.axes[0].patches if hasattr(patch, "get_bbox")]
    assert len(boxes) > 8 and not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    figure.savefig(tmp_path / "graph.svg")
    assert (tmp_path / "graph.svg").stat().st_size > 1000


def test_ids_are_drawn_as_the_input_that_they_are():
    lines = lines_of(draw_graph(lambda x, y: F.cross_entropy(x, y), x=[[1.0, 2.0]], y=[1]))
    assert "y" in lines and "constant" not in lines


def test_every_op_is_drawn_with_its_gradient():
    lines = lines_of(draw_graph(lambda x: x[[0, 0]].sum() * 3, x=[1.0, 2.0]))
    assert "take | value [1, 1] | grad [3, 3]" in " | ".join(lines)


def test_a_large_graph_is_refused():
    with pytest.raises(ValueError, match="up to 60 ops"):
        draw_graph(lambda x: sum([x] * 10**6), x=1.0)
