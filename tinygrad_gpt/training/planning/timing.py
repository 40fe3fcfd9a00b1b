"""The two measurements that a plan rests on: the speed of matrix products, and the time of the model's own step."""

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
    stepper, seconds, tokens = Stepper(model, data, still, world), list[float](), list[int]()
    while world.from_first(lambda: len(seconds) < 2 or sum(seconds[1:]) < allowance):
        start = time.perf_counter()
        with memory.with_advice(recipe.train.batch_size, recipe.train.accumulate):
            float((outcome := stepper(len(seconds) + 1)).loss)  # reading it waits for the device
        seconds.append(time.perf_counter() - start)
        tokens.append(max(1, outcome.tokens))
    stepper.close()
    for name, value in buffers.items():
        model.named_state()[name].assign(value)
    # Examples differ in length, and a large model has time for only a few trial steps, which need not be average.
    a_row = statistics.fmean(span.length for span in data.training_spans(0, 0, 1000))
    paces = [each / count for each, count in zip(seconds, tokens, strict=True)]
    pace = statistics.median(paces[SLOW_STEPS:] or paces[1:])  # a moment of other work must not shorten the run
    return pace * a_row * recipe.train.batch_size * recipe.train.accumulate
