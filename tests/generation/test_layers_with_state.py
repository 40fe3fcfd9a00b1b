"""A layer that looks back gives the right text: from the cache if it says that it may, and otherwise with a warning."""

import functools
import runpy

import numpy as np
import pytest

from tests.examples.paths import EXAMPLES
from tests.models.families import some_ids, tiny
from tests.op_table import assert_close
from tinygrad_gpt import concatenate, nn, no_grad, stack
from tinygrad_gpt.generation import CacheWarning
from tinygrad_gpt.kernels.capture.recording import Recording
from tinygrad_gpt.models import GPT2
from tinygrad_gpt.nn import functional as F

pytestmark = pytest.mark.filterwarnings("error::tinygrad_gpt.generation.CacheWarning")
PROMPTS = [[1, 2, 3], [4], [1, 2, 3], [5, 6, 7, 8, 9, 1, 2, 3, 4, 5]]


def shifted(x):
    return x + concatenate([x[:, :1] * 0, x[:, :-1]], axis=1)


class Shift(nn.Module):
    replayable = True  # which says nothing about the cache

    def forward(self, x):
        return shifted(x)


class Vouched(nn.Module):
    cache_safe = True

    def forward(self, x):
        return self.mix(x)

    def mix(self, x):
        return x * 2


class Unvouched(Vouched):
    def mix(self, x):
        return shifted(x)


class ShiftedFeatures(GPT2):
    def features(self, *inputs):
        return shifted(super().features(*inputs))


class ShiftedLogits(GPT2):
    def forward(self, ids, **options):
        return shifted(super().forward(ids, **options))


class ShortConvolution(nn.Module):
    cache_safe = True

    def __init__(self):
        self.history = nn.History(3)

    def forward(self, x):
        padded = self.history(x)
        return sum(weight * padded[:, at : at + x.shape[1]] for at, weight in enumerate((0.5, -1.0, 0.7, 1.0)))


class Recurrence(nn.Module):
    cache_safe = True

    def __init__(self):
        self.history = nn.History()

    def forward(self, x):
        states = [self.history.before(x)[:, 0]]
        for t in range(x.shape[1]):
            states.append((0.9 * states[-1] + x[:, t]).tanh())
        self.history.keep(h := stack(states[1:], 1))
        return h


def with_layer(*layers):
    model = tiny()
    model.blocks[0].feed_forward = nn.Sequential(model.blocks[0].feed_forward, *layers)
    return model


def changed(change):
    change(model := tiny())
    return model


def assert_right(model, results):
    """Each token has the log-probability that a plain pass over its window gives it."""
    for result in results:
        for end, log_prob in enumerate(result.log_probs, len(result.prompt)):
            expected = F.log_softmax(model(result.ids[max(0, end - 8) : end]))[0, -1, result.ids[end]]
            assert log_prob == pytest.approx(expected.item(), abs=3e-5)


UNSAFE = {
    "Shift.forward": lambda: with_layer(Shift()),
    "Unvouched.mix": lambda: with_layer(Unvouched()),
    "ShiftedFeatures.features": lambda: ShiftedFeatures(tiny().config),
    "ShiftedLogits.forward": lambda: ShiftedLogits(tiny().config),
    "LayerNorm.forward": lambda: changed(lambda model: setattr(model.norm, "forward", shifted)),
    "FeedForward.activation": lambda: changed(lambda m: setattr(m.blocks[0].feed_forward, "activation", shifted)),
    "Shift.forward might": lambda: changed(lambda model: setattr(model, "head", nn.Sequential(Shift(), model.head))),
    "ModuleList._items": lambda: changed(lambda model: model.blocks.__setitem__(1, lambda x, **_: shifted(x))),
    "GPT2.norm": lambda: changed(lambda model: setattr(model, "norm", functools.partial(F.linear_scan, 0.5))),
    "Softmax might": lambda: with_layer(nn.Softmax(1)),
    "a hook": lambda: changed(lambda model: model.norm.register_forward_hook(lambda _, __, y: shifted(y))),
    "a hook replaces": lambda: changed(lambda model: model.head.register_forward_hook(lambda _, __, y: shifted(y))),
    "not given the cache": lambda: with_layer(Vouched(), nn.TransformerBlock(16, 2)),
    "a History kept nothing": lambda: changed(lambda m: setattr(m, "head", nn.Sequential(Recurrence(), m.head))),
}


@pytest.mark.parametrize("cause", UNSAFE)
def test_code_that_might_look_back_gives_the_right_text_and_says_why_it_is_slow(cause):
    model, options = UNSAFE[cause](), {"seed": 0, "slide": 1, "details": True}
    with pytest.warns(CacheWarning, match=cause):
        results = model.generate(PROMPTS, 9, truncate=True, **options)
    assert_right(model, results)
    assert [row.ids for row in model.generate(PROMPTS, 9, truncate=True, use_cache=False, **options)] == [
        row.ids for row in results
    ]


def test_a_hook_that_is_added_in_mid_stream_is_checked_too():
    model, ids = tiny(), [1, 2]
    stream = model.stream(ids[:], 6, temperature=0)
    ids.append(next(stream))
    model.norm.register_forward_hook(lambda _, __, y: y - 3 * shifted(y))
    with pytest.warns(CacheWarning, match="a hook"):
        assert ids + list(stream) == model.generate(ids, 5, temperature=0, use_cache=False)


def test_what_cannot_look_back_or_is_vouched_for_keeps_the_cache():
    class Same(GPT2):
        def loss(self, ids, targets):
            return super().loss(ids, targets) * 2

    class Inherits(Vouched):
        pass

    def steer(_, __, y):
        return y + 1

    model, times, steer.cache_safe = Same(tiny().config), [], True
    model.blocks[0].feed_forward = nn.Sequential(Inherits(), nn.SwiGLU(16, 8), Shift())
    model.blocks[0].feed_forward[2].cache_safe = True
    model.norm.register_forward_hook(steer)
    model.norm.register_forward_hook(lambda _, __, y: times.append(y.shape[1]))
    model.generate([1, 2, 3], 3)
    assert times == [3, 1, 1]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", [ShortConvolution, Recurrence])
def test_a_history_keeps_a_layers_state_in_the_cache(kind, device, request, monkeypatch):
    if device == "cuda":
        request.getfixturevalue("cupy")
    replays, replay, layer = [], Recording.replay, kind()
    monkeypatch.setattr(Recording, "replay", lambda *call: replays.append(1) or replay(*call))
    model = with_layer(layer, layer).to(device)  # one layer that runs twice has two states
    results = model.generate(PROMPTS, 10, truncate=True, seed=0, slide=1, details=True, stop_tokens=range(5))
    assert len({len(row.new_ids) for row in results}) > 1
    assert replays
    assert_right(model.to("cpu"), results)


@pytest.mark.parametrize("kind", [ShortConvolution, Recurrence])
def test_chunks_with_padding_at_their_ends_equal_one_pass(kind):
    model, ids = with_layer(kind()), some_ids(2, 7)
    cache = model.new_cache(2)
    with no_grad():
        model(ids[:, :4], mask=[[1, 1, 1, 1], [1, 1, 0, 0]], cache=cache)
        logits = model(np.stack([ids[0, 4:], ids[1, 2:5]]), cache=cache).numpy()
    whole = model(ids).numpy()
    assert_close(logits, np.stack([whole[0, 4:], whole[1, 2:5]]), 1e-5)


def test_a_model_without_attention():
    class Recurrent(GPT2):
        cache_safe = True

        def features(self, ids, positions, mask, cache):
            return self.blocks(self.token_embedding(ids) * 30)

        def cache_shape(self):
            return 0, 0, 0

    model = Recurrent(tiny().config)
    model.blocks = nn.Sequential(ShortConvolution(), Recurrence())
    assert_right(model, model.generate(PROMPTS, 9, truncate=True, seed=0, slide=1, details=True))


def test_what_a_history_would_get_wrong_is_refused():
    class Forgets(ShortConvolution):
        cache_safe = True

        def forward(self, x):
            return x + self.history.before(x)[:, -1:]

    model = with_layer(ShortConvolution())
    with pytest.raises(ValueError, match="padding at the end"):
        model([0, 1, 2], mask=[False, True, True])
    with pytest.raises(ValueError, match="one document into the next"):
        model([0, 1, 2], documents=[0, 0, 1])
    with pytest.raises(RuntimeError, match=r"no keep\(\)"):
        with_layer(Forgets()).generate([1], 2)
    tiny()([1, 2], cache=(cache := model.new_cache()))
    with pytest.raises(ValueError, match="did not see the tokens"):
        model([3], cache=cache)
    with pytest.raises(ValueError, match="1 or more"):
        nn.History(0)


def test_a_bias_of_ones_own_is_replayed(monkeypatch):
    replays, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda *call: replays.append(1) or replay(*call))
    model = runpy.run_path(str(EXAMPLES / "alibi.py"))["ALiBiGPT"](tiny().config)
    model.load_state_dict(tiny("no-positions").state_dict())
    assert_right(model, model.generate(PROMPTS[:2], 8, seed=0, slide=1, details=True))
    assert replays
