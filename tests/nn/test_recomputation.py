"""`recompute` changes memory and nothing else, whatever blocks share and however they get it."""

import gc
import operator
import random
import tracemalloc
from contextlib import nullcontext

import numpy as np
import pytest

import tinygrad_gpt as tg
from tests.tensor.test_programs_against_pytorch import LINES
from tinygrad_gpt import nn, optim
from tinygrad_gpt.backend.random import seeded
from tinygrad_gpt.models import GPT2, Llama
from tinygrad_gpt.nn.recomputation import recomputing

# What a block does to its `y`, which it has made from `x`. Its owner is `parent`, and `shared` is a dict.
BODIES = {
    "a dict": "shared['first'] = shared.get('first', y.tanh()); y = y.sin() * shared['first']",
    "a dict that is read later": "shared[self] = (y.exp() + 1).log()",
    "a closure": "y = y.tanh() * outer()",
    "a parent's weight": "y = (y * parent.gain).tanh() + parent.head(y)",
    "an attribute": "parent.last = y = y.tanh() * getattr(parent, 'last', x)",
    "a Buffer in a list": "y = y.tanh() * self.means[0]; self.means[0] = self.means[0] * 0.5 + y.detach().mean()",
    "a Buffer in place": "y = (y * self.means[0]).tanh(); self.means[0] += 1; y = y * self.means[0]",
    "a Buffer's array": "y = (y * self.means[0]).tanh(); self.means[0].data[...] += 1",
    "a Buffer that is assigned": "y = (y * (self.means[0] + 0)).tanh(); self.means[0].assign(self.means[0] + 1)",
    "batch norm": "y = self.norm(y).tanh()",
    "a write": "y = y.exp(); z = y * y; y += 1; y[0] = 3; y[:, 1] *= x[:, 2]; y = y.tanh() + z.tanh()",
    "a write to a view": "y = y.tanh(); z = y * y; row = y[1]; row *= 2; y = (y * z).sin()",
    "a write under no_grad": "y = y.tanh(); z = y * y\nwith tg.no_grad(): y += 1\ny = (y * z).sin()",
    "a write to what it shares": "shared[0] = z = y.tanh(); y = (z * z).sin(); z.detach()[0] = 5",
    "a write to what it was shared": "y = (y * shared.setdefault(0, y.exp())).sin(); shared[0].data[0] = 5",
    "a write through detach": "y = y * 2; y.detach()[0] = 5; y = y.sin()",
    "a write to its input": "z = (x * x).tanh(); x *= 2; y = y * z + x",
    "a write to a constant": "c = x.detach() * 1; y = (y * c).tanh(); c += 1; y = y * c",
    "a write to a mask": "m = y > 0; y = tg.where(m, y, y * 3).tanh(); m[0] = True; y = y * m",
    "a numpy array": "a = np.ones(4, 'f'); y = (y * a).tanh(); a += 1; y = y * a",
    "a forward hook": "with self.linear.register_forward_hook(lambda m, i, o: tripled(o)): y = self.linear(y)",
    "a backward hook": "with self.linear.register_full_backward_hook(lambda m, i, o: (i[0] * 2,)): z = self.linear(y)\n"
    "y = z.tanh()",
    "a Tensor's hook": "z = y.tanh(); z.register_hook(tripled); y = z.sin() * z; del z",
    "a hook after the use": "z = y.tanh(); y = z.sin() * z; z.register_hook(tripled); del z",
    "retain_grad": "z = y.tanh(); z.retain_grad(); retained.append(z); y = z.sin() * z",
    "dropout": "y = nn.functional.dropout(y.tanh(), 0.5) + tg.randn_like(y) * y",
    "attention": "y = nn.functional.scaled_dot_product_attention(y, x, y, None, 0.3)",
    "a user's op": "y = noisy(y.tanh()).sin()",
    "a formula": "y = wave(y, parent.gain).tanh()",
    "several values": "a, b = y.tanh().split(2, axis=1); y = tg.concatenate([b * a, a.sort(dim=1)[0]], 1)",
    "a branch": "y = y.tanh() if y.sum().item() > 0 else y.sin(); y = y * y[y > 0].sum()",
    "nesting": "y = call(lambda z: call(self.linear, z.tanh()).sin() * x, y).tanh()",
    "an auxiliary loss": "nn.add_loss('size', (y.tanh() ** 2).mean()); y = y.sin()",
    "a gradient": "y = y * tg.grad(lambda z: self.linear(z).tanh().sum())(y)",
    "a backward of its own": "(self.linear(x.detach()).tanh() ** 2).sum().backward(); y = y.tanh()",
    "a frozen weight": "y = (y * parent.gain.requires_grad_(False)).tanh(); parent.gain.requires_grad = True",
    "its input itself": "y = x",
}


@tg.fused
def wave(x, gain):
    return (x * gain).sin() * x


@tg.op
def noisy(x):
    noise = tg.array_module(x).asarray(tg.rand(*x.shape).numpy())
    return x * noise, lambda grad: grad * noise


class Block(nn.Module):
    def __init__(self):
        self.linear, self.norm, self.means = nn.Linear(4, 4), nn.BatchNorm1d(4), [nn.Buffer([1.5])]

    def forward(self, x, body, names):
        exec(body, names := names | {"self": self, "x": x, "y": self.linear(x)})
        y = names["y"]
        names.clear()  # as a function's variables go when it returns
        return y


def outcome(body, call, device, wrap):
    """The losses of some steps, and all that they leave behind."""
    with seeded(0):
        parent, log, found = nn.Module(), [], []
        parent.blocks, parent.head, parent.gain = [Block(), Block()], nn.Linear(4, 4), nn.Parameter(tg.randn(4))
        data = tg.randn(3, 4).to(device)
    optimizer = optim.SGD(parent.to(device).parameters(), lr=0.05)

    @wrap
    def step():
        optimizer.zero_grad()
        vars(parent).pop("last", None)
        x, scale, shared, retained = data * parent.gain, parent.gain.exp(), {}, []
        names = {"parent": parent, "shared": shared, "retained": retained, "log": log, "call": call}
        names |= {
            "tripled": lambda grad: log.append(2) or grad * 3,
            "outer": lambda: scale,
            **globals(),
        }
        with nn.collect() as extras:
            for block in (*parent.blocks, parent.blocks[0]):
                x = call(block, x, body, names=names)
        loss = extras.added_to(sum((value * value).mean() for value in (x, *shared.values())))
        (loss * 0.5).backward(retain_graph=True)
        loss.backward()
        optimizer.step()
        return [loss.detach(), *(z.grad.copy() for z in retained)]

    with seeded(1):
        for _ in range(4):
            found += [x.numpy() for x in step()]
    return [*found, *(x.numpy() for x in parent.state_dict().values()), np.array(log)]


@pytest.mark.parametrize("way", ["plain", "captured", "cuda"])
@pytest.mark.parametrize("name", BODIES)
def test_all_is_as_without_it(name, way, request):
    device = request.getfixturevalue("cupy") and "cuda" if way == "cuda" else "cpu"
    expected = outcome(BODIES[name], lambda function, *args, **kwargs: function(*args, **kwargs), "cpu", lambda f: f)
    found = outcome(BODIES[name], nn.recompute, device, (lambda f: f) if way == "plain" else tg.capture)
    for ours, theirs in zip(found, expected, strict=True):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-5)


def program_outcome(lines, call):
    a, b, c, weights, tiebreak = map(tg.Tensor, np.random.default_rng(0).standard_normal((5, 4, 4)))
    leaves = a.requires_grad_(), b.requires_grad_()
    names = {"a": a, "b": b * 1, "c": c, "d": a * b}

    def finish(x):
        if x.requires_grad:
            (x * weights).sum().backward(retain_graph=True)

    scope = {"lib": tg, "np": np, "n": 4, "finish": finish, "tiebreak": tiebreak}
    try:
        call(exec, "\n".join(lines[:-2]), scope, names)
        exec("\n".join(lines[-2:]), scope, names)
        finish(sum(names[name] * (1 + index) for index, name in enumerate("abcd")))
    except (RuntimeError, TypeError, ValueError) as error:
        return type(error)
    return np.array([x.numpy() for x in (*map(names.get, "abcd"), *(x if x.grad is None else x.grad for x in leaves))])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_programs_of_writes_and_views_are_as_without_it():
    draw, ended = random.Random(0), 0
    for _ in range(400):
        lines = draw.choices([*LINES, *["A = (A * B).tanh()"] * 15], k=draw.randint(4, 10))
        lines = [line.translate({ord(name): draw.choice("abbbccddd") for name in "ABC"}) for line in lines]
        found, expected = (program_outcome(lines, call) for call in (nn.recompute, operator.call))
        if not isinstance(expected, type):  # where a graph refuses backward, its steps may still give the old values
            assert not isinstance(found, type), lines
            np.testing.assert_allclose(found, expected, 1e-9, 1e-9, err_msg="\n".join(lines))
            ended += 1
    assert ended > 80


def test_a_write_between_two_backward_passes_does_not_reach_the_second():
    lines = ["c = d + d * 2", "d[:, 0] += c[0]", "b = (c[0] * c.T).tanh()", "finish(b)", "c[1:, :2] = d[:-1, 1:3] * 2"]
    np.testing.assert_allclose(program_outcome(lines, nn.recompute), program_outcome(lines, operator.call))


def test_a_weight_that_is_changed_before_backward_is_refused_as_without_it():
    linear = nn.Linear(2, 2)
    loss = nn.recompute(lambda x: linear(x).tanh().sum(), tg.ones(2, requires_grad=True))
    linear.weight.assign(tg.ones(2, 2))
    with pytest.raises(RuntimeError, match="changed after the forward"):
        loss.backward()


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(("kind", "preset"), [(GPT2, "mini"), (Llama, "llama-mini")])
def test_a_step_takes_far_less_memory(kind, preset, hooked):
    model = kind.from_preset(preset, embed_dim=32, num_layers=10, vocab_size=8, dropout=0.1)
    ids = np.zeros((2, 64), int)
    for block in model.blocks if hooked else ():
        block.feed_forward.register_forward_hook(lambda module, inputs, y: y.register_hook(lambda grad: None) and None)

    def bytes_kept_and_at_the_peak(recompute):
        gc.disable()
        tracemalloc.start()
        try:
            with tg.reference(), recomputing(model) if recompute else nullcontext():  # kernels reuse earlier memory
                loss = model.loss(ids, ids)
                kept = tracemalloc.get_traced_memory()[0]
                loss.backward()
            return np.array([kept, tracemalloc.get_traced_memory()[1]])
        finally:
            tracemalloc.stop()
            gc.enable()

    assert (bytes_kept_and_at_the_peak(True) < bytes_kept_and_at_the_peak(False) / 4).all()
