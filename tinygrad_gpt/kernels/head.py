"""A language model's head and its loss as one op, for as long as both are the library's own."""

from typing import Any

from tinygrad_gpt import nn
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.tensor import Tensor


def next_token_loss(model: Any, ids: Tensor, targets: Tensor, given: dict[str, Any]) -> Any:
    head = getattr(model, "head", None)
    is_called_plainly = type(model).__call__ is type(head).__call__ is nn.Module.__call__
    if not (
        is_called_plainly and model.is_stock(type(model)) and isinstance(head, nn.Linear) and head.is_stock(nn.Linear)
    ):
        return NotImplemented
    x, _ = model._features_of(ids, None, given.get("mask"), given.get("documents"))
    return F.linear_cross_entropy(x, head.weight, head.bias, targets)
