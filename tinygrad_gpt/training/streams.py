"""The batches of `train`, for a loop of one's own."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt.text import Tokenizer
from tinygrad_gpt.text.sources import Source, as_sources
from tinygrad_gpt.training import data, held_out
from tinygrad_gpt.training.console import Console
from tinygrad_gpt.training.recipe import Recipe

Batch = tuple[NDArray[np.int64], NDArray[np.int64]]


def batches(
    text: Source | Sequence[Source],
    tokenizer: Tokenizer,
    batch_size: int,
    context: int,
    seed: int = 0,
    **options: object,
) -> Iterator[Batch]:
    """An endless stream of (ids, targets) for `model.loss`, from any files or folders that `train` takes.

    The options are the keys of a recipe's [data], such as `field`. Nothing is held out, unless `held_out` says so.
    """
    if not (sources := as_sources(text)):
        raise ValueError("there is no text to make batches of; give a file or a folder")
    changes = {f"data.{key}": value for key, value in {"held_out": 0, **options, "text": sources}.items()}
    stream = _stream(Recipe().replace(changes, batch_size=batch_size, context=context, seed=seed), tokenizer)
    return itertools.chain([next(stream)], stream)  # so that bad text is an error here


def _stream(recipe: Recipe, tokenizer: Tokenizer) -> Iterator[Batch]:
    with data.opened_corpus(recipe.data, Console(quiet=True), tokenizer) as corpus:
        rows, _ = held_out.datasets(corpus, None, recipe, cut=False)
        for first in itertools.count(0, recipe.train.batch_size):
            yield rows.batch(rows.training_spans(recipe.train.seed, first, recipe.train.batch_size))
