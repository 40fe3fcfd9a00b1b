"""A run small enough to repeat many times."""

import json
import random
import sys

import numpy as np
import safetensors.numpy

from tinygrad_gpt import nn
from tinygrad_gpt.backend.random import seeded
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.training import Recipe

WORDS = ["the", "cat", "dog", "sat", "ran", "on", "a", "mat", "café", "and", "slept.\n"]
TEXT = " ".join(random.Random(0).choices(WORDS, k=1200))
SHAPE = {"embed_dim": 16, "num_heads": 2, "num_layers": 2, "max_seq_len": 16}
SETTINGS = {
    **{f"model.{name}": value for name, value in SHAPE.items()},
    **{"train.steps": 10, "train.batch_size": 4, "train.plot": False, "train.sample_tokens": 0},
}
COMMAND = [sys.executable, "-m", "tinygrad_gpt"]
FLAGS = ["--device", "cpu"]
for key, value in SETTINGS.items():
    FLAGS += [] if key in ("train.steps", "train.batch_size") else ["--set", f"{key}={json.dumps(value)}"]


def recipe(changes=None, **short):
    return Recipe().replace(SETTINGS).replace(changes, **short)


def metrics(folder):
    """Without the speed, which no two runs share."""
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in row.items() if key != "tokens_per_second"} for row in rows]


def weights(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def assert_identical(first, second):
    np.testing.assert_equal(metrics(first), metrics(second))
    np.testing.assert_equal(weights(first), weights(second))


def assert_close(first, second, tolerance):
    for key in ("step", "loss", "grad_norm", "val_loss"):
        ours, theirs = ([row.get(key, 0) for row in metrics(folder)] for folder in (first, second))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)
    for name, array in weights(first).items():
        if not name.endswith("c_attn.bias"):  # the keys' bias has no gradient but rounding noise, which Adam magnifies
            np.testing.assert_allclose(array, weights(second)[name], rtol=0, atol=tolerance)


class Bigram(nn.Module):
    """A user's own Module. Its loss is NaN in the calls of `broken_calls`."""

    def __init__(self, broken_calls=()):
        with seeded(0):
            self.embedding, self.out = nn.Embedding(256, 8), nn.Linear(8, 256)
        self.calls, self.broken_calls = 0, broken_calls

    def loss(self, ids, targets):
        self.calls += self.training
        x = self.embedding(ids)
        return F.cross_entropy(
            self.out(x * np.nan if self.training and self.calls in self.broken_calls else x), targets
        )
