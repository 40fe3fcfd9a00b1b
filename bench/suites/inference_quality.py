"""Do GPT-2 Small and SmolLM2 give the right answers in each precision, and in llama.cpp? It exits with 1 if not."""

import argparse
import importlib.util
import inspect
import json
import math
import sys
import tempfile
from pathlib import Path

from bench.harness.cases import SMOL
from bench.harness.process import forbid_fallbacks
from bench.sides import PRETRAINED
from tinygrad_gpt import no_grad
from tinygrad_gpt.models import GPT2, LanguageModel, export_gguf, load_model

PUBLISHED_LOSS = 4.2713  # of transformers, on the first 1,024 tokens
TOKENS, WINDOW, MOST_INT8_MAY_COST = 10_000, 1000, 0.01
PROMPTS = ("Alan Turing theorized that computers would one day become", "First Citizen:\n", "def add(a, b):")


@no_grad()
def perplexity(model: LanguageModel, ids: list[int]) -> float:
    starts = range(0, TOKENS, WINDOW)
    losses = [model.loss(ids[start : start + WINDOW], ids[start + 1 : start + WINDOW + 1]).item() for start in starts]
    return math.exp(sum(losses) / len(losses))


def perplexities(name: str, texts: dict[str, str]) -> dict[str, dict[str, float]]:
    """By precision and text. A window is one prefill, so in int8 the activations are rounded too."""
    results = {}
    for precision in ("float32", "bfloat16", "int8"):
        model = load_model(name)
        model = model.quantize("int8") if precision == "int8" else model.to(dtype=precision)
        assert model.tokenizer
        results[precision] = {kind: perplexity(model, model.tokenizer.encode(text)) for kind, text in texts.items()}
    return results


def llama_cpp_agrees(model: GPT2) -> bool | None:
    """On 40 greedy tokens after each prompt. None if it is not installed."""
    if importlib.util.find_spec("llama_cpp") is None:
        return None
    import llama_cpp

    with tempfile.TemporaryDirectory() as folder:
        export_gguf(model, Path(folder, "model.gguf"))
        theirs = llama_cpp.Llama(str(Path(folder, "model.gguf")), verbose=False)
        for text in PROMPTS:
            prompt = theirs.tokenize(text.encode())
            ours = model.stream(prompt, 40, temperature=0, stop_tokens=())
            pairs = zip(ours, theirs.generate(prompt, temp=0, repeat_penalty=1), strict=False)
            if not model.tokenizer or prompt != model.tokenizer.encode(text) or any(a != b for a, b in pairs):
                return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.suites.inference_quality", description=__doc__)
    parser.add_argument("corpus", type=Path, help="Tiny Shakespeare")
    text = parser.parse_args().corpus.read_text(encoding="utf-8")
    forbid_fallbacks()
    model = GPT2.from_pretrained(PRETRAINED)
    assert model.tokenizer
    ids = model.tokenizer.encode(text)
    with no_grad():
        loss = model.loss(ids[:1023], ids[1:1024]).item()
    texts = {"verse": text[:100_000], "code": inspect.getsource(argparse)}
    agrees, scores = llama_cpp_agrees(model), {name: perplexities(name, texts) for name in (PRETRAINED, SMOL)}
    cost = max(each["int8"][kind] / each["float32"][kind] - 1 for each in scores.values() for kind in texts)
    met = abs(loss - PUBLISHED_LOSS) < 1e-4 and cost <= MOST_INT8_MAY_COST and agrees is not False
    results = {"loss": loss, "perplexity": scores, "most_that_int8_costs": cost, "llama_cpp_agrees": agrees, "met": met}
    print(json.dumps(results, indent=2))
    sys.exit(not met)


if __name__ == "__main__":
    main()
