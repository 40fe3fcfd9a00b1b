import tracemalloc

import numpy as np
import pytest

from tinygrad_gpt import Tensor, nn, reference
from tinygrad_gpt.backend.random import seeded
from tinygrad_gpt.models import GPT2
from tinygrad_gpt.nn.recomputation import recompute, recomputing


@pytest.mark.parametrize("input_needs_grad", [True, False])
def test_gradients_are_those_without_it(input_needs_grad):
    with seeded(0):
        block = nn.TransformerBlock(8, 2, dropout=0.3).to("float64")
    results = []
    for call in (block, lambda x: recompute(block, x=x)):
        x = Tensor(np.random.default_rng(0).normal(size=(2, 5, 8)), requires_grad=input_needs_grad)
        block.zero_grad()
        with seeded(1):
            y = call(call(x))
        (y * y * x).sum().backward()
        results.append([tensor.grad.numpy() for tensor in [*block.parameters(), x] if tensor.requires_grad])
    for plain, recomputed in zip(*results, strict=True):
        np.testing.assert_allclose(recomputed, plain, rtol=1e-9, atol=1e-12)


def test_the_forward_pass_keeps_far_less():
    model, ids = GPT2.from_preset("mini", embed_dim=32, num_layers=8, vocab_size=8), np.zeros((4, 64), int)

    def kept():
        tracemalloc.start()
        with reference():  # the kernels reuse memory that was allocated earlier
            loss = model.loss(ids, ids)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert loss.requires_grad
        return size

    plain = kept()
    with recomputing(model):
        assert kept() < plain / 5
