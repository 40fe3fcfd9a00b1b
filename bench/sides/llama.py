"""llama.cpp, on our own export. `pip install llama-cpp-python` builds it for this CPU."""

import ctypes
import itertools
import logging
import time
from pathlib import Path

import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from bench.harness.cases import FOUR_BITS, Case
from bench.harness.runner import Work
from bench.sides import CONVERTED, GUESSES, decode_seconds, exported, pretrained, prompt_and_count
from tinygrad_gpt.backend.host import thread_count

FILE_TYPES = {"bfloat16": "MOSTLY_BF16", "bfloat16 weights": "MOSTLY_BF16", "int8": "MOSTLY_Q8_0"}


def _converted(model: str, kind: str | None) -> Path:
    """Our float32 export, or what llama.cpp's own quantizer makes of it."""
    plain, path = exported(model, "float32"), CONVERTED / f"{model.split('/')[-1]}-{kind}.gguf"
    if kind and not path.exists():
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{kind}")
        if llama_cpp.llama_model_quantize(bytes(plain), bytes(path), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not make {path}")
    return path if kind else plain


def prepare(case: Case, side: str, device: str) -> Work:
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)  # the quantizer would print every tensor
    path = _converted(pretrained(case), "MOSTLY_Q4_0" if side == FOUR_BITS else FILE_TYPES.get(case.precision))
    threads, guesser = thread_count(), LlamaPromptLookupDecoding(3, GUESSES) if case.request else None
    options = {"n_ctx": 1024, "n_threads": threads, "n_threads_batch": threads, "flash_attn": True, "verbose": False}
    model = llama_cpp.Llama(str(path), draft_model=guesser, **options)
    (prompt,), count = prompt_and_count(case)

    def generate() -> float | None:
        model.reset()
        tokens, stamps = prompt, []
        for _ in range(count):  # a bare argmax, which is quicker than the binding's samplers
            model.eval(tokens)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
            tokens = [int(logits.argmax())]
            stamps.append(time.perf_counter())
        return decode_seconds(stamps)

    def with_lookup() -> float | None:
        model.reset()
        return decode_seconds([time.perf_counter() for _ in itertools.islice(model.generate(prompt, temp=0), count)])

    return with_lookup if case.request else generate
