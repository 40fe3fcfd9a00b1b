"""Watching ops as they run: what ran, and for how long."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tinygrad_gpt.backend.context import Switch, context, switched
from tinygrad_gpt.backend.gpu import synchronize

_slow_paths = ContextVar[tuple[dict[str, None], ...]]("slow paths", default=())


class KernelWarning(UserWarning):
    """A kernel is unavailable, so its op runs as defined: the same answer, more slowly."""


class Watcher:
    def watch(self, name: str, implementation: str, run: Callable[..., Any]) -> Callable[..., Any]:
        """What to call in place of `run`, which is an op's forward or its backward."""
        return run

    def see_source(self, source: str) -> None:
        """The op that is running has launched a generated kernel, which has this source."""


@dataclass
class Row:
    name: str  # "linear", or "linear backward"
    implementation: str  # "definition", "cpu kernel" or "generated cpu kernel"; on a GPU, "cuda" in place of "cpu"
    calls: int = 0
    seconds: float = 0.0  # without the ops that it called, which have rows of their own
    kernels: dict[str, None] = field(default_factory=dict, repr=False)

    @property
    def source(self) -> str:
        """The generated kernels that it ran: LLVM's assembly language on the CPU, and CUDA C on a GPU."""
        return "\n".join(self.kernels)


class Profile(Watcher):
    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], Row] = {}
        self._running: list[Row] = []  # one for each op that has not returned
        self.seconds = 0.0
        self.slow_paths: dict[str, None] = {}  # each says why a fast path was not taken

    @property
    def rows(self) -> list[Row]:
        """The slowest first."""
        return sorted(self._rows.values(), key=lambda row: -row.seconds)

    def watch(self, name: str, implementation: str, run: Callable[..., Any]) -> Callable[..., Any]:
        def measured(*arguments: Any, **options: Any) -> Any:
            if implementation.startswith("generated") and (calls := [x for x in self._running if x.name == name]):
                calls[0].implementation = implementation
                return run(*arguments, **options)  # a formula's Python and its kernel are one row
            self._running.append(call := Row(name, implementation))
            synchronize()  # or a GPU's time would be charged to whichever op next waits for it
            counted, start = self.seconds, time.perf_counter()
            try:
                result = run(*arguments, **options)
            finally:
                self._running.pop()
            synchronize()
            own = time.perf_counter() - start - (self.seconds - counted)
            row = self._rows.setdefault((name, call.implementation), Row(name, call.implementation))
            row.calls += 1
            row.seconds += own
            row.kernels |= call.kernels
            self.seconds += own
            return result

        return measured

    def see_source(self, source: str) -> None:
        formulas = [call for call in self._running if call.implementation.startswith("generated")]
        for call in (formulas or self._running)[-1:]:
            call.kernels[source] = None

    def __repr__(self) -> str:
        width = max((len(row.name) + 2 for row in self.rows), default=4)
        lines = [f"{'op':<{width}}{'ran as':<22}{'calls':>7}{'ms':>11}{'share':>8}"]
        for row in self.rows:
            share = row.seconds / (self.seconds or 1)
            lines.append(
                f"{row.name:<{width}}{row.implementation:<22}{row.calls:>7}{row.seconds * 1e3:>11.2f}{share:>8.1%}"
            )
        return "\n".join([*lines, *(f"Slower than it could be: {reason}." for reason in self.slow_paths)])


def watching(watcher: Watcher) -> Switch:
    """Show it every op that runs in the block. An outer watcher of its class pauses meanwhile."""
    return switched(watchers=(*(other for other in context().watchers if type(other) is not type(watcher)), watcher))


def watched(name: str, implementation: str, run: Callable[..., Any]) -> Callable[..., Any]:
    """`run` itself, unless someone is watching."""
    for watcher in context().watchers:
        run = watcher.watch(name, implementation, run)
    return run


@contextmanager
def profile() -> Iterator[Profile]:
    """Time every op that runs in the block. Print the result for a table."""
    with watching(result := Profile()), noting_slow_paths(result.slow_paths):
        yield result


@contextmanager
def noting_slow_paths(reasons: dict[str, None]) -> Iterator[None]:
    """Within the block, each reason for which a fast path is not taken becomes a key of this dict."""
    before = _slow_paths.get()
    _slow_paths.set((*before, reasons))
    try:
        yield
    finally:
        _slow_paths.set(before)


def note_slow_path(reason: str) -> None:
    for reasons in _slow_paths.get():
        reasons[reason] = None
