"""Writes a schedule in CUDA C. A task is a warp, and in a loop each of its threads takes one pack of the row."""

import functools
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from tinygrad_gpt.backend import Array
from tinygrad_gpt.backend.profiling import KernelWarning
from tinygrad_gpt.kernels.cuda.launch import (
    BFLOAT16,
    FLOAT32,
    FORMULA_OPTIONS,
    THREADS,
    blocks_for,
    compiled,
    source_of,
)
from tinygrad_gpt.kernels.generator.program import Launch, Program, array_symbol
from tinygrad_gpt.kernels.generator.schedule import ONCE, PER_ELEMENT, PER_ROW, REDUCTIONS, Instruction, Schedule
from tinygrad_gpt.kernels.loading import SLOWER
from tinygrad_gpt.kernels.state import working

FUNCTIONS: dict[str, Any] = {}  # CUDA has them all
PACK = 4
SUMMING_TASKS = 2048  # enough warps to fill a large card, and few enough that their partial sums stay in its cache
TYPES = {"b1": "bool", "f4": "float", "f8": "double", "1": "char", "2": "short", "4": "int", "8": "long long"}
OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "floor_divide": "/", "left_shift": "<<"}
OPERATORS |= {"right_shift": ">>", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "equal": "=="}
OPERATORS |= {"not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
PARAMETERS = {"p": "char* a{0}", "d": "const double* in{0}, double a{0}", "q": "int64 a{0}"}
COMBINE = {"sum": "Sum()", "max": "MaxOrNaN()"}
NEUTRAL = {"sum": "0", "max": "MINUS_INFINITY"}
NAMES = {"absolute": "fabs", "power": "pow"}  # the rest are numpy's


def is_sound() -> bool:
    """On a card that we never saw, a norm with an activation must agree with numpy before any other kernel is made."""

    def formula(x: Any, gain: Any) -> Any:
        return np.tanh(x - x.max(-1, keepdims=True) / 4) * gain / np.exp(x).sum(-1, np.float64, keepdims=True)

    try:
        with working():
            for width, dtype in ((264, BFLOAT16), (7, FLOAT32)):
                inputs = [np.cos(np.arange(rows * width)).reshape(rows, width).astype(dtype) for rows in (3, 1)]
                arrays = [cupy.empty((3, width), FLOAT32), *map(cupy.asarray, inputs)]
                out, *symbols = (array_symbol(at, x.shape, x.dtype) for at, x in enumerate(arrays))
                Program(out.shape, [(out, formula(*symbols))], sys.modules[__name__])(arrays)
                expected = formula(*(x.astype(FLOAT32) for x in inputs))
                np.testing.assert_allclose(arrays[0].get(), expected, rtol=1e-4, atol=1e-7)
    except AssertionError:
        message = f"a generated cuda kernel failed its first-use check, so formulas run op by op: {SLOWER}"
        warnings.warn(message, KernelWarning, stacklevel=2)
        return False
    return True


def tasks_for_rows(rows: int, values: int, summing: bool) -> int:
    return min(blocks_for(rows, 8), SUMMING_TASKS) if summing else rows


def launcher(program: Program, kinds: str, zeroed: Any) -> tuple[Launch, Callable[[], str]]:
    kinds, sizes = kinds + "q" * (len(program.sizes) + 1), [*map(np.int64, (*program.sizes, program.tasks))]
    widest = 1 if math.gcd(program.multiple, program.stride_multiple) % PACK else PACK
    schedule, first_size, grid = program.schedule, program.first_size, (blocks_for(32 * program.tasks),)
    _compiled(schedule, kinds, first_size, widest)

    def launch(arrays: Sequence[Array], numbers: Sequence[Any]) -> None:
        pack = 1 if any(x.data.ptr % (PACK * x.itemsize) for x in arrays if x.ndim and x.shape[-1] > 1) else widest
        converted = [argument for number in numbers for argument in _as_arguments(number)]
        for at, _ in zeroed:
            arrays[at].fill(0)
        _compiled(schedule, kinds, first_size, pack)(grid, (THREADS,), (*arrays, *converted, *sizes))

    return launch, functools.cache(lambda: code(schedule, kinds, first_size, widest))


def _as_arguments(number: Any) -> tuple[Any, ...]:
    """A graph keeps the arguments that it was made with, so there a float comes in an array."""
    if isinstance(number, int):
        return (np.int64(number),)
    return (np.uintp(0), np.float64(number)) if isinstance(number, float) else (number, np.float64(0))


@functools.cache
def _compiled(*description: Any) -> Any:
    return compiled(source_of(code(*description), FLOAT32, 1), "generated", *FORMULA_OPTIONS)


def _type(dtype: np.dtype[Any]) -> str:
    return TYPES.get(dtype.str[1:]) or f"{'un' * (dtype.kind == 'u')}signed {TYPES[dtype.str[2:]]}"


def code(schedule: Schedule, kinds: str, first_size: int, pack: int) -> str:
    """Argument n is `an`, and instruction n is `vn`. The last argument is the number of tasks."""
    instructions = schedule.instructions
    rows, width, total, tasks = (f"a{at}" for at in (*range(first_size, first_size + 3), len(kinds) - 1))

    def pointer(x: Instruction) -> str:
        array, offset, *_ = x.operands[x.op == "store" :]
        return f"(({_type(x.dtype)}*)a{instructions[array].detail} + v{offset})"

    def is_packed(x: Instruction) -> bool:
        return x.op in ("load", "store") and len(x.operands) == 3 + (x.op == "store")

    def narrow(x: Instruction) -> str | None:
        """Of a sum in float64: the float32 variable that it adds up, if it is one."""
        term = instructions[x.operands[0]]
        is_widened = (x.op, x.dtype, term.op) == ("sum", np.float64, "cast")
        return f"v{term.operands[0]}" if is_widened and instructions[term.operands[0]].dtype == FLOAT32 else None

    def statement(at: int) -> str:
        x, values = instructions[at], [f"v{operand}" for operand in instructions[at].operands]
        if x.op in REDUCTIONS:
            return f"s{at}.add({narrow(x)});" if narrow(x) else f"s{at} = {COMBINE[x.op]}(s{at}, {values[0]});"
        if x.op == "argument" and kinds[x.detail] == "d":
            return f"const double v{at} = in{x.detail} ? *in{x.detail} : a{x.detail};"
        if x.op not in ("load", "store"):
            return f"const {_type(x.dtype)} v{at} = {_expression(x, values)};"
        index = " * ".join(values[-2:]) if x.level == PER_ELEMENT else 0
        place = f"p{at}.values[i]" if is_packed(x) else f"{pointer(x)}[{index}]"
        if x.op == "load":
            return f"const {_type(x.dtype)} v{at} = {place};"
        return f"{'' if x.level == PER_ELEMENT else 'if (lane() == 0) '}{place} = {values[0]};"

    parameters = ", ".join(PARAMETERS[kind].format(at) for at, kind in enumerate(kinds))
    lines = [f"KERNEL generated({parameters}) {{", "const int64 task = warp_index();", f"if (task >= {tasks}) return;"]
    lines += [*map(statement, schedule.outside_loops(ONCE)), f"for (int64 row = task; row < {rows}; row += {tasks}) {{"]
    for stage, loop in enumerate(schedule.loops):
        lines += map(statement, schedule.outside_loops(PER_ROW, stage))
        reductions = [(at, instructions[at]) for at in loop if instructions[at].op in REDUCTIONS]
        packs = [(at, x, f"Stored<{_type(x.dtype)}, {pack}>") for at in loop if is_packed(x := instructions[at])]
        in_memory = {at: f"*({kind}*)({pointer(x)} + at)" for at, x, kind in packs}
        for at, x in reductions:
            lines.append(f"FloatSum s{at};" if narrow(x) else f"{_type(x.dtype)} s{at} = {NEUTRAL[x.op]};")
        if loop:
            start, end = f"at = lane() * {pack}", f"end = (int)least({width}, {total} - row * {width})"
            lines.append(f"for (int {start}, {end}; at < end; at += 32 * {pack}) {{")
            lines += [f"{kind} p{at}{f' = {in_memory[at]}' if x.op == 'load' else ''};" for at, x, kind in packs]
            lines += ["#pragma unroll", f"for (int i = 0; i < {pack}; i++) {{", *map(statement, loop), "}"]
            lines += [*(f"{in_memory[at]} = p{at};" for at, x, _ in packs if x.op == "store"), "}"]
        for at, x in reductions:
            own = f"s{at}.total()" if narrow(x) else f"s{at}"
            lines.append(f"const {_type(x.dtype)} v{at} = warp_reduce({own}, {COMBINE[x.op]});")
    return "\n".join([*lines, "}", "}", ""])


def _expression(x: Instruction, values: Sequence[str]) -> str:
    match x.op:
        case "constant":
            bits = f"{int.from_bytes(x.detail, 'little')}ull"
            return f"view<{_type(x.dtype)}>(({_type(np.dtype(f'u{x.dtype.itemsize}'))}){bits})"
        case "argument":
            return f"({_type(x.dtype)})a{x.detail}"
        case "task" | "row" | "column":
            return "at + i" if x.op == "column" else x.op
        case "where":
            return "{} ? {} : {}".format(*values)
        case "cast" | "negative":
            return f"({_type(x.dtype)}){'-' * (x.op == 'negative')}{values[0]}"
        case "view":
            return f"view<{_type(x.dtype)}>({values[0]})"
    if x.op in OPERATORS:
        return f" {OPERATORS[x.op]} ".join(values)
    return f"{NAMES.get(x.op, x.op)}{'f' * (x.dtype == FLOAT32)}({', '.join(values)})"
