"""How likely a model finds the ends of many short texts, computed in batches."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt import nn
from tinygrad_gpt.models import LanguageModel
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.nn.attention import SelfAttention
from tinygrad_gpt.tensor import Tensor, no_grad
from tinygrad_gpt.training.packing import PACKED_TOKENS, follows_masks

TOKENS_A_BATCH = 2048
LOGIT_ROWS = 128  # at a time, since each is as wide as the vocabulary


class Request(NamedTuple):
    ids: list[int]
    scored: int  # how many at the end


class Row(NamedTuple):
    """A context, and after it the endings of several requests. Each ending sees the context and itself."""

    tokens: list[tuple[int, int, int]]  # an id, its position, and the number of its ending or 0
    picks: list[tuple[int, int, int]]  # a request, a place in the row, and the token to score there


def log_likelihoods(
    model: nn.Module, requests: Sequence[Request], on_tokens: Callable[[int], None] = lambda _: None
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """For each request, the sum of its scored tokens' log-probabilities, and whether each was the likeliest."""
    totals, misses = np.zeros(len(requests)), np.zeros(len(requests))
    with no_grad(), nn.evaluating(), np.errstate(all="ignore"):
        for rows in _batches(_rows(requests, _longest_shared_row(model))):
            outputs, head = _before_head(model, rows)
            picks = np.array([(number, *pick) for number, row in enumerate(rows) for pick in row.picks])
            for start in range(0, len(picks), LOGIT_ROWS):
                row_of, owners, time_of, targets = picks[start : start + LOGIT_ROWS].T
                logits = head(outputs[row_of, time_of]).astype("float32")
                np.add.at(totals, owners, F.log_softmax(logits, -1)[np.arange(len(targets)), targets].numpy())
                np.add.at(misses, owners, logits.argmax(-1).numpy() != targets)
            on_tokens(len(picks))
    return totals, misses == 0


def _longest_shared_row(model: nn.Module) -> float:
    """A window and a bias go by the distance in the row, which is too large for all endings but the first."""
    layers = [layer for layer in model.modules() if isinstance(layer, SelfAttention)]
    if not follows_masks(model) or any(layer.distance_bias is not None for layer in layers):
        return 0
    return min((layer.window or np.inf for layer in layers), default=0)


def _rows(requests: Sequence[Request], longest: float) -> list[Row]:
    rows, latest = list[Row](), dict[tuple[int, ...], Row]()
    for index, (ids, scored) in enumerate(requests):
        context, ending = tuple(ids[:-scored]), ids[-scored:-1]  # the last token is only a target
        row = latest.get(context)
        if row is None or (ending and len(row.tokens) + len(ending) > min(longest, len(context) + PACKED_TOKENS)):
            rows.append(row := Row([(token, at, 0) for at, token in enumerate(context)], []))
            latest[context] = row
        places = itertools.chain([len(context) - 1], itertools.count(len(row.tokens)))
        row.picks.extend((index, at, token) for at, token in zip(places, ids[-scored:], strict=False))
        row.tokens.extend((token, at, index + 1) for at, token in enumerate(ending, len(context)))
    return rows


def _batches(rows: list[Row]) -> Iterator[list[Row]]:
    """Rows of like length need little padding. The longest come first, so that a lack of memory shows at once."""
    rows, start = sorted(rows, key=lambda row: -len(row.tokens)), 0
    while start < len(rows):
        yield rows[start : (start := start + max(1, TOKENS_A_BATCH // len(rows[start].tokens)))]


def _before_head(model: Any, rows: list[Row]) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The head is a third of GPT-2's work, and few positions need it. A model's own `forward` is called whole."""
    padded = [row.tokens + [(0, 0, -1)] * (len(rows[0].tokens) - len(row.tokens)) for row in rows]
    ids, positions, endings = np.moveaxis(np.array(padded), -1, 0)  # a causal model never sees the padding
    if any(row.tokens[-1][1] < len(row.tokens) - 1 for row in rows):  # some row has several endings
        mask = (endings[:, None] == 0) | (endings[:, None] == endings[..., None])
        given = (Tensor(each, device=model.device) for each in (ids, positions, mask[:, None]))
        return model.features(*given, None), model.head
    if isinstance(model, LanguageModel) and model.is_stock(type(model)) and model.head.is_stock(type(model.head)):
        return model.hidden_states(ids), model.head
    return model(ids), lambda logits: logits
