"""One module a contestant. `prepare(case, side, device)` gives a function that does the case once."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import platformdirs
from numpy.typing import NDArray

from bench.harness.cases import Case
from bench.harness.requests import REQUESTS
from tinygrad_gpt.text import load_tokenizer

PRETRAINED = "openai-community/gpt2"  # for the runtimes that need a converted file. Speed does not depend on values
CONVERTED = Path(os.environ.get("TINYGRAD_GPT_CACHE") or platformdirs.user_cache_dir("tinygrad_gpt"), "bench")
GUESSES = 7  # tokens, in the peers' lookup decoding
ADAMW = {"lr": 3e-4, "weight_decay": 0.1}


def pretrained(case: Case) -> str:
    return case.model if "/" in case.model else PRETRAINED


def exported(model: str, dtype: str) -> Path:
    """As GGUF. Another process writes it, whose memory is not counted."""
    path = CONVERTED / f"{model.split('/')[-1]}-{dtype}.gguf"
    if not path.exists():
        command = [sys.executable, "-m", "tinygrad_gpt", "export", model, "--out", str(path), "--dtype", dtype]
        subprocess.run(command, check=True, capture_output=True)
    return path


def random_ids(case: Case, length: int, vocab_size: int = 49000, seed: int = 0) -> NDArray[np.int64]:
    return np.random.default_rng(seed).integers(0, vocab_size, (case.batch, length))


def prompt_and_count(case: Case) -> tuple[list[list[int]], int]:
    """Prompts, and how many tokens to ask for. The first token ends the prefill, so decoding is timed from there."""
    if case.request:
        messages = [{"role": "user", "content": REQUESTS[case.request]}]
        ids = load_tokenizer(case.model).apply_chat_template(messages, add_generation_prompt=True)
        return [list(ids)], case.length + 1
    if case.kind == "prefill":
        return random_ids(case, case.length).tolist(), 1
    return random_ids(case, case.prompt).tolist(), case.length + 1


def decode_seconds(stamps: list[float]) -> float | None:
    """From the moments at which tokens came. None for a prefill, whose whole call counts."""
    return stamps[-1] - stamps[0] or None
