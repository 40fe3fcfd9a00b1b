"""A language model's head and its loss, without the positions that have no target, while both are ours."""

from typing import Any

from tinygrad_gpt import nn
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.nn.functional.losses import IGNORE_INDEX
from tinygrad_gpt.tensor import Tensor

SHAPES, LEAST_ROWS = 16, 32  # positions are left out in lots, so that a captured step has few shapes to record


def next_token_loss(model: Any, ids: Tensor, targets: Tensor, given: dict[str, Any]) -> Any:
    head: Any = getattr(model, "head", None)
    is_called_plainly = type(model).__call__ is type(head).__call__ is nn.Module.__call__
    if not (is_called_plainly and model.is_stock(type(model)) and any(map(head.is_stock, (nn.Linear, nn.LoRALinear)))):
        return NotImplemented
    x, _ = model._features_of(ids, None, given.get("mask"), given.get("documents"))
    if ids.device == "cpu":  # a GPU would have to wait for the count
        ignored, step = targets.numpy().ravel() == IGNORE_INDEX, max(LEAST_ROWS, ids.size // SHAPES)
        if spare := int(ignored.sum()) // step * step % ids.size:
            kept = ignored.argsort(kind="stable")[:-spare]
            x, targets = x.reshape(ids.size, -1)[kept], targets.reshape(-1)[kept]
    if isinstance(head, nn.LoRALinear):
        return F.cross_entropy(head(x), targets, axis=-1)
    return F.linear_cross_entropy(x, head.weight, head.bias, targets)  # as one op, it holds the logits only once
