"""Does training reach the loss that it should? It exits with 1 if not.

python -m bench.suites.training_quality nanogpt SHAKESPEARE
python -m bench.suites.training_quality fine-tune SHAKESPEARE
"""

import argparse
import json
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from bench.harness.process import forbid_fallbacks
from tinygrad_gpt.text.batches import Span, count_targets, split
from tinygrad_gpt.text.token_files import open_tokens
from tinygrad_gpt.training import Recipe, Run, train
from tinygrad_gpt.training.console import Console
from tinygrad_gpt.training.data import prepare

NANOGPT_LOSS, MOST_BFLOAT16_MAY_COST = 1.92, 0.02
FINE_TUNE_TOLERANCE = 0.01


def nanogpt(corpus: Path, out: Path) -> dict[str, Any]:
    """nanoGPT's CPU recipe in each precision, scored on the whole last tenth."""
    losses, seconds = {}, {}
    for dtype in ("float32", "bfloat16"):
        start, recipe = time.perf_counter(), Recipe.load("shakespeare-cpu").replace(dtype=dtype)
        losses[dtype] = train(None, corpus, recipe, out=out / dtype, device="cpu").val_loss or math.inf
        seconds[dtype] = time.perf_counter() - start
    met = losses["float32"] <= NANOGPT_LOSS and losses["bfloat16"] - losses["float32"] <= MOST_BFLOAT16_MAY_COST
    return {"held_out_loss": losses, "seconds": seconds, "met": met}


def fine_tune(corpus: Path, out: Path) -> dict[str, Any]:
    """GPT-2 for 40 steps of 4 x 64, here and then in PyTorch. The last 2% of the text is held out."""
    recipe = Recipe.load("gpt2-finetune").replace(steps=40, batch_size=4, context=64, lr=1e-4, dropout=0.0)
    run = train(None, corpus, recipe.replace(held_out=0.02, sample_tokens=0, plot=False), out=out, device="cpu")
    before, after, losses = in_pytorch(run)
    return {
        "held_out_loss_before": before,
        "held_out_loss": run.val_loss,
        "held_out_loss_in_pytorch": after,
        "largest_difference_in_a_step": max(abs(row["loss"] - x) for row, x in zip(run.metrics, losses, strict=True)),
        "met": bool(run.val_loss and run.val_loss < before and abs(run.val_loss - after) <= FINE_TUNE_TOLERANCE),
    }


def in_pytorch(run: Run) -> tuple[float, float, list[float]]:
    """The same batches at the same rates: the held-out loss before and after, and each step's loss."""
    import torch
    import transformers

    recipe, size = run.recipe, run.recipe.train.batch_size
    (tokens := run.folder.with_name("tokens")).mkdir()
    prepare(recipe.data, tokens, Console(True), run.tokenizer)
    training, held_out = split(open_tokens([tokens]), recipe.train.context or 0, recipe.data.held_out)
    model = transformers.AutoModelForCausalLM.from_pretrained(recipe.model["init"]).eval()  # no dropout

    def loss_of(data: Any, spans: list[Span]) -> Any:
        ids, targets = map(torch.from_numpy, data.batch(spans))
        return torch.nn.functional.cross_entropy(model(ids).logits.flatten(0, 1), targets.flatten())

    def held_out_loss() -> float:
        spans = held_out.evaluation_spans()
        parts = [spans[start : start + 16] for start in range(0, len(spans), 16)]
        with torch.no_grad():
            return sum(float(loss_of(held_out, part)) * count_targets(part) for part in parts) / count_targets(spans)

    settings = recipe.optimizer
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": settings.weight_decay},
        {"params": [p for p in model.parameters() if p.ndim != 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=True)
    before, losses = held_out_loss(), []
    for index, row in enumerate(run.metrics):
        for group in optimizer.param_groups:
            group["lr"] = row["lr"]
        loss = loss_of(training, training.training_spans(recipe.train.seed, index * size, size))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return before, held_out_loss(), losses


def main() -> None:
    checks = {"nanogpt": nanogpt, "fine-tune": fine_tune}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("corpus", type=Path, help="Tiny Shakespeare")
    arguments = parser.parse_args()
    forbid_fallbacks()
    with tempfile.TemporaryDirectory() as folder:
        result = checks[arguments.check](arguments.corpus, Path(folder))
    print(json.dumps(result, indent=2))
    sys.exit(not result["met"])


if __name__ == "__main__":
    main()
