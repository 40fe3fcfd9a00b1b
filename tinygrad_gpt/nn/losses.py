"""The losses of `functional`, as Modules. Each takes its function's options, and is called on (prediction, target)."""

import inspect
from collections.abc import Callable
from typing import Any

from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.nn.module import Module
from tinygrad_gpt.nn.parameter import Buffer
from tinygrad_gpt.tensor import Operand, Tensor


class _Loss(Module):
    _function: Callable[..., Tensor]

    def __init__(self, **options: Any) -> None:
        parameters = inspect.signature(type(self)._function).parameters.values()
        defaults = {x.name: x.default for x in parameters if x.kind is x.KEYWORD_ONLY}
        if unknown := options.keys() - defaults.keys():
            raise TypeError(f"{type(self).__name__} has no option {min(unknown)!r}; it takes {', '.join(defaults)}")
        self._options = tuple(defaults)
        for name, value in (defaults | options).items():
            setattr(self, name, Buffer(value) if name.endswith("weight") and value is not None else value)

    def forward(self, prediction: Tensor, target: Operand) -> Tensor:
        return type(self)._function(prediction, target, **{name: getattr(self, name) for name in self._options})


class CrossEntropyLoss(_Loss):
    _function = F.cross_entropy


class NLLLoss(_Loss):
    _function = F.nll_loss


class KLDivLoss(_Loss):
    _function = F.kl_div


class BCELoss(_Loss):
    _function = F.binary_cross_entropy


class BCEWithLogitsLoss(_Loss):
    _function = F.binary_cross_entropy_with_logits


class MSELoss(_Loss):
    _function = F.mse_loss


class L1Loss(_Loss):
    _function = F.l1_loss


class SmoothL1Loss(_Loss):
    _function = F.smooth_l1_loss


class HuberLoss(_Loss):
    _function = F.huber_loss
