"""Writes a schedule in LLVM's assembly language. A task is a thread, and a loop takes one vector of a row at a time."""

import functools
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array
from tinygrad_gpt.kernels.cpu.maths import FUNCTIONS
from tinygrad_gpt.kernels.cpu.runtime import native, threads
from tinygrad_gpt.kernels.cpu.runtime.assembly import Assembly, counting, kind_of, name_of
from tinygrad_gpt.kernels.generator.program import Launch, Program
from tinygrad_gpt.kernels.generator.schedule import ONCE, PER_ELEMENT, PER_ROW, REDUCTIONS, Instruction, Schedule

__all__ = ["FUNCTIONS", "is_sound", "launcher", "tasks_for_rows"]

KEPT_WIDTH = 4096  # in rows up to this long, a costly value waits on the stack for the next loop
INSTRUCTIONS = {  # for floats, for signed integers and for unsigned ones
    "add": "fadd,add,add",
    "subtract": "fsub,sub,sub",
    "multiply": "fmul,mul,mul",
    "divide": "fdiv,,",
    "floor_divide": ",udiv,udiv",
    "bitwise_and": ",and,and",
    "bitwise_or": ",or,or",
    "bitwise_xor": ",xor,xor",
    "left_shift": ",shl,shl",
    "right_shift": ",ashr,lshr",
    "less": "fcmp olt,icmp slt,icmp ult",
    "less_equal": "fcmp ole,icmp sle,icmp ule",
    "greater": "fcmp ogt,icmp sgt,icmp ugt",
    "greater_equal": "fcmp oge,icmp sge,icmp uge",
    "equal": "fcmp oeq,icmp eq,icmp eq",
    "not_equal": "fcmp une,icmp ne,icmp ne",
    "negative": "fneg,,",
}
INTRINSICS = {"absolute": "fabs", "sqrt": "sqrt", "multiply_add": "fmuladd", "power": "pow"}


def is_sound() -> bool:
    return True  # the tests run this very code


def tasks_for_rows(rows: int, values: int, summing: bool) -> int:
    return min(rows, threads.tasks_for(values))


def launcher(program: Program, kinds: str, zeroed: Any) -> tuple[Launch, Callable[[], str]]:
    """What launches the program, and what gives its source. A number is passed in an array, which a replay refills."""
    # Two registers at a time give the core independent work while it waits for a result.
    lanes = 2 * native.LANES if program.multiple % (2 * native.LANES) == 0 else native.LANES
    variant = lanes, program.multiple % lanes > 0, program.width <= KEPT_WIDTH
    # In a launch the arrays come last, so the kernel's arguments are turned round.
    order = (*range(len(kinds), len(kinds) + len(program.sizes)), *range(len(kinds)))
    description = program.schedule, order, kinds, zeroed, *variant
    head = _compiled(*description), program.tasks, *program.sizes
    layout = struct.Struct("q" * (1 + len(head)) + "Q" * len(kinds))

    def launch(arrays: Sequence[Array], numbers: Sequence[Any]) -> None:
        threads.launch(layout, head, [*arrays, *map(np.asarray, numbers)])

    return launch, functools.cache(lambda: Writer(*description).source())


@functools.cache
def _compiled(*description: Any) -> int:
    return native.address_of(Writer(*description).source())[0]


def _scalar(dtype: np.dtype[Any]) -> str:
    return {"f4": "float", "f8": "double", "b1": "i1"}.get(dtype.str[1:]) or f"i{8 * dtype.itemsize}"


def _literal(dtype: np.dtype[Any], value: Any) -> str:
    return "0x" + struct.pack(">d", value).hex() if dtype.kind == "f" else str(int(value))


class Writer(Assembly):
    """Outside a loop over the row, values are scalars. Inside, they are vectors."""

    def __init__(self, schedule: Schedule, order: Any, kinds: str, zeroed: Any, lanes: int, ragged: bool, keeps: bool):
        super().__init__("entry", "ptr %words, i64 %task, i64 %tasks")
        self.schedule, self.lanes, self.ragged, self.mask = schedule, lanes, ragged, ""
        self.order, self.kinds = order, kinds
        self.scalars: dict[int, str] = {}
        self.vectors: dict[int, str] = {}
        loops_of = Counter(at for loop in schedule.loops for at in loop)
        to_keep = [at for at in sorted(schedule.costly) if keeps and loops_of[at] > 1][:4]
        self.kept = {at: self.let("ptr", f"alloca float, i32 {KEPT_WIDTH + lanes}, align 64") for at in to_keep}
        for array, size in zeroed:
            count = self.binary("mul", self.argument("i64", size), 4)
            own = self.after(self.argument("ptr", array), self.binary("mul", count, "i64 %task"))
            self.lines.append(f"call void @llvm.memset({own}, i8 0, {count}, i1 false)")
        self.write_scalars(schedule.outside_loops(ONCE))
        rows, width, total = (self.argument("i64", len(kinds) + at) for at in range(3))
        ends = [self.binary("mul", rows, self.binary("add", "i64 %task", end)) for end in (0, 1)]
        first, stop = (self.binary("udiv", end, "i64 %tasks") for end in ends)
        with self.each(first, stop, 1) as self.row:
            length = self.call("umin", width, self.binary("sub", total, self.binary("mul", self.row, width)))
            for stage, loop in enumerate(schedule.loops):
                self.write_scalars(schedule.outside_loops(PER_ROW, stage))
                if loop:
                    self.write_loop(stage, length)

    def argument(self, kind: str, index: int) -> str:
        word = self.after("ptr %words", self.order.index(index), "i64")
        if index >= len(self.kinds):
            return self.load(kind, word)
        if self.kinds[index] == "p":
            return self.field(kind, self.load("ptr", word), "data")
        return self.load(kind, self.field("ptr", self.load("ptr", word), "data"))

    def vector(self, scalar: str) -> str:
        return f"<{self.lanes} x {scalar}>"

    def write_scalars(self, indices: Sequence[int]) -> None:
        for at in indices:
            self.share(at, self.compute(self.schedule.instructions[at], self.scalars))

    def share(self, at: int, value: str) -> None:
        self.scalars[at], self.vectors[at] = (
            value,
            value and self.splat(value, self.lanes),
        )  # if unused, it costs nothing

    def write_loop(self, stage: int, length: str) -> None:
        instructions, loop = self.schedule.instructions, self.schedule.loops[stage]
        reductions = {at: instructions[at] for at in loop if instructions[at].op in REDUCTIONS}
        earlier = {at for other in self.schedule.loops[:stage] for at in other}
        neutral = [(x.dtype, 0 if x.op == "sum" else -np.inf) for x in reductions.values()]
        totals = [self.splat(f"{_scalar(dtype)} {_literal(dtype, value)}", self.lanes) for dtype, value in neutral]

        def write_body() -> None:
            for at in (at for at in loop if at not in reductions):
                place = self.after(self.kept[at], self.column, "float") if at in self.kept else ""
                is_kept = place and at in earlier
                self.vectors[at] = (
                    self.load(self.vector("float"), place) if is_kept else self.compute(instructions[at], self.vectors)
                )
                if place and not is_kept:
                    self.store(self.vectors[at], place)
            for i, x in enumerate(reductions.values()):
                total = self.combine(x, totals[i], self.vectors[x.operands[0]])
                totals[i] = self.select(self.mask, total, totals[i]) if self.mask else total

        whole = self.binary("and", length, -self.lanes)
        with self.each("i64 0", whole, self.lanes, totals) as self.column:
            write_body()
        if self.ragged:  # the last few elements take the first lanes of one more vector
            self.column, self.mask = whole, self.first_lanes(self.binary("sub", length, whole), self.lanes)
            write_body()
            self.mask = ""
        for (at, x), total in zip(reductions.items(), totals, strict=True):
            count = self.lanes
            while count := count // 2:  # fold the vector in half
                total = self.combine(x, *(self.shuffle(total, total, range(i, i + count)) for i in (0, count)))
            self.share(at, self.let(_scalar(x.dtype), f"extractelement {total}, i32 0"))

    def combine(self, reduction: Instruction, total: str, value: str) -> str:
        if reduction.op == "sum":
            return self.binary("fadd" if reduction.dtype.kind == "f" else "add", total, value)
        larger = self.select(self.binary("fcmp ogt", value, total), value, total)
        return self.select(self.binary("fcmp uno", value, value), value, larger)  # a NaN stays

    def compute(self, x: Instruction, known: dict[int, str]) -> str:
        kind = self.vector(_scalar(x.dtype)) if x.level == PER_ELEMENT else _scalar(x.dtype)
        values = [known[at] for at in x.operands]
        source = self.schedule.instructions[x.operands[0]].dtype if values else x.dtype
        match x.op:
            case "load":
                return self.load(kind, *self.address(x.dtype, *x.operands))
            case "store":
                self.store(values[0], *self.address(x.dtype, *x.operands[1:]))
                return ""
            case "constant":
                return f"{kind} {_literal(x.dtype, np.frombuffer(x.detail, x.dtype)[0])}"
            case "argument":
                return self.argument(kind, x.detail)
            case "task" | "row":
                return "i64 %task" if x.op == "task" else self.row
            case "column":
                first = self.splat(self.let("i32", f"trunc {self.column} to i32"), self.lanes)
                return self.binary("add", first, counting(range(self.lanes)))
            case "where":
                return self.select(*values)
            case "cast" | "view":
                conversion = _conversion(source, x.dtype) if x.op == "cast" else "bitcast"
                return self.let(kind, f"{conversion} {values[0]} to {kind}")
            case "library":
                return self.rarely(x.detail, *values)
        if x.op in INTRINSICS:
            return self.call(INTRINSICS[x.op], *values)
        instruction = INSTRUCTIONS[x.op].split(",")["fiub".index(source.kind) - (source.kind == "b")]
        return self.binary(instruction, *values) if values[1:] else self.let(kind, f"{instruction} {values[0]}")

    def address(self, dtype: np.dtype[Any], array: int, offset: int, *along: int) -> tuple[str, str]:
        """A pointer, or one for each lane if the row's elements are not neighbours; and the mask to use with it."""
        row = self.after(
            self.let("ptr", f"inttoptr {self.scalars[array]} to ptr"), self.scalars[offset], _scalar(dtype)
        )
        if len(along) < 2:
            return self.after(row, self.column if along else 0, _scalar(dtype)), self.mask
        columns = self.let(self.vector("i64"), f"zext {self.vectors[along[0]]} to {self.vector('i64')}")
        pointers = self.after(row, self.binary("mul", columns, self.vectors[along[1]]), _scalar(dtype))
        return pointers, self.mask or self.splat("i1 1", self.lanes)

    def rarely(self, function: str, rare: str, usual: str, *arguments: str) -> str:
        before, kind = self.block, kind_of(usual)
        with self.when(rare if kind_of(rare) == "i1" else self.let("i1", f"call i1 @llvm.vector.reduce.or({rare})")):
            mended, inside = self.select(rare, self.call(function, *arguments), usual), self.block
        return self.let(kind, f"phi {kind} [{name_of(usual)}, %{before}], [{name_of(mended)}, %{inside}]")


def _conversion(source: np.dtype[Any], target: np.dtype[Any]) -> str:
    sign = "s" if source.kind == "i" else "u"
    if target.kind == "f":
        return f"{sign}itofp" if source.kind != "f" else "fpext" if target.itemsize > source.itemsize else "fptrunc"
    if source.kind == "b" or target.itemsize > source.itemsize:
        return "sext" if sign == "s" else "zext"
    return "bitcast" if target.itemsize == source.itemsize else "trunc"
