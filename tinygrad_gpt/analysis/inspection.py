"""`inspection_page`: one HTML file that shows what a language model does with a prompt."""

import base64
import json
from collections.abc import Iterator
from importlib import resources
from string import Template
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt import nn
from tinygrad_gpt.analysis.tracing import Trace, trace
from tinygrad_gpt.backend import to_numpy, widened
from tinygrad_gpt.backend.context import reference
from tinygrad_gpt.generation.sampling import MASS_TOLERANCE
from tinygrad_gpt.models import LanguageModel
from tinygrad_gpt.tensor import Tensor, no_grad
from tinygrad_gpt.text import Tokenizer
from tinygrad_gpt.text.tokenizer import byte_symbols

MOST_TOKENS = 256  # the maps grow with the square of this
MOST_CHARACTERS = 64 * MOST_TOKENS
PREDICTIONS = 5  # for each layer and token
SCRIPTS = ("sampler.js", "widgets.js", "attention.js", "page.js")  # joined into one, in this order


def inspection_page(
    model: LanguageModel, prompt: str, *, tokenizer: Tokenizer | None = None, title: str = "", special: bool = False
) -> str:
    """The text of a page that needs no other file and no network. `tokenizer` is the model's own by default."""
    if (tokenizer := tokenizer or model.tokenizer) is None:
        raise ValueError("this model has no tokenizer; pass one as tokenizer=")
    check_length(prompt)
    ids = tokenizer.with_start(tokenizer.encode(prompt, special=special))
    limit = min(MOST_TOKENS, model.setting("max_seq_len") or MOST_TOKENS)
    if not 0 < len(ids) <= limit:
        whose = "inspect shows" if limit == MOST_TOKENS else "this model's context holds"
        raise ValueError(f"the prompt has {len(ids):,} tokens, and {whose} 1 to {limit}; shorten it")

    data = {"title": title or type(model).__name__, **measure(model, ids, tokenizer)}
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script="\n".join(map(_asset, SCRIPTS)),
        data=json.dumps(data, separators=(",", ":")).replace("<", r"\u003c"),  # so that no text can end the element
    )


def check_length(prompt: str) -> None:
    """What can be refused before a model is loaded."""
    if not prompt:
        raise ValueError("the prompt is empty; give the text to inspect")
    if len(prompt) > MOST_CHARACTERS:
        raise ValueError(f"the prompt has {len(prompt):,} characters, and inspect shows up to {MOST_TOKENS} tokens")


def measure(model: LanguageModel, ids: list[int], tokenizer: Tokenizer) -> dict[str, Any]:
    """All that the page shows."""
    traced = trace(model, Tensor([ids], device=model.device))
    logits = _on_host(traced.output)[0, :, : tokenizer.vocab_size]  # as `sample` does, leave out ids that spell nothing
    if not np.isfinite(logits).all():
        raise ValueError("the model's logits are not finite; tinygrad_gpt.analysis.detect_nan() can tell where")
    log_probabilities = _log_softmax(logits.astype(np.float64))
    maps = {name: _on_host(x)[0] for name, x in traced.attention.items() if x.shape[2:] == (len(ids), len(ids))}
    return {
        "parameters": model.num_parameters(),
        "ids": ids,
        "vocabulary": token_texts(tokenizer, logits.shape[1]),
        "surprise": (-log_probabilities[np.arange(len(ids) - 1), ids[1:]] / np.log(2)).round(6).tolist(),
        "attention": [{"heads": len(heads), "weights": _packed(name, heads)} for name, heads in maps.items()],
        "predictions": [_likeliest(scores[:, : logits.shape[1]]) for scores in _early_logits(model, traced)]
        + [_likeliest(logits)],
        "logits": _base64(logits[-1].astype("<f4")),
        "massTolerance": MASS_TOLERANCE,
    }


def _early_logits(model: LanguageModel, traced: Trace) -> Iterator[NDArray[Any]]:
    """The logit lens: the final norm and the head, applied to what each block but the last gives."""
    norm, head = getattr(model, "norm", None), getattr(model, "head", None)
    for layer in range(len(getattr(model, "blocks", ())) - 1):
        if head is not None and (x := traced.activations.get(f"blocks.{layer}")) is not None:
            with nn.evaluating(), no_grad(), reference():
                logits = head(x if norm is None else norm(x))
            yield _on_host(logits)[0]


def _likeliest(logits: NDArray[Any]) -> dict[str, Any]:
    """For each token, the likeliest next ones and their probabilities."""
    count = min(PREDICTIONS, logits.shape[1])
    rows = np.arange(len(logits))[:, None]
    best = np.sort(np.argpartition(logits, -count)[:, -count:])
    best = best[rows, np.argsort(-logits[rows, best], kind="stable")]
    return {"ids": best.tolist(), "p": np.exp(_log_softmax(logits)[rows, best].astype(np.float64)).round(6).tolist()}


def _log_softmax(logits: NDArray[Any]) -> NDArray[Any]:
    shifted: NDArray[Any] = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def _packed(name: str, heads: NDArray[Any]) -> str:
    """Each head's lower triangle, a byte a weight. The byte holds the square root, which keeps small weights apart."""
    if np.triu(heads, 1).any():
        raise ValueError(f"{name} attends to later tokens, and the page draws causal maps; trace() gives any map")
    queries, keys = np.tril_indices(heads.shape[-1])
    weights = heads[:, queries, keys]
    roots = (np.sqrt(weights) * 255).round()
    roots += np.sign((100 * weights).round() - (100 * (roots / 255) ** 2).round())  # so that the percent shown is right
    return _base64(roots.astype(np.uint8))


def token_texts(tokenizer: Tokenizer, count: int) -> list[str]:
    r"""Each token as it reads within a text. A part of a character shows its bytes: \xe4."""
    texts = [tokenizer.decode([token]) for token in range(count)]
    byte_of = {symbol: byte for byte, symbol in enumerate(byte_symbols())}
    for spelling, token in tokenizer.vocabulary().items():
        if token >= count:
            continue
        if "\ufffd" in texts[token]:
            raw = bytes(map(byte_of.__getitem__, spelling)) if byte_of.keys() >= set(spelling) else spelling.encode()
            texts[token] = raw.decode(errors="backslashreplace")
        elif spelling.startswith("\u2581") and "\u2581" not in texts[token]:  # alone, it loses its leading space
            texts[token] = spelling.replace("\u2581", " ")
    return texts


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _on_host(x: Tensor) -> NDArray[Any]:
    return np.asarray(widened(to_numpy(x.data)))


def _base64(array: NDArray[Any]) -> str:
    return base64.b64encode(array.tobytes()).decode()
