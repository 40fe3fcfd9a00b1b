"""The timed parts: each side on the cases of the targets, and where our time goes."""

import dataclasses
import functools
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from bench.gpu_check import targets
from bench.gpu_check.parts import SHAKESPEARE, SKIPPED
from bench.harness import card
from bench.harness.runner import measure
from bench.sides import ours
from tinygrad_gpt import backend, profile, randn
from tinygrad_gpt.models import GPT2
from tinygrad_gpt.training import Recipe, train

ROUNDS = 3


def time_side(side: str, folder: Path) -> int:
    """Each result is saved as it comes, in case the time runs out."""
    status = 0
    for case in (case for case in card.fitted(targets.CASES) if side in ("ours", *case.peers)):
        (timing,) = measure([(case, "ours")], "cpu", 1) if side == "cpu" else measure([(case, side)], "cuda", ROUNDS)
        targets.save(timing, folder)
        print(f"{case.name}: {timing.problem or f'{case.units / timing.seconds:,.0f} tokens/s'}")
        if timing.problem and (side in ("ours", "cpu") or "OutOfMemory" not in timing.problem):
            status = 1 if side in ("ours", "cpu") else SKIPPED  # the batches were chosen to fit us, and not a peer
    return status


def _milliseconds(work: Callable[[], object], repeats: int = 10) -> float:
    work()
    backend.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    backend.synchronize()
    return (time.perf_counter() - start) / repeats * 1e3


def _time_attention(batch: int, length: int) -> None:
    """What determinism costs in cuDNN's backward pass, in time and in memory."""
    from tinygrad_gpt.kernels.cuda.flash import Plan, Problem, plan_for

    q, k, v, grad, *grads = (randn(1, length, 12, 64).to("cuda", "bfloat16").data.repeat(batch, 0) for _ in range(7))
    for deterministic in (True, False):
        plan = plan_for(Problem(batch, length, length, 12, 12, 64, False, True, 0.125, 0.0, deterministic))
        if isinstance(plan, Plan):
            forward = _milliseconds(functools.partial(plan.forward, q, k, v))
            backward = _milliseconds(functools.partial(plan.backward, q, k, v, *plan.forward(q, k, v), grad, *grads))
            print(f"cuDNN attention, {deterministic=}: {forward:.2f} ms forward and {backward:.2f} ms backward")
            print(f"  with a workspace of {plan.graphs[1].get_workspace_size() / 1e6:,.0f} MB")


def time_ops() -> int:
    """A profile waits after each op, so its rows add up to more than a step takes."""
    if not (fitting := card.fitted([targets.SMALL])):
        print("n/a: one row of GPT-2 Small does not fit on this card")
        return SKIPPED
    case = dataclasses.replace(fitting[0], captured=False)
    step = ours.prepare(case, "ours", "cuda")
    print(f"{case.name}: {_milliseconds(step, 3):.1f} ms a step. By op:")
    with profile() as ran:
        step()
    print(ran, end="\n\n")
    del step  # its model and its optimizer
    if backend.supports_bfloat16("cuda"):
        _time_attention(case.batch, case.length)
    else:
        print("n/a: cuDNN's attention needs a card from Ampere on")

    model = GPT2.from_preset(case.model).to("cuda", card.fastest_dtype())
    count = min(256, model.config.max_seq_len - 1)
    for rules in ({"temperature": 0}, {}, {"top_k": 50}, {"top_p": 0.95}, {"repetition_penalty": 1.2}):
        elapsed = _milliseconds(functools.partial(model.generate, [1], count, **rules), 2)
        print(f"generate {count} with {rules}: {elapsed / count * 1e3:.0f} us a token")
    return 0


def shakespeare(text: Path) -> int:
    """The whole recipe, as a user runs it."""
    if not text.exists():
        print("there is no text; download Tiny Shakespeare, and name it with --shakespeare")
        return SKIPPED
    if not backend.supports_bfloat16("cuda"):
        print("n/a: in float32 the recipe takes longer than this check may")
        return SKIPPED
    recipe = Recipe.load("shakespeare-gpu").replace({"train.plot": False, "train.sample_tokens": 0})
    with tempfile.TemporaryDirectory() as folder:
        metrics = train(None, text, recipe, out=f"{folder}/run", device="cuda").metrics
    best = min(row["val_loss"] for row in metrics if "val_loss" in row)
    print(f"{'met' if best < targets.SHAKESPEARE_LOSS + 0.005 else 'MISSED'}: the best held-out loss is {best:.3f}")
    return 0


def main(part: str, folder: Path) -> int:
    if part == "shakespeare":
        return shakespeare(folder / SHAKESPEARE)
    return time_ops() if part == "profile" else time_side(part, folder)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
