"""One op's work on arrays, once the dispatcher has said which kernels may do it."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_gpt.backend import Array, is_array, is_float
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.backend.profiling import KernelWarning, note_slow_path, watched
from tinygrad_gpt.kernels.loading import SLOWER, CompileError, Declined
from tinygrad_gpt.kernels.state import this_thread, upload
from tinygrad_gpt.tensor.operation import Kernel, op, routine
from tinygrad_gpt.tensor.ops.arithmetic import transfer


class Work(NamedTuple):
    """Called on arrays, it gives how it ran and the result; or NotImplemented, if nothing takes them."""

    op: op
    device: str
    kernels: tuple[Kernel, ...]
    needs_grad: bool
    as_defined: bool  # where no kernel takes the arrays
    numbers: tuple[int, ...] = ()  # the places of the operands that a recording keeps in arrays

    def __call__(self, *arrays: Any, **options: Any) -> Any:
        primitive, verdicts = self.op, []
        for kernel in self.kernels:
            if (self.needs_grad and kernel.forward_only) or kernel not in primitive.kernels[self.device]:
                continue
            verdicts.append(not kernel.accepts or kernel.accepts(*arrays, **options))
            if verdicts[-1]:
                ran_as, run = f"{self.device} kernel", kernel.run
                if context().watchers and getattr(primitive, "is_watched", True):
                    run = watched(primitive.name, ran_as, run)
                try:
                    result = run(*arrays, **options)
                except CompileError as error:
                    primitive.kernels[self.device] = [x for x in primitive.kernels[self.device] if x is not kernel]
                    message = f"{error}, so '{primitive.name}' runs without it: {SLOWER}"
                    warnings.warn(message, KernelWarning, stacklevel=2)
                else:
                    is_value = kernel.forward_only and not isinstance(primitive, routine)
                    return ran_as, (result, None) if is_value else result
        if self.device != "cpu" and verdicts:
            reasons = [x.strip() for x in verdicts if isinstance(x, Declined)]
            dtype = getattr(first_array(arrays), "dtype", "numbers")
            if reason := max(reasons, key=len, default=f"no kernel takes these inputs in {dtype}"):
                note_slow_path(f"'{primitive.name}' runs as defined, as {reason}")
        return ("definition", self._by_definition(arrays, options)) if self.as_defined else NotImplemented

    def _by_definition(self, arrays: Sequence[Any], options: dict[str, Any]) -> Any:
        if self.op is transfer:
            return upload(arrays[0]), None
        run: Callable[..., Any] = functools.partial(self.op.definition, **options)
        if context().watchers and getattr(self.op, "is_watched", True):
            run = watched(self.op.name, "definition", run)
        if (recording := this_thread.recording) is None:
            return run(*arrays)
        run = functools.partial(_with_numbers, run, self.numbers) if self.numbers else run
        if self.device != "cpu":  # the graph takes its launches
            return run(*arrays)
        return recording.repeat(run, arrays) if isinstance(self.op, routine) else recording.repeat_op(run, arrays)


def _with_numbers(run: Callable[..., Any], places: Sequence[int], *arrays: Any) -> Any:
    """A number has no dtype, and takes that of the floats beside it."""
    floats = [x.dtype for at, x in enumerate(arrays) if at not in places and is_array(x) and is_float(x.dtype)]
    number = float if isinstance(arrays[places[0]], np.ndarray) else lambda x: x.astype(floats[-1])
    return run(*[number(x) if at in places else x for at, x in enumerate(arrays)])


def first_array(operands: Sequence[Any]) -> Array:
    first = operands[0]
    return first_array(first) if isinstance(first, list | tuple) else first
