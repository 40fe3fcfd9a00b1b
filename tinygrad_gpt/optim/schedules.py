"""Learning-rate schedules."""

import math
from collections.abc import Mapping
from typing import Any

from tinygrad_gpt.optim.optimizer import Optimizer


class Schedule:
    """Scales each group's learning rate by `factor(step)`. Call `step()` after each of the optimizer's."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.go_to(0)

    def factor(self, step: int) -> float:
        """The share of the full rate, after `step` updates."""
        raise NotImplementedError(f"{type(self).__name__} needs a factor() method")

    def go_to(self, step: int) -> None:
        self.steps_done = step = int(step)
        for group in self.optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
            group["lr"] = group["initial_lr"] * self.factor(step)

    def step(self) -> None:
        self.go_to(self.steps_done + 1)

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"steps_done": self.steps_done}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.go_to(state_dict["steps_done"])


class _Warmup(Schedule):
    """A subclass writes `decay`, which falls from 1 to 0 as the steps after the warm-up go by."""

    def __init__(self, optimizer: Optimizer, warmup_steps: int, total_steps: int, min_lr_ratio: float = 0.1) -> None:
        if warmup_steps < 0 or total_steps < 1 or not 0 <= min_lr_ratio <= 1:
            raise ValueError(
                "a schedule needs warmup_steps >= 0, total_steps >= 1 and min_lr_ratio from 0 to 1; "
                f"got {warmup_steps}, {total_steps} and {min_lr_ratio}"
            )
        self.warmup_steps, self.total_steps, self.min_lr_ratio = warmup_steps, total_steps, min_lr_ratio
        super().__init__(optimizer)

    def factor(self, step: int) -> float:
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps  # the first step already moves the weights
        progress = min(1, (step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps))
        return self.min_lr_ratio + (1 - self.min_lr_ratio) * self.decay(progress)

    def decay(self, progress: float) -> float:
        raise NotImplementedError


class WarmupCosine(_Warmup):
    """Rise in a line to the full rate, then fall along half a cosine to `min_lr_ratio` of it at `total_steps`."""

    def decay(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class WarmupLinear(_Warmup):
    """Warm up, stay flat, and fall in a line over the last `decay_fraction` of all the steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int,
        total_steps: int,
        min_lr_ratio: float = 0.0,
        decay_fraction: float = 1.0,
    ) -> None:
        if not 0 < decay_fraction <= 1:
            raise ValueError(f"decay_fraction must be above 0 and at most 1; got {decay_fraction}")
        self.decay_fraction = decay_fraction
        super().__init__(optimizer, warmup_steps, total_steps, min_lr_ratio)

    def decay(self, progress: float) -> float:
        after_warmup = max(1, self.total_steps - self.warmup_steps)
        return min(1, (1 - progress) * after_warmup / min(self.decay_fraction * self.total_steps, after_warmup))
