"""transformers' `generate`."""

import time
from typing import Any

import torch
import transformers

from bench.harness.cases import Case
from bench.harness.runner import Work
from bench.sides import GUESSES, decode_seconds, prompt_and_count
from bench.sides.pytorch import peak_device_bytes
from tinygrad_gpt.backend.host import thread_count

__all__ = ["peak_device_bytes", "prepare"]


class _Stamps:
    """A streamer. It is handed the prompt, and then each step's tokens."""

    def __init__(self) -> None:
        self.moments: list[float] = []

    def put(self, _: Any) -> None:
        self.moments.append(time.perf_counter())

    def end(self) -> None:
        pass


def prepare(case: Case, side: str, device: str) -> Work:
    torch.set_num_threads(thread_count())
    transformers.logging.set_verbosity_error()
    dtype = torch.bfloat16 if device == "cuda" or case.precision == "bfloat16" else torch.float32
    if "/" in case.model:
        config = transformers.AutoConfig.from_pretrained(case.model, bos_token_id=None, eos_token_id=None)
    else:
        config = transformers.GPT2Config(bos_token_id=None, eos_token_id=None, activation_function="gelu_pytorch_tanh")
    models, options = transformers.AutoModelForCausalLM, dict[str, Any](do_sample=False, use_cache=case.use_cache)
    model = (
        (models.from_pretrained(case.model) if case.request else models.from_config(config)).to(device, dtype).eval()
    )
    if case.request:
        options |= {"prompt_lookup_num_tokens": GUESSES, "max_matching_ngram_size": 3, "eos_token_id": 49151}  # unused
    prompts, count = prompt_and_count(case)
    ids = torch.tensor(prompts, device=device)

    def generate() -> float | None:
        stamps = _Stamps()
        with torch.inference_mode():
            model.generate(ids, max_new_tokens=count, streamer=stamps, **options)
        return decode_seconds(stamps.moments[1:])

    return generate
