"""LoRA: fine-tune a frozen weight by adding the product of two thin matrices to it."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self, TypeVar

from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.nn import init
from tinygrad_gpt.nn.layers import Linear
from tinygrad_gpt.nn.module import Module
from tinygrad_gpt.nn.parameter import Parameter
from tinygrad_gpt.tensor import Tensor, no_grad

Model = TypeVar("Model", bound=Module)
is_disabled = ContextVar("lora_disabled", default=False)


@contextmanager
def lora_disabled() -> Iterator[None]:
    """Within the block every adapter is passed over, so a model is its base. It holds for this thread or task alone."""
    before = is_disabled.set(True)
    try:
        yield
    finally:
        is_disabled.reset(before)


class LoRALinear(Module):
    """x @ (weight + alpha / rank * lora_b @ lora_a).T + bias. It starts equal to the Linear that it replaces."""

    def __init__(self, base: Linear, rank: int, alpha: float | None = None) -> None:
        self.in_features, self.out_features = base.in_features, base.out_features
        self.weight, self.bias, self._hooks = base.weight, base.bias, base._hooks
        self.lora_a = init.new_parameter(rank, base.in_features)
        self.lora_b = init.new_parameter(base.out_features, rank)
        self.scale = 1.0 if alpha is None else alpha / rank
        init.uniform_(self.lora_a, -(base.in_features**-0.5), base.in_features**-0.5)
        base.requires_grad_(False)
        self.to(base.weight.device, base.weight.dtype).train(base.training)

    @classmethod
    def holding(cls, base: Linear, a: Any, b: Any, scale: float) -> Self:
        """An adapter with matrices that were trained before."""
        with init.skipped():
            adapter = cls(base, len(a), scale * len(a))
        adapter.lora_a.assign(a)
        adapter.lora_b.assign(b)
        return adapter

    def forward(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.weight, self.bias)
        return y if is_disabled.get() else y + F.linear(F.linear(x, self.lora_a) * self.scale, self.lora_b)

    @no_grad()
    def merged(self) -> Linear:
        with init.skipped():
            linear = Linear(self.in_features, self.out_features, bias=False)
        linear.weight = Parameter(self.weight + self.lora_b @ self.lora_a * self.scale, self.weight.requires_grad)
        linear.bias, linear._hooks = self.bias, self._hooks
        return linear.train(self.training)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, rank={len(self.lora_a)}"


def add_lora(model: Model, rank: int, alpha: float | None = None, targets: Sequence[str] | None = None) -> Model:
    """Freeze the model, and adapt each Linear whose name ends in one of `targets`.

    By default that is every Linear with a weight of its own. A tied head is left: merging would untie it.
    """
    if not isinstance(rank, int) or rank < 1:
        raise ValueError(f"the LoRA rank must be a whole number above 0; got {rank!r}")
    endings = [""] if targets is None else [targets] if isinstance(targets, str) else list(targets)
    chosen = {linear: name for linear, name in adaptable(model).items() if name.endswith(tuple(endings))}
    unmatched = [ending for ending in endings if not any(name.endswith(ending) for name in chosen.values())]
    if unmatched or not chosen:
        raise ValueError(
            "found no Linear to adapt that is neither tied nor quantized "
            f"(targets: {targets and unmatched}); print the model"
        )
    freeze_all_but_adapters(model)
    model.replace_modules({linear: LoRALinear(linear, rank, alpha) for linear in chosen})
    return model


def adaptable(model: Module) -> dict[Linear, str]:
    """Each plain Linear whose weight no other layer shares, with its name."""
    uses = Counter(id(vars(module).get("weight")) for module in model.modules())
    linears = ((name, module) for name, module in model.named_modules()[1:] if type(module) is Linear)
    return {linear: name for name, linear in linears if uses[id(linear.weight)] == 1}


def freeze_all_but_adapters(model: Module) -> None:
    for name, parameter in model.named_parameters():
        if not name.endswith((".lora_a", ".lora_b")):  # adapters from an earlier call go on training
            parameter.requires_grad = False


def merged_lora(model: Model) -> Model:
    """A model with plain Linears in place of the adapters. It shares all other weights, and `model` is unchanged.

    What was frozen stays frozen. A model of 16-bit floats gives a float32 copy, since those would round most of an
    update away.
    """
    adapters = [module for module in model.modules() if isinstance(module, LoRALinear)]
    if not adapters:
        return model
    if adapters[0].weight.dtype.itemsize < 4:
        return merged_lora(copy.deepcopy(model).to(dtype="float32"))
    memo: dict[int, object] = {id(tensor): tensor for tensor in model.named_state().values()}
    memo |= {id(adapter): adapter.merged() for adapter in adapters}
    return copy.deepcopy(model, memo)
