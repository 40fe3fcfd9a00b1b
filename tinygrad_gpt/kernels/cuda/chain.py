"""A kernel and the small formulas that follow it, as one launch.

In decoding, a residual sum or a norm works on one row, and takes less time than its launch does. So while a step is
recorded, a product of few rows is held back, and such formulas are chained to it. The block that finishes its part of
the product last runs them in turn. The order of the work stays the same, and the model knows nothing of it.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tinygrad_gpt.kernels.cuda.launch import FORMULA_OPTIONS, THREADS, Launcher, compiled, source_of
from tinygrad_gpt.kernels.state import this_thread

MOST_ROWS, MOST_VALUES = 8, 1 << 15  # of a formula that one block is to run alone
MOST_LINKS = 6


class Link(NamedTuple):
    code: str  # of one KERNEL
    name: str
    arguments: Sequence[Any]


class Chain:
    """What a recording holds back. It is called before any other work goes to the GPU."""

    def __init__(self, first: Link, blocks: tuple[int, ...], variant: tuple[Any, int], alone: Any, finished: Any):
        self.links, self.blocks, self.variant, self.alone = [first], blocks, variant, alone
        self.finished = finished  # counts the blocks, and is 0 between launches

    def __call__(self) -> None:
        if len(self.links) == 1:
            self.alone(self.blocks, (THREADS,), self.links[0].arguments)
            return
        kernel = _compiled(tuple(link[:2] for link in self.links), *self.variant)
        arguments = (argument for link in self.links for argument in link.arguments)
        kernel(self.blocks, (THREADS,), (self.finished, *arguments))


def launch_first(kernel: Launcher, blocks: tuple[int, ...], *arguments: Any, pack: int, real: Any) -> None:
    """Launch it, now or as the first of a chain. So the caller must send nothing else to the GPU before it returns."""
    function, converted = kernel.prepared(arguments, pack, real)
    recording = this_thread.recording
    if recording and recording.chains and recording.graph:
        first = Link(kernel.code, kernel.name, converted)
        recording.held = Chain(first, blocks, (real, pack), function, recording.graph.counter)
    else:
        function(blocks, (THREADS,), converted)


def append(rows: float, width: int, link: Callable[[], Link]) -> bool:
    """Chain a formula to what is held back. If that cannot be, it is launched, and the caller launches the formula."""
    recording = this_thread.recording
    if not (recording and recording.held):
        return False
    if rows > MOST_ROWS or rows * width > MOST_VALUES or len(recording.held.links) >= MOST_LINKS:
        recording.release()
        return False
    recording.held.links.append(link())
    return True


def source(links: Sequence[tuple[str, str]], real: Any, pack: int) -> str:
    """Each link's kernel becomes a function in a namespace of its own."""
    functions, parameters, calls = [], ["unsigned* finished"], []
    for at, (code, name) in enumerate(links):
        (own,) = re.findall(rf"^KERNEL {name}\(([^)]*)\)", code, re.MULTILINE)
        functions.append(f"namespace link{at} {{\n{code.replace('KERNEL ', '__device__ inline void ')}\n}}")
        parameters += [f"{parameter.strip()}_{at}" for parameter in own.split(",")]
        calls.append(f"link{at}::{name}({', '.join(f'{each.split()[-1]}_{at}' for each in own.split(','))});")
    body = [calls[0], "if (!is_last_block(finished)) return;", "\n__syncthreads();\n".join(calls[1:])]
    return source_of("\n".join([*functions, f"KERNEL chain({', '.join(parameters)}) {{", *body, "}\n"]), real, pack)


@functools.cache
def _compiled(links: tuple[tuple[str, str], ...], real: Any, pack: int) -> Any:
    return compiled(source(links, real, pack), "chain", *FORMULA_OPTIONS)
