"""Examples with no padding: several follow each other in one row, and a mask keeps each from seeing the others."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt.generation.cache_safety import is_plain, why_not_cached
from tinygrad_gpt.models import LanguageModel
from tinygrad_gpt.nn.attention import SelfAttention
from tinygrad_gpt.nn.history import LooksBack
from tinygrad_gpt.nn.patches import patches
from tinygrad_gpt.text.batches import Dataset, Span, count_targets
from tinygrad_gpt.text.token_files import Corpus

PACKED_TOKENS = 512  # enough for the products to run at full speed. A longer row would only keep more activations


class Batch(NamedTuple):
    ids: NDArray[np.int64]
    targets: NDArray[np.int64]
    options: dict[str, Any]  # for the model's `loss`
    first_row: int
    targets_count: int


def has_stock_loss(model: Any) -> bool:
    return getattr(model.loss, "__func__", None) is LanguageModel.loss


def follows_masks(model: Any) -> bool:
    """Do its tokens meet only in attention that is given the mask? Nobody can tell what a user's code looks at."""
    modules = model.modules()
    if not isinstance(model, LanguageModel) or not is_plain(modules) or why_not_cached(modules) or patches():
        return False
    mixing = [x for x in modules if isinstance(x, SelfAttention | LooksBack)]
    return len(mixing) == model.cache_shape()[0]  # any other was added later, and is called with no mask


def can_pack(model: Any, data: Dataset | Corpus) -> bool:
    """Only on the CPU, since the fast attention of a GPU takes no mask."""
    return data.examples is not None and has_stock_loss(model) and model.device == "cpu" and follows_masks(model)


def passes_of(data: Dataset, spans: Sequence[Span], packs: bool) -> Iterator[Batch]:
    """What to call the loss on: these rows padded to one length, or else as few packed rows as hold them in order."""
    first = 0
    while first < len(spans):
        lengths = np.array([span.length for span in spans[first : first + PACKED_TOKENS]])
        count = max(1, int(lengths.cumsum().searchsorted(PACKED_TOKENS, "right"))) if packs else len(spans)
        (ids, targets), options = data.batch(part := spans[first : first + count]), {}
        if packs and count > 1:
            real = np.arange(ids.shape[1]) < lengths[:count, None]
            ids, targets, options = ids[real][None], targets[real][None], {"documents": real.nonzero()[0][None]}
        if targets_count := count_targets(part):
            yield Batch(ids, targets, options, first, targets_count)
        first += count
