"""Measuring a model's loss on text."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_gpt import nn
from tinygrad_gpt.backend import random
from tinygrad_gpt.models import LanguageModel
from tinygrad_gpt.models.config import setting
from tinygrad_gpt.nn.functional.losses import IGNORE_INDEX
from tinygrad_gpt.tensor import Tensor, no_grad
from tinygrad_gpt.text import ByteTokenizer, Tokenizer
from tinygrad_gpt.text.batches import Dataset, Span, count_targets
from tinygrad_gpt.text.chat import ChatFormat
from tinygrad_gpt.text.sources import Source, as_sources
from tinygrad_gpt.training.console import Console
from tinygrad_gpt.training.data import describe_examples, opened_corpus
from tinygrad_gpt.training.packing import can_pack, has_stock_loss, passes_of
from tinygrad_gpt.training.parallel import World
from tinygrad_gpt.training.recipe.building import DEFAULT_CONTEXT, check_vocabulary, tokenizer_for
from tinygrad_gpt.training.recipe.settings import DataSettings

TOKENS_A_PASS = 1024
LONGEST_DEFAULT_WINDOW = 2048  # unless an example needs more
ROWS_AT_ONCE = 32


@dataclass(frozen=True)
class Evaluation:
    loss: float  # nats a token
    perplexity: float
    bits_per_byte: float  # comparable between tokenizers
    tokens: int  # that were scored: all but the first, or those of the completions or the assistant's turns
    window: int
    stride: int


def evaluate(
    model: nn.Module,
    text: Source | Sequence[Source],
    *,
    tokenizer: Tokenizer | None = None,
    window: int | None = None,
    stride: int | None = None,
    encoding: str | None = None,
    field: str = "text",
    special: bool = False,
    ignore_fields: Sequence[str] = (),
    quiet: bool = True,
) -> Evaluation:
    """Score every token of files or folders once, in windows that start `stride` tokens apart."""
    tokenizer, console = checked_tokenizer(model, tokenizer), Console(quiet)
    checked_window(model, window)  # a bad one need not wait for the tokenizing
    if not (sources := as_sources(text)):
        raise ValueError("there is no text to evaluate; give a file or a folder")
    data = DataSettings(
        sources, encoding=encoding, field=field, special=special, ignore_fields=as_sources(ignore_fields)
    )
    with opened_corpus(data, console, tokenizer) as corpus:
        window = checked_window(model, window, corpus.longest_example)
        if not 1 <= (stride := window if stride is None else stride) <= window:
            raise ValueError(f"the stride must be from 1 to the window of {window}; got {stride}")
        dataset = Dataset(corpus.held_out or corpus.tokens, window, corpus.examples, corpus.gaps)
        if corpus.examples is not None:
            console.note(describe_examples(corpus, window) + ".")
        spans = dataset.evaluation_spans(stride)
        if not (count := count_targets(spans)):
            raise ValueError(f"too little text: found {len(dataset.tokens)} token, and 2 are needed; give more")
        with console.bar("Evaluating", len(spans)) as advance:
            total = total_loss(model, dataset, spans, max(1, TOKENS_A_PASS // window), on_rows=advance)
        size = scored_bytes(dataset, spans, corpus.tokenizer or tokenizer, corpus.text_bytes)
    loss = total / count
    return Evaluation(loss, perplexity_of(loss), total / math.log(2) / size, count, window, stride)


def checked_window(model: nn.Module, window: int | None, longest_example: int = 0) -> int:
    limit = setting(model, "max_seq_len")
    window = min(limit or DEFAULT_CONTEXT, max(LONGEST_DEFAULT_WINDOW, longest_example)) if window is None else window
    if not 1 <= window <= (limit or window):
        raise ValueError(f"the window must be from 1 to the model's context of {limit}; got {window}")
    return window


def checked_tokenizer(model: nn.Module, given: Tokenizer | None) -> Tokenizer:
    if (tokenizer := tokenizer_for(model, given)) is None:
        raise ValueError("the model has no tokenizer; give one")
    check_vocabulary(model, tokenizer, pretrained=False)
    return tokenizer


def perplexity_of(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf


def total_loss(
    model: Any,
    dataset: Dataset,
    spans: Sequence[Span],
    rows_a_pass: int,
    world: World | None = None,
    on_rows: Callable[[int], None] | None = None,
    own_loss: bool = False,
) -> float:
    """The sum over the targets. A loss that draws random numbers draws the same ones each time."""
    world = world or World()
    mine, packs, total = world.share(range(len(spans))), can_pack(model, dataset), 0.0
    loss = model.loss if own_loss else functools.partial(language_loss, model)
    with no_grad(), nn.evaluating(), random.seeded(world.rank), np.errstate(all="ignore"):
        # The last window of a text is shorter, and goes alone: a user's own loss may not know of padding.
        lengths = (lambda span: span.length) if dataset.examples is None else (lambda span: 0)
        for _, alike in itertools.groupby(spans[mine.start : mine.stop], lengths):
            while part := list(itertools.islice(alike, ROWS_AT_ONCE if packs else rows_a_pass)):
                for batch in passes_of(dataset, part, packs):
                    total += float(loss(batch.ids, batch.targets, **batch.options)) * batch.targets_count
                if on_rows:
                    on_rows(len(part))
    return float(world.sum([total])[0])


def language_loss(model: Any, ids: Any, targets: Any, **options: Any) -> Tensor:
    """The next token's cross-entropy, whatever a subclass's `loss` makes of it for training."""
    if isinstance(model, LanguageModel) and not has_stock_loss(model):
        with contextlib.suppress(NotImplementedError, TypeError, AttributeError):  # its forward gives no logits
            return LanguageModel.loss(model, ids, targets)
    loss: Tensor = model.loss(ids, targets, **options)
    return loss


def scored_bytes(dataset: Dataset, spans: Sequence[Span], tokenizer: Tokenizer, text_bytes: int | None = None) -> int:
    """Of the text that the targets spell, and at least 1. `text_bytes` are those of the whole, if they are known."""
    if isinstance(tokenizer, ByteTokenizer):
        return max(1, count_targets(spans))
    markers = {IGNORE_INDEX, tokenizer.eos_token_id, *tokenizer.start_ids}  # they stand for no text
    if text_bytes is not None and dataset.examples is None:  # all but the first token's
        return max(1, text_bytes - len(tokenizer.decode({*dataset.tokens.read(0, 1).tolist()} - markers).encode()))
    if dataset.has_conversations and tokenizer.chat_template:
        markers.add(ChatFormat(tokenizer).stop_token)
    padded = (dataset.batch(spans[first : first + ROWS_AT_ONCE]) for first in range(0, len(spans), ROWS_AT_ONCE))
    texts = (tokenizer.decode(t for t in targets.ravel().tolist() if t not in markers) for _, targets in padded)
    return max(1, sum(len(text.encode()) for text in texts))
