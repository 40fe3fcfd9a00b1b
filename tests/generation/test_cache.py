"""The cache holds a window, arrays of a layer's own shapes, or one state, and each gives what a whole pass gives."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models.families import byte_model, some_ids, tiny
from tests.op_table import assert_close
from tinygrad_gpt import capture, nn, no_grad, profile, reference, stack, zeros
from tinygrad_gpt.generation import Chat
from tinygrad_gpt.models import GPT2
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.nn.cache import SPARE
from tinygrad_gpt.text.conversations import with_template

pytestmark = pytest.mark.filterwarnings("error::tinygrad_gpt.generation.CacheWarning")


class Shift(nn.Module):
    cache_safe = True

    def __init__(self):
        self.history = nn.History(2)

    def forward(self, x, **_):
        return x - self.history(x)[:, :-2]


class LinearAttention(nn.Module):
    cache_safe = True

    def __init__(self):
        self.state = nn.RecurrentState()

    def forward(self, x, **_):
        state, outputs = self.state.before(zeros(len(x), 16, 16, device=x.device) + 0.1), []
        for token in x.swapaxes(0, 1):
            state = 0.8 * state + 0.1 * token[:, :, None] * token[:, None]
            outputs.append((state @ token[:, :, None])[..., 0])
        self.state.keep(state)
        return stack(outputs, 1)


class Latent(nn.Module):
    cache_safe = True

    def forward(self, x, mask, is_causal, cache):
        (latent,) = cache.extend(x[..., :4]) if cache else (x[..., :4],)
        q, kv = x.reshape(*x.shape[:2], 4, 4).swapaxes(1, 2), latent[:, None]
        y = F.scaled_dot_product_attention(q, kv, kv.tanh(), mask, is_causal=True, cache=cache)
        return y.swapaxes(1, 2).reshape(x.shape)


class NarrowValues(nn.Module):
    cache_safe = True

    def forward(self, x, mask, is_causal, cache):
        q = x.reshape(*x.shape[:2], 2, 8).swapaxes(1, 2)
        y = F.scaled_dot_product_attention(q, q, q[..., :4], mask, is_causal=True, window=4, cache=cache)
        return y.swapaxes(1, 2).reshape(*x.shape[:2], 8).tile((1, 1, 2))


class NoKeys(GPT2):
    def cache_shape(self):
        return 0, 0, 0


def built(kind, **sizes):
    sizes = {"max_seq_len": 128, **sizes}
    if kind == "window":
        return byte_model("llama", attention_windows=(3, 0), **sizes)
    stock = byte_model(**sizes)
    model = NoKeys(stock.config).eval()
    model.load_state_dict(stock.state_dict())
    model.tokenizer = stock.tokenizer
    model.blocks[0].attention = LAYERS[kind]()
    return model


LAYERS = {"history": Shift, "state": LinearAttention, "latent": Latent, "narrow": NarrowValues}
KINDS = ["window", *LAYERS]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=settings().max_examples // 4)
@given(seed=st.integers(0, 999), mode=st.sampled_from([no_grad, contextlib.nullcontext, reference, capture]))
def test_unequal_passes_and_tokens_that_are_taken_back(kind, seed, mode):
    model, rng, rows = built(kind), np.random.default_rng(seed), [[], [], []]
    cache, call = model.new_cache(3), capture(no_grad()(model)) if mode is capture else mode_of(mode, model)
    for time in rng.choice([1, 1, 5, SPARE + 1, SPARE + 2, 25], 5).tolist():
        ids, counts = rng.integers(0, 256, (3, time)), rng.choice([0, time, time, rng.integers(time + 1)], 3)
        logits = call(ids, mask=np.arange(time) < counts[:, None], cache=cache).numpy()
        for row, new, count, got in zip(rows, ids, counts, logits, strict=True):
            row += new[:count].tolist()
            if count:
                assert_close(got[:count], model(row).numpy()[0, -count:], 2e-5)
        wrong = rng.integers(0, np.minimum(counts, SPARE) + 1) * cache.can_take_back(SPARE)
        cache.take_back(wrong)
        rows = [row[: len(row) - count] for row, count in zip(rows, wrong, strict=True)]
    assert cache.can_take_back(8) == model.new_cache().can_take_back(8) == (kind != "state")


def mode_of(mode, model):
    def call(*inputs, **options):
        with mode():
            return model(*inputs, **options)

    return call


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_of_unequal_prompts_decodes_past_the_ring(kind, device, request):
    if device == "cuda":
        request.getfixturevalue("cupy")
    prompts, options = [[1, 2, 3], list(range(30)), [1, 2, 3]], {"seed": 0, "stop_tokens": range(12)}
    expected = built(kind, max_seq_len=44).generate(prompts, 24, use_cache=False, **options)
    assert built(kind, max_seq_len=44).to(device).generate(prompts, 24, **options) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_chat_goes_on_from_its_cache_and_survives_an_edit(kind):
    model = built(kind, max_seq_len=200)
    model.tokenizer = with_template(model.tokenizer)
    chats = [Chat(model), Chat(model)]
    for turn in range(3):
        cached, plain = (chat.reply("Go on", 10, seed=turn, use_cache=chat is chats[0]) for chat in chats)
        assert cached == plain
        for chat in chats if turn else ():
            chat.messages[0]["content"] += "!"


def test_each_layer_takes_only_the_room_that_it_needs():
    def values(kind):
        model = built(kind, num_layers=1)
        model([1], cache=(cache := model.new_cache()))
        return cache.nbytes // 4

    assert values("window") == 2 * (3 + SPARE) * 2 * 4
    assert values("narrow") == (4 + SPARE) * 2 * (8 + 4)
    assert values("history") == (2 + SPARE + 2) * 16
    assert values("latent") == 128 * 4
    assert values("state") == 16 * 16


def test_a_layer_that_stores_nothing_has_no_storage():
    model = built("state", num_layers=1)
    model.blocks[0].attention = Ignores()
    model([1, 2], cache=(cache := model.new_cache()))
    assert cache.nbytes == 0


class Ignores(nn.Module):
    def forward(self, x, cache, **_):
        assert cache.positions.tolist() == [[0, 1]]
        return x


@pytest.mark.parametrize("kind", ["window", "history", "state"])
def test_what_has_been_overwritten_is_never_read(kind):
    model = built(kind)
    model(some_ids(1, 40), cache=(cache := model.new_cache()))
    cache.take_back(SPARE * (kind != "state"))
    with pytest.raises(ValueError, match="overwritten"):
        cache.take_back(1)
    cache.lengths -= 1
    with pytest.raises(ValueError, match="overwritten"):
        model([1], cache=cache)
    cache.reset()
    for ids in ([1, 2], [3]):
        logits = model(ids, cache=cache)
    assert_close(logits.numpy(), model([1, 2, 3]).numpy()[:, -1:], 1e-5)
    with pytest.raises(ValueError, match=r"from rows of \[3\]"):
        cache.take_back([4])


def test_a_window_that_changes_needs_a_new_cache():
    model = built("window")
    model([1], cache=(cache := model.new_cache()))
    model.blocks[0].attention.window = 30
    with pytest.raises(ValueError, match="new cache"):
        model([2], cache=cache)


@pytest.mark.parametrize("time", [2, 20])
def test_a_ring_with_a_bias_documents_and_gradients(time):
    model, ids, documents = built("window"), some_ids(2, 30 + time), np.arange(30 + time)[None].repeat(2, 0) // 29
    model.blocks[0].attention.distance_bias = nn.Parameter(np.random.default_rng(0).normal(size=(4, 3)))
    for given_documents in (None, documents):
        cache = model.new_cache(2)
        model(ids[:, :30], cache=cache, documents=given_documents)
        logits = model(ids[:, 30:], cache=cache, documents=given_documents)
        assert_close(logits.numpy(), model(ids, documents=given_documents).numpy()[:, 30:], 1e-5)
    model, gradients = tiny("llama", num_layers=1, max_seq_len=64, attention_windows=(1,)), []
    model(ids[:, :30], cache=(cache := model.new_cache(2)))
    for logits in (model(ids[:, 30:], cache=cache), model(ids)[:, 30:]):  # a window of 1 reaches no earlier pass
        model.zero_grad()
        logits.square().sum().backward()
        gradients.append(model.blocks[0].attention.v_proj.weight.grad.numpy())
    assert_close(*gradients, 1e-5)


def test_a_ring_is_read_by_the_kernels():
    model = built("window")
    with profile() as ran:
        model.generate(list(range(40)), 30)
    assert {row.implementation for row in ran.rows if row.name == "attend"} == {"cpu kernel"}
