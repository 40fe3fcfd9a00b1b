"""An optimizer's formula as a generated kernel, on either device. It runs once on symbols, and then on each weight."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array, device_of
from tinygrad_gpt.backend.profiling import watched
from tinygrad_gpt.kernels.cuda.ops.first_use import Example, Numbers, checked_kernel
from tinygrad_gpt.kernels.generator.arrays import can_generate, is_plain
from tinygrad_gpt.kernels.generator.program import Program, array_symbol, writer_for
from tinygrad_gpt.kernels.generator.symbols import ARITHMETIC, BOOL, DERIVED, FLOAT64, FUNCTIONS, as_symbol, where
from tinygrad_gpt.kernels.loading import Declined
from tinygrad_gpt.kernels.state import in_one_go
from tinygrad_gpt.optim import elementwise
from tinygrad_gpt.optim.adam import adam_update
from tinygrad_gpt.optim.sgd import sgd_update
from tinygrad_gpt.tensor.operation import is_ours

Row = tuple[Array, ...]  # a weight, its master or None, its gradient and its state
# A formula runs only once on symbols, so one that names more, such as a global or a random number, runs as defined.
PURE_NAMES = {"array_module", "np", "abs", *ARITHMETIC, *FUNCTIONS, *DERIVED, "clip"}
_layout = operator.attrgetter("shape", "dtype", "strides")


def _program_for(row: Row, can_skip: bool, formula: Any, names: Any, flags: Any) -> Program | None:
    layouts = tuple([x if x is None else _layout(x) for x in row])
    return _program(device_of(row[0]), layouts, can_skip, formula, names, flags)


@functools.lru_cache(1024)
def _program(device: str, layouts: Any, can_skip: bool, formula: Any, names: Any, flags: Any) -> Program | None:
    """Its values are a row's arrays, the flag that skips the step, and the settings."""
    if layouts[0][1] == FLOAT64:  # it is for checking, which had better not use kernels
        return None
    try:
        row = [
            x and array_symbol(at, *(x if x[0] or x[1].kind == "i" else ((1,), x[1]))) for at, x in enumerate(layouts)
        ]
        counted = [x.astype(FLOAT64) if x is not None and x.dtype.kind == "i" else x for x in row]
        settings = {name: array_symbol(at, (), FLOAT64) for at, name in enumerate(names, len(row) + 1)}
        skip, stores = array_symbol(len(row), (), BOOL), []
        for array, new in elementwise.changes(formula, *counted, **settings, **dict(flags)):
            value = as_symbol(new, np.dtype(np.float32))
            stores.append((array, where(skip, array.astype(np.float32), value) if can_skip else value))
        return Program(row[0].shape, stores, writer_for(device))
    except Exception:  # if the fault is the formula's, the definition will raise it again
        return None


def _accepts(rows: list[Row], values: Array, skip: Array | None, *, formula: Any, **options: Any) -> Any:
    if not is_ours(formula):
        return Declined("its formula has been patched")
    if others := set(formula.__code__.co_names) - PURE_NAMES:
        return Declined(f"its formula reads {min(others)}")
    fits = can_generate(device_of(values)) and all([is_plain(row[0]) for row in rows])
    samples = {row[0].dtype: row for row in rows}.values()
    return fits and all([_program_for(row, skip is not None, formula, **options) for row in samples])


def _examples(numbers: Numbers) -> Iterator[Example]:
    """A step of each formula, and one that is skipped. The rate is large, so that a wrong step shows in bfloat16."""
    for skip in (None, np.array(False), np.array(True)):
        weight, (mean, square) = numbers(5, 44), numbers(2, 5, 44).astype(np.float32)
        row = weight, weight.astype(np.float32) if weight.itemsize == 2 else None, numbers(5, 44), mean.copy()
        adam = {"formula": adam_update, "names": ("lr", "weight_decay", "beta1", "beta2", "eps")}
        sgd = {"formula": sgd_update, "names": ("lr", "weight_decay", "momentum", "dampening")}
        values = np.array([0.9, 0.3, 0.8, 0.6, 0.5])
        yield ([(*row, abs(square), np.array(3))], values, skip), adam | {"flags": (("decoupled", True),)}
        yield ([row], values[:4].copy(), skip), sgd | {"flags": (("nesterov", True),)}


@elementwise.update_weights.kernel("cpu", accepts=_accepts)
@checked_kernel(elementwise.update_weights, _accepts, examples=_examples)
def update_weights_kernel(rows: list[Row], values: Array, skip: Array | None, **options: Any) -> None:
    def launch() -> None:
        shared = skip, *[values[index, ...] for index in range(len(values))]
        with in_one_go():
            for row in rows:
                program = _program_for(row, skip is not None, **options)
                assert program
                program((*row, *shared))

    watched(options["formula"].__name__, f"generated {device_of(values)} kernel", launch)()
