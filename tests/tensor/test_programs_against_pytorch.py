"""Short random programs, run here and in PyTorch. They give the same values and gradients, or one of our errors."""

import random
import re

import numpy as np
import pytest
from hypothesis import given, settings

import tinygrad_gpt as tg
from tests.strategies import seeds

pytestmark = pytest.mark.peers

# A, B and C stand for any of the variables, each of which is a square matrix of side n.
LINES = """A = B * C
A = B + C * 2
A = B.tanh()
A = (B / 4).exp()
A = B @ C / n
A = B
A = B.clone()
A = B.detach()
A = B.T
A = B.transpose(0, 1)
A = B[:]
A = B[None][0]
A = B.flip(0)
A = B.clone().reshape(-1).reshape(n, n)
A = B[[1, 0, *range(2, n)]]
A += B
A += 1
A[lib.tensor(1)][0] = 3
A[lib.tensor(0)].mul_(B[1].clone())
A -= B[0]
A *= B
A *= 0.5
A /= 2
A **= 2
A.mul_(2)
A.zero_()
A.copy_(B)
A.clamp_(min=0)
A.masked_fill_(B > 0, 3.0)
A[0] = B[1]
A[0] = 2.0
A[1:, :2] = B[:-1, 1:3] * 2
A[:, 0] += B[0]
A[1, 2] *= 3
A[A > 0] = 0.5
A[B > 0] = C[B > 0]
A[[0, 2]] = B[:2]
A[[0, 1], [2, 0]] += B[0, :2]
A.T[0] = B[0] * 2
row = A[1]; row += B[0]
row = A[1]; A *= 2; B = C * row
for row in [A[0], A[2]]: row *= 2
with lib.no_grad(): A += B
with lib.no_grad(): A[0] = 7
with lib.no_grad(): A = B.T
A.data[0] = 7
A.data *= 0.5
A.detach()[1] = 3
A = C * (B + tiebreak).max(dim=1)[0] + (B + tiebreak).min(dim=0, keepdim=True).values
A = C * B.max(1)[0]
A = C * B.var(1) + B.std(0)
A = C * B.var(dim=1) + B.mean(0) + B.sum(dim=1, keepdim=True) / n
A = (B + tiebreak).sort(dim=1)[0]
A = B.sort(1)[0] * C
A = lib.cat(B.split(2, dim=1)[::-1], dim=1)
A = C * B.split(1)[0]
A = C + (B > 0).nonzero()[:1, :1].sum()
A = C * lib.meshgrid(B[0], C[0])[0]
A = lib.where(B > 0, B, C).cumsum(dim=0) / n
A = C * lib.tensor(np.array(B.detach().numpy()), device=B.device)
A = C * np.array([B[0, 0], B[0, 1]]).sum()
A = C * np.mean([B, B], 0)[0, 0]
A = C * np.r_[B[0]].sum()
finish(A)""".splitlines()

OUR_ERRORS = (
    "differs between numpy and PyTorch|would write to a leaf|changed after the forward|drop|indexing=|graph was freed"
)


def outcome(lib, lines, side, wrap=lambda program: program(), device="cpu"):
    """Each variable's values, then each leaf's gradient."""
    arrays = np.random.default_rng(0).standard_normal((5, side, side), np.float32)
    weights, tiebreak = (lib.tensor(array, device=device) for array in arrays[3:])

    def finish(x):
        if x.requires_grad:
            (x * weights).sum().backward(retain_graph=True)

    def program():
        a, b, c = (lib.tensor(array, device=device) for array in arrays[:3])
        leaves = a.requires_grad_(), b.requires_grad_()
        names = {"a": a, "b": b * 1, "c": c, "d": a * b}
        exec("\n".join(lines), {"lib": lib, "np": np, "n": side, "finish": finish, "tiebreak": tiebreak}, names)
        variables = [names[name] for name in "abcd"]
        finish(sum(x * (1 + index) for index, x in enumerate(variables)))
        return [x.detach() for x in variables] + [x.detach() * 0 if x.grad is None else x.grad for x in leaves]

    return [np.array(x.numpy()) for x in wrap(program)]


def replayed(program):
    captured = tg.capture(program)
    return [captured() for _ in range(3)][-1]


def check(seed, wrap, device):
    """Gives whether both ran to the end."""
    import torch

    draw = random.Random(seed)
    lines = [draw.choice(LINES) for _ in range(draw.randint(1, 6))]
    lines = [line.translate({ord(name): draw.choice("abbccdd") for name in "ABC"}) for line in lines]
    side = draw.choice([4, 4, 12, 130] if device == "cpu" else [4, 12])
    try:
        # With copies of what it saves, PyTorch gives the old value's gradient where it would raise, or be wrong.
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            expected = outcome(torch, lines, side)
    except (RuntimeError, TypeError):
        expected = None
    try:
        actual = outcome(tg, lines, side, wrap, device)
    except (RuntimeError, TypeError, ValueError) as error:
        assert re.search(OUR_ERRORS, str(error)), lines
        return False
    for ours, theirs in zip(actual, expected or (), strict=bool(expected)):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4 * np.abs(theirs).max(), err_msg="\n".join(lines))
    return expected is not None


WAYS = {"plain": lambda program: program(), "fused": lambda program: tg.fused(program)(), "captured": replayed}


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning:torch", "ignore::DeprecationWarning")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("way", WAYS)
def test_the_same_values_and_gradients_or_our_error(way, device, request):
    if device == "cuda":
        request.getfixturevalue("cupy")
    compared = []

    @settings(max_examples=settings().max_examples * (10 if device == "cpu" else 1))
    @given(seeds)
    def compare(seed):
        compared.append(check(seed, WAYS[way], device))

    compare()
    assert np.mean(compared) > 0.4
