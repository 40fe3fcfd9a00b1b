"""The rule behind `--minutes`: every setting as a formula of the text's size and the FLOPs that the time allows.

docs/training.md explains the formulas, and docs/performance.md gives a run that they planned.
"""

import math
from typing import Any

MINUTE = 9e12  # FLOPs: about a minute of training on two fast cores
HEAD_SIZE = 32
MOST_EPOCHS = 20  # past this a model only learns its text by heart, whatever the regularization
FINE_TUNING_EPOCHS = 3
EMBEDDING_STD = 0.2  # with an untied head, and the rates below

FAMILY: dict[str, Any] = {
    "model.preset": "qwen3-mini",
    "model.tie_embeddings": False,
    "model.zero_init": True,
    "model.rope_base": 1000.0,
}
SCHEDULE = {
    "optimizer.betas": (0.8, 0.95),
    "optimizer.momentum": 0.9,
    "optimizer.clip": 0.0,
    "schedule.kind": "linear",
    "schedule.min_lr_ratio": 0.0,
}


def vocab_size(text_bytes: int, flops: float) -> int:
    """Each token must occur often enough to be learned, and the head must not take all the time."""
    size = _power_of_two(_between(512, min(1.5 * text_bytes**0.5, 4096 * (flops / MINUTE) ** 0.25), 32768))
    return min(size, 257 + text_bytes // 40)  # or the tokens of a page would be its words, the held-out ones included


def vocab_sample_bytes(seconds: float) -> float:
    """The text that the tokenizer is learned from: a megabyte for each minute, which takes a few seconds."""
    return 1e6 * max(0.5, seconds / 60)


def shape(tokens: int, flops: float) -> tuple[int, int]:
    """The width and the layers. The model grows with the time, until the text is too small to teach it."""
    width = min(120 * (flops / MINUTE) ** (1 / 6), 6.5 * tokens**0.25)
    width = HEAD_SIZE * round(_between(64, width, 2048) / HEAD_SIZE)
    return width, 2 + width // 64


def tokens_a_step(tokens: int, flops: float) -> int:
    """A longer run gains from larger batches, so long as an epoch still has some dozens of steps."""
    return _power_of_two(_between(64, min(2048 * (flops / MINUTE) ** 0.3, tokens / 40), 32768))


def context(tokens: int, flops: float) -> int:
    return _power_of_two(_between(16, min(128 * (flops / MINUTE) ** 0.18, tokens_a_step(tokens, flops) / 4), 1024))


def context_for_examples(length: float) -> int:
    """An example that is cut teaches less, and a short one is not padded to the context."""
    return _power_of_two(_between(16, 2 ** math.ceil(math.log2(length)), 2048))


def rates(tied: bool) -> dict[str, Any]:
    """Muon's for the hidden matrices, and AdamW's for the rest. A model with a tied head needs gentler ones."""
    hidden, embedding, rest = (0.01, 0.006, 0.004) if tied else (0.03, 0.05, 0.006)
    return {"optimizer.hidden_lr": hidden, "optimizer.embedding_lr": embedding, "optimizer.lr": rest}


def regularization(epochs: float, steps_an_epoch: float) -> dict[str, Any]:
    """Text that is read often needs dropout, and weights that forget before the same row comes round again."""
    epochs = min(epochs, MOST_EPOCHS)
    return {
        "model.dropout": 0.0 if epochs < 4 else 0.1 if epochs < 12 else 0.2,
        "optimizer.weight_decay": round(_between(0.02, (epochs / steps_an_epoch) ** 0.5, 1.0), 2),
    }


def fine_tuning(rows: float) -> dict[str, Any]:
    """Small batches where there is time or text for only a few rows, since a fine-tuning needs some dozens of steps."""
    return {
        "train.batch_size": _power_of_two(_between(1, rows / 100, 16)),
        "optimizer.betas": (0.9, 0.999),
        "optimizer.weight_decay": 0.01,
        "train.sample_tokens": 80,
    }


def _between(low: float, value: float, high: float) -> float:
    return max(low, min(value, high))


def _power_of_two(value: float) -> int:
    return 1 << round(math.log2(max(1, value)))
