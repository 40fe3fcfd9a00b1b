"""When the GPU's fast paths are taken, that they give the definitions' results, and what is said when they are not."""

import gc
import tomllib
from types import SimpleNamespace

import numpy as np
import pytest

import tinygrad_gpt as tg
from tests.cuda.models import batch, built
from tests.cuda.real_libraries import ROOT
from tests.cuda.stand_in import cudnn
from tests.op_table import assert_close
from tests.training import tiny
from tinygrad_gpt import KernelWarning, Tensor, profile
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.training.loop.step import Stepper

pytestmark = pytest.mark.usefixtures("cupy")


def on_both_devices(function, *shapes):
    """In bfloat16 on the GPU, it must give the CPU's float32 value and gradients. Gives the GPU's profile."""
    values, results = [tg.randn(shape).astype("bfloat16") for shape in shapes], []
    for device, dtype in (("cpu", "float32"), ("cuda", "bfloat16")):
        leaves = [Tensor(x, True, dtype=dtype, device=device) for x in values]
        with profile() as ran, tg.reference() if device == "cpu" else tg.tf32(False):
            y = function(*leaves)
            y.backward(np.random.default_rng(0).integers(-8, 9, y.shape) / 8)
        results.append([y.numpy(), *(x.grad.numpy() for x in leaves)])
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected, 3e-2)
    return ran


@pytest.mark.parametrize(
    ("queries", "keys", "is_causal"), [(1, 1, True), (37, 37, True), (65, 65, True), (5, 9, False)]
)
def test_cudnn_takes_any_length(queries, keys, is_causal):
    ran = on_both_devices(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=is_causal, enable_gqa=True),
        *[(2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 8)],
    )
    assert ("attend", "cuda kernel") in {(row.name, row.implementation) for row in ran.rows} and not ran.slow_paths


@pytest.mark.parametrize(("family", "rate"), [("gpt2", "attention_dropout"), ("llama", "dropout")])
def test_cudnn_drops_with_a_mask_that_follows_the_seed_in_a_graph_too(card, family, rate):
    model = built(family, "cuda", "bfloat16", num_layers=1, **{rate: 0.5}).train()

    def losses(function, seed):
        tg.manual_seed(seed)
        with tg.no_grad():
            return [function(*batch(21)).item() for _ in range(4)]

    plain, captured = losses(model.loss, 0), tg.capture(model.loss)
    card.reset()
    assert losses(captured, 0) == plain and (card.launched["cudnn"], captured.replays) == (4, 2)
    assert len({*plain, *losses(model.loss, 1)}) == 8


def captured_attention(queries, keys):
    """A function that makes a call, and gives the value and the gradients."""
    qkv = [tg.randn(1, 2, time, 8).to("cuda", "bfloat16").requires_grad_() for time in (queries, keys, keys)]

    @tg.capture
    def step():
        y = F.scaled_dot_product_attention(*qkv, is_causal=queries == keys)
        y.square().sum().backward()
        results = [y.detach(), *(x.grad for x in qkv)]
        for x in qkv:
            x.grad = None
        return results

    return lambda: [x.numpy() for x in step()]


@pytest.mark.parametrize(("queries", "keys", "calls"), [(64, 64, 2), (130, 130, 2), (5, 128, 2), (5, 9, 0)])
def test_an_old_cudnn_gets_only_lengths_that_it_can_replay(card, monkeypatch, queries, keys, calls):
    tg.manual_seed(0)
    expected = captured_attention(queries, keys)()
    monkeypatch.setattr(cudnn, "backend_version", lambda: 91500)
    tg.manual_seed(0)
    call = captured_attention(queries, keys)
    call(), call(), card.reset()
    for actual, wanted in zip(call(), expected, strict=True):
        assert_close(actual, wanted, 3e-2)
    assert (card.launched["graph"], card.launched["cudnn"]) == (1, calls)


def test_a_graph_keeps_its_plan_and_the_next_is_not_built_on_its_stream(card):
    from tinygrad_gpt.kernels.cuda import flash

    call = captured_attention(64, 64)
    expected, _ = call(), call()
    flash.plan_for.cache_clear()
    gc.collect()
    np.testing.assert_equal(call(), expected)
    assert flash.plan_for(flash.Problem(1, 64, 64, 2, 2, 8, False, True, 1.0))


def test_a_dropout_whose_backward_draws_another_mask_is_not_used(card, monkeypatch):
    from tinygrad_gpt.kernels.cuda.ops.attention import dropout_is_sound

    mask, calls = cudnn._mask, iter(range(9))
    monkeypatch.setattr(cudnn, "_mask", lambda shape, p, *_: mask(shape, p, np.int64(next(calls))))
    with pytest.warns(KernelWarning, match="cuDNN's dropout failed its first-use check"):
        assert not dropout_is_sound.__wrapped__()


def test_a_plan_that_cannot_be_deterministic_is_made_without_and_says_so(card, monkeypatch):
    from tinygrad_gpt.kernels.cuda import flash

    def sdpa_backward(graph, *tensors, **options):
        if options["use_deterministic_algorithm"]:
            raise RuntimeError("not on this card")
        return describe(graph, *tensors, **options)

    describe = cudnn.pygraph.sdpa_backward
    monkeypatch.setattr(cudnn.pygraph, "sdpa_backward", sdpa_backward)
    with pytest.warns(UserWarning, match=r"no deterministic attention here \(not on this card\)"):
        plan = flash.plan_for.__wrapped__(flash.Problem(1, 64, 64, 2, 2, 8, False, True, 1.0))
    assert not plan.problem.deterministic


@pytest.mark.parametrize(
    ("dtype", "size", "options", "reason"),
    [
        ("float32", 8, {}, "takes bfloat16, and this is float32"),
        ("bfloat16", 12, {}, "this one is 12"),
        ("bfloat16", 8, {"attn_mask": np.tri(4, dtype=bool)}, "it has a mask"),
        ("bfloat16", 8, {"window": 2}, "a window"),
    ],
)
def test_a_profile_says_why_cudnn_did_not_run(dtype, size, options, reason):
    x = tg.randn(1, 2, 4, size).to("cuda", dtype)
    options = {name: Tensor(v, device="cuda") if name == "attn_mask" else v for name, v in options.items()}
    with profile() as ran:
        F.scaled_dot_product_attention(x, x, x, **options)
    assert str(ran).splitlines()[-1].startswith("Slower than it could be: 'attend'") and reason in str(ran)


def test_a_run_says_once_why_it_is_slower(tmp_path, capsys):
    from tinygrad_gpt.training import train

    (tmp_path / "text.txt").write_text(tiny.TEXT[:2000], encoding="utf-8")
    model = built("gpt2", "cpu", vocab_size=256, num_layers=1, max_seq_len=16)
    model.norm.register_forward_hook(lambda *_: None)
    settings = {key: value for key, value in tiny.SETTINGS.items() if key.startswith("train.")}
    recipe = tiny.Recipe().replace(settings | {"train.dtype": "float32"}, steps=4)
    train(model, tmp_path / "text.txt", recipe, out=tmp_path / "run", device="cuda")
    said = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Slower")]
    assert len(said) == 1 and "this is float32" in said[0]


def test_a_head_of_odd_width_is_padded_for_the_tensor_cores(monkeypatch):
    from tinygrad_gpt.kernels.cuda.ops import linear

    on_both_devices(F.linear, (8, 8), (8, 8))  # the first-use check has products of its own
    gemm, sizes = linear.gemm, set()
    monkeypatch.setattr(linear, "gemm", lambda a, b, *rest: (sizes.update(a.shape + b.shape), gemm(a, b, *rest)))
    on_both_devices(F.linear, (2, 128, 8), (257, 8), (257,))
    assert sizes == {8, 256, 320}


@pytest.mark.parametrize("bad", [3, -4])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, at: x[:, at],
        lambda x, at: x[None, ..., Tensor(at, device=x.device)],
        lambda x, at: x[0, at[1]],
        lambda x, at: x.gather(1, [at]),
        lambda x, at: x.index_select(1, at),
        lambda x, at: x.scatter(1, [at], 1.0),
        lambda x, at: x.scatter_add(1, [at], 1.0),
        lambda x, at: x.index_add(1, at, 1.0),
    ],
)
def test_an_index_out_of_range_raises_as_on_the_cpu(use, bad):
    for device in ("cpu", "cuda"):
        with pytest.raises(IndexError, match=f"(?i)index {bad} is out of bounds"):
            use(tg.ones(2, 3, device=device), [0, bad]).numpy()
    assert use(tg.ones(2, 3, device="cuda"), [2, -3]).tolist() == use(tg.ones(2, 3), [2, -3]).tolist()


@pytest.mark.parametrize(
    ("device", "accumulate", "second_ranks_rows"),
    [("cuda", 4, [range(4, 8), range(12, 16)]), ("cuda", 1, [range(2, 4)]), ("cpu", 2, [range(2, 4), range(6, 8)])],
)
def test_ranks_on_gpus_take_whole_passes_where_those_divide(device, accumulate, second_ranks_rows):
    from tinygrad_gpt.training.parallel import World

    world = World()
    world.rank, world.size = 1, 2
    recipe, parameters = tiny.recipe(accumulate=accumulate), [SimpleNamespace(device=device)]
    assert Stepper._own_passes(SimpleNamespace(recipe=recipe, world=world, parameters=parameters)) == second_ranks_rows


@pytest.mark.parametrize("extra", ["cuda12", "cuda13", "cuda-checks"])
def test_the_extras_ask_for_a_pathfinder_that_knows_cudnn(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert any(line.startswith("cuda-pathfinder>=1.7") for line in project["optional-dependencies"][extra])
