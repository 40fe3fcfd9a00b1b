"""Random programs with state that changes. Captured, each call must give what it gives plainly, or the same error."""

import contextlib
import random
import warnings

import numpy as np
import pytest
from hypothesis import given, settings

import tinygrad_gpt as tg
from tests.strategies import seeds
from tinygrad_gpt import Tensor, capture, fused, nn, no_grad, op, optim
from tinygrad_gpt.nn import functional as F

# Each line sees the newest values `x` and `y`, and the state `s`. What it leaves in `x` is the next value.
LINES = """x = x * y + s.number
x = (x - y).tanh() / 2
x = s.layer(x).tanh()
x = s.norm(x)
x = s.formula(x, y)
x = s.own_op(x)
x = s.inner(x)
x = F.dropout(x, 0.3) + tg.randn(x.shape, device=x.device)
x = x.softmax(-1) @ s.layer.weight.T
x = x[:, ::-1] + x[:1]
x = tg.concatenate(x.chunk(2, 1)[::-1], 1)
x = x[s.order[: len(x)] % len(x)]
x = x * s.array; s.array[s.calls % 3] += 0.25
x = x * float(s.array[0]) + s.calls
x = x.exp().log1p() if s.calls % 3 else x.sin()
x = x + 1 if x.sum().item() > 0 else x - 1
x = x * (x > 0).sum().item() / x.size
x = x + x[x > 0.5].sum() / 1000
x = x.sort(dim=1).values
x = x + s.buffer
x = x * s.view
x = x + s.last.mean(0); s.last = x.detach()
s.kept.append(x.detach()[0])
s.kept.append(x.detach().numpy().sum())
s.kept.append(s.layer.weight.grad)
s.buffer += x.detach().mean(0) / 4
s.buffer[s.calls % 4] = x.detach()[0, 0]
s.buffer.data[1] = s.calls
s.buffer.assign(x[0])
s.buffer = s.buffer * 0.5 + 1
s.view *= 0.9
s.number = s.number * 0.9 + 0.01
x = x * 1; x += y
x = x * 1; x[0] = y[-1]; x[:, 1:3] *= 2
x = x.detach().copy(); s.kept.append(x[1]); x *= 3
x = x * 1; x.requires_grad and x.register_hook(lambda grad: grad * s.number)
x = s.finish(x); y = y.detach()
s.optimizer.step(); x, y = x.detach(), y.detach()
optim.clip_grad_norm(s.layer.parameters(), 0.5)
s.optimizer.zero_grad()
s.optimizer.param_groups[0]["lr"] *= 0.9
assert s.calls != 6""".splitlines()

# One of these may happen between two calls.
CHANGES = """s.number += 1
s.array = s.array * 2
s.order = s.order[::-1].copy()
s.layer.weight.data *= 0.5
s.layer.weight.data = s.layer.weight.data * 0.5
s.layer.bias.requires_grad ^= True
s.layer.register_forward_hook(lambda _, __, y: s.kept.append(y.detach()) or y * 2)
s.buffer[2] = 7
s.last *= 0.5
s.norm.eps *= 10
s.rows += 1
s.formula = fused(lambda x, y: x.sigmoid() * y)
s.optimizer.zero_grad()
s.optimizer.state.clear()""".splitlines()


class State:
    def __init__(self, rows, width, device, wrap):
        tg.manual_seed(0)
        self.rows, self.calls, self.number, self.kept = rows, 0, 0.5, []
        self.array, self.order = np.linspace(0.5, 1, width, dtype=np.float32), np.arange(rows + 20)
        self.layer, self.norm = nn.Linear(width, width).to(device), nn.LayerNorm(width).to(device)
        self.optimizer = optim.AdamW(self.layer.parameters(), 0.01)
        self.buffer, self.last = tg.ones(width, device=device), tg.zeros(2, width, device=device)
        self.view = self.buffer[::-1]
        self.formula = fused(lambda x, y: (x * self.number).tanh() + y - y.mean(-1, keepdims=True))
        self.own_op = op(lambda x: (x * (factor := 1 + self.calls % 2), lambda grad: grad * factor))
        self.inner = wrap(lambda x: x.cos() * self.number)

    def finish(self, x):
        if x.requires_grad:
            x.square().mean().backward()
        return x.detach()


def outcomes(seed, device, wrap):
    draw = random.Random(seed)
    lines = [draw.choice(LINES) for _ in range(draw.randint(2, 9))]
    state = State(*draw.choice([(3, 4), (5, 16), (130, 128)][: 3 if device == "cpu" else 2]), device, wrap)

    def program(x):
        state.calls += 1
        names = {"x": x, "y": x, "s": state, "tg": tg, "F": F, "optim": optim}
        try:
            for line in lines:
                before = names["x"]
                exec(line, names)
                names["y"] = before if names["x"] is not before and "y = " not in line else names["y"]
            return state.finish(names["x"])
        finally:
            names.clear()

    function, results = wrap(program), []
    with no_grad() if draw.random() < 0.2 else contextlib.nullcontext():
        for _ in range(10):
            try:
                results.append(function(tg.randn(state.rows, len(state.array), device=device)))
            except (AssertionError, RuntimeError) as error:
                results.append(repr(error))
            if draw.random() < 0.2:
                exec(draw.choice(CHANGES), {"s": state, "fused": fused})
    results += [*state.kept, state.buffer, state.last, state.layer.weight, state.layer.weight.grad, state.array]
    return lines, [x.numpy() if isinstance(x, Tensor) else x for x in results], function  # read only now


def check(seed, device):
    """Gives the number of replays."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "capture cannot replay")
        (lines, plain, _), (_, captured, function) = (outcomes(seed, device, wrap) for wrap in (lambda f: f, capture))
    np.testing.assert_equal(captured, plain, err_msg="\n".join(lines))
    return function.replays


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_captured_equals_plain(device, request):
    if device == "cuda":
        request.getfixturevalue("cupy")
    replays = []

    @settings(max_examples=settings().max_examples * (5 if device == "cpu" else 1))
    @given(seeds)
    def compare(seed):
        replays.append(check(seed, device))

    compare()
    assert np.mean(replays) > 3
