import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.strategies import integers
from tinygrad_gpt.text.batches import Dataset, split
from tinygrad_gpt.text.token_files import Corpus, Tokens

quick = settings(max_examples=settings().max_examples * 3)  # these tests are cheap


def counting(length, context, examples=None, cut=False):
    return Dataset(Tokens([np.arange(length)]), context, examples, cut=cut)


@quick
@given(st.integers(2, 60), st.integers(1, 9), st.data())
def test_evaluation_scores_every_token_but_the_first_once(length, context, data):
    dataset = counting(length, context)
    ids, targets = dataset.batch(dataset.evaluation_spans(data.draw(st.integers(1, context))))
    assert targets[targets != -100].tolist() == list(range(1, length))
    assert (ids + 1 == targets)[targets != -100].all() and ids.shape[1] <= context


@quick
@given(integers(10, 700), st.integers(1, 9), st.integers(0, 5))
def test_training_rows_are_whole_and_do_not_depend_on_the_batch_size(length, context, seed):
    dataset = counting(length, context)
    spans = dataset.training_spans(seed, 0, 400)
    assert spans == [span for first in range(0, 400, 8) for span in dataset.training_spans(seed, first, 8)]
    ids, targets = dataset.batch(spans)
    assert ids.shape == (400, context) and (ids + 1 == targets).all()


def test_an_epoch_repeats_no_token_and_the_next_has_another_order():
    dataset = counting(41, 4)
    first, second = (dataset.batch(dataset.training_spans(0, row, 10))[0] for row in (0, 10))
    assert sorted(first.flat) == sorted(second.flat) == list(range(40))
    assert (first != second).any()


def test_the_held_out_end_is_never_trained_on():
    training, held_out = split(Corpus(Tokens([np.arange(1000)])), 8, 0.1)
    assert training.batch(training.training_spans(0, 0, 5000))[1].max() < 900
    assert held_out.tokens.read(0, 100).tolist() == list(range(900, 1000))


def test_only_completions_are_targets_and_a_run_of_format_1_keeps_both_sides_of_a_long_one():
    dataset = counting(60, 4, np.array([[0, 2, 4], [4, 20, 21], [21, 30, 60]]), cut=True)
    ids, targets = dataset.batch(dataset.evaluation_spans())
    assert ids.tolist() == [[0, 1, 2, 0], [16, 17, 18, 19], [28, 29, 30, 31]]
    assert targets.tolist() == [[-100, 2, 3, -100], [-100, -100, -100, 20], [-100, 30, 31, 32]]


@quick
@given(st.integers(1, 30), st.integers(1, 40), st.integers(1, 20))
def test_each_token_of_a_completion_is_a_target_once_and_a_prompt_that_fits_is_read_whole(prompt, completion, context):
    dataset = counting(prompt + completion, context, np.array([[0, prompt, prompt + completion]]))
    rows = dataset.evaluation_spans()
    ids, targets = dataset.batch(rows)
    assert targets[targets != -100].tolist() == list(range(prompt, prompt + completion))
    assert (ids + 1 == targets)[targets != -100].all() and ids.shape[1] <= context
    assert (ids[0, 0] == 0) == (prompt <= context) and sorted(dataset.training_spans(0, 0, len(rows))) == sorted(rows)
