"""A recipe on byte tokens, run by PyTorch eager: the peer of `bench.suites.speedrun`. Prints the held-out loss.

python -m bench.suites.torch_training RECIPE SHAKESPEARE
"""

import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from bench.sides import torch_models
from tinygrad_gpt.analysis.configs import find_config
from tinygrad_gpt.backend.host import thread_count
from tinygrad_gpt.training import Recipe


class Float32Muon(torch.optim.Optimizer):  # type: ignore[misc]
    """torch.optim.Muon iterates in bfloat16, which most CPUs emulate. That would hold PyTorch back unfairly."""

    def step(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                x = weight.grad.lerp(average.lerp_(weight.grad, 1 - group["momentum"]), group["momentum"])
                tall = len(x) > x.shape[1]
                x = (x.T if tall else x) / x.norm().clamp(min=1e-7)
                for _ in range(5):
                    square = x @ x.T
                    x = torch.addmm(x, torch.addmm(square, square, square, beta=-4.775, alpha=2.0315), x, beta=3.4445)
                weight.data.sub_(x.T if tall else x, alpha=group["lr"] * max(1, len(weight) / weight.shape[1]) ** 0.5)


def optimizers_for(model: Any, recipe: Recipe) -> list[Any]:
    settings = recipe.optimizer
    groups: dict[str, dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        role = (
            "rest" if parameter.ndim < 2 else {"blocks": "hidden", "head": "head"}.get(name.split(".")[0], "embedding")
        )
        rate = getattr(settings, f"{role}_lr", None) or settings.lr
        decay = 0.0 if role == "rest" else settings.weight_decay
        groups.setdefault(role, {"params": [], "lr": rate, "weight_decay": decay})["params"].append(parameter)
    muon = [Float32Muon([groups.pop("hidden")], {"momentum": settings.momentum})] if settings.name == "muon" else []
    return [*muon, torch.optim.AdamW(list(groups.values()), betas=settings.betas, fused=True)]


def rate_factor(recipe: Recipe, step: int) -> float:
    schedule, steps, warmup = recipe.schedule, recipe.train.steps, recipe.schedule.warmup_steps or 0
    if step < warmup:
        return (step + 1) / warmup
    if schedule.kind == "linear":
        decay = min(1, (steps - step) / (schedule.decay_fraction * steps))
    else:
        decay = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    return schedule.min_lr_ratio + (1 - schedule.min_lr_ratio) * decay


def main(recipe_name: str, corpus: str) -> None:
    torch.set_num_threads(thread_count())
    torch.manual_seed(0)
    recipe = Recipe.load(recipe_name)
    text: Any = np.frombuffer(Path(corpus).read_bytes(), np.uint8)
    fields, context = dict(recipe.model), recipe.train.context or 64
    config = find_config(fields.pop("preset")).replace(**fields)
    if recipe.data.tokenizer == "char":
        alphabet, text = np.unique(text, return_inverse=True)
        config = config.replace(vocab_size=len(alphabet))
    tokens, model = torch.tensor(text.astype(np.int64)), torch_models.build(config)
    training, held_out = tokens.tensor_split([len(tokens) * 9 // 10])
    optimizers = optimizers_for(model, recipe)
    schedules = [torch.optim.lr_scheduler.LambdaLR(each, lambda step: rate_factor(recipe, step)) for each in optimizers]

    def loss_of(rows: Any) -> Any:
        return F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    windows = training.unfold(0, context + 1, 1)
    for _ in range(recipe.train.steps):
        loss_of(windows[torch.randint(len(windows), (recipe.train.batch_size,))]).backward()
        if recipe.optimizer.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.optimizer.clip, foreach=True)
        for stepper in (*optimizers, *schedules):
            stepper.step()
        model.zero_grad()
    with torch.no_grad():
        rows = held_out.unfold(0, context + 1, context)
        print(sum(float(loss_of(part)) * len(part) for part in rows.split(32)) / len(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
