"""Losses over classes."""

import contextlib
import math
from typing import Any

import numpy as np

from tinygrad_gpt.backend import is_float, wide_dtype
from tinygrad_gpt.nn.functional.activations import log_softmax
from tinygrad_gpt.nn.functional.layers import as_ids, linear
from tinygrad_gpt.tensor import Operand, Tensor, arange, fused, where
from tinygrad_gpt.tensor.ops.arithmetic import float_dtype

IGNORE_INDEX = -100


def cross_entropy(
    logits: Tensor,
    target: Operand,
    *,
    weight: Operand | None = None,
    ignore_index: int = IGNORE_INDEX,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    axis: int | None = None,
) -> Tensor:
    """-log of the probability of each target. logits (..., classes); target (...) ids, or (..., classes) probabilities.

    The mean is over the targets that are not ignored, and is 0 if there are none. `weight` has a factor for each class.
    `label_smoothing` is the share of each target that is spread evenly over all the classes.
    The classes lie on `axis`. That is the last by default, but must be given where axis 1, PyTorch's, would fit too.
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1; got {label_smoothing}")
    is_soft = _is_soft(target, logits)
    logits = _classes_last(logits, target, axis)
    weights = _class_weights(weight, logits)
    if is_soft:
        probs = as_operand(target, logits).moveaxis(-1 if axis is None else axis, -1)
        losses = soft_cross_entropy(logits, probs, weights, smoothing=label_smoothing)
        return reduced(losses, reduction)
    ids = _as_targets(target, logits.shape, logits.device, ignore_index)
    if weights is None and not label_smoothing:
        return softmax_cross_entropy(logits, ids, ignore_index=ignore_index, reduction=reduction)
    chosen = _one_hot(ids, logits.shape[-1])
    losses = soft_cross_entropy(logits, chosen, weights, smoothing=label_smoothing)
    return _over_real_targets(losses, ids, weights, ignore_index, reduction)


def nll_loss(
    log_probs: Tensor,
    target: Operand,
    *,
    weight: Operand | None = None,
    ignore_index: int = IGNORE_INDEX,
    reduction: str = "mean",
    axis: int | None = None,
) -> Tensor:
    """`cross_entropy`, of what `log_softmax` has already made."""
    log_probs = _classes_last(log_probs, target, axis)
    ids = _as_targets(target, log_probs.shape, log_probs.device, ignore_index)
    weights = _class_weights(weight, log_probs)
    losses = _expected_surprise(log_probs, _one_hot(ids, log_probs.shape[-1]), weights)
    return _over_real_targets(losses, ids, weights, ignore_index, reduction)


def _classes_last(scores: Tensor, target: Operand, axis: int | None) -> Tensor:
    if axis is not None:
        return scores if axis == -1 else scores.moveaxis(axis, -1)
    if scores.ndim > 2 and (_is_soft(target, scores) or _shape_of(target) == scores.shape[:1] + scores.shape[2:]):
        raise ValueError(
            f"say which axis of shape {scores.shape} has the classes: axis=-1 for the last, or axis=1 as in PyTorch"
        )
    return scores


def _shape_of(target: Operand) -> Any:
    with contextlib.suppress(ValueError):  # rows that differ in length are reported with the ids
        return target.shape if isinstance(target, Tensor) else np.shape(target)


@fused
def soft_cross_entropy(logits: Tensor, probs: Tensor, weight: Tensor | None, *, smoothing: float) -> Tensor:
    log_probs = log_softmax(logits.to(wide_dtype(logits.dtype)))
    if smoothing:
        probs = probs.to(log_probs.dtype) * (1 - smoothing) + smoothing / logits.shape[-1]
    return _expected_surprise(log_probs, probs, weight)


def _expected_surprise(log_probs: Tensor, probs: Tensor, weight: Tensor | None) -> Tensor:
    share = probs if weight is None else probs * weight
    ruled_out = (log_probs == -math.inf) & (share == 0)  # a masked class that is no target costs nothing
    return -(share * where(ruled_out, 0, log_probs)).sum(-1)


def _one_hot(ids: Tensor, classes: int) -> Tensor:
    return ids.reshape(*ids.shape, 1) == arange(classes, device=ids.device)


def _over_real_targets(losses: Tensor, ids: Tensor, weight: Tensor | None, ignore_index: int, reduction: str) -> Tensor:
    """With weights, the mean divides by the sum of the targets' weights."""
    real = ids != ignore_index
    count = (real if weight is None else real * weight[where(real, ids, 0)]).sum()
    return reduced(where(real, losses, 0), reduction, count + (count == 0))


@fused
def softmax_cross_entropy(logits: Tensor, ids: Tensor, *, ignore_index: int, reduction: str) -> Tensor:
    real = (flat := ids.reshape(-1)) != ignore_index
    log_probs = log_softmax(logits.reshape(ids.size, logits.shape[-1]).to(wide_dtype(logits.dtype)))
    picked = log_probs[arange(ids.size, device=ids.device), where(real, flat, 0)]
    return reduced(where(real, -picked, 0).reshape(ids.shape), reduction, real.sum().clip(min=1))


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Operand, *, ignore_index: int = IGNORE_INDEX
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias), target)` as one op, whose kernel holds the logits only once."""
    ids = _as_targets(target, (*x.shape[:-1], len(weight)), x.device, ignore_index)
    return fused_linear_cross_entropy(x, weight, bias, ids, ignore_index=ignore_index)


@fused
def fused_linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, *, ignore_index: int
) -> Tensor:
    return softmax_cross_entropy(linear(x, weight, bias), ids, ignore_index=ignore_index, reduction="mean")


def _as_targets(target: Operand, logits_shape: tuple[int, ...], device: str, ignore_index: int) -> Tensor:
    ids = as_ids(target, logits_shape[-1], device, what="target", ignore=ignore_index)
    if ids.shape != logits_shape[:-1]:
        raise ValueError(
            f"logits of shape {logits_shape} need targets of shape {logits_shape[:-1]}, not {ids.shape}; "
            "classes lie on the last axis, unless axis= names another"
        )
    return ids


def _is_soft(target: Operand, logits: Tensor) -> bool:
    has_classes = _shape_of(target) == logits.shape
    return has_classes and is_float((target if hasattr(target, "dtype") else Tensor(target)).dtype)


def _class_weights(weight: Operand | None, scores: Tensor) -> Tensor | None:
    weights = None if weight is None else as_operand(weight, scores)
    if weights is not None and weights.shape != scores.shape[-1:]:
        raise ValueError(f"weight needs a number for each of the {scores.shape[-1]} classes; got shape {weights.shape}")
    return weights


def as_operand(values: Operand, beside: Tensor) -> Tensor:
    return values if isinstance(values, Tensor) else Tensor(values, dtype=float_dtype(beside), device=beside.device)


def reduced(losses: Tensor, reduction: str, count: Tensor | None = None) -> Tensor:
    """The "mean" is over `count`, or else over all. It is 0 if there are none."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none'; got {reduction!r}")
    if reduction == "none":
        return losses
    if reduction == "sum" or not losses.size:
        return losses.sum()
    return losses.mean() if count is None else (losses.to(wide_dtype(losses.dtype)).sum() / count).to(losses.dtype)
