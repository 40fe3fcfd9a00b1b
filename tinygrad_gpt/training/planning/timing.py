"""The two measurements that a plan rests on: the speed of matrix products, and the time of the model's own step."""

import itertools
import statistics
import time

from tinygrad_gpt import nn
from tinygrad_gpt.backend import synchronize
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.tensor import no_grad, ones
from tinygrad_gpt.text.batches import Dataset
from tinygrad_gpt.training import memory
from tinygrad_gpt.training.loop.step import Stepper
from tinygrad_gpt.training.parallel import World
from tinygrad_gpt.training.recipe import Recipe

SLOW_STEPS = 2  # the first loads the kernels, and the second is recorded


def flops_a_second(device: str, dtype: str | None) -> float:
    """Of a product that is about as large as a step's are on this device."""
    rows, width = (2048, 256) if device == "cpu" else (16384, 1024)
    x, weight = (ones((length, width), dtype=dtype or "float32", device=device) for length in (rows, width))
    seconds = []
    with no_grad():
        for _ in range(64):
            start = time.perf_counter()
            F.linear(x, weight)
            synchronize()
            seconds.append(time.perf_counter() - start)
    return 2 * rows * width**2 / statistics.median(seconds)


def seconds_a_step(model: nn.Module, data: Dataset, recipe: Recipe, world: World, allowance: float) -> float:
    """Take real steps for about `allowance` seconds, at a learning rate of 0, so that the model stays as it is."""
    still = recipe.replace({f"optimizer.{name}": 0.0 for name in ("lr", "hidden_lr", "embedding_lr", "head_lr")})
    buffers = {name: nn.Buffer(value) for name, value in model.named_state().items() if isinstance(value, nn.Buffer)}
    stepper, seconds = Stepper(model, data, still, world), list[float]()
    steps = itertools.cycle(_typical_steps(data, recipe, stepper.packs))
    while world.from_first(lambda: len(seconds) < 2 or sum(seconds[1:]) < allowance):
        start = time.perf_counter()
        with memory.with_advice(recipe.train.batch_size, recipe.train.accumulate):
            float(stepper(next(steps)).loss)  # reading it waits for the device
        seconds.append(time.perf_counter() - start)
    stepper.close()
    for name, value in buffers.items():
        model.named_state()[name].assign(value)
    return statistics.median(seconds[SLOW_STEPS:] or seconds[1:])  # a moment of other work must not shorten the run


def _typical_steps(data: Dataset, recipe: Recipe, packs: bool = False) -> list[int]:
    """Examples differ in length, and a large model has time for only a few trial steps, so those must be average."""
    rows, steps = recipe.train.batch_size, range(1, 65)
    if data.examples is None or recipe.train.accumulate > 1:
        return list(steps)
    batches = {step: data.training_spans(recipe.train.seed, (step - 1) * rows, rows) for step in steps}
    lengths = {step: (sum if packs else max)(span.length for span in spans) for step, spans in batches.items()}
    mean = statistics.fmean(lengths.values())
    return sorted(sorted(steps, key=lambda step: abs(lengths[step] - mean))[:16])
