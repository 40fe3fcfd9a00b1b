import numpy as np
import pytest

from tests.models.families import byte_model, some_ids, tiny
from tinygrad_gpt import Tensor, manual_seed
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.text import ByteTokenizer


def reciting(text):
    """A model, and a rule that makes it say this."""
    model, tokens = tiny(vocab_size=256), iter(text.encode())
    model.tokenizer = ByteTokenizer()
    return model, lambda logits, _: np.where(np.arange(256) == next(tokens), 0, -np.inf)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("length", [5, 8, 12])
@pytest.mark.parametrize("slide", [None, 1, 8])
def test_past_the_context_limit_cached_equals_uncached(kind, length, slide):
    model, prompt = tiny(kind), some_ids(length).tolist()
    cached, uncached = (
        model.generate(prompt, 20, seed=0, slide=slide, use_cache=use, details=True, truncate=True)
        for use in (True, False)
    )
    assert (cached.ids[:length], len(cached.new_ids), cached.ids) == (prompt, 20, uncached.ids)
    assert cached.log_probs == pytest.approx(uncached.log_probs, abs=1e-5)


@pytest.mark.parametrize(("slide", "windows"), [(1, [7, 8, 8, 8, 8]), (None, [7, 8, 7, 8, 7]), (3, [7, 8, 6, 7, 8])])
def test_the_window_rule(slide, windows):
    model = tiny()
    result = model.generate(some_ids(7), 5, seed=0, slide=slide, details=True)
    ends = range(7, 12)
    expected = [
        F.log_softmax(model(result.ids[end - size : end]))[0, -1, result.ids[end]].item()
        for end, size in zip(ends, windows, strict=True)
    ]
    assert result.log_probs == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_each_row_of_a_greedy_batch_equals_its_solo_run(kind, use_cache):
    model, prompts = tiny(kind), [some_ids(12)[-length:].tolist() for length in (1, 5, 12, 5, 3)]
    options = {
        "temperature": 0,
        "repetition_penalty": 3.0,
        "use_cache": use_cache,
        "stop_tokens": [0],
        "truncate": True,
    }
    options["logits_rule"] = lambda logits, ids: logits + 100 * (np.arange(50) == 0) * (len(ids) == 14)
    batch = model.generate(prompts, 15, **options)
    assert batch == [model.generate(prompt, 15, **options) for prompt in prompts]
    assert len({len(row) - len(prompt) for row, prompt in zip(batch, prompts, strict=True)}) > 1


def test_equal_prompts_share_the_prefill_and_differ_after_it():
    model, shapes = tiny(), []
    model.token_embedding.register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    samples = model.generate([[1, 2, 3, 4]] * 3, 3, seed=0)
    assert shapes == [(1, 4), (3, 1), (3, 1)]
    assert len(set(map(tuple, samples))) == 3


def test_seeds():
    model = tiny(dropout=0.5).train()
    assert model.generate([1], 20, seed=1) == model.generate([1], 20, seed=1) != model.generate([1], 20, seed=2)
    manual_seed(5)
    first, second = model.generate([1], 20), model.generate([1], 20)
    manual_seed(5)
    assert model.generate([1], 20) == first != second
    assert model.training


def test_stream_yields_what_generate_gives_and_leaves_gradients_on():
    model, streamed = tiny(), []
    for token in model.stream([1, 2], 10, seed=0):
        streamed.append(token)
        assert model([token]).requires_grad
    assert [1, 2, *streamed] == model.generate(Tensor([1, 2]), max_new_tokens=10, seed=0)


def test_it_stops_at_the_end_of_text_token_unless_told_not_to():
    model = tiny()
    free = model.generate([1], 10, seed=0)
    model.eos_token_id = free[3]
    result = model.generate([1], 10, seed=0, details=True)
    assert (result.ids, result.stop_reason) == (free[: free.index(free[3], 1) + 1], "stop_token")
    assert model.generate([1], 10, seed=0, stop_tokens=()) == free


def test_a_stop_string_spans_tokens():
    model, rule = reciting("one é. two")
    result = model.generate(list(b"x"), 10, logits_rule=rule, stop=["é.", "never"], details=True)
    assert (bytes(result.new_ids).decode(), result.stop_reason) == ("one é.", "stop_string")


def test_an_empty_prompt_starts_from_the_end_of_text_token_or_a_newline():
    model = tiny(vocab_size=256)
    assert model.generate([], 5, seed=0) == model.generate([10], 5, seed=0)[1:]
    model.eos_token_id = 7
    assert model.generate([], 5, seed=0) == model.generate([7], 5, seed=0)[1:]
    assert model.generate([1], 0) == [1]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_k": 0},
        {"top_k": 2.5},
        {"top_p": 0},
        {"top_p": 1.5},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"max_new_tokens": -1},
        {"slide": 9},
        {"seed": -1},
    ],
    ids=str,
)
def test_a_bad_value_is_named_before_any_work(options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        tiny().stream([1], **options)


def test_bad_prompts():
    with pytest.raises(ValueError, match="token id 50 is out of range"):
        tiny().generate([50] + [1] * 20)
    with pytest.raises(TypeError, match=r"tokenizer\.encode"):
        tiny().generate("Hello")
    with pytest.raises(ValueError, match="one prompt"):
        tiny().stream([[1], [2]])


def test_options_in_their_natural_forms():
    model = tiny()
    expected = model.generate([1, 2], 1, temperature=0)
    assert model.generate([Tensor(1), Tensor(2)], 5, temperature=0, stop_tokens=expected[-1], stop=None) == expected
    with pytest.raises(TypeError, match=r"no option do_sample; it has .*temperature"):
        model.generate([1], do_sample=True)


@pytest.mark.parametrize("rule", [None, lambda logits, _: np.arange(len(logits)) * 9.0])
def test_no_id_comes_that_the_tokenizer_lacks(rule):
    model = byte_model(vocab_size=2000)
    assert max(model.generate([1], 30, seed=0, logits_rule=rule)) < 256
