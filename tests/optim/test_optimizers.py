import math

import numpy as np
import pytest

import tinygrad_gpt as tg
from tests.op_table import assert_close
from tinygrad_gpt import nn, optim, profile, reference

OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.1}),
    ("Muon", {"lr": 0.1}),
    ("Muon", {"lr": 0.1, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}),
]
SHAPES = [(24, 40), (40, 24), (24, 40), (129, 131)]


def values(seed, shapes=SHAPES):
    return [np.random.default_rng([seed, i]).standard_normal(shape, np.float32) for i, shape in enumerate(shapes)]


def take_steps(optimizer, parameters, steps):
    for step in steps:
        for parameter, grad in zip(parameters, values(step, [p.shape for p in parameters]), strict=True):
            parameter.grad = grad
        optim.clip_grad_norm(parameters, 100.0)
        optimizer.step()
    return [parameter.numpy() for parameter in parameters]


def fresh(name, options, shapes=SHAPES):
    parameters = [nn.Parameter(value) for value in values(0, shapes)]
    return getattr(optim, name)(parameters, **options), parameters


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
def test_adams_first_step(kind, implementation):
    weight = nn.Parameter(1.0)
    weight.grad = 0.5
    kind([weight], lr=0.1, weight_decay=0).step()
    assert weight.item() == pytest.approx(0.9, abs=1e-7)


def test_the_kernels_match_the_definitions():
    shapes = [(), (1,), (7,), (33,), (16383,), (129, 131)]
    with profile() as ran:
        fast = take_steps(*fresh("AdamW", {"lr": 0.1}, shapes), [1, 2, 3])
    assert {row.implementation for row in ran.rows if row.name in ("adam_update", "global_norm", "scale_all")} == {
        "cpu kernel",
        "generated cpu kernel",
    }
    with reference():
        plain = take_steps(*fresh("AdamW", {"lr": 0.1}, shapes), [1, 2, 3])
    for actual, expected in zip(fast, plain, strict=True):
        assert_close(actual, expected, 1e-6)


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_a_loaded_state_continues_bit_for_bit(name, options):
    optimizer, parameters = fresh(name, options)
    halfway = [nn.Parameter(value) for value in take_steps(optimizer, parameters, [1, 2])]
    state = optimizer.state_dict()
    unbroken = take_steps(optimizer, parameters, [3, 4])
    resumed = getattr(optim, name)(halfway)
    resumed.load_state_dict(state)
    np.testing.assert_equal(take_steps(resumed, halfway, [3, 4]), unbroken)


@pytest.mark.peers
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_updates_match_pytorch(name, options):
    torch = pytest.importorskip("torch")
    theirs = [torch.nn.Parameter(torch.tensor(value)) for value in values(0)]
    optimizer = getattr(torch.optim, name)(theirs, **options)
    for step in (1, 2, 3):
        for parameter, grad in zip(theirs, values(step), strict=True):
            parameter.grad = torch.tensor(grad)
        torch.nn.utils.clip_grad_norm_(theirs, 100.0)
        optimizer.step()
    for start, ours, parameter in zip(values(0), take_steps(*fresh(name, options), [1, 2, 3]), theirs, strict=True):
        moved = parameter.detach().numpy() - start
        error = np.linalg.norm(ours - start - moved) / np.linalg.norm(moved)
        assert error < (5 * 2**-8 if name == "Muon" else 1e-5)  # theirs rounds to bfloat16 in each of five iterations


def test_groups_have_their_own_options_and_a_tied_weight_moves_once():
    a, b, unused = (nn.Parameter([1.0]) for _ in range(3))
    optimizer = optim.SGD([{"params": [a, a, unused]}, {"params": b, "lr": 0.25}], lr=0.5)
    (a + b).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    assert (a.grad.item(), unused.grad) == (0, None)
    optimizer.zero_grad()
    assert (a.item(), b.item(), unused.item(), a.grad) == (0.5, 0.75, 1, None)


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e30])
def test_clipping(scale, implementation):
    a, b = nn.Parameter([0.0]), nn.Parameter([0.0])
    a.grad, b.grad = [3 * scale], [4 * scale]
    assert optim.clip_grad_norm([a, b, a], 1.0).item() == pytest.approx(5 * scale, rel=1e-6)
    assert [a.grad.item(), b.grad.item()] == pytest.approx([min(3 * scale, 0.6), min(4 * scale, 0.8)], rel=1e-6)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_clipping_reports_a_norm_that_is_not_finite(bad, implementation):
    weight = nn.Parameter([0.0, 0.0])
    weight.grad = [bad, 2.0]
    assert not math.isfinite(optim.clip_grad_norm(weight, 1.0).item())
    assert weight.grad[1].item() == 2


def rates(kind, count, *arguments, **options):
    optimizer = optim.SGD([nn.Parameter(1.0)], lr=2.0)
    schedule, seen = kind(optimizer, *arguments, **options), []
    for _ in range(count):
        seen.append(optimizer.param_groups[0]["lr"])
        schedule.step()
    return seen


def test_schedules():
    assert rates(optim.WarmupCosine, 8, 2, 6, min_lr_ratio=0) == pytest.approx(
        [1, 2, 2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5, 0, 0]
    )
    assert rates(optim.WarmupLinear, 8, 2, 8, decay_fraction=0.5) == pytest.approx([1, 2, 2, 2, 2, 1.5, 1, 0.5])


@pytest.mark.parametrize("kind", [optim.WarmupCosine, optim.WarmupLinear])
@pytest.mark.parametrize(("warmup", "total"), [(0, 1), (0, 5), (5, 5), (9, 5)])
def test_schedule_edges(kind, warmup, total):
    assert all(0 < rate <= 2 for rate in rates(kind, total, warmup, total))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda w: optim.AdamW([]), "no parameters"),
        (lambda w: optim.AdamW(nn.Linear(1, 1)), "model.parameters"),
        (lambda w: optim.AdamW([w * 2]), "leaf"),
        (lambda w: optim.AdamW([w], lr=-1), "lr.*-1"),
        (lambda w: optim.AdamW([w], betas=(0.9, 1)), r"\(0.9, 1\)"),
        (lambda w: optim.SGD([{"params": [w]}, {"params": [w]}]), "two groups"),
        (lambda w: optim.Muon([w]), r"\(3,\).*AdamW"),
        (lambda w: optim.clip_grad_norm([w], 0), "max_norm"),
        (lambda w: optim.Adam([w]).load_state_dict(optim.SGD([w]).state_dict()), "no Adam"),
        (lambda w: optim.SGD([w]).load_state_dict(optim.SGD([w, tg.ones(1)]).state_dict()), r"\[2\].*\[1\]"),
    ],
)
def test_errors_name_the_values(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt(nn.Parameter(np.ones(3)))


@pytest.mark.parametrize("lr", ["1e-3", None])
def test_a_rate_that_is_no_number_is_named(lr):
    with pytest.raises(ValueError, match=f"lr must be 0 or more; got {lr!r}"):
        optim.SGD([nn.Parameter([1.0])], lr=lr)


def test_a_schedule_tells_each_groups_rate_and_loads_by_pytorchs_keyword():
    optimizer = optim.SGD([{"params": nn.Parameter([1.0]), "lr": lr} for lr in (1.0, 2.0)])
    schedule = optim.WarmupLinear(optimizer, warmup_steps=4, total_steps=8)
    optimizer.load_state_dict(state_dict=optimizer.state_dict())
    schedule.load_state_dict(state_dict={"steps_done": 1})
    assert schedule.get_last_lr() == [0.5, 1.0] and not isinstance(schedule, optim.WarmupCosine)
