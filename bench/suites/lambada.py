"""GPT-2 Small on LAMBADA, beside transformers. It exits with 1 if their scores differ, or if ours is the slower.

transformers gets every saving that we take: the same sorted batches, and the head only where a token is scored.
"""

import argparse
import itertools
import json
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.harness.process import forbid_fallbacks
from bench.harness.runner import SETTLE_SECONDS
from bench.sides import PRETRAINED
from tinygrad_gpt.backend.host import thread_count
from tinygrad_gpt.models import load_model
from tinygrad_gpt.text.sources import model_folder
from tinygrad_gpt.training.likelihood import TOKENS_A_BATCH
from tinygrad_gpt.training.tasks import evaluate_task


def in_transformers(model: Any, tokenizer: Any, path: Path) -> tuple[float, float]:
    """The accuracy and the perplexity."""
    texts = [json.loads(line)["text"] for line in path.read_text(encoding="utf-8").splitlines()]
    contexts = tokenizer([text.rpartition(" ")[0].rstrip() for text in texts]).input_ids
    rows = sorted(zip(tokenizer(texts).input_ids, map(len, contexts), strict=True), key=lambda row: -len(row[0]))
    right, total = 0, 0.0
    while batch := rows and rows[: max(1, TOKENS_A_BATCH // (len(rows[0][0]) - 1))]:
        rows, counts = rows[len(batch) :], [len(ids) - start for ids, start in batch]
        inputs = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids[:-1]) for ids, _ in batch], batch_first=True)
        targets = torch.tensor([token for ids, start in batch for token in ids[start:]])
        with torch.inference_mode():
            features = model.transformer(inputs, use_cache=False).last_hidden_state
            logits = model.lm_head(torch.cat([features[i, n - 1 : len(ids) - 1] for i, (ids, n) in enumerate(batch)]))
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        right += sum(bool(word.all()) for word in (logits.argmax(-1) == targets).split(counts))
    return right / len(texts), math.exp(total / len(texts))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.suites.lambada", description=__doc__)
    parser.add_argument("file", type=Path, help="lambada_test.jsonl")
    parser.add_argument("--passages", type=int, default=100, help="from the start of the file (default: 100)")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes (default: 3)")
    arguments = parser.parse_args()
    forbid_fallbacks()
    torch.set_num_threads(thread_count())
    ours, folder = load_model(PRETRAINED), model_folder(PRETRAINED)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, activation_function="gelu_pytorch_tanh")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def in_ours(path: Path) -> tuple[float, float]:
        score = evaluate_task(ours, path, "lambada")
        return score.accuracy, score.perplexity or math.nan

    sides: dict[str, Callable[[Path], tuple[float, float]]]
    sides = {"ours": in_ours, "transformers": partial(in_transformers, theirs, tokenizer)}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    scores = {}
    with tempfile.TemporaryDirectory() as scratch:
        for count in (8, *[arguments.passages] * arguments.rounds):  # the first round warms up
            with arguments.file.open(encoding="utf-8") as file:
                (part := Path(scratch, "part.jsonl")).write_text("".join(itertools.islice(file, count)), "utf-8")
            for name, side in sides.items():
                time.sleep(SETTLE_SECONDS)
                start, scores[name] = time.perf_counter(), side(part)
                seconds[name].append(time.perf_counter() - start)
    for name, (accuracy, perplexity) in scores.items():
        median = statistics.median(seconds[name][1:])
        print(f"{name:<13} accuracy {accuracy:.2%}, perplexity {perplexity:.3f}, {median:.2f} s")
    speedup = statistics.median(b / a for a, b in zip(seconds["ours"][1:], seconds["transformers"][1:], strict=True))
    print(f"Ours is {speedup:.2f} times as fast.")
    agree = all(math.isclose(a, b, rel_tol=1e-3) for a, b in zip(*scores.values(), strict=True))
    sys.exit(not agree or speedup < 1)


if __name__ == "__main__":
    main()
