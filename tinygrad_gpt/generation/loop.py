"""The decode loop: read the prompt once, then add a token at a time."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt.backend import widened
from tinygrad_gpt.generation.cache_safety import Watch, warn_uncached
from tinygrad_gpt.generation.sampling import Logits, Sampler, log_probability, no_token
from tinygrad_gpt.nn import KVCache, evaluating
from tinygrad_gpt.tensor import Tensor, no_grad
from tinygrad_gpt.tensor.operation import shortcut
from tinygrad_gpt.text import TextStream


@dataclass
class Generation:
    """What came of one prompt."""

    prompt: list[int]
    new_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)  # of each new id, by the model before any sampling rule
    stop_reason: Literal["length", "stop_token", "stop_string"] = "length"

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.new_ids


@dataclass
class Row:
    """One prompt while it is being continued."""

    result: Generation
    tokens: list[int]  # the prompt, or a start token in place of an empty one, and all that followed
    generator: np.random.Generator
    text: TextStream | None  # watches for stop strings
    start: int = 0  # the model sees tokens[start:]
    done: bool = False


@dataclass
class Decoder:
    """Continues a batch of rows. Each has its own window, so each comes out as it would alone."""

    model: Any
    last_only: bool  # may its head be shown the last token alone?
    watch: Watch
    cache: KVCache | None
    sampler: Sampler
    context: int
    slide: int
    stop_tokens: Collection[int]
    with_log_probs: bool

    def run(self, rows: Sequence[Row], max_new_tokens: int) -> Iterator[None]:
        """Add a token to every unfinished row, then yield."""
        for row in rows:
            row.start = max(0, len(row.tokens) - self.context)
        for left in range(max_new_tokens, 0, -1):
            self.add_tokens(rows, left)
            yield
            if all(row.done for row in rows):
                return

    def add_tokens(self, rows: Sequence[Row], left: int) -> None:
        with no_grad(), evaluating():  # not around the rules, nor the yield, where the caller's own code runs
            logits = self.next_logits(rows)
            if self.cache is not None and (reason := self.watch.why_unsafe(self.cache)):
                warn_uncached(reason)
                self.cache, self.last_only = None, False
                logits = self.next_logits(rows)
        for index, row_logits in logits.items():
            token = self.sampler.choose(row_logits, rows[index].tokens, rows[index].generator)
            self.extend(rows[index], token, log_probability(row_logits, token) if self.with_log_probs else 0.0)

    def next_logits(self, rows: Sequence[Row]) -> dict[int, Logits]:
        active = [index for index, row in enumerate(rows) if not row.done]
        for index in active:
            row = rows[index]
            if len(row.tokens) - row.start > self.context:
                # Learned positions make a shifted cache wrong, so the shorter window is read again.
                row.start += self.slide
                if self.cache is not None:
                    self.cache.row(index).reset()
        if self.cache is None:
            return {index: last(self.logits([rows[index].tokens[rows[index].start :]]))[0] for index in active}
        continuing = (self.cache.lengths > 0) & [not row.done for row in rows]
        logits = self.prefill(self.cache, rows, [index for index in active if not continuing[index]])
        if continuing.any():
            batch = last(self.step([row.tokens[-1:] for row in rows], continuing))
            logits.update((index, batch[index]) for index in active if continuing[index])
        return logits

    def prefill(self, cache: KVCache, rows: Sequence[Row], indices: list[int]) -> dict[int, Logits]:
        """Row by row, so that no work goes to padding. Rows with the same window share one pass."""
        logits: dict[int, Logits] = {}
        first_with: dict[tuple[int, ...], int] = {}
        for index in indices:
            window = rows[index].tokens[rows[index].start :]
            first = first_with.setdefault(tuple(window), index)
            if first == index:
                logits[index] = last(self.logits([window], cache=cache.row(index)))[0]
            else:
                cache.copy_row(first, index)
                logits[index] = logits[first]
        return logits

    def step(self, ids: list[list[int]], continuing: NDArray[np.bool_]) -> Tensor:
        """The model reads one token of each row. It finds the keys and values of the earlier ones in the cache."""
        return self.logits(ids, cache=self.cache, mask=None if continuing.all() else continuing[:, None])

    def logits(self, ids: Any, **options: object) -> Tensor:
        options |= {"last_only": True} if self.last_only else {}
        logits: Tensor = self.model(ids if isinstance(ids, Tensor) else np.array(ids), **options)
        return logits

    def extend(self, row: Row, token: int, log_prob: float) -> None:
        if math.isnan(log_prob):
            raise no_token("not finite")
        row.tokens.append(token)
        row.result.new_ids.append(token)
        if self.with_log_probs:
            row.result.log_probs.append(log_prob)
        if token in self.stop_tokens:
            row.done, row.result.stop_reason = True, "stop_token"
        elif row.text is not None:
            row.text.push(token)
            if row.text.stopped:
                row.done, row.result.stop_reason = True, "stop_string"


def last(logits: Tensor) -> Logits:
    """(batch, time, vocab) -> those of each row's last token, on the host."""
    result: Logits = widened((logits if logits.shape[1] == 1 else logits[:, -1:]).numpy()[:, 0])
    return result


@shortcut
def decode(decoder: Decoder, rows: Sequence[Row], max_new_tokens: int, **allowed: bool) -> Iterator[None]:
    """The fast half runs the same loop with a faster `step`, which may `speculate`, or swap a cache that it owns."""
    return decoder.run(rows, max_new_tokens)
