"""What a training step takes from CuPy's pools. It follows what the GPU's kernels keep for the backward pass."""

import importlib
from collections import Counter
from typing import Any

from tinygrad_gpt import nn
from tinygrad_gpt.backend import as_dtype
from tinygrad_gpt.models.config import setting
from tinygrad_gpt.nn.recomputation import blocks_of
from tinygrad_gpt.training.recipe import Recipe
from tinygrad_gpt.training.recipe.optimizers import parameter_roles


def pool_bytes(model: Any, recipe: Recipe, value_bytes: int, recompute: bool) -> tuple[float, float]:
    """The bytes that do not depend on the batch, and those for each row."""
    context, width = recipe.train.context or 1, setting(model, "embed_dim") or 0
    blocks = [_kept(block, context, value_bytes) for block in blocks_of(model)]
    kept = _kept(model, context, value_bytes)
    if recompute:
        kept += max(blocks, default=0) - sum(blocks) + len(blocks) * width * value_bytes
    # Gradients mostly take the place of what backward has freed. This share of a block was fitted to the pool's size.
    passing = max(blocks, default=0) * 0.4
    if recipe.train.accumulate > 1:  # the first pass's gradients land in the logits' freed block, so another is taken
        passing += (setting(model, "vocab_size") or 0) * value_bytes
    return _fixed(model, recipe, value_bytes), (kept + passing) * context


def _fixed(model: Any, recipe: Recipe, value_bytes: int) -> float:
    roles = parameter_roles(model)
    trained = sum(parameter.size for role in roles.values() for parameter in role)
    master = 4 if value_bytes < 4 else 0
    total = model.num_parameters() * value_bytes + trained * (value_bytes + 8 + master)  # a gradient and two moments
    if recipe.optimizer.name == "muon":  # one moment, and the matrices of one shape several times over
        shapes = Counter(parameter.shape for parameter in roles["hidden"])
        sizes = [count * shape[0] * shape[1] for shape, count in shapes.items()]
        total += 4 * (4 * max(sizes, default=0) - sum(sizes))
    if isinstance(head := getattr(model, "head", None), nn.Linear):  # its padded copy
        total += head.weight.size * value_bytes
    return float(total)


def _kept(module: nn.Module, context: int, value_bytes: int) -> int:
    """Bytes for each token: about what goes into and comes out of each Linear, and the scores unless cuDNN runs."""
    total = 0
    for part in module.modules():
        if isinstance(part, nn.Linear | nn.LoRALinear):
            total += sum(part.weight.shape) * value_bytes
        elif (heads := getattr(part, "num_heads", 0)) and hasattr(part, "embed_dim"):
            size = getattr(part, "head_dim", None) or vars(part)["embed_dim"] // heads
            if not _takes_cudnn(value_bytes, size):  # the float32 scores, and the weights made of them
                total += heads * context * (4 + value_bytes)
    return total


def _takes_cudnn(value_bytes: int, head_size: int) -> bool:
    why_not = importlib.import_module("tinygrad_gpt.kernels.cuda.ops.attention").why_not
    return value_bytes == 2 and not why_not(as_dtype("bfloat16"), head_size)
