"""From the arguments of `generate` to a Decoder and its rows. They are checked here, before any work."""

import inspect
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from tinygrad_gpt.backend import random
from tinygrad_gpt.generation.cache_safety import Watch, is_plain, own_code_in, warn_uncached, why_not_cached
from tinygrad_gpt.generation.loop import Decoder, Generation, Row, decode
from tinygrad_gpt.generation.sampling import LogitsRule, Sampler, check_count
from tinygrad_gpt.nn import KVCache, Module
from tinygrad_gpt.nn.functional.layers import as_ids
from tinygrad_gpt.tensor import Tensor
from tinygrad_gpt.text import TextStream, Tokenizer
from tinygrad_gpt.text.streaming import stop_strings


class Model(Protocol):
    tokenizer: Tokenizer | None
    bos_token_id: int | None

    @property
    def eos_token_id(self) -> int | None: ...
    @property
    def eos_token_ids(self) -> list[int]: ...
    @property
    def sampling(self) -> dict[str, Any]: ...
    def modules(self) -> list[Module]: ...
    def setting(self, name: str) -> Any: ...
    def forward(self, *args: Any, **kwargs: Any) -> Tensor: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def new_cache(self, batch_size: int = 1, capacity: int | None = None) -> KVCache: ...


def _is_row(value: Any) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0


def as_prompts(prompt: Any) -> tuple[list[Any], bool]:
    """A list of prompts, and whether the caller gave one such list rather than one prompt."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(prompt, Sequence):
        raise TypeError(f"a prompt is a list of token ids; got {prompt!r}")
    is_batch = not isinstance(prompt, str) and len(prompt) > 0 and _is_row(prompt[0])
    return (list(prompt) if is_batch else [prompt]), is_batch


def start(
    model: Model,
    prompts: list[Any],
    max_new_tokens: int = 100,
    kept: KVCache | None = None,
    is_streamed: bool = True,
    /,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
    logits_rule: LogitsRule | None = None,
    seed: int | None = None,
    use_cache: bool = True,
    speculate: bool = True,
    slide: int | None = None,
    truncate: bool = False,
    stop_tokens: int | Collection[int] | None = None,
    stop: str | Sequence[str] | None = None,
    details: bool = False,
    **unknown: object,
) -> tuple[list[Generation], Iterator[None]]:
    """Gives a result for each prompt, and an iterator whose every step adds a token to them.

    `kept` is a cache that has room for the results, and already holds each prompt but for its last token.
    `is_streamed` says that the caller runs code of its own between two steps.
    """
    if unknown:
        known = ["max_new_tokens", *list(inspect.signature(start).parameters)[5:-1]]
        raise TypeError(f"generation has no option {', '.join(unknown)}; it has {', '.join(known)}")
    vocab_size, context = model.setting("vocab_size") or sys.maxsize, model.setting("max_seq_len") or sys.maxsize
    known_tokens = model.tokenizer.vocab_size if model.tokenizer and model.tokenizer.vocab_size < vocab_size else None
    sampler = Sampler(temperature, top_k, top_p, min_p, repetition_penalty, logits_rule, known_tokens)
    slide = max(1, context // 4) if slide is None else slide
    check_count("max_new_tokens", max_new_tokens, 0)
    check_count("slide", slide, 1, context)
    seed = random.next_key() if seed is None else seed
    check_count("seed", seed, 0)
    if stop_tokens is None:
        stop_tokens = model.eos_token_ids
    stop_tokens = list(stop_tokens) if isinstance(stop_tokens, Collection) else [stop_tokens]
    stop_tokens = set(as_ids(stop_tokens, vocab_size, "cpu", what="stop token").tolist())
    stop = stop_strings(stop)
    if stop and model.tokenizer is None:
        raise ValueError("stop strings need a tokenizer; set model.tokenizer, or use stop_tokens")

    rows = []
    for index, prompt in enumerate(prompts):
        ids = as_ids(prompt, vocab_size, "cpu")
        if ids.ndim != 1:
            raise ValueError(f"a prompt is a flat list of token ids; got one of shape {ids.shape}")
        if len(ids) > context and not truncate:
            raise ValueError(
                f"the prompt has {len(ids):,} tokens, and the model's context holds {context:,}; shorten it, or "
                "drop its start with truncate=True"
            )
        tokens = ids.tolist() or _first_tokens(model)
        text = TextStream(model.tokenizer, tokens, stop) if stop and model.tokenizer else None
        rows.append(Row(Generation(ids.tolist()), tokens, np.random.default_rng([seed, index]), text))

    modules, cache = model.modules(), kept if use_cache else None
    if use_cache and (kept is None or own_code_in(modules)):
        cache = cache_for(model, len(rows), min(context, max(len(row.tokens) for row in rows) + max_new_tokens))
    last_only = _takes_options(model) and (cache is not None or is_plain(modules))  # else its head might look back
    decoder = Decoder(model, last_only, Watch(modules), cache, sampler, context, slide, stop_tokens, details)
    steps = decode(
        decoder, rows, max_new_tokens, owns_cache=cache is not kept, speculate=speculate, is_streamed=is_streamed
    )
    return [row.result for row in rows], steps


def _takes_options(model: Model) -> bool:
    """A user's own forward() may take nothing but the ids."""
    parameters = inspect.signature(model.forward).parameters
    return {"cache", "mask", "last_only"} <= set(parameters) or any(
        p.kind is p.VAR_KEYWORD for p in parameters.values()
    )


def cache_for(model: Model, batch_size: int, capacity: int) -> KVCache | None:
    """None if the model has no cache, or, with a warning, if it might go wrong under one."""
    try:
        cache = model.new_cache(batch_size, capacity) if _takes_options(model) else None
    except NotImplementedError:
        return None
    if cache is not None and (reason := why_not_cached(model.modules())):
        warn_uncached(reason)
        return None
    return cache


def _first_tokens(model: Model) -> list[int]:
    """What an empty prompt starts from."""
    if model.tokenizer is not None and model.tokenizer.start_ids:
        return list(model.tokenizer.start_ids)
    for token in (model.bos_token_id, model.eos_token_id):
        if token is not None:
            return [token]
    if model.tokenizer is not None:
        return model.tokenizer.encode("\n")
    if model.setting("vocab_size") == 256:
        return list(b"\n")
    raise ValueError("the prompt is empty, and the model has no end-of-text token or tokenizer; give at least one id")
