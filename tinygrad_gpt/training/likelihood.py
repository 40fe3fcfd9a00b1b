"""How likely a model finds the ends of many short texts, computed in batches."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt import nn
from tinygrad_gpt.models import LanguageModel
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.tensor import Tensor, arange, no_grad

TOKENS_A_BATCH = 2048
LOGIT_ROWS = 128  # at a time, since each is as wide as the vocabulary


class Request(NamedTuple):
    ids: list[int]
    scored: int  # how many at the end


def log_likelihoods(
    model: nn.Module, requests: Sequence[Request], on_tokens: Callable[[int], None] | None = None
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """For each request, the sum of its scored tokens' log-probabilities, and whether each was the likeliest."""
    askers = defaultdict(list)  # choices of one token share their input
    for index, request in enumerate(requests):
        askers[tuple(request.ids[:-1])].append(index)
    totals, misses = np.zeros(len(requests)), np.zeros(len(requests))
    with no_grad(), nn.evaluating(), np.errstate(all="ignore"):
        for rows in _batches(list(askers)):
            ids, picks = np.zeros((len(rows), len(rows[0])), np.int64), []  # a causal model never sees the padding
            for row, inputs in enumerate(rows):
                ids[row, : len(inputs)] = inputs
                for index in askers[inputs]:
                    tokens, scored = requests[index]
                    picks += [(index, row, at, tokens[at + 1]) for at in range(len(inputs) - scored, len(inputs))]
            outputs, head = _before_head(model, ids)
            for start in range(0, len(picks), LOGIT_ROWS):
                owners, row_of, time_of, targets = np.array(picks[start : start + LOGIT_ROWS]).T
                logits = head(outputs[row_of, time_of]).astype("float32")
                np.add.at(totals, owners, F.log_softmax(logits, -1)[np.arange(len(targets)), targets].numpy())
                np.add.at(misses, owners, logits.argmax(-1).numpy() != targets)
            if on_tokens:
                on_tokens(sum((len(inputs) + 1) * len(askers[inputs]) for inputs in rows))
    return totals, misses == 0


def _batches(rows: list[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
    """Rows of like length need little padding. The longest come first, so that a lack of memory shows at once."""
    rows, start = sorted(rows, key=len, reverse=True), 0
    while start < len(rows):
        yield rows[start : (start := start + max(1, TOKENS_A_BATCH // len(rows[start])))]


def _before_head(model: nn.Module, ids: NDArray[np.int64]) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The head is a third of GPT-2's work, and few positions need it. A model's own `forward` is called whole."""
    if isinstance(model, LanguageModel) and model.is_stock(type(model)) and model.head.is_stock(type(model.head)):
        positions = arange(ids.shape[1], device=model.device)[None]
        return model.features(Tensor(ids, device=model.device), positions, None, None), model.head
    return model(ids), lambda logits: logits
