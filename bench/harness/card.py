"""What this machine's GPU can do, so that a small card gets work that fits it."""

import dataclasses
from collections.abc import Sequence

from bench.harness.cases import Case
from tinygrad_gpt import backend, nn
from tinygrad_gpt.models import GPT2
from tinygrad_gpt.training import Recipe, memory

USABLE = 0.85  # of the card, since the estimate may be 15% low


def fastest_dtype() -> str:
    return "bfloat16" if backend.supports_bfloat16("cuda") else "float32"


def total_bytes() -> int:
    """Not what is free, since every process must choose the same work."""
    return int(backend.device_module("cuda").cuda.runtime.memGetInfo()[1])


def most_rows(case: Case) -> int:
    """In a training step of this case's GPT-2, by the trainer's own estimate."""
    with nn.init.skipped():
        model = GPT2.from_preset(case.model)
    recipe, value_bytes = Recipe().replace({"train.context": case.length}), backend.as_dtype(fastest_dtype()).itemsize
    need = memory.estimate(model, recipe, value_bytes, False, "cuda")
    return max(0, int((USABLE * total_bytes() - need.total(0)) // need.per_row))


def fitted(cases: Sequence[Case]) -> list[Case]:
    """Training on GPT-2 Small has its batch halved until it fits, and is left out if one row does not."""
    found = []
    for case in cases:
        batch = case.batch
        if (case.kind, case.model) == ("train", "small"):
            most = most_rows(case)
            while batch > most:
                batch //= 2
        if batch:
            found.append(
                dataclasses.replace(case, name=case.name.replace(f" {case.batch} x", f" {batch} x"), batch=batch)
            )
    return list(dict.fromkeys(found))
