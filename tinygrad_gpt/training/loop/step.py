"""One training step: gradients over all passes and ranks, clipping, and the update."""

import math
from typing import Any, NamedTuple

import numpy as np

from tinygrad_gpt import optim
from tinygrad_gpt.backend import Array, random, tf32, wide_dtype
from tinygrad_gpt.backend.profiling import noting_slow_paths
from tinygrad_gpt.nn.auxiliary import collect
from tinygrad_gpt.tensor import Tensor, capture, zeros
from tinygrad_gpt.tensor.operation import is_ours
from tinygrad_gpt.tensor.pending import computed
from tinygrad_gpt.text.batches import Dataset, count_targets
from tinygrad_gpt.training.memory import takes_whole_passes
from tinygrad_gpt.training.parallel import World
from tinygrad_gpt.training.recipe import Recipe
from tinygrad_gpt.training.recipe.building import trainable
from tinygrad_gpt.training.recipe.optimizers import build_optimizers, build_schedule

Logged = list[tuple[str, Tensor | float, float]]  # from the layers: a name, a value, and its pass's share


class Outcome(NamedTuple):
    """The loss and the norm stay on the device, since reading them makes the host wait."""

    loss: Array
    grad_norm: Array
    lr: float
    tokens: int
    logged: Logged


class Pass(NamedTuple):
    ids: Array
    targets: Array
    first_row: int
    share: float  # of the step's targets


class Stepper:
    def __init__(
        self, model: Any, data: Dataset, recipe: Recipe, world: World, optimizer: optim.Optimizer | None = None
    ) -> None:
        self.model, self.data, self.recipe, self.world = model, data, recipe, world
        self.parameters = trainable(model)
        self.optimizers = [optimizer] if optimizer else build_optimizers(model, recipe)
        self.schedules = [build_schedule(optimizer, recipe) for optimizer in self.optimizers]
        self.lr = optimizer.param_groups[0]["initial_lr"] if optimizer else recipe.optimizer.lr or 0.0
        self.learn = capture(self._learn)
        self.learn.is_the_librarys = all(is_ours(getattr(each.step, "__func__", None)) for each in self.optimizers)
        self.slow_paths: dict[str, None] = {}  # why a GPU's fast paths were not taken
        self._told = 0
        model.zero_grad()

    def __call__(self, step: int) -> Outcome:
        """Steps count from 1. The rows, the dropout and the rate all follow from the step, so resuming is exact."""
        settings = self.recipe.train
        rows = settings.batch_size * settings.accumulate
        spans = self.data.training_spans(settings.seed, (step - 1) * rows, rows)
        all_targets, passes = max(1, count_targets(spans)), []
        for mine in self._own_passes():
            if targets := count_targets(part := spans[mine.start : mine.stop]):
                # A pass counts by its real targets, so that the sum is the mean over the whole batch.
                passes.append(Pass(*self.data.batch(part), mine.start, targets / all_targets))
        for schedule in self.schedules:
            schedule.go_to(step - 1)
        # What is not finite is caught in the step.
        with tf32(settings.tf32), np.errstate(all="ignore"), noting_slow_paths(self.slow_paths):
            loss, norm, logged = self.learn(step, passes)
        tokens = sum(span.stop - span.start - 1 for span in spans)
        return Outcome(
            computed(loss._data), computed(norm._data), self.lr * self.schedules[0].factor(step - 1), tokens, logged
        )

    def new_notes(self) -> list[str]:
        """Lines for the user, each given once: why a fast path of the GPU was not taken."""
        if self.learn.obstacle and self.parameters[0].device != "cpu":
            self.slow_paths[f"each step is launched from Python, as {self.learn.obstacle}"] = None
        reasons, self._told = list(self.slow_paths)[self._told :], len(self.slow_paths)
        return [f"Slower than it could be: {reason}." for reason in reasons]

    def close(self) -> None:
        """The captured step refers back to this, and so would keep its memory and the token files past the run."""
        del self.learn

    def _own_passes(self) -> list[range]:
        settings, world = self.recipe.train, self.world
        rows, size = settings.batch_size * settings.accumulate, settings.batch_size
        passes = [range(first, first + size) for first in range(0, rows, size)]
        if takes_whole_passes(self.parameters[0].device, settings.accumulate, world.size):
            return passes[world.rank :: world.size]
        return list(map(world.share, passes))

    def _learn(self, step: int, passes: list[Pass]) -> tuple[Tensor, Tensor, Logged]:
        self._clear_gradients()
        loss = zeros((), dtype=wide_dtype(self.parameters[0].dtype), device=self.parameters[0].device)
        logged: Logged = []
        for ids, targets, first_row, share in passes:
            with random.seeded(self.recipe.train.seed, step, first_row), collect() as extras:
                mean = self.model.loss(ids, targets)
                total = extras.added_to(mean)
                (total if share == 1 else total * share).backward()
            loss = loss + (mean.detach() if share == 1 else mean.detach() * share).reshape(()).to(loss.dtype)
            logged += [(name, value, share) for name, value in extras.logged]
        if self.world.size > 1:
            loss = Tensor.wrap(self.world.sum_gradients(self.parameters, computed(loss._data)))
        norm = optim.clip_grad_norm(self.parameters, self.recipe.optimizer.clip or math.inf)
        not_finite = ~(loss + norm).isfinite()
        for optimizer in self.optimizers:
            optimizer.step(unless=not_finite)
        self._clear_gradients()
        return loss, norm, logged

    def _clear_gradients(self) -> None:
        for parameter in self.parameters:  # also those that a user's own optimizer does not hold
            parameter.grad = None
