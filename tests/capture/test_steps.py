"""A captured function gives what the plain one gives: and a step that repeats its work is replayed."""

import copy
import gc
import warnings
import weakref

import numpy as np
import pytest

import tinygrad_gpt as tg
from tinygrad_gpt import KernelWarning, Tensor, capture, manual_seed, nn, no_grad, op, optim
from tinygrad_gpt.models import GPT2, Llama
from tinygrad_gpt.nn import functional as F

SIZES = {"num_layers": 1, "embed_dim": 16, "num_heads": 2, "vocab_size": 32}
MODELS = {
    "gpt2": lambda: GPT2.from_preset("mini", dropout=0.2, **SIZES),
    "llama": lambda: Llama.from_preset("llama-mini", dropout=0.2, **SIZES),
}


class SignSGD(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1e-2})

    def update(self, parameters, group):
        for parameter in parameters:
            parameter.data -= group["lr"] * tg.array_module(parameter.data).sign(parameter.grad.data)


OPTIMIZERS = {
    "adamw": lambda parameters: optim.AdamW(parameters, 1e-2),
    "sgd": lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9),
    "muon": lambda parameters: optim.Muon([p for p in parameters if p.ndim == 2], 0.02),
    "own": SignSGD,
}


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cupy")
    return request.param


def batches(count, odd=()):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 32, (3, 6) if index in odd else (2, 9)) for index in range(count)]


def both_ways(make, data, between=lambda index, *_: None):
    """`make()` gives a step, and what `between` needs. Gives the captured step, after comparing all results."""
    results = []
    for wrap in (lambda step: step, capture):
        manual_seed(0)
        step, *rest = make()
        step, outputs = wrap(step), []
        for index, batch in enumerate(data):
            outputs.append(step(batch))
            between(index, *rest)
        with no_grad():
            results.append([Tensor(y).numpy() for y in outputs])  # read only now: each must have stayed valid
    np.testing.assert_equal(*results)
    return step


def training(family="gpt2", optimizer="adamw", device="cpu", zero_first=False):
    model = MODELS[family]().to(device)
    chosen = OPTIMIZERS[optimizer](model.parameters())
    schedule = optim.WarmupCosine(chosen, 3, 12)

    def step(ids):
        if zero_first:
            model.zero_grad()
        loss = model.loss(ids[:, :-1], ids[:, 1:])
        loss.backward()
        optim.clip_grad_norm(model.parameters(), 0.5)
        chosen.step()
        schedule.step()
        if not zero_first:
            model.zero_grad()
        return loss

    return step, model, chosen


@pytest.mark.parametrize(
    ("family", "optimizer"), [("gpt2", "adamw"), ("llama", "muon"), ("gpt2", "sgd"), ("gpt2", "own")]
)
def test_the_plain_losses_under_a_schedule_dropout_and_another_shape(family, optimizer, device):
    assert both_ways(lambda: training(family, optimizer, device), batches(11, odd=[5])).replays >= 7


def test_a_steady_step_on_the_gpu_is_one_graph_and_never_waits(card):
    step = capture(training(device="cuda")[0])
    for batch in batches(3):
        card.reset()
        step(batch)
    assert (card.launched["graph"], card.waits) == (1, 0)


def test_gradients_that_the_step_leaves_can_be_read_and_kept(device):
    kept = []
    step = both_ways(
        lambda: training(device=device, zero_first=True),
        batches(5),
        lambda _, model, __: kept.append(model.norm.weight.grad),
    )
    np.testing.assert_equal(*([grad.numpy() for grad in half] for half in (kept[:5], kept[5:])))
    assert step.replays == 3


CHANGES = {
    "eval": lambda model, _: model.eval(),
    "dropout": lambda model, _: setattr(model.dropout, "p", 0.5),
    "rebound": lambda model, _: setattr(model.norm.weight, "data", model.norm.weight.data * 2),
    "frozen": lambda model, _: model.norm.requires_grad_(False),
    "adapter": lambda model, _: nn.add_lora(model, 2),
    "loaded": lambda model, _: model.load_state_dict({name: x * 0.5 for name, x in model.state_dict().items()}),
    "state loaded": lambda _, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    "state cleared": lambda _, optimizer: optimizer.state.clear(),
    "betas": lambda _, optimizer: optimizer.param_groups[0].update(betas=(0.5, 0.6)),
    "gradient": lambda model, _: model.loss([1, 2], [3, 4]).backward(),
    "seed": lambda *_: manual_seed(5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_takes_effect_and_replays_go_on(change):
    assert both_ways(training, batches(10), lambda index, *rest: index == 3 and CHANGES[change](*rest)).replays >= 4


def test_a_number_that_changes_needs_no_new_recording():
    def make():
        layer, settings, shift = nn.Embedding(32, 8), {"scale": 1.0}, 0.0

        def change(index):
            nonlocal shift
            settings["scale"], shift = (2.0 if index > 2 else settings["scale"]), (1.0 if index == 8 else shift)

        return no_grad()(lambda ids: layer(ids) * settings["scale"] + shift), change

    assert both_ways(make, batches(14), lambda index, change: change(index)).replays == 12


def counting():
    count, layer = 0, nn.Embedding(32, 8).requires_grad_(False)

    def step(ids):
        nonlocal count
        count += 1
        return layer(ids) * (1 + count // 5)

    return (step,)


def decaying():
    step, _, optimizer = training()

    def decayed(ids):
        optimizer.param_groups[0]["eps"] *= 10
        return step(ids)

    return (decayed,)


def drawing():
    generator = np.random.default_rng(0)
    return (lambda ids: Tensor(ids) * generator.random(),)


def appending():
    seen = []
    return (lambda ids: seen.append(0) or Tensor(ids, dtype="float32") * (len(seen) // 5),)


def hooked():
    step, model, _ = training()
    model.norm.register_forward_hook(lambda _, __, y: y * 2)
    return (step,)


def own_layer():
    class Counting(nn.Module):
        def forward(self, x):
            type(self).calls = getattr(self, "calls", 0) + 1
            return x * (self.calls // 5)

    return (nn.Sequential(nn.Embedding(32, 8).requires_grad_(False), Counting()),)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (lambda ids: Tensor(ids) * 1.0 * Tensor(ids).sum().item(),),
        lambda: (lambda ids: Tensor(ids % 7) + 1,),
        lambda: (lambda ids: Tensor(ids, dtype="float32") * int(ids[0, 0] > 29),),
        lambda: (lambda ids: Tensor(ids.tolist()) + 1,),
        *(counting, appending, drawing, decaying, hooked, own_layer),
    ],
)
def test_python_that_reads_values_or_keeps_state_is_replayed_too(make):
    assert both_ways(make, batches(12)).replays >= 8


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: (lambda ids: tg.ones(int(ids.sum())).exp(),), "its work keeps changing"),
        (lambda: (nn.Embedding(32, 8),), "outlives the next call"),
    ],
)
def test_what_cannot_be_replayed_runs_op_by_op_with_one_warning_that_says_why(make, cause):
    with pytest.warns(KernelWarning, match="cannot replay") as caught:
        step = both_ways(make, batches(30))
    assert (len(caught), caught[0].filename, step.replays) == (1, __file__, 0) and cause in step.obstacle


def test_a_layer_with_its_own_op_and_formula(device):
    factor = [1.0]

    @op
    def scaled(x):
        now = factor[0]
        return x * now, lambda grad: grad * now

    class Own(nn.Module):
        def __init__(self):
            self.table, self.gain = nn.Embedding(32, 8), nn.Parameter(tg.ones(8))

        @tg.fused
        def forward(self, ids):
            x = self.table(ids) + tg.randn(8, device=device) * tg.arange(8.0, device=device)
            return scaled(x * self.gain).tanh()[:, 1:].swapaxes(0, 1).reshape(-1, 8)

    def make():
        model, factor[0] = Own().to(device), 1.0
        optimizer = optim.Adam(model.parameters(), 0.1)

        def step(ids):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(ids), tg.zeros(16, dtype="int64", device=device))
            loss.backward()
            optimizer.step()
            return loss

        return (step,)

    assert both_ways(make, batches(6), lambda index: factor.__setitem__(0, index + 2.0)).replays == 4


def test_decoding_by_hand_with_a_cache(device):
    def make():
        model = MODELS["gpt2"]().to(device).eval()
        cache = model.new_cache(2)
        return (no_grad()(lambda ids: model(ids[:, :1], cache=cache)),)

    assert both_ways(make, batches(6)).replays == 4


def test_padding_masks_and_tensor_arguments():
    model = MODELS["gpt2"]().eval()

    @no_grad()
    def step(ids, *, mask):
        return {"logits": model(ids, mask=mask, last_only=True), "loss": model.loss(ids, ids, mask=mask)}

    captured = capture(step)
    for ids in batches(5):
        actual, expected = (each(Tensor(ids), mask=ids > 5) for each in (captured, step))
        assert all(actual[name].tolist() == expected[name].tolist() for name in ("logits", "loss"))
    assert captured.replays == 3


def test_a_bad_id_in_a_replay_is_refused_and_changes_nothing(device):
    step, model, _ = training(device=device)
    step = capture(step)
    for batch in batches(3):
        step(batch)
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match="token id 99 is out of range"):
        step(np.full((2, 9), 99))
    assert model.norm.weight.tolist() == before.norm.weight.tolist()
    assert np.isfinite(step(batch).item())


def test_reset_frees_a_recording_at_once():
    step = capture(training()[0])
    for batch in batches(3):
        step(batch)
    arena = weakref.ref(step.recordings.memory.arena)
    gc.disable()
    try:
        step.reset()
        assert arena() is None
    finally:
        gc.enable()


def test_a_profile_sees_every_op():
    step = capture(training()[0])
    for batch in batches(3):
        step(batch)
    with tg.profile() as ran:
        step(batch)
    assert "linear backward" in {row.name for row in ran.rows}


def test_train_replays_its_steps(tmp_path, monkeypatch):
    from tinygrad_gpt.kernels.capture.recording import Recording
    from tinygrad_gpt.training import Recipe, train

    replays, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda *call: replays.append(1) or replay(*call))
    recipe = Recipe.load("gpt2-mini").replace(
        steps=8, accumulate=2, num_layers=1, dropout=0.1, plot=False, sample_tokens=0
    )
    (text := tmp_path / "text.txt").write_text("to be or not to be " * 300)
    with warnings.catch_warnings(action="error"):
        captured = train(None, text, recipe, out=tmp_path / "a", device="cpu")
    assert len(replays) == 6
    with tg.profile():
        assert train(None, text, recipe, out=tmp_path / "b", device="cpu").val_loss == captured.val_loss
