"""bfloat16 on the CPU's kernels."""

import numpy as np
import pytest

import tinygrad_gpt as tg
from tinygrad_gpt import Tensor, nn, optim, profile, reference
from tinygrad_gpt.nn import functional as F


def normal(*shape, seed=0):
    return Tensor(np.random.default_rng(seed).standard_normal(shape), dtype="bfloat16", requires_grad=True)


def wide(x):
    return x.numpy().astype(np.float64)


IDS = np.random.default_rng(0).integers(0, 3, (40, 15))  # each is repeated two hundred times
CALLS = {
    "linear": (F.linear, [(40, 15, 33), (21, 33), (21,)]),
    "linear, a few rows": (F.linear, [(3, 133), (21, 133), (21,)]),
    "linear, one row": (F.linear, [(1, 133), (21, 133)]),
    "matmul": (lambda a, b: a @ b, [(2, 3, 70, 65), (2, 3, 65, 41)]),
    "embedding_lookup": (lambda table: F.embedding(IDS, table), [(5, 33)]),
    "softmax_cross_entropy": (lambda logits: F.cross_entropy(logits, IDS), [(40, 15, 37)]),
    "fused_linear_cross_entropy": (
        lambda x, w: F.linear_cross_entropy(x * 0.125, w, None, IDS),
        [(40, 15, 33), (37, 33)],
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_is_within_a_rounding_of_float64(name):
    call, shapes = CALLS[name]
    narrow = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    exact = [Tensor(wide(x), dtype="float64", requires_grad=True) for x in narrow]
    with profile() as ran:
        y = call(*narrow)
        y.backward(upstream := normal(*y.shape, seed=9).detach().astype(y.dtype))
    (expected := call(*exact)).backward(upstream.astype("float64"))
    assert {row.implementation for row in ran.rows if row.name.startswith(name.split(",")[0])} == {"cpu kernel"}
    assert y.dtype.name == ("float32" if "entropy" in name else "bfloat16")
    for got, wanted in [(y, expected), *((a.grad, b.grad) for a, b in zip(narrow, exact, strict=True))]:
        np.testing.assert_allclose(wide(got), wide(wanted), rtol=0, atol=2**-7 * abs(wide(wanted)).max())


def test_adam_keeps_small_steps_in_its_masters_and_sees_a_weight_that_was_changed():
    def train():
        tg.manual_seed(0)
        layer = nn.Linear(70, 300).to(dtype="bfloat16")
        optimizer = optim.AdamW(layer.parameters(), lr=1e-5)
        for step in range(4):
            for parameter in layer.parameters():
                parameter.grad = normal(*parameter.shape, seed=step).detach()
            optim.clip_grad_norm(layer.parameters(), 1.0)
            optimizer.step()
            if step == 1:
                layer.weight.data[0] = 3
        return wide(layer.weight), optimizer.state[layer.weight]["master"]

    with profile() as ran:
        weight, master = train()
    with reference():
        _, expected = train()
    ways = {"adam_update": "generated cpu kernel", "global_norm": "cpu kernel", "scale_all": "cpu kernel"}
    assert {(x.name, x.implementation) for x in ran.rows if x.name in ways} == set(ways.items())
    np.testing.assert_allclose(master, expected, rtol=3e-7, atol=1e-7)
    np.testing.assert_array_equal(weight, master.astype("bfloat16").astype("f8"))
    assert np.all(weight[0] == 3) and np.any(master[0] != 3)
