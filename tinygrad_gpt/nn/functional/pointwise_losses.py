"""Losses that compare a prediction with a target of the same shape, element by element."""

import math

import numpy as np

from tinygrad_gpt.backend import is_float, wide_dtype
from tinygrad_gpt.nn.functional.activations import logsigmoid
from tinygrad_gpt.nn.functional.losses import as_operand, reduced
from tinygrad_gpt.tensor import Operand, Tensor, fused, where
from tinygrad_gpt.tensor.ops.arithmetic import float_dtype

LEAST_LOG, STEEPEST = -100.0, 1e12  # PyTorch's bounds on binary cross-entropy's logarithms, and on their slope


def mse_loss(prediction: Tensor, target: Operand, *, reduction: str = "mean") -> Tensor:
    return reduced(squared_error(prediction, _target("mse_loss", prediction, target)), reduction)


def l1_loss(prediction: Tensor, target: Operand, *, reduction: str = "mean") -> Tensor:
    return reduced(absolute_error(prediction, _target("l1_loss", prediction, target)), reduction)


def huber_loss(prediction: Tensor, target: Operand, *, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared error up to `delta`, and a straight line from there on."""
    if not delta > 0:
        raise ValueError(f"delta must be above 0; got {delta}")
    return reduced(huber(prediction, _target("huber_loss", prediction, target), bend=delta, slope=delta), reduction)


def smooth_l1_loss(prediction: Tensor, target: Operand, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """The Huber loss divided by `beta`, so that its line has a slope of 1."""
    if not beta >= 0:
        raise ValueError(f"beta must be 0 or more; got {beta}")
    target = _target("smooth_l1_loss", prediction, target)
    losses = huber(prediction, target, bend=beta, slope=1) if beta else absolute_error(prediction, target)
    return reduced(losses, reduction)


def binary_cross_entropy(
    prediction: Tensor, target: Operand, *, weight: Operand | None = None, reduction: str = "mean"
) -> Tensor:
    """Of probabilities. The loss of logits is more accurate, where you have them."""
    target = _target("binary_cross_entropy", prediction, target)
    _check_probabilities(prediction, target)
    return reduced(log_loss(prediction, target, _factor("weight", weight, prediction)), reduction)


def binary_cross_entropy_with_logits(
    logits: Tensor,
    target: Operand,
    *,
    weight: Operand | None = None,
    reduction: str = "mean",
    pos_weight: Operand | None = None,
) -> Tensor:
    """`binary_cross_entropy(sigmoid(logits), target)`. `pos_weight` scales the term of the positive class."""
    factors = _factor("weight", weight, logits), _factor("pos_weight", pos_weight, logits)
    target = _target("binary_cross_entropy_with_logits", logits, target)
    return reduced(logistic_loss(logits, target, *factors), reduction)


def kl_div(log_probs: Tensor, target: Operand, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """target * (log(target) - log_probs). The KL divergence of a batch is the reduction "batchmean".

    That divides the sum by the length of the first axis, where "mean" divides it by the number of all elements.
    """
    terms = kl_terms(log_probs, _target("kl_div", log_probs, target), log_target=log_target)
    if reduction == "batchmean":
        return reduced(terms, "mean") * math.prod(terms.shape[1:])
    return reduced(terms, reduction)


@fused
def squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    return (prediction - target) ** 2


@fused
def absolute_error(prediction: Tensor, target: Tensor) -> Tensor:
    return abs(prediction - target)


@fused
def huber(prediction: Tensor, target: Tensor, *, bend: float, slope: float) -> Tensor:
    error = prediction - target
    near = abs(error) < bend
    small = where(near, error, 0)  # the square of a large one could overflow
    return where(near, small * small * (0.5 * slope / bend), (abs(error) - 0.5 * bend) * slope)


@fused
def logistic_loss(logits: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None) -> Tensor:
    log_yes, log_no = logsigmoid(logits), logsigmoid(-logits)
    yes = _times_log(target if pos_weight is None else target * pos_weight, log_yes)
    losses = -yes - _times_log(1 - target, log_no)
    return losses if weight is None else losses * weight


@fused
def log_loss(probs: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
    p = probs.to(wide_dtype(float_dtype(probs)))
    fixed = p.detach()
    is_sure = fixed * (1 - fixed) < 1 / STEEPEST  # there the value comes from a constant, and the slope from a line
    q = where(is_sure, fixed, p)
    log_yes = where(q == 0, LEAST_LOG, where(q == 0, 1, q).log().clip(LEAST_LOG, None))
    log_no = where(q == 1, LEAST_LOG, (-where(q == 1, 0, q)).log1p())
    losses = -target * log_yes - (1 - target) * log_no + where(is_sure, (p - fixed) * (fixed - target) * STEEPEST, 0)
    return (losses if weight is None else losses * weight).to(float_dtype(probs))


@fused
def kl_terms(log_probs: Tensor, target: Tensor, *, log_target: bool) -> Tensor:
    never = target == (-math.inf if log_target else 0)  # 0 * log(0) is taken to be 0
    logs = where(never, 0, target) if log_target else where(never, 1, target).log()
    return (target.exp() if log_target else target) * where(never, 0, logs - log_probs)


def _check_probabilities(prediction: Tensor, target: Tensor) -> None:
    remedies = "for logits use binary_cross_entropy_with_logits", "for labels of -1 and 1 pass `labels > 0`"
    for values, name, remedy in zip((prediction, target), ("prediction", "target"), remedies, strict=True):
        if ((values < 0) | (values > 1)).any():
            raise ValueError(f"binary_cross_entropy got a {name} outside 0 to 1; {remedy}")


def _times_log(share: Tensor, log: Tensor) -> Tensor:
    return share * where((share == 0) & (log == -math.inf), 0, log)


def _target(name: str, prediction: Tensor, target: Operand) -> Tensor:
    """Shapes that only broadcast, such as (n, 1) and (n,), would compare every prediction with every target."""
    values = as_operand(target, prediction)
    if values.shape != prediction.shape:
        raise ValueError(f"{name} got a prediction of shape {prediction.shape} and a target of shape {values.shape}")
    return values if is_float(values.dtype) else values.to(float_dtype(prediction))


def _factor(name: str, factor: Operand | None, prediction: Tensor) -> Tensor | None:
    values = None if factor is None else as_operand(factor, prediction)
    if values is not None and np.broadcast_shapes(values.shape, prediction.shape) != prediction.shape:
        raise ValueError(f"{name} of shape {values.shape} does not broadcast to the prediction's, {prediction.shape}")
    return values
