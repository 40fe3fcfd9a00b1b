"""A language model's head and its loss, on the positions that have a target, while both are the library's own."""

from typing import Any

from tinygrad_gpt import nn
from tinygrad_gpt.kernels.state import this_thread
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.nn.functional.losses import IGNORE_INDEX
from tinygrad_gpt.tensor import Tensor


def next_token_loss(model: Any, ids: Tensor, targets: Tensor, given: dict[str, Any]) -> Any:
    head: Any = getattr(model, "head", None)
    is_called_plainly = type(model).__call__ is type(head).__call__ is nn.Module.__call__
    if not (is_called_plainly and model.is_stock(type(model)) and any(map(head.is_stock, (nn.Linear, nn.LoRALinear)))):
        return NotImplemented
    x, _ = model._features_of(ids, None, given.get("mask"), given.get("documents"))
    if ids.device == "cpu" and not this_thread.call:  # a GPU would wait for the count, and a replay needs fixed shapes
        wanted = targets.numpy() != IGNORE_INDEX
        x, targets = (x[wanted], targets[wanted]) if wanted.any() and not wanted.all() else (x, targets)
    if isinstance(head, nn.LoRALinear):
        return F.cross_entropy(head(x), targets, axis=-1)
    return F.linear_cross_entropy(x, head.weight, head.bias, targets)  # as one op, it holds the logits only once
