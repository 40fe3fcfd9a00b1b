"""A LoRA step on examples of unequal length: ours as `train` takes it, and transformers with peft in three ways."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from bench.harness.cases import FLATTENED, PADDED, SHORTEST, Case
from bench.harness.runner import Work
from tinygrad_gpt import nn
from tinygrad_gpt.backend.host import thread_count
from tinygrad_gpt.models import load_model
from tinygrad_gpt.text.batches import Dataset
from tinygrad_gpt.text.sources import model_folder
from tinygrad_gpt.text.token_files import Tokens
from tinygrad_gpt.training import Recipe
from tinygrad_gpt.training.loop.step import Stepper
from tinygrad_gpt.training.parallel import World

RANK, EXAMPLES = 8, 256
SETTINGS: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.999), "weight_decay": 0.01}


def examples(case: Case) -> Dataset:
    """Their lengths are spread evenly from SHORTEST to the case's. The first half of each is its prompt."""
    draw = np.random.default_rng(0)
    lengths = np.linspace(SHORTEST, case.length, EXAMPLES).astype(np.int64)
    stops = lengths.cumsum()
    bounds = np.stack([stops - lengths, stops - lengths // 2, stops], axis=1)
    return Dataset(Tokens([draw.integers(0, 49000, stops[-1])]), case.length, bounds)


def prepare(case: Case, side: str, device: str) -> Work:
    """Every side takes the same examples in the same order, and each step has other lengths."""
    steps = our_steps(case) if side == "ours" else peft_steps(case, side)

    def step() -> None:
        next(steps)

    return step


def our_steps(case: Case) -> Iterator[float]:
    model = nn.add_lora(load_model(case.model), RANK).to(dtype=case.precision).train()
    recipe = Recipe().replace(batch_size=case.batch, kind="constant", **SETTINGS)
    stepper = Stepper(model, examples(case), recipe, World())
    return (float(stepper(step).loss) for step in itertools.count(1))


def peft_steps(case: Case, side: str) -> Iterator[float]:
    import peft
    import torch
    import transformers

    torch.set_num_threads(thread_count())
    transformers.logging.disable_progress_bar()
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder(case.model), dtype=case.precision)
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    model, data = peft.get_peft_model(base, config).train(), examples(case)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, fused=True, **SETTINGS)
    for step in itertools.count():
        spans = data.training_spans(0, step * case.batch, case.batch)
        # Padding on the right needs no mask under causal attention, and PyTorch's is fastest with none.
        passes = [data.batch(spans)] if side == PADDED else [data.batch([span]) for span in spans]
        given = {}
        if side == FLATTENED:  # transformers tells the examples apart by their positions
            given["position_ids"] = torch.cat([torch.arange(span.length) for span in spans])[None]
            passes = [(np.hstack([ids for ids, _ in passes]), np.hstack([targets for _, targets in passes]))]
        total, count = 0.0, sum(span.targets for span in spans)
        for ids, targets in (map(torch.from_numpy, each) for each in passes):
            loss = model(
                ids, labels=targets, shift_labels=targets, num_items_in_batch=count, use_cache=False, **given
            ).loss
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield total
