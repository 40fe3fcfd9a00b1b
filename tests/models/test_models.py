import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.models.families import KINDS, some_ids, tiny
from tests.op_table import assert_close
from tinygrad_gpt import nn, no_grad, optim, reference
from tinygrad_gpt.models import GPT2, GPT2Config, Llama
from tinygrad_gpt.nn import functional as F


@pytest.mark.parametrize(
    ("family", "preset", "count"),
    [
        (GPT2, "mini", 834_304),
        (GPT2, "small", 124_439_808),
        (GPT2, "medium", 354_823_168),
        (GPT2, "large", 774_030_080),
        (GPT2, "xl", 1_557_611_200),
        (Llama, "smollm2-135m", 134_515_008),
    ],
)
def test_preset_sizes(family, preset, count):
    with nn.init.skipped():
        assert family.from_preset(preset).num_parameters() == count


def test_transformer_base_has_the_papers_blocks():
    with nn.init.skipped():
        block = GPT2.from_preset("transformer-base").blocks[5]
    sizes = [sum(p.size for p in part.parameters() if p.ndim == 2) for part in (block.attention, block.feed_forward)]
    assert sizes == [1_048_576, 2_097_152]


def test_initial_weights():
    model = GPT2.from_preset("mini")
    block = model.blocks[0]
    assert model.head.weight is model.token_embedding.weight
    spreads = [
        layer.weight.std().item()
        for layer in (model.head, block.feed_forward.up, block.feed_forward.down, block.attention.out_proj)
    ]
    assert spreads == pytest.approx([0.02, 0.02, 0.02 / 8**0.5, 0.02 / 8**0.5], rel=0.03)
    assert not block.feed_forward.up.bias.any()
    ids = some_ids(8, 65, vocab_size=256)
    assert model.loss(ids[:, :-1], ids[:, 1:]).item() == pytest.approx(math.log(256), abs=0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_kernels_give_the_gradients_of_the_definitions(kind):
    def gradients(model):
        loss = model.loss(some_ids(3, 8), some_ids(3, 8)[::-1])
        loss.backward()
        return [loss.numpy(), *(parameter.grad.numpy() for parameter in model.parameters())]

    fast = gradients(tiny(kind))
    with reference():
        plain = gradients(tiny(kind).to("float64"))
    for actual, expected in zip(fast, plain, strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("kind", KINDS)
@given(cuts=st.sets(st.integers(1, 7)), recording=st.booleans())
def test_cached_logits_equal_uncached_for_any_chunking(kind, cuts, recording):
    model, ids = tiny(kind), some_ids(2, 8)
    cache, call = model.new_cache(batch_size=2), model if recording else no_grad()(model)
    chunks = [call(chunk, cache=cache).numpy() for chunk in np.split(ids, sorted(cuts), axis=1)]
    assert_close(np.concatenate(chunks, axis=1), model(ids).numpy(), 1e-5)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("cached", [False, True])
def test_padding_anywhere_changes_nothing(kind, cached, implementation):
    model, ids = tiny(kind), some_ids(3, 6)
    mask = np.array([[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [1, 0, 1, 1, 0, 1]], bool)
    with no_grad():
        logits, last = (
            model(ids, mask=mask, last_only=only, cache=model.new_cache(3) if cached else None).numpy()
            for only in (False, True)
        )
    for row in range(3):
        alone = model(ids[row, mask[row]]).numpy()[0]
        assert_close(logits[row, mask[row]], alone, 1e-5)
        assert_close(last[row], alone[-1:], 1e-5)


def test_a_replaced_or_hooked_head_is_never_skipped():
    class Doubled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    ids, replaced, hooked, wrapped = some_ids(2, 8), tiny(), tiny(), tiny()
    replaced.head = Doubled(16, 50)
    hooked.head.register_forward_hook(lambda _, __, logits: logits * 2)
    wrapped.register_forward_hook(lambda _, __, logits: logits * 2)
    for model in (replaced, hooked, wrapped):
        assert model.loss(ids, ids).item() == pytest.approx(F.cross_entropy(model(ids), ids).item())


@pytest.mark.parametrize(
    "make",
    [
        lambda: GPT2.from_preset("mini", num_layers=1),
        lambda: Llama.from_preset("llama-mini", num_layers=1, zero_init=True, tie_embeddings=False),
    ],
)
def test_a_model_learns_a_text_by_heart(make):
    model, text = make(), list(b"the quick brown fox jumps over")
    optimizer = optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(80):
        model.loss(text[:-1], text[1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert model.generate(text[:2], len(text) - 2, temperature=0) == text


@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_weights_that_were_stored_so_lose_nothing(kind):
    model, ids = tiny(kind).to("bfloat16").to("float32"), some_ids(4, 8)
    exact = model(ids).numpy()
    logits = model.quantize("bfloat16")(ids)
    assert logits.dtype == "float32" and model.head.weight.dtype == "bfloat16"
    np.testing.assert_allclose(logits.numpy(), exact, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "llama-untied"])
def test_int8_is_close_holds_no_float_matrix_and_refuses_training(kind, tmp_path):
    model, ids = tiny(kind), some_ids(4, 8)
    exact = model(ids).numpy()
    assert model.quantize("int8") is model
    with no_grad():
        assert 0 < np.linalg.norm(model(ids).numpy() - exact) < 0.03 * np.linalg.norm(exact)
    assert {name for name, p in model.named_parameters() if p.ndim == 2} <= {
        "position_embedding.weight",
        "token_embedding.weight" if kind == "llama-untied" else "",
    }
    assert model.generate([1], 12, temperature=0) == model.generate([1], 12, temperature=0, use_cache=False)
    for attempt in (
        model.train,
        lambda: model.loss(ids, ids).backward(),
        lambda: model.save_pretrained(tmp_path),
        lambda: nn.add_lora(model, 2),
    ):
        with pytest.raises((RuntimeError, ValueError), match="quantized"):
            attempt()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: GPT2Config(embed_dim=130, num_heads=4), "130.*4"),
        (lambda: GPT2Config(num_layers=0), "num_layers.*0"),
        (lambda: GPT2Config(embed_dim=768.0), "embed_dim.*768.0"),
        (lambda: GPT2Config(dropout=1), "dropout.*1"),
        (lambda: GPT2Config(activation="gleu"), "'gleu'; did you mean 'gelu'"),
        (lambda: GPT2("mini"), "from_preset"),
        (lambda: GPT2.from_preset("smal"), "did you mean 'small'"),
        (lambda: GPT2.from_preset("mini", n_layers=2), "did you mean 'num_layers'"),
        (lambda: Llama.from_preset("llama-mini", num_kv_heads=3), "4.*3"),
        (lambda: tiny()([[1, 50]]), "token id 50 is out of range"),
        (lambda: tiny()([[1, 2], [3]]), "differ in length"),
        (lambda: tiny()("text"), "tokenizer.encode"),
        (lambda: tiny()([]), "empty"),
        (lambda: tiny()([0] * 9), "9 tokens.*8"),
        (lambda: tiny()([0] * 9, cache=tiny().new_cache()), "8.*9"),
        (lambda: tiny()([[0], [0]], cache=tiny().new_cache()), "batch_size=2"),
        (lambda: tiny()([0, 1], mask=[True]), r"\(1, 2\).*\(1, 1\)"),
        (lambda: tiny().loss([0, 1], [1]), r"\(1, 2\).*\(1, 1\)"),
        (lambda: tiny().quantize("int4"), "int4"),
    ],
)
def test_errors_name_the_values(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


def test_each_lora_target_must_match():
    model = tiny()
    with pytest.raises(ValueError, match=r"\['donw'\]"):
        nn.add_lora(model, 2, targets=["up", "donw"])
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_lora_keeps_earlier_adapters_and_hooks():
    model, ids = tiny(num_layers=1), some_ids(1, 4)
    model.blocks[0].feed_forward.up.register_forward_hook(lambda module, inputs, output: output * 0)
    before = model(ids).numpy()
    nn.add_lora(nn.add_lora(model, 2, targets=["up"]), 4, targets=["down"])
    assert sum(parameter.requires_grad for parameter in model.parameters()) == 4
    merged = nn.merged_lora(model)
    assert not any(parameter.requires_grad for parameter in merged.parameters())
    assert_close(model(ids).numpy(), before, 1e-5)
    assert_close(merged(ids).numpy(), before, 1e-5)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_padding_adds_nothing_to_the_loss(kind):
    model = tiny(kind)
    padded = model.loss([[0, 1, 2, 0]], [[1, 2, 3, 0]], mask=[[0, 1, 1, 0]])
    assert padded.item() == pytest.approx(model.loss([1, 2], [2, 3]).item(), rel=1e-5)


@pytest.mark.parametrize("kind", ["gpt2", "llama-untied"])
def test_quantized_weights_still_count_as_parameters(kind):
    assert tiny(kind).quantize().num_parameters() == tiny(kind).num_parameters()


@pytest.mark.parametrize("family", [GPT2, Llama])
def test_a_model_with_no_config_has_the_default_one(family):
    with nn.init.skipped():
        config = family().config
    assert config == type(config)()


@pytest.mark.parametrize("layer", ["blocks.0", "head"])
def test_a_pass_that_fails_midway_can_be_repeated_on_the_same_cache(layer):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = tiny()
    cache = model.new_cache()
    model([1, 2], cache=cache)
    handle = dict(model.named_modules())[layer].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model([3], cache=cache)
    handle.remove()
    assert cache.lengths.tolist() == [2]
    assert_close(model([3], cache=cache).numpy(), model([1, 2, 3]).numpy()[:, -1:], 1e-5)
