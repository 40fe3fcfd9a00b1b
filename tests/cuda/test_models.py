"""Whole training steps on the CUDA path, against the same steps on the CPU."""

import numpy as np
import pytest

from tests.cuda.models import FAMILIES, batch, built
from tests.op_table import assert_close
from tinygrad_gpt import Tensor, manual_seed, nn, optim, profile
from tinygrad_gpt.models import load_model

pytestmark = pytest.mark.usefixtures("cupy")
OPTIMIZERS = {
    "adamw": lambda parameters: optim.AdamW(parameters, 1e-2, eps=1e-4),
    "adam": lambda parameters: optim.Adam(parameters, 1e-2, eps=1e-4, weight_decay=0.1),
    "sgd": lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9),
    "muon": lambda parameters: optim.Muon([p for p in parameters if p.ndim == 2], 0.02),
}
PLAIN = {"transfer", "reshape", "swapaxes", "add"}  # a sum this small is CuPy's


def step(model, optimizer, skip=False, time=16):
    """As the trainer takes it: two micro-batches, and no host read."""
    for seed in range(2):
        loss = model.loss(*batch(time, seed))
        (loss * 0.5).backward()
    norm = optim.clip_grad_norm(model.parameters(), 0.5)
    optimizer.step(unless=norm > (-1 if skip else 1e9))
    model.zero_grad()
    return loss


def weights(model):
    return {name: parameter.numpy().astype(np.float32) for name, parameter in model.named_parameters()}


def trained(family, device, dtype="float32", optimizer="adamw", time=16, **changes):
    model = built(family, device, dtype, **changes)
    optimizer = OPTIMIZERS[optimizer](model.parameters())
    manual_seed(1)
    return [step(model, optimizer, time=time).item() for _ in range(3)], weights(model)


@pytest.mark.parametrize(
    ("family", "optimizer", "dropout"),
    [("gpt2", "adamw", 0.1), ("llama", "muon", 0.0), ("post-norm", "sgd", 0.0), ("speedrun", "adam", 0.1)],
)
def test_training_in_float32_matches_the_cpu(family, optimizer, dropout):
    ours, theirs = (trained(family, device, optimizer=optimizer, dropout=dropout) for device in ("cuda", "cpu"))
    assert_close(ours[0], theirs[0], 1e-5)
    for name, weight in ours[1].items():
        assert_close(weight, theirs[1][name], 1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_bfloat16_gradients_match_the_cpu_and_all_the_work_is_in_kernels(family):
    on_gpu, on_cpu = built(family, "cuda", "bfloat16"), built(family, "cpu", "bfloat16").to("float32")
    with profile() as ran:
        loss = on_gpu.loss(*batch(64))
        loss.backward()
    expected = on_cpu.loss(*batch(64))
    expected.backward()
    assert loss.dtype == np.float32 and loss.item() == pytest.approx(expected.item(), rel=2e-3)
    for ours, theirs in zip(on_gpu.parameters(), on_cpu.parameters(), strict=True):
        wanted = theirs.grad.numpy()
        assert np.linalg.norm(ours.grad.numpy().astype(np.float32) - wanted) < 0.03 * np.linalg.norm(wanted)
    defined = {row.name.split()[0] for row in ran.rows if row.implementation == "definition"}
    assert defined - PLAIN == (set() if family == "gpt2" else {"index", "multiply", "cos", "sin", "cast"})  # the angles


@pytest.mark.parametrize(("family", "optimizer"), [("gpt2", "adamw"), ("llama", "muon"), ("gpt2", "sgd")])
def test_a_step_never_waits_for_the_host(card, family, optimizer):
    model = built(family, "cuda", "bfloat16")
    chosen = OPTIMIZERS[optimizer](model.parameters())
    step(model, chosen, time=64)  # the first-use checks do wait
    card.reset()
    step(model, chosen, time=64)
    assert card.waits == 0
    assert card.launched["cudnn"] == 2 * 2 * len(model.blocks)
    assert card.launched["sum_squares"] == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "muon"])
def test_a_skipped_step_leaves_no_trace(optimizer, dtype):
    results = []
    for skips in ([False, False], [True, False, True, False]):
        model = built("gpt2", "cuda", dtype, num_layers=1)
        chosen = OPTIMIZERS[optimizer](model.parameters())
        for skip in skips:
            step(model, chosen, skip, time=4)
        state = chosen.state_dict()["state"]
        results.append([weights(model), [{k: Tensor(v).numpy() for k, v in each.items()} for each in state.values()]])
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("make", [lambda p: optim.SGD(p, 1e-3), lambda p: optim.Adam(p, 1e-3)], ids=["sgd", "adam"])
def test_master_weights_keep_small_steps_and_yield_to_a_load(make, device):
    weight = nn.Parameter([1.0, 1.0], dtype="bfloat16", device=device)
    optimizer = make([weight])

    def steps(count):
        for _ in range(count):
            weight.grad = [1.0, 1.0]
            optimizer.step()
        return Tensor(optimizer.state[weight]["master"]).numpy()

    np.testing.assert_allclose(steps(1), 0.999, rtol=1e-6)
    assert weight.dtype == "bfloat16" and weight.tolist() == [1, 1]  # the step is below its precision
    np.testing.assert_allclose(steps(19), 0.98, rtol=1e-5)
    assert weight.tolist() == pytest.approx([0.98] * 2, abs=2e-3)
    weight.assign([5.0, 6.0])
    np.testing.assert_allclose(steps(1), [4.999, 5.999], rtol=1e-6)


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_checkpoint_moves_between_devices(devices, tmp_path):
    first = built("gpt2", devices[0], num_layers=1)
    optimizer = OPTIMIZERS["adamw"](first.parameters())
    step(first, optimizer)
    first.save_pretrained(tmp_path)
    second = load_model(tmp_path).to(devices[1])
    resumed = OPTIMIZERS["adamw"](second.parameters())
    resumed.load_state_dict(optimizer.state_dict())
    first.to(devices[1])  # and an optimizer follows its model
    step(first, optimizer), step(second, resumed)
    np.testing.assert_equal(weights(first), weights(second))


@pytest.mark.parametrize("family", FAMILIES)
def test_padding_masks_match_the_cpu(family):
    ids, mask = batch(6)[0], [[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0]]
    for options in ({}, {"last_only": True}):
        assert_close(*(built(family, device)(ids, mask=mask, **options).numpy() for device in ("cuda", "cpu")), 1e-5)


def test_lora_trains_as_on_the_cpu():
    losses = []
    for device in ("cuda", "cpu"):
        model = built("gpt2", device)
        nn.add_lora(model, 2)
        optimizer = OPTIMIZERS["adamw"]([p for p in model.parameters() if p.requires_grad])
        losses.append([step(model, optimizer).item() for _ in range(2)])
    assert_close(*losses, 1e-5)


def test_a_replaced_or_watched_norm_is_not_fused_away():
    model, seen = built("gpt2", "cuda"), []
    expected = model([1, 2]).numpy()
    model.blocks[0].feed_forward_norm.register_forward_hook(lambda *call: seen.append(call))
    assert_close(model([1, 2]).numpy(), expected, 1e-5)
    assert len(seen) == 1
