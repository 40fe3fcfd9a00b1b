"""A bias by distance, a window and documents, as a user meets them. The op table has the kernels' own cases."""

import tracemalloc

import numpy as np
import pytest

from tests.models.families import some_ids, tiny
from tests.op_table import assert_close
from tinygrad_gpt import Tensor, capture, concatenate, nn, no_grad, profile, randn, reference
from tinygrad_gpt.backend import wide_dtype
from tinygrad_gpt.kernels.capture.recording import Recording
from tinygrad_gpt.kernels.cpu import arena as memory
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.nn.functional.attention import Documents

FAMILIES = ["gpt2", "llama"]


def changed(kind, **overrides):
    """Its first layer has a learned bias, and its second a window."""
    model = tiny(kind, max_seq_len=32, **overrides)
    table = np.random.default_rng(2).standard_normal((model.config.num_heads, 32), np.float32)
    model.blocks[0].attention.distance_bias = nn.Parameter(table)
    model.blocks[1].attention.set_window(3)
    return model


def implementations(ran):
    return {row.implementation for row in ran.rows if row.name.startswith(("attend", "rotary"))}


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_cache_and_its_replay_give_what_the_whole_window_does(kind, monkeypatch):
    model, prompts, replays, replay = changed(kind), [[1, 2, 3, 4, 5, 6, 7], [3]], [], Recording.run
    monkeypatch.setattr(Recording, "run", lambda *call: replays.append(1) or replay(*call))
    cached, plain = (model.generate(prompts, 30, seed=0, details=True, use_cache=use) for use in (True, False))
    assert len(replays) > 20
    for one, other in zip(cached, plain, strict=True):
        assert (one.ids, one.log_probs) == (other.ids, pytest.approx(other.log_probs, abs=2e-5))


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("with_cache", [False, True])
def test_padding_anywhere_adds_no_distance(kind, with_cache):
    model, ids = changed(kind), some_ids(2, 12)
    real = np.array([[0, 0, 1, 1, 0, 1, 1, 1, 0, 0, 1, 1], [1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0]], bool)
    with no_grad():
        logits = model(ids, mask=real, cache=model.new_cache(2) if with_cache else None).numpy()
    for row in range(2):
        assert_close(logits[row, real[row]], model(ids[row, real[row]]).numpy()[0], 1e-5)


@pytest.mark.parametrize("kind", FAMILIES)
def test_packed_documents_are_each_read_alone(kind):
    model, ids, documents = changed(kind), some_ids(12), np.array([7] * 5 + [2] + [4] * 6)
    alone = np.concatenate([model(ids[documents == each]).numpy() for each in (7, 2, 4)], 1)
    assert_close(model(ids, documents=documents).numpy(), alone, 1e-5)
    assert_close(model.loss(ids, ids, documents=documents).item(), F.cross_entropy(Tensor(alone[0]), ids).item(), 1e-5)
    padded = model([0, 0, *ids], mask=[False] * 2 + [True] * 12, documents=[7, 7, *documents])
    assert_close(padded.numpy()[:, 2:], alone, 1e-5)
    cache = model.new_cache()
    with no_grad():
        parts = [model(ids[a:b], documents=documents[:b], cache=cache).numpy() for a, b in ((0, 7), (7, 8), (8, 12))]
    assert_close(np.concatenate(parts, 1), alone, 1e-5)


def test_a_captured_step_follows_new_documents_and_padding():
    model, rng = changed("gpt2"), np.random.default_rng(0)

    def step(ids, real, documents):
        model.zero_grad()
        model.loss(ids, ids, mask=real, documents=documents).backward()
        return model.blocks[0].attention.distance_bias.grad

    captured = capture(step)
    for _ in range(4):
        batch = some_ids(2, 12), rng.random((2, 12)) < 0.8, (rng.random((2, 12)) < 0.3).cumsum(1)
        np.testing.assert_array_equal(captured(*batch).numpy(), step(*batch).numpy())
    assert captured.replays == 2


def test_memory_is_linear_in_the_context(monkeypatch):
    monkeypatch.setattr(memory, "SMALL_BYTES", 2**62)  # so that numpy allocates, and tracemalloc sees it

    def peak(time):
        model, ids = tiny(max_seq_len=time, num_layers=1, num_heads=1), some_ids(1, time)
        model.blocks[0].attention.distance_bias = nn.Parameter(randn(time))
        model.blocks[0].attention.set_window(999)
        options = {"mask": np.arange(time)[None] > 9, "documents": np.arange(time) // 700}
        model.loss(ids, ids, **options).backward()  # compiles
        tracemalloc.start()
        try:
            model.loss(ids, ids, **options).backward()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(8192) < 4.4 * peak(2048)


def test_a_float_mask_runs_in_the_kernel_and_gets_its_gradient():
    q, mask = randn(2, 3, 40, 8), randn(3, 40, 40, requires_grad=True)
    with profile() as ran:
        (F.scaled_dot_product_attention(q, q, q, mask, is_causal=True) ** 2).sum().backward()
    got, mask.grad = mask.grad, None
    with reference():
        (F.scaled_dot_product_attention(q, q, q, mask, is_causal=True) ** 2).sum().backward()
    assert implementations(ran) == {"cpu kernel"}
    assert_close(got.numpy(), mask.grad.numpy(), 1e-5)


@pytest.mark.parametrize("kind", FAMILIES)
def test_on_a_gpu_the_formula_gives_the_same(kind, cupy):
    ids, options = some_ids(2, 9), {"mask": np.arange(18).reshape(2, 9) % 4 > 0, "documents": np.tri(2, 9, 3, int)}
    results = []
    for device in ("cpu", "cuda"):
        model = changed(kind).to(device)
        model.loss(ids, ids, **options).backward()
        text = model.generate([1, 2, 3, 4, 5], 9, temperature=0)
        results.append((model.blocks[0].attention.distance_bias.grad.numpy(), text))
    assert_close(results[1][0], results[0][0], 1e-4)
    assert results[1][1] == results[0][1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window is how many tokens"),
        ({"window": 2.5}, "window is how many tokens"),
        ({"distance_bias": np.zeros((2, 4))}, r"\(2, 5 or more\)"),
        ({"distance_bias": np.zeros((3, 5))}, r"got \(3, 5\)"),
        ({"distance_bias": np.zeros((2, 5, 5))}, "float mask"),
        ({"attn_mask": Documents([0, 0, 1])}, r"\(1, 5\)"),
        ({"attn_mask": Documents([0.5] * 5)}, "must be integers"),
        ({"attn_mask": np.ones((4, 4), bool), "window": 2}, "does not broadcast"),
    ],
)
def test_mistakes_are_named(options, message):
    q = randn(1, 2, 5, 4)
    with pytest.raises(ValueError, match=message):
        F.scaled_dot_product_attention(q, q, q, **options)


def cached_in_two_passes(q, k, v):
    cache, parts = nn.KVCache(1, len(q), k.shape[1], 200, k.shape[3], dtype=q.dtype), []
    for part in (slice(-1), slice(-1, None)):
        cache.advance(q[:, :, part].shape[2])
        new = (x[:, :, part].detach() for x in (q, k, v))
        parts.append(F.scaled_dot_product_attention(*new, enable_gqa=True, window=150, cache=cache[0]))
    return concatenate(parts, axis=2)


HEADS = [(2, 4, 199, 24), (2, 2, 199, 24), (2, 2, 199, 24)]
IN_BFLOAT16 = {
    "grouped": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True), HEADS),
    "bias": (
        lambda *x: F.scaled_dot_product_attention(*x[:3], enable_gqa=True, distance_bias=x[3]),
        [*HEADS, (4, 199)],
    ),
    "packed": (
        lambda x: F.scaled_dot_product_attention(*x.reshape(2, 33, 6, 15).swapaxes(1, 2).chunk(3, 1), is_causal=True),
        [(2, 33, 90)],
    ),
    "cached": (cached_in_two_passes, HEADS),
    "rotary": (lambda x, angles: F.rotary(x, *[angles.astype(wide_dtype(x.dtype))] * 2), [(2, 9, 3, 10), (1, 9, 5)]),
}


@pytest.mark.parametrize("name", IN_BFLOAT16)
def test_bfloat16_runs_in_the_kernels_and_is_within_two_roundings_of_float64(name):
    (call, shapes), rng = IN_BFLOAT16[name], np.random.default_rng(0)
    values, results = [Tensor(rng.standard_normal(shape), dtype="bfloat16") for shape in shapes], []
    for dtype in ("float64", "bfloat16"):
        inputs = [Tensor(x, dtype=dtype, requires_grad=name != "cached") for x in values]
        with profile() as ran:
            y = call(*inputs)
            if y.requires_grad:
                y.backward(Tensor(np.random.default_rng(1).standard_normal(y.shape), dtype="bfloat16").astype(dtype))
        results.append([y, *(x.grad for x in inputs if x.requires_grad)])
    assert implementations(ran) == {"cpu kernel"}
    for exact, narrow in zip(*results, strict=True):
        assert narrow.dtype.name == "bfloat16"
        assert_close(narrow.numpy(), exact.numpy(), 2**-7)


def test_assigning_a_window_takes_effect():
    layer, x = nn.MultiHeadAttention(4, 2), randn(1, 6, 4)
    whole, layer.window = layer(x, is_causal=True), 2
    assert_close(layer(x, is_causal=True)[:, -1].numpy(), layer(x[:, -2:], is_causal=True)[:, -1].numpy(), 1e-6)
    assert abs(layer(x, is_causal=True) - whole).max() > 1e-3
