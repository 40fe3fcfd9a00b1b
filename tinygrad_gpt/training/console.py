"""What a run shows: results on stdout and progress on stderr. Printing never ends a run."""

import contextlib
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from typing import TextIO

from tinygrad_gpt.text.terminal import visible

SECONDS_BETWEEN_DRAWS = 0.2
SECONDS_BETWEEN_LINES = 10  # where stderr is a file
Advance = Callable[..., None]  # takes the amount that was done, and perhaps a status to show


class Console:
    def __init__(self, quiet: bool = False) -> None:
        self.quiet, self._bar_width = quiet, 0

    def note(self, text: str) -> None:
        self._draw("")
        self._write(sys.stderr, visible(text) + "\n")

    def result(self, text: str) -> None:
        self._draw("")
        self._write(sys.stdout, visible(text) + "\n")

    @contextlib.contextmanager
    def bar(self, label: str, total: int, done: int = 0, unit: str = "") -> Iterator[Advance]:
        """It shows only once there is something to wait for, and is erased at the end."""
        redraws = type(sys.stderr).__module__.startswith("ipykernel") or (sys.stderr and sys.stderr.isatty())
        layout = "{l_bar}{bar:12}| " + (unit and unit + " {n}/{total}, ") + "{remaining} left{postfix}"
        drawn_at, start = time.monotonic(), None

        def advance(amount: int, status: str = "") -> None:
            nonlocal done, drawn_at, start
            done, now = done + amount, time.monotonic()
            start = start or (now, done)  # the pace leaves out the first advance, which may include compiling
            if now - drawn_at >= (SECONDS_BETWEEN_DRAWS if redraws else SECONDS_BETWEEN_LINES):
                from tqdm import tqdm  # type: ignore[import-untyped]

                drawn_at, width = now, shutil.get_terminal_size().columns - 1
                line = tqdm.format_meter(
                    done, total, now - start[0], width, label, bar_format=layout, postfix=status, initial=start[1]
                )
                self._draw(line) if redraws else self.note(line)

        try:
            yield advance
        finally:
            self._draw("")

    def _draw(self, line: str) -> None:
        if line or self._bar_width:
            self._write(sys.stderr, f"\r{line:<{self._bar_width}}" + "\r" * (not line))
        self._bar_width = len(line)

    def _write(self, stream: TextIO | None, text: str) -> None:
        """Whatever the console's encoding, and even if nobody is reading any more. A young model emits any byte."""
        if stream is not None and not self.quiet:
            encoding = getattr(stream, "encoding", None) or "utf-8"
            with contextlib.suppress(OSError, ValueError):
                stream.write(text.encode(encoding, "replace").decode(encoding))
                stream.flush()


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"
