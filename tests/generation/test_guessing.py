"""Guessed tokens change nothing but the number of passes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.models.families import KINDS, tiny
from tinygrad_gpt import nn, profile
from tinygrad_gpt.kernels import decoding
from tinygrad_gpt.kernels.guessing import Guesser

PROMPT = [1, 2, 3, 4, 5, 6, 7] * 3
PRECISIONS = {
    "float32": lambda model: model,
    "bfloat16": lambda model: model.to("bfloat16"),
    "bfloat16 weights": lambda model: model.quantize("bfloat16"),
    "int8": lambda model: model.quantize("int8"),
    "adapter": lambda model: nn.add_lora(model, 2),
}


@pytest.fixture
def checked(monkeypatch):
    """It guesses wherever it can, however badly. Has the length of each pass that checked guesses."""
    lengths, call = [], decoding.Step.__call__
    monkeypatch.setattr(decoding, "FIRST_COST", 0.0)
    monkeypatch.setattr(decoding, "MARGIN", -99.0)
    monkeypatch.setattr(decoding.Step, "__call__", lambda *all: lengths.append(len(all[1][0])) or call(*all))
    return lengths


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_logit_keeps_its_bits(kind, precision, checked):
    model = PRECISIONS[precision](tiny(kind, max_seq_len=48))
    for options in ({"temperature": 0}, {"top_k": 2, "seed": 0}):  # the last tokens are past the context
        guessed, plain = (model.generate(PROMPT, 40, details=True, speculate=x, **options) for x in (True, False))
        assert guessed == plain
    assert max(checked) == (4 if precision == "int8" else 8)


def test_rules_stops_and_budgets(checked):
    model = tiny(max_seq_len=40)

    @given(
        count=st.integers(8, 50),
        start=st.integers(0, 20),
        seed=st.integers(0, 99),
        temperature=st.sampled_from([0, 0.1, 1]),
        repetition_penalty=st.sampled_from([1, 0.5, 1.2]),
        slide=st.sampled_from([1, 10]),
        stop_tokens=st.sampled_from([(), (3,), range(20, 30)]),
    )
    def compare(count, start, **options):
        results = [model.generate(PROMPT[start:], count, details=True, speculate=x, **options) for x in (True, False)]
        assert results[0] == results[1]

    compare()
    assert max(checked) == 8


def passes(model, prompt, **options):
    with profile() as ran:
        model.generate(prompt, 60, **{"temperature": 0} | options)
    return sum(row.calls for row in ran.rows if row.name == "attend") // len(model.blocks)


def test_a_text_that_repeats_itself_takes_few_passes_by_default():
    model = tiny(max_seq_len=128, positions="none")
    assert passes(model, PROMPT) < 30 and passes(model, PROMPT, speculate=False) == 60


def test_nothing_is_guessed_in_a_text_that_does_not():
    (model := tiny(max_seq_len=128)).generate([1], 100, temperature=100, seed=0)
    assert decoding.kept_steps[model].checking is None


def test_no_code_of_a_users_sees_a_guess(checked):
    model, seen = tiny(max_seq_len=128), []
    model.generate(PROMPT, 30, temperature=0, logits_rule=lambda _, ids: seen.append(len(ids)))
    assert seen == list(range(21, 51))
    model.norm.register_forward_hook(lambda _, __, y: seen.append(y.shape[1]))
    model.generate(PROMPT, 30, temperature=0)
    assert seen[30:] == [21] + [1] * 29 and max(checked) == 1


def test_float64_has_no_kernels_and_so_no_guesses():
    assert passes(tiny(max_seq_len=128, positions="none").to("float64"), PROMPT) == 60


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.norm.weight.assign(-model.norm.weight),
        lambda model: model.norm.weight.data.fill(-1),
        lambda model: setattr(model.norm, "eps", 1e9),
    ],
)
def test_a_change_in_the_middle_of_a_stream_voids_what_was_checked(change, checked):
    def streamed(speculate):
        model, tokens = tiny(max_seq_len=128, positions="none"), []
        for token in model.stream(PROMPT, 30, temperature=0, speculate=speculate):
            tokens.append(token)
            if len(tokens) == 21:
                change(model)
        return tokens

    assert streamed(True) == streamed(False)


def test_the_guess_follows_the_latest_of_the_longest_matches():
    (guesser := Guesser()).read([1, 2, 3, 4, 9, 2, 3, 5, 7, 3, 6, 2, 3])
    assert guesser.guess(9)[0] == [5, 7, 3, 6, 2, 3, 5, 7, 3]


def test_a_kept_step_goes_to_one_call_only(monkeypatch):
    """The second call stands for another thread's, which comes just after the first has found the step."""
    model, step_for, others = tiny(max_seq_len=48), decoding._step_for, []
    expected = [model.generate(prompt, 12, seed=0) for prompt in ([1, 2], [3, 4])]

    def interrupted(*arguments):
        step = step_for(*arguments)
        monkeypatch.undo()
        others.append(model.stream([3, 4], 12, seed=0))
        others.append(next(others[0]))
        return step

    monkeypatch.setattr(decoding, "_step_for", interrupted)
    assert [model.generate([1, 2], 12, seed=0), [3, 4, others[1], *others[0]]] == expected
