"""Does the GPU give the CPU's answers? Each part yields (what, test) pairs, and one that fails stops no other."""

import functools
import importlib
import pkgutil
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from bench.harness.card import fastest_dtype, total_bytes
from tinygrad_gpt import KernelWarning, Tensor, backend, capture, manual_seed, no_grad, optim, reference
from tinygrad_gpt.kernels import cuda, updates
from tinygrad_gpt.kernels.cuda.ops.attention import dropout_is_sound
from tinygrad_gpt.kernels.cuda.ops.first_use import CHECKS
from tinygrad_gpt.kernels.generator.program import writer_for
from tinygrad_gpt.models import GPT2, Llama
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.training import Recipe, train

Checks = Iterator[tuple[str, Callable[[], str]]]
DTYPES = ("float32", "bfloat16")
GRADIENT_TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}  # of a gradient's length
# Real widths and vocabularies, but few layers, since the CPU has to follow.
MODELS: dict[str, Callable[..., Any]] = {
    "GPT-2": functools.partial(GPT2.from_preset, "small", num_layers=2),
    "Llama": functools.partial(Llama.from_preset, "smollm2-135m", num_layers=2),
}
OPTIMIZERS: dict[str, Callable[[Any], optim.Optimizer]] = {
    "AdamW": lambda model: optim.AdamW(model.parameters()),
    "SGD": lambda model: optim.SGD(model.parameters(), momentum=0.9),
    "Muon": lambda model: optim.Muon([weight for weight in model.blocks.parameters() if weight.ndim == 2]),
}
TIME = 128
MANY_ROWS = 43_008  # times 50,304 logits is past 2^31
MINI_STEPS = 200


class NotApplicable(Exception):
    """This card cannot do it."""


def _needs(dtype: str) -> None:
    if dtype == "bfloat16" and not backend.supports_bfloat16("cuda"):
        raise NotApplicable("bfloat16 needs a card from Ampere on")


def _require(holds: object, finding: str) -> str:
    if not holds:
        raise AssertionError(finding)
    return finding


def _built(family: str, **changes: Any) -> Any:
    """With weights that bfloat16 holds exactly, so that every dtype starts from the same model."""
    manual_seed(0)
    with reference():  # the CPU's kernels are not on trial, and may lack their compiler
        return MODELS[family](**changes).to("bfloat16").to("float32")


def _batch(model: Any) -> tuple[Any, Any]:
    ids = np.random.default_rng(0).integers(0, model.config.vocab_size, (2, TIME + 1))
    return ids[:, :-1], ids[:, 1:]


def _passes(dtype: str, check: Callable[..., Any], *arguments: Any) -> str:
    _needs(dtype)
    return _require(check(*arguments), "")


def kernels() -> Checks:
    """The first-use check of every hand-written kernel, and those of the generator and of the optimizers."""
    names = [module.name for module in pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")]
    for name in (*names, updates.__name__):
        importlib.import_module(name)
    yield "generated kernels", functools.partial(_passes, "float32", writer_for, "cuda")
    yield "cudnn's dropout", functools.partial(_passes, "bfloat16", dropout_is_sound)
    for run, passes in CHECKS.items():
        for dtype in DTYPES[run.__name__.startswith(("cudnn", "dot_products")) :]:
            yield f"{run.__name__}, {dtype}", functools.partial(_passes, dtype, passes, backend.as_dtype(dtype))


def unpooled() -> Checks:
    """For compute-sanitizer, which cannot see an overrun that stays inside the pool's memory."""
    backend.device_module("cuda").cuda.set_allocator(None)
    return ((what, test) for what, test in kernels() if "cudnn" not in what)


def _loss_and_gradients(family: str, device: str, dtype: str, dropout: float) -> tuple[float, dict[str, Any]]:
    # cuDNN's dropout has a mask of its own, so attention drops nothing here.
    model = _built(family, **({"dropout": dropout, "attention_dropout": 0.0} if dropout else {})).to(device, dtype)
    loss = model.loss(*_batch(model))
    loss.backward()
    return loss.item(), {name: p.grad.numpy().astype(np.float32) for name, p in model.named_parameters()}


@functools.lru_cache(maxsize=1)
def _on_the_cpu(family: str, dropout: float) -> tuple[float, dict[str, Any]]:
    with reference():  # which also spares the wait for the CPU's kernels to compile
        return _loss_and_gradients(family, "cpu", "float32", dropout)


def _gradients(family: str, dtype: str, dropout: float) -> str:
    _needs(dtype)
    (loss, grads), (cpu_loss, wanted) = (
        _loss_and_gradients(family, "cuda", dtype, dropout),
        _on_the_cpu(family, dropout),
    )
    errors = {name: float(np.linalg.norm(grads[name] - x) / np.linalg.norm(x)) for name, x in wanted.items()}
    worst, allowed = max(errors, key=lambda name: errors[name]), GRADIENT_TOLERANCE[dtype]
    return _require(
        abs(loss / cpu_loss - 1) < allowed / 10 and all(error < allowed for error in errors.values()),
        f"loss {loss:.5f} against {cpu_loss:.5f}; the worst gradient, {worst}, is off by {errors[worst]:.1e}",
    )


def _repeats(name: str) -> str:
    def run(wrap: Callable[[Any], Any]) -> list[Any]:
        model = _built("GPT-2", dropout=0.1).to("cuda", fastest_dtype())
        optimizer = OPTIMIZERS[name](model)

        @wrap
        def step(ids: Any, targets: Any) -> Tensor:
            loss: Tensor = model.loss(ids, targets)
            loss.backward()
            optim.clip_grad_norm(model.parameters(), 1.0)
            optimizer.step()
            model.zero_grad()
            return loss

        losses = [step(*_batch(model)) for _ in range(4)]
        _require(getattr(step, "replays", 2) == 2, f"it was not replayed: {getattr(step, 'obstacle', '')}")
        weights = [state["master"].get() if "master" in state else x.numpy() for x, state in optimizer.state.items()]
        return [*(loss.numpy() for loss in losses), *weights]

    differing = sum(int((a != b).sum()) for a, b in zip(run(lambda step: step), run(capture), strict=True))
    return _require(not differing, f"{differing} losses and weights differ")


def _many_rows() -> str:
    """Copies of a few rows must give the loss of those few."""
    model, rng = _built("GPT-2").to("cuda", fastest_dtype()), np.random.default_rng(0)
    if MANY_ROWS * model.config.vocab_size * model.head.weight.itemsize > total_bytes() / 2:  # others run beside this
        raise NotApplicable("they would take more than half of the card's memory")
    x, targets = rng.standard_normal((8, model.config.embed_dim)), rng.integers(0, model.config.vocab_size, 8)
    few, many = (
        F.linear_cross_entropy(
            Tensor(np.tile(x, (copies, 1)), dtype=model.dtype, device="cuda"),
            model.head.weight,
            None,
            np.tile(targets, copies),
        ).item()
        for copies in (1, MANY_ROWS // 8)
    )
    return _require(abs(many / few - 1) < 1e-3, f"loss {many:.5f} against {few:.5f}")


def training() -> Checks:
    for family, dropout in (("GPT-2", 0.0), ("Llama", 0.0), ("GPT-2", 0.1)):
        for dtype in DTYPES:
            yield f"{family}, {dtype}, dropout {dropout}", functools.partial(_gradients, family, dtype, dropout)
    for name in OPTIMIZERS:
        yield f"a graph gives the bits of plain steps, with {name}", functools.partial(_repeats, name)
    yield "more than 2^31 logits", _many_rows


@mock.patch("tinygrad_gpt.models.quantized.MAX_EXACT_ROWS", sys.maxsize)  # a long pass would round its inputs too
def _decodes(family: str, dtype: str, int8: bool) -> str:
    """The CPU scores the GPU's tokens in one pass, so a near tie that falls the other way does no harm."""
    _needs(dtype)
    on_gpu, on_cpu = _built(family).to("cuda", dtype), _built(family)
    if int8:
        on_gpu.quantize()
        with reference():
            on_cpu.quantize()
    errors = []
    for result in on_gpu.generate([[1, 2, 3], [4]], 40, top_k=50, top_p=0.9, seed=0, stop_tokens=(), details=True):
        with reference(), no_grad():
            scores = F.log_softmax(on_cpu(result.ids[:-1])).numpy()[0, len(result.prompt) - 1 :]
        errors += list(abs(scores[np.arange(len(scores)), result.new_ids] - result.log_probs))
    return _require(np.max(errors) < 2 * GRADIENT_TOLERANCE[dtype], f"log-probabilities off by {np.max(errors):.1e}")


def decoding() -> Checks:
    for family in MODELS:
        for dtype, int8 in (("float32", False), ("bfloat16", False), ("float32", True)):
            yield f"{family}, {dtype}{', int8' * int8}", functools.partial(_decodes, family, dtype, int8)


def _final_loss(device: str) -> float:
    recipe = Recipe.load("gpt2-mini").replace({"train.plot": False, "train.sample_tokens": 0}, steps=MINI_STEPS)
    with tempfile.TemporaryDirectory() as folder:
        return float(train(None, None, recipe, out=f"{folder}/run", device=device, quiet=True).metrics[-1]["val_loss"])


def mini() -> Checks:
    def compare() -> str:
        on_gpu, on_cpu = _final_loss("cuda"), _final_loss("cpu")
        return _require(abs(on_gpu / on_cpu - 1) <= 0.02, f"held-out loss {on_gpu:.4f}, and {on_cpu:.4f} on the CPU")

    yield f"{MINI_STEPS} steps of mini end within 2% of the CPU", compare


def run(checks: Checks) -> bool:
    """A fallback counts as a failure, but the test goes on, so that it also tells whether the fallback is right."""
    all_passed = True
    for what, test in checks:
        start, result = time.perf_counter(), "ok"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", KernelWarning)
            try:
                finding = test()
            except NotApplicable as reason:
                result, finding = "n/a", str(reason)
            except AssertionError as error:
                result, finding = "FAILED", str(error)
            except Exception:
                result, finding = "FAILED", traceback.format_exc()
        fallbacks = [str(each.message) for each in caught if each.category is KernelWarning]
        result = "FAILED" if fallbacks else result
        line = f"{result:<7}{what} ({time.perf_counter() - start:.1f} s) {finding}"
        print(line.rstrip(), *fallbacks, sep="\n       ")
        all_passed &= result != "FAILED"
    return all_passed


if __name__ == "__main__":
    parts = {part.__name__: part for part in (kernels, unpooled, training, decoding, mini)}
    sys.exit(not run(parts[sys.argv[1]]()))
