"""Each side runs in a process of its own, and they take turns, so that a noisy machine slows them all alike."""

import contextlib
import importlib
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import psutil

from bench.harness.cases import PEFT, UNGUESSED, Case
from bench.harness.process import MAXRSS_BYTES, forbid_fallbacks

Work = Callable[[], float | None]  # does the case once; it may give the seconds that count, if not all do
SIDES = {
    "ours": "ours",
    "our built-in": "ours",
    UNGUESSED: "ours",
    "jax": "jitted",
    "openvino": "open_vino",
    "pytorch": "pytorch",
    "torch.compile": "pytorch",
    "transformers": "hugging_face",
    "ctranslate2": "ctranslate",
    "llama.cpp": "llama",
    "llama.cpp Q4_0": "llama",
    "memory floor": "floor",
    **dict.fromkeys(PEFT, "fine_tuning"),
}
SETTLE_SECONDS = 0.25  # the threads of the side before may still be spinning


@dataclass
class Timing:
    case: Case
    side: str
    device: str
    samples: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    problem: str | None = None  # why there are no samples

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


def peak_host_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource  # Windows has none

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MAXRSS_BYTES


def _serve(pipe: Connection, case: Case, side: str, device: str) -> None:
    forbid_fallbacks()
    try:
        module = importlib.import_module(f"bench.sides.{SIDES[PEFT[0] if case.kind == 'fine-tune' else side]}")
        work: Work = module.prepare(case, side, device)
        for _ in range(2):  # compilation, and the optimizer's state
            work()
        pipe.send(None)
        while pipe.recv():
            samples = []
            for _ in range(case.repeats):
                start = time.perf_counter()
                samples.append(work() or time.perf_counter() - start)
            pipe.send((samples, peak_host_bytes() if device == "cpu" else module.peak_device_bytes()))
    except ModuleNotFoundError as error:
        pipe.send(f"{error.name} is not installed")
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")


def _ask(pipe: Connection, timing: Timing, message: bool | None) -> None:
    try:
        if message:
            pipe.send(message)
        reply = pipe.recv()
    except (EOFError, OSError):
        reply = "its process died"
    if isinstance(reply, str):
        timing.samples, timing.problem = [], reply
    elif reply:
        timing.samples += reply[0]
        timing.peak_bytes = reply[1]


def measure(entries: Sequence[tuple[Case, str]], device: str, rounds: int) -> list[Timing]:
    """Time these (case, side) pairs in turn, `rounds` times over. On a GPU, one after the other."""
    if device == "cuda" and len(entries) > 1:  # each side may want all of the card's memory
        return [timing for entry in entries for timing in measure([entry], device, rounds)]
    context, running = multiprocessing.get_context("spawn"), []
    try:
        for case, side in entries:
            pipe, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, case, side, device))
            process.start()
            theirs.close()
            running.append((process, pipe, Timing(case, side, device)))
            _ask(pipe, running[-1][2], None)
        for _ in range(rounds):
            for _, pipe, timing in running:
                if timing.problem is None:
                    time.sleep(SETTLE_SECONDS)
                    _ask(pipe, timing, True)
    finally:
        for process, pipe, _ in running:
            with contextlib.suppress(OSError):
                pipe.send(False)
            process.join(timeout=5)  # one that is killed leaks its semaphores
            process.kill()
            process.join()
    return [timing for _, _, timing in running]
