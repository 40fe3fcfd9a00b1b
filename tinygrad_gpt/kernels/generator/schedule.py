"""From expressions to the order of a kernel's work. A kernel goes through rows, and through each row in loops:

for row in this task's rows:
    values that the whole row shares
    for column in the row: ...     # ends in a reduction, such as the mean
    values that need that reduction
    for column in the row: ...     # stores the results
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tinygrad_gpt.backend import wide_dtype
from tinygrad_gpt.kernels.generator.symbols import FUNCTIONS, Symbol

ONCE, PER_ROW, PER_ELEMENT = range(3)  # how often a value changes
REDUCTIONS = ("sum", "max")
LEVELS = {"row": PER_ROW, "store": PER_ROW, "column": PER_ELEMENT}


class Instruction(NamedTuple):
    op: str
    dtype: Any  # of its arithmetic
    operands: tuple[int, ...]  # earlier instructions
    detail: Any
    level: int
    stage: int  # how many loops over the row must come before it


class Schedule(NamedTuple):
    """It holds no size and no address, so it is the key of a kernel's machine code."""

    instructions: tuple[Instruction, ...]
    loops: tuple[tuple[int, ...], ...]  # for each stage: the instructions in its loop
    costly: frozenset[int]  # worth keeping from one loop to the next

    def outside_loops(self, level: int, stage: int = 0) -> list[int]:
        found = enumerate(self.instructions)
        return [at for at, x in found if (x.level, x.stage) == (level, stage) and x.op not in REDUCTIONS]


def schedule(stores: Sequence[Symbol], lower: Callable[[Symbol], Symbol | None]) -> Schedule:
    """List each distinct value once, after its operands. `lower` may give a symbol to use in place of another."""
    numbered: dict[Instruction, int] = {}
    instructions: list[Instruction] = []
    places: dict[Symbol, int] = {}
    replacements: dict[Symbol, Symbol | None] = {}
    costly, waiting = set(), list(stores)
    while waiting:  # not by recursion, since a formula may be long
        symbol = waiting[-1]
        if symbol not in replacements:
            replacements[symbol] = symbol.operands[0] if symbol.op == "same" else lower(symbol)
        needs = symbol.operands if (other := replacements[symbol]) is None else (other,)
        if missing := [x for x in needs if x not in places]:
            waiting += reversed(missing)
            continue
        operands = tuple(places[x] for x in needs)
        if other is None:
            level = max([LEVELS.get(symbol.op, ONCE), *(instructions[at].level for at in operands)])
            stage = max([0, *(instructions[at].stage for at in operands)])
            level, stage = (PER_ROW, stage + 1) if symbol.op in REDUCTIONS else (level, stage)
            instruction = Instruction(symbol.op, wide_dtype(symbol.dtype), operands, symbol.detail, level, stage)
            if instruction not in numbered:
                numbered[instruction] = len(instructions)
                instructions.append(instruction)
        places[waiting.pop()] = numbered[instruction] if other is None else operands[0]
        if symbol.op in FUNCTIONS:
            costly.add(places[symbol])
    stages = range(1 + max(x.stage for x in instructions))
    return Schedule(tuple(instructions), tuple(_loop(instructions, stage) for stage in stages), frozenset(costly))


def _loop(instructions: Sequence[Instruction], stage: int) -> tuple[int, ...]:
    """The reductions and stores that can be done at this stage, and all that they need for each element."""
    needed: set[int] = set()
    for at, x in reversed(list(enumerate(instructions))):
        is_store = x.op == "store" and (x.level, x.stage) == (PER_ELEMENT, stage)
        if at in needed or is_store or (x.op in REDUCTIONS and x.stage == stage + 1):
            needed |= {at, *(operand for operand in x.operands if instructions[operand].level == PER_ELEMENT)}
    return tuple(sorted(needed, key=lambda at: (instructions[at].op == "store", at)))  # a target may be an input too
