"""A captured function's Python runs on every call, so it follows whatever that reads or changes."""

import contextlib
import dataclasses
import itertools
import random
import threading
import types
import warnings

import numpy as np
import pytest

import tinygrad_gpt as tg
from tests.training import tiny
from tinygrad_gpt import Tensor, capture, nn, op, optim
from tinygrad_gpt.models import GPT2
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.tensor.operation import VJP
from tinygrad_gpt.training import train

DIVISOR = 1.0


def both_ways(make, arguments=None):
    """`make()` gives a function, and a change to make before its sixth call. Gives the captured one."""
    results = []
    for wrap in (lambda function: function, capture):
        tg.manual_seed(0), random.seed(1), np.random.seed(0)
        function, change = make()
        function, outputs = wrap(function), []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for index in range(9):
                if index == 5:
                    change()
                outputs.append(function(arguments(index) if arguments else tg.randn(8, 32)).numpy())
        results.append(outputs)
    np.testing.assert_equal(*results)
    return function


def nothing():
    pass


@dataclasses.dataclass(slots=True)
class Slots:
    divisor: float = 1.0


@pytest.mark.parametrize(
    "new", [lambda: type("Config", (), {}), lambda: types.ModuleType("config"), Slots, lambda: lambda: 0]
)
def test_an_attribute_of_a_class_a_module_slots_or_a_function(new):
    def make():
        config = new()
        config.divisor = 1.0
        return lambda x: x / config.divisor, lambda: setattr(config, "divisor", 2.0)

    assert both_ways(make).replays == 7


class Plain:
    def divided(self, x):
        return x / DIVISOR


class Replayable(nn.Module):
    replayable = True  # which nothing reads

    def forward(self, x):
        return x / DIVISOR


@pytest.mark.parametrize("kind", [Plain, Replayable])
def test_a_global_that_a_method_names(kind, monkeypatch):
    def make():
        monkeypatch.setitem(globals(), "DIVISOR", 1.0)
        thing = kind()
        return lambda x: thing(x) if kind is Replayable else thing.divided(x), lambda: globals().update(DIVISOR=2.0)

    assert both_ways(make).replays == 7


def test_a_patched_function_of_the_library(monkeypatch):
    def make():
        monkeypatch.undo()
        layer = nn.GELU()
        return layer, lambda: monkeypatch.setattr(F, "gelu", lambda x, *_, **__: -x)

    assert both_ways(make).replays


@pytest.mark.parametrize("draw", [lambda: random.random(), lambda: np.random.rand()])
def test_a_draw_from_a_global_generator(draw):
    assert both_ways(lambda: (lambda x: x + 1 if draw() < 0.8 else x * 2, nothing)).replays


def test_an_element_of_an_array():
    def make():
        array = np.ones(2)
        return lambda x: x * float(array[0]), lambda: array.fill(3)

    assert both_ways(make).replays == 7


def test_counts_that_are_an_argument():
    x = tg.arange(3.0)
    both_ways(lambda: (x.repeat_interleave, nothing), lambda index: Tensor(np.roll([1, 2, 3], index // 4)))


def test_threads_that_share_a_captured_function_get_their_own_answers():
    layer, wrong = nn.Linear(64, 64).requires_grad_(False), []
    captured = capture(lambda x: layer(x).tanh())

    def work(seed):
        for x in map(Tensor, np.random.default_rng(seed).standard_normal((100, 64, 64), np.float32)):
            wrong.append(not np.array_equal(captured(x).numpy(), layer(x).tanh().numpy()))

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert (len(wrong), sum(wrong)) == (400, 0) and captured.replays


def test_another_thread_may_read_a_value_or_write_to_an_input_in_the_middle_of_a_call():
    def in_a_thread(function):
        (thread := threading.Thread(target=function)).start()
        thread.join()

    def make():
        scale = tg.ones(32)

        def function(x):
            y, seen = x * scale, []
            in_a_thread(lambda: scale.assign(scale + 1))
            z = y.exp()
            in_a_thread(lambda: seen.append(z.sum()))
            return z * scale + seen[0]

        return function, nothing

    assert both_ways(make).replays


@pytest.mark.parametrize(
    ("make_optimizer", "change"),
    [
        (optim.AdamW, lambda group: group.update(params=group["params"][:1])),
        (optim.SGD, lambda group: group.update(momentum=0.9, dampening=0.5)),
        (optim.Muon, lambda group: group.update(ns_steps=1)),
        (optim.Muon, lambda group: group.update(lr=0.5, nesterov=False, adjust_lr_fn="match_rms_adamw")),
    ],
)
def test_a_change_to_an_optimizers_group_is_followed(make_optimizer, change):
    def make():
        a, b = weights = [nn.Parameter(tg.randn(8, 32)) for _ in range(2)]
        optimizer = make_optimizer(weights, 0.1)

        def step(x):
            a.grad = b.grad = None
            (loss := (a * b * x).sum()).backward()
            optimizer.step()
            return loss

        return step, lambda: change(optimizer.param_groups[0])

    assert both_ways(make).replays >= 4


def test_a_branch_on_the_schedule():
    def make():
        schedule = optim.WarmupCosine(optim.SGD([nn.Parameter([1.0])]), 2, 10)
        return lambda x: (schedule.step(), x * 2 if schedule.steps_done >= 4 else x + 0)[1], nothing

    assert both_ways(make).replays >= 5


@pytest.mark.parametrize("as_vjp", [False, True])
def test_an_op_may_give_its_input_on_only_some_calls(as_vjp):
    def clipped(grad):
        return grad if abs(grad).max() < 1 else grad / 10

    def joint(grad, needed, into):
        if into[0] is not None and abs(grad).max() < 1:
            into[0] += grad
            return into
        return [clipped(grad).copy()]

    @op
    def gate(x):
        return x if x.max() < 1 else x * 0.5, VJP(joint) if as_vjp else clipped

    def make():
        weight = nn.Parameter(tg.ones(8, 32))

        def gradient(x):
            weight.grad, h = None, weight * x
            (gate(h) * x + h * h).sum().backward()
            return weight.grad

        return gradient, nothing

    assert both_ways(make, lambda index: tg.full((8, 32), 5.0 if index in (4, 7) else 0.1)).replays >= 5


def test_an_op_may_give_a_row_of_a_table_or_write_to_an_argument():
    table, total = np.arange(8.0).reshape(4, 2), tg.zeros(2, dtype="float64")

    @op
    def add_row(total, index):
        total += table[int(index)]
        return table[int(index)], None, None

    captured = capture(lambda total, index: add_row(total, index) * 2)
    assert [captured(total, Tensor(index)).tolist()[0] for index in range(4)] == [0, 4, 8, 12]
    assert table.ravel().tolist() == list(range(8)) and total.tolist() == [12, 16] and captured.replays == 2


@pytest.mark.parametrize("argument", [lambda _: tg.randn(200, 130).T, lambda at: tg.randn(200, 140)[:, at : at + 130]])
def test_a_large_argument_need_not_be_contiguous(argument):
    assert both_ways(lambda: (lambda x: x.tanh().sum(0), nothing), argument).replays == 7


def test_a_leaf_may_be_made_inside_or_of_an_argument():
    def saliency(x):
        (x := Tensor(x, requires_grad=True)).tanh().sum().backward()
        return x.grad

    def in_place(x):
        x.requires_grad = True
        x.tanh().sum().backward()
        return x.grad

    assert both_ways(lambda: (saliency, nothing)).replays == 7
    assert both_ways(lambda: (in_place, nothing)).replays == 7


@pytest.mark.parametrize("patched", [(F, "gelu"), (optim.clipping, "global_norm"), (optim.adam, "adam_update")])
def test_train_calls_a_patched_function_on_every_step(patched, tmp_path, monkeypatch):
    calls, original = [], getattr(*patched)
    monkeypatch.setattr(*patched, lambda *inputs, **options: calls.append(1) or original(*inputs, **options))
    (tmp_path / "text.txt").write_text(tiny.TEXT, encoding="utf-8")
    seen = []
    recipe, callbacks = tiny.recipe(steps=8), [lambda _: seen.append(len(calls))]
    train(None, tmp_path / "text.txt", recipe, out=tmp_path / "run", device="cpu", quiet=True, callbacks=callbacks)
    assert len(seen) == 8 and all(np.diff([0, *seen]) > 0)


def test_train_follows_a_dropout_whose_rate_is_a_property(tmp_path):
    class Late(nn.Dropout):
        p = property(lambda self: 0.5 * (next(reads) > 12), lambda self, value: None)

    (tmp_path / "text.txt").write_text(tiny.TEXT, encoding="utf-8")
    recipe = tiny.Recipe().replace({key: x for key, x in tiny.SETTINGS.items() if key.startswith("train.")}, steps=16)
    for name, mode in (("replayed", contextlib.nullcontext), ("plain", tg.profile)):
        tg.manual_seed(0)
        model, reads = GPT2.from_preset("mini", **tiny.SHAPE), itertools.count()
        model.dropout = Late()
        with mode():
            train(model, tmp_path / "text.txt", recipe, out=tmp_path / name, device="cpu", quiet=True)
    assert next(reads) > 14
    tiny.assert_identical(tmp_path / "replayed", tmp_path / "plain")


@pytest.mark.parametrize(
    "start",
    [lambda x: x * 1, lambda _: tg.zeros(8, 32), lambda _: tg.arange(32.0), lambda _: Tensor([1.0] * 32)],
    ids=["computed", "zeros", "arange", "list"],
)
def test_an_op_may_overwrite_its_input_and_give_a_buffer_of_its_own(start):
    scratch = np.zeros((8, 32), np.float32)

    @op
    def bumped(x):
        x += 1
        scratch[...] = x
        return scratch, None

    assert both_ways(lambda: (lambda x: x * bumped(start(x)), nothing)).replays == 7


def test_a_function_that_never_settles_says_why_and_is_replayed_once_it_does():
    captured = capture(Tensor.tanh)
    with pytest.warns(tg.KernelWarning, match="tanh.*keeps changing"):
        for size in range(1, 10):
            captured(tg.ones(size))
    assert "shapes" in captured.obstacle
    for _ in range(12):
        captured(tg.ones(4))
    assert captured.replays and captured.obstacle is None


def test_a_profiles_columns_make_room_for_a_long_name():
    @op
    def an_op_whose_name_is_longer_than_any_of_the_librarys(x):
        return x, None

    with tg.profile() as ran:
        an_op_whose_name_is_longer_than_any_of_the_librarys(tg.ones(2)).sum()
    header, *rows = str(ran).splitlines()
    assert {row.index(" definition") + 1 for row in rows} == {header.index("ran as")}
