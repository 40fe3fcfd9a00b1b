"""A conversation with a model: its chat template, one cache for all turns, and room in the context."""

import bisect
import functools
import sys
from collections.abc import Generator, Hashable
from typing import Any

import numpy as np

from tinygrad_gpt.backend.memory import is_lent
from tinygrad_gpt.generation import request
from tinygrad_gpt.generation.loop import Generation
from tinygrad_gpt.generation.sampling import check_count
from tinygrad_gpt.nn import KVCache, evaluating, lora
from tinygrad_gpt.nn.patches import patches
from tinygrad_gpt.tensor import Tensor, no_grad
from tinygrad_gpt.tensor.hooks import HookHandle
from tinygrad_gpt.text import TextStream
from tinygrad_gpt.text.chat import ChatFormat

FIRST_CAPACITY = 4096  # tokens. A cache for the whole of a long context would take gigabytes


class Chat:
    """`messages` is the whole conversation, which you may change between turns."""

    def __init__(self, model: request.Model, system: str | None = None, *, special: bool = False) -> None:
        """`special` reads markers such as <|im_end|> in a message as tokens, and not as plain text."""
        if model.tokenizer is None:
            raise ValueError("a chat needs a tokenizer with a chat template; set model.tokenizer")
        self.model, self.tokenizer, self.special = model, model.tokenizer, special
        marker = ChatFormat(model.tokenizer).stop_token
        self.stop_tokens = [*model.eos_token_ids, *([] if marker is None else [marker])]
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        if self.messages:  # some templates refuse a system message
            self.tokenizer.apply_chat_template([*self.messages, {"role": "user", "content": "Hello"}])
        self.dropped = 0  # the oldest turns, which the context had no room for in the latest answer
        self.last: Generation | None = None  # the latest answer, as ids
        self._cache: KVCache | None = None
        self._cached_ids: list[int] = []
        self._cached_from: list[object] = []  # the model as it was when it filled the cache

    def reply(self, text: str, max_new_tokens: int = 512, **options: Any) -> str:
        """The answer to a message. The options are those of `generate`."""
        return "".join(self.stream(text, max_new_tokens, **options))

    def stream(self, text: str, max_new_tokens: int = 512, **options: Any) -> Generator[str, None, None]:
        """Yield the answer in pieces. If it is interrupted, what has come so far counts as the answer."""
        check_count("max_new_tokens", max_new_tokens, 0)
        options = {"stop_tokens": self.stop_tokens, **self.model.sampling, **options}
        context = self.model.setting("max_seq_len") or sys.maxsize
        messages = [*self.messages, {"role": "user", "content": text}]
        prompt, dropped = self._fitted(messages, context, max_new_tokens)
        if options.get("use_cache", True):
            self._read(prompt, min(context, len(prompt) + max_new_tokens))
        (result,), steps = request.start(self.model, [prompt], max_new_tokens, self._cache, **options)
        answer = {"role": "assistant", "content": ""}
        spelled = TextStream(self.tokenizer, (), options.get("stop") or ())
        self.messages[:], self.dropped, self.last = [*messages, answer], dropped, result
        try:
            for _ in steps:
                if result.stop_reason != "stop_token":
                    answer["content"] += (piece := spelled.push(result.new_ids[-1]))
                    yield piece
            answer["content"] += (piece := spelled.flush())
            yield piece
        finally:  # past the context, the window has slid, and the cache no longer starts where the text does
            used_cache = options.get("use_cache", True)
            self._cached_ids = result.ids[:-1] if used_cache and len(result.ids) <= context else []

    def _fitted(self, messages: list[dict[str, str]], context: int, most: int) -> tuple[list[int], int]:
        """The ids without the oldest turns, as far as an answer needs their room, and how many turns those are."""
        turns = [index for index, each in enumerate(messages) if each["role"] == "user"]

        @functools.cache
        def ids_from(first: int) -> list[int]:
            kept = messages[: turns[0]] + messages[first:]
            return list(self.tokenizer.apply_chat_template(kept, add_generation_prompt=True, special=self.special))

        def fits(first: int) -> bool:
            return len(ids_from(first)) + min(most, context / 4) <= context

        dropped = 0 if fits(turns[0]) else bisect.bisect_left(turns[:-1], True, key=fits)
        if len(ids := ids_from(turns[dropped])) >= context:
            raise ValueError(
                f"with its template and system text this message has {len(ids)} tokens, which leaves no room for an "
                f"answer in the model's context of {context}; send a shorter one"
            )
        return ids, dropped

    def _read(self, prompt: list[int], room: int) -> None:
        """Bring the cache up to the prompt's last token, where decoding starts.

        A template may rewrite earlier turns, so only the ids that the two have in common are kept.
        """
        known, self._cached_ids = self._cached_ids, []
        patched = [getattr(*place, None) for place in patches()]
        state = _state_of([lora.is_disabled.get(), patched, *map(vars, self.model.modules())])
        before, self._cached_from = self._cached_from, state
        if before != self._cached_from or self._cache is None or self._cache.capacity < room:
            self._cache, known = request.cache_for(self.model, 1, max(FIRST_CAPACITY, 2 * room)), []
        if (cache := self._cache) is not None:
            same = next((i for i, (a, b) in enumerate(zip(known, prompt, strict=False)) if a != b), len(known))
            kept = np.minimum(cache.lengths, min(same, len(prompt) - 1))
            cache.take_back(cache.lengths - kept * cache.can_cut_to(kept))  # or all, if too much is overwritten
            if unread := prompt[cache.lengths[0] : -1]:
                with no_grad(), evaluating():
                    self.model(np.array([unread]), cache=cache, last_only=True)


def _state_of(value: object) -> list[object]:
    """All that layers hold, with the time of each Tensor's last write. What may change unseen never stays equal."""
    if isinstance(value, list | tuple | dict):
        return [each for item in (value.values() if isinstance(value, dict) else value) for each in _state_of(item)]
    if isinstance(value, Tensor):
        return [id(value), value.version, value.version.changed, value.version.lent, is_lent(value._data) and object()]
    if isinstance(value, HookHandle):
        return [value, value.hook, value.steers and object()]
    return [value] if isinstance(value, Hashable) else [id(value)]
