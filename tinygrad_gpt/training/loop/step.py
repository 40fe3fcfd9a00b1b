"""One training step: gradients over all passes and ranks, clipping, and the update."""

import contextlib
import math
from collections.abc import Iterator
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
from tinygrad_gpt.training.packing import Batch, can_pack, passes_of
from tinygrad_gpt.training.parallel import World
from tinygrad_gpt.training.recipe import Recipe
from tinygrad_gpt.training.recipe.building import trainable
from tinygrad_gpt.training.recipe.optimizers import build_optimizers, build_schedule, groups_of

Logged = list[tuple[str, Tensor | float, float]]  # from the layers: a name, a value, and its pass's share


class Outcome(NamedTuple):
    """The loss and the norm stay on the device, since reading them makes the host wait."""

    loss: Array
    grad_norm: Array
    lr: float
    tokens: int
    logged: Logged


class Stepper:
    may_pack = True  # not in a run of format 1, whose dropout must fall on the same values as before

    def __init__(
        self, model: Any, data: Dataset, recipe: Recipe, world: World, optimizer: optim.Optimizer | None = None
    ) -> None:
        self.model, self.data, self.recipe, self.world = model, data, recipe, world
        self.parameters, self.packs = trainable(model), can_pack(model, data)
        self.recipes_optimizers = [] if optimizer else build_optimizers(model, recipe)
        self.optimizers = [optimizer] if optimizer else list(self.recipes_optimizers)
        self.learn = capture(self._learn)
        self.slow_paths: dict[str, None] = {}  # why a GPU's fast paths were not taken
        self._told = 0
        model.zero_grad()

    def __call__(self, step: int) -> Outcome:
        """Steps count from 1. The rows, the dropout and the rate all follow from the step, so resuming is exact."""
        settings = self.recipe.train
        rows = settings.batch_size * settings.accumulate
        spans = self.data.training_spans(settings.seed, (step - 1) * rows, rows)
        passes = [
            batch._replace(first_row=mine.start + batch.first_row)
            for mine in self._own_passes()
            for batch in passes_of(self.data, spans[mine.start : mine.stop], self.packs and self.may_pack)
        ]
        for optimizer in self.optimizers:
            self.schedule = build_schedule(optimizer, self.recipe)
            self.schedule.go_to(step - 1)
        self.learn.is_the_librarys = all(is_ours(getattr(each.step, "__func__", None)) for each in self.optimizers)
        # On the CPU, examples give each step other shapes, so no recording would ever be replayed.
        learn = self.learn if self.data.examples is None or self.parameters[0].device != "cpu" else self._learn
        # What is not finite is caught in the step.
        with tf32(settings.tf32), np.errstate(all="ignore"), noting_slow_paths(self.slow_paths):
            loss, norm, logged = learn(step, passes, count_targets(spans))
        lr = groups_of(self.optimizers)[-1 if self.optimizers == self.recipes_optimizers else 0]["lr"]
        return Outcome(computed(loss._data), computed(norm._data), lr, sum(span.length for span in spans), logged)

    @contextlib.contextmanager
    def following_changes(self, step: int) -> Iterator[None]:
        """The steps after `step` go on from what the block does to the model and to `optimizers`."""
        rates, before = [(group, group["lr"]) for group in groups_of(self.optimizers)], set(self.parameters)
        yield
        for group in (group for group, lr in rates if group["lr"] != lr):  # the schedule goes on from the new rate
            group["initial_lr"] = group["lr"] / (self.schedule.factor(step) or 1)
        self.parameters, self.packs = trainable(self.model), can_pack(self.model, self.data)
        held = {parameter for group in groups_of(self.optimizers) for parameter in group["params"]}
        if self.optimizers == self.recipes_optimizers and held == before != set(self.parameters):
            self.recipes_optimizers = build_optimizers(self.model, self.recipe, self.optimizers)
            self.optimizers = list(self.recipes_optimizers)
        elif not self.optimizers or set(self.parameters) - before - held:
            raise ValueError(
                "a callback has left a trainable weight with no optimizer, so it would not be trained; "
                "give it to one with progress.optimizers[0].add_param_group({'params': weights})"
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

    def _learn(self, step: int, passes: list[Batch], all_targets: int) -> tuple[Tensor, Tensor, Logged]:
        self._clear_gradients()
        loss = zeros((), dtype=wide_dtype(self.parameters[0].dtype), device=self.parameters[0].device)
        logged: Logged = []
        for ids, targets, options, first_row, count in passes:
            share = count / all_targets  # so that the sum over the passes is the mean over the whole batch
            with random.seeded(self.recipe.train.seed, step, first_row), collect() as extras:
                mean = self.model.loss(ids, targets, **options)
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
