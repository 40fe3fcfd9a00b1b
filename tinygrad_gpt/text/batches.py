"""From tokens to rows of ids and targets. Which rows a step gets depends on the seed and the step alone."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt.nn.functional.losses import IGNORE_INDEX
from tinygrad_gpt.text.token_files import Corpus, Tokens


class Span(NamedTuple):
    """A row: the tokens from `start` up to `stop`, of which those from `first_target` on are to be predicted."""

    start: int
    first_target: int
    stop: int
    gaps: tuple[tuple[int, int], ...] = ()  # the ranges among those that are not, such as the user's later turns

    @property
    def length(self) -> int:
        """Of the ids that the model reads: all but the last."""
        return self.stop - self.start - 1

    @property
    def targets(self) -> int:
        return self.stop - self.first_target - sum(stop - start for start, stop in self.gaps)


class Dataset:
    """Running text, which is cut into windows of `context` tokens; or `examples`, which take a row each if they fit.

    With `cut`, as in runs of format 1, an example that does not fit gets only one row, and loses its end.
    """

    def __init__(
        self,
        tokens: Tokens,
        context: int,
        examples: NDArray[np.int64] | None = None,
        gaps: NDArray[np.int64] | None = None,
        cut: bool = False,
    ) -> None:
        self.tokens, self.context, self.has_conversations = tokens, context, gaps is not None
        self.gap_bounds = np.zeros(0, np.int64) if gaps is None else gaps.reshape(-1)  # start, stop, start, ...
        if examples is not None and (examples[:, 2] - examples[:, 0] > context + 1).any():
            examples = np.array([row for example in examples.tolist() for row in self._windows(example, cut)])
        self.examples = examples  # by now, each fits

    def _windows(self, example: list[int], cut: bool) -> Iterator[tuple[int, int, int]]:
        """Rows that have each target once. A prompt that fits is read whole; other rows look back half a context."""
        start, target, stop = example
        whole_prompt = target - start <= self.context and not cut
        while True:
            first = max(start, min(stop - self.context - 1, target - max(1, self.context // 2)))
            first, whole_prompt = start if whole_prompt else first, False
            yield first, target, (target := min(stop, first + self.context + 1))
            if (index := self.gap_bounds.searchsorted(target, "right")) % 2:  # the row ends within a gap
                target = int(self.gap_bounds[index])
            if cut or target >= stop:
                return

    def training_spans(self, seed: int, first_row: int, count: int) -> list[Span]:
        """Rows of an endless series. An epoch visits every row once, in an order and at a shift of its own."""
        whole, spare = divmod(len(self.tokens) - 1, self.context)
        if whole > 64:  # give up one window, so that the shift can be anything
            whole, spare = whole - 1, self.context - 1
        rows = whole if self.examples is None else len(self.examples)
        spans = []
        for row in range(first_row, first_row + count):
            order, shift = _epoch(seed, row // rows, rows, spare)
            index = int(order[row % rows])
            start = shift + index * self.context
            window = Span(start, start + 1, start + self.context + 1)
            spans.append(window if self.examples is None else self._example(*self.examples[index].tolist()))
        return spans

    def evaluation_spans(self, stride: int | None = None) -> list[Span]:
        """Every target once. Windows start `stride` apart, and each scores only what the one before did not."""
        if self.examples is not None:
            return [self._example(*example) for example in self.examples.tolist()]
        spans, scored = [], 1
        for start in range(0, len(self.tokens), stride or self.context):
            if scored < len(self.tokens):
                spans.append(Span(start, scored, scored := min(start + self.context + 1, len(self.tokens))))
        return spans

    def _example(self, start: int, completion: int, stop: int) -> Span:
        first, last = self.gap_bounds.searchsorted([completion, stop], "right").tolist()
        bounds = [*self.gap_bounds[first:last].tolist(), stop]  # a gap that is cut ends with the row
        return Span(start, completion, stop, tuple(zip(bounds[::2], bounds[1::2], strict=False)))

    def batch(self, spans: Sequence[Span]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Ids and targets, (rows, time). Padding lies on the right, where a causal model never looks."""
        time = max(1, *(span.length for span in spans))
        ids, targets = np.zeros((len(spans), time), np.int64), np.full((len(spans), time), IGNORE_INDEX, np.int64)
        for row, (start, first_target, stop, gaps) in enumerate(spans):
            tokens = self.tokens.read(start, stop)
            ids[row, : len(tokens) - 1] = tokens[:-1]
            targets[row, first_target - start - 1 : len(tokens) - 1] = tokens[first_target - start :]
            for gap_start, gap_stop in gaps:
                targets[row, gap_start - start - 1 : gap_stop - start - 1] = IGNORE_INDEX
        return ids, targets


def count_targets(spans: Iterable[Span]) -> int:
    return sum(span.targets for span in spans)


@functools.lru_cache(maxsize=2)
def _epoch(seed: int, epoch: int, rows: int, spare: int) -> tuple[NDArray[np.int64], int]:
    generator = np.random.RandomState([seed, epoch])  # numpy promises never to change this one's numbers
    return generator.permutation(rows), int(generator.randint(spare + 1))


def split(corpus: Corpus, context: int, held_out: float, cut: bool = False) -> tuple[Dataset, Dataset]:
    """What to train on, and the share `held_out` from the end, unless the files set some aside themselves."""
    tokens, examples = corpus.tokens, corpus.examples
    if examples is not None:
        end = int(len(examples) * (1 - held_out))
        first, last = (Dataset(tokens, context, part, corpus.gaps, cut) for part in (examples[:end], examples[end:]))
        return first, last
    if corpus.held_out is not None:
        return Dataset(tokens, context), Dataset(corpus.held_out, context)
    end = int(len(tokens) * (1 - held_out))
    return Dataset(tokens.slice(0, end), context), Dataset(tokens.slice(end, len(tokens)), context)
