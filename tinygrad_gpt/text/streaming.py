"""Text from ids that arrive one at a time."""

import os
from collections.abc import Sequence

from tinygrad_gpt.text.tokenizer import Tokenizer

UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


def stop_strings(stop: str | Sequence[str] | None) -> list[str]:
    strings = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(text, str) and text for text in strings):
        raise ValueError(f"a stop string must be text that is not empty; got {strings!r}")
    return strings


class TextStream:
    """The pieces join to the one-shot decode. None splits a character, or shows any part of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = (), stop: str | Sequence[str] = ()) -> None:
        self.tokenizer, self.stop = tokenizer, stop_strings(stop)
        self.stopped = False
        self._pending: list[int] = []  # ids whose character is unfinished
        self._held = ""  # might be the start of a stop string
        # A token's spelling may depend on the one before it, so new ids are decoded after those that were shown last.
        self._before, self._shown = list(prompt), tokenizer.decode(prompt)

    def push(self, token: int) -> str:
        """The text that this token completes, which may be empty."""
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith(UNFINISHED) and not any(stop in self._held + text.rstrip(UNFINISHED) for stop in self.stop):
            return ""
        return self._release(text)

    def flush(self) -> str:
        """Whatever is still held back, at the end."""
        text, self._held = self._release(self._pending_text()) + self._held, ""
        return text

    def _pending_text(self) -> str:
        text = self.tokenizer.decode(self._before + self._pending)
        if not text.startswith(self._shown.rstrip(UNFINISHED)):  # a stray byte makes SentencePiece take characters back
            return self.tokenizer.decode(self._pending)
        return text[len(os.path.commonprefix([self._shown, text])) :]  # noqa: RUF071 (these are no paths)

    def _release(self, text: str) -> str:
        if self._pending:
            self._before, self._pending = self._before * self._shown.endswith(UNFINISHED) + self._pending, []
            self._shown = self.tokenizer.decode(self._before)
        if self.stopped:
            return ""
        text = self._held + text
        if hits := [text.index(stop) for stop in self.stop if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(hits)]
        unsure = max((n for stop in self.stop for n in range(1, len(stop)) if text.endswith(stop[:n])), default=0)
        text, self._held = text[: len(text) - unsure], text[len(text) - unsure :]
        return text
