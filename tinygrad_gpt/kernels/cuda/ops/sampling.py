"""Sampling on the device, so that one token can follow another with no word from the host."""

from collections.abc import Iterator

import numpy as np

from tinygrad_gpt.backend import Array
from tinygrad_gpt.generation.sampling import MASS_TOLERANCE
from tinygrad_gpt.kernels.cuda.arrays import all_real, dense
from tinygrad_gpt.kernels.cuda.launch import Launcher, threads_for
from tinygrad_gpt.kernels.cuda.ops.first_use import Example, Numbers, checked_kernel
from tinygrad_gpt.kernels.decoding import sample_next

_sample_next = Launcher("sampling.cu", "sample_next")
MOST_TOKENS = 1 << 22  # their weights, in fixed point, add up within 64 bits


def _examples(numbers: Numbers) -> Iterator[Example]:
    logits = (numbers.ids(12, 3, 100) / 2).astype(numbers.dtype)  # many are equal, as in bfloat16
    for rules in ([0.0, 0, 0, 0, 0], [0.8, 30, 0.9, 0, 0], [1.5, 0, 0, 0.1, 70]):
        state = np.zeros((3, 1), np.int64), np.array([[5], [-1], [2]]), numbers.generator.random((3, 4), np.float32)
        yield (logits, *state, np.zeros((3, 4, 2)), np.array(rules)), {}


@checked_kernel(sample_next, lambda logits, *_: all_real(logits) and logits.shape[1] <= MOST_TOKENS, examples=_examples)
def sample_next_kernel(logits: Array, ids: Array, positions: Array, draws: Array, chosen: Array, rules: Array) -> None:
    (batch, size), arrays = logits.shape, (dense(logits), ids, positions, draws, chosen, rules)
    _sample_next(
        batch, threads_for(size), *arrays, size, size.bit_length(), draws.shape[1], MASS_TOLERANCE, real=logits.dtype
    )
