"""The optimizers and schedules that a recipe asks for."""

import itertools
from collections.abc import Sequence
from typing import Any

from tinygrad_gpt import nn, optim
from tinygrad_gpt.training.recipe import Recipe
from tinygrad_gpt.training.recipe.building import trainable


def is_stacked(parameter: nn.Parameter) -> bool:
    """Several matrices in one array, as experts and convolutions have. A gain of shape (1, 1, width) is none."""
    return parameter.ndim > 2 and sum(length > 1 for length in parameter.shape) > 1


def parameter_roles(model: nn.Module, decay_stacked: bool = False) -> dict[str, list[nn.Parameter]]:
    """Checkpoints know parameters by their place in these groups. A tied head counts as an embedding."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    head = getattr(model, "head", None)
    in_head = set(head.parameters()) if isinstance(head, nn.Module) else set()
    roles: dict[str, list[nn.Parameter]] = {"hidden": [], "embedding": [], "head": [], "stacked": [], "rest": []}
    for parameter in trainable(model):
        matrix = "embedding" if parameter in embeddings else "head" if parameter in in_head else "hidden"
        other = "stacked" if decay_stacked and is_stacked(parameter) else "rest"
        roles[matrix if parameter.ndim == 2 else other].append(parameter)
    if not any(roles.values()):
        raise ValueError(f"{type(model).__name__} has no parameter to train; unfreeze some with requires_grad_()")
    return roles


def groups_of(optimizers: Sequence[optim.Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def build_optimizers(
    model: nn.Module, recipe: Recipe, earlier: Sequence[optim.Optimizer] = ()
) -> list[optim.Optimizer]:
    """They take over the options and the state that `earlier` ones have for the same weights."""
    settings = recipe.optimizer
    rates = {"hidden": settings.hidden_lr, "embedding": settings.embedding_lr, "head": settings.head_lr}
    rates["stacked"] = settings.hidden_lr if settings.name == "adamw" else None  # Muon takes only matrices
    groups: dict[str, dict[str, Any]] = {
        role: {
            "params": parameters,
            "lr": settings.lr if rates.get(role) is None else rates[role],
            "weight_decay": 0.0 if role == "rest" else settings.weight_decay,  # biases and gains do not decay
        }
        for role, parameters in parameter_roles(model, bool(settings.decay_stacked)).items()
        if parameters
    }
    optimizers: list[optim.Optimizer] = []
    if settings.name == "muon" and "hidden" in groups:
        # With no rate of its own, Muon scales its steps so that AdamW's rate suits it.
        scaling = "match_rms_adamw" if settings.hidden_lr is None else "original"
        optimizers.append(optim.Muon([groups.pop("hidden")], momentum=settings.momentum, adjust_lr_fn=scaling))
    if groups:
        optimizers.append(optim.AdamW(list(groups.values()), betas=settings.betas, eps=settings.eps))
    for new, old in ((new, old) for new in optimizers for old in earlier if type(new) is type(old)):
        for group, before in itertools.product(new.param_groups, old.param_groups):
            if shared := set(group["params"]) & set(before["params"]):
                group.update(before, params=group["params"])
                new.state.update({weight: old.state[weight] for weight in shared if weight in old.state})
    return optimizers


def build_schedule(optimizer: optim.Optimizer, recipe: Recipe) -> optim.Schedule:
    settings, steps = recipe.schedule, recipe.train.steps
    warmup = settings.warmup_steps or 0
    if settings.kind == "linear":
        return optim.WarmupLinear(optimizer, warmup, steps, settings.min_lr_ratio, settings.decay_fraction)
    return optim.WarmupCosine(optimizer, warmup, steps, 1.0 if settings.kind == "constant" else settings.min_lr_ratio)
