"""`detect_nan`: stop at the first op that gives a NaN, forward or backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array, array_module, is_array, is_float, to_numpy, widened
from tinygrad_gpt.backend.context import reference
from tinygrad_gpt.backend.profiling import Watcher, watching
from tinygrad_gpt.backend.trees import leaves
from tinygrad_gpt.nn.parameter import running
from tinygrad_gpt.tensor import Tensor
from tinygrad_gpt.tensor.pending import computed
from tinygrad_gpt.tensor.tensor import Node


@contextmanager
def detect_nan() -> Iterator[None]:
    """Within the block, this thread checks every op's result, and raises FloatingPointError at the first NaN.

    Infinities pass, since masks use them. The checks are slow.
    """
    with watching(_Detector()), reference():  # a kernel would hide the ops in it
        yield


class _Detector(Watcher):
    def __init__(self) -> None:
        self.running: list[str] = []  # a fused op's definition calls other ops

    def watch(self, name: str, implementation: str, run: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*arguments: Any, **options: Any) -> Any:
            node = next((argument for argument in arguments if isinstance(argument, Node)), None)
            self.running.append(name)
            try:
                with np.errstate(all="ignore"):  # the error says more than numpy's warning would
                    if node is None:
                        return self.checking(run)(*arguments, **options)
                    backward: Any = node.backward
                    if callable(backward):
                        node.backward = self.checking(lambda grad, sources: list(backward(grad, sources)))
                    else:
                        node.backward = tuple(map(self.checking, backward))
                    try:
                        return run(node)
                    finally:
                        node.backward = backward
            finally:
                self.running.pop()

        return checked

    def checking(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*arguments: Any, **options: Any) -> Any:
            inputs = _floats_in(arguments)
            was_nan = [_has_nan(array) for array in inputs]
            result = run(*arguments, **options)
            clean = [array for array, bad in zip(inputs, was_nan, strict=True) if not bad]
            if any(map(_has_nan, [*_floats_in(result), *clean])):  # an optimizer's update works in place
                raise FloatingPointError(self.explain(inputs, was_nan))
            return result

        return checked

    def explain(self, inputs: Sequence[Array], was_nan: Sequence[bool]) -> str:
        *outer, name = self.running
        place = "".join(f" within '{op}'" for op in outer[:1]) + _in_module()
        if any(was_nan):
            bad = inputs[was_nan.index(True)]
            return f"'{name}'{place} was given a NaN, in an array of shape {bad.shape}; check the weights and the data"
        return f"'{name}'{place} produced the first NaN. It got: {'; '.join(map(_describe, inputs[:4])) or 'no floats'}"


def _in_module() -> str:
    if not (modules := running.modules[::-1]):
        return ""
    path = next((name for name, module in modules[-1].named_modules() if module is modules[0]), "")
    return f" in {path} ({type(modules[0]).__name__})" if path else f" in {type(modules[0]).__name__}"


def _floats_in(value: Any) -> list[Array]:
    arrays = (computed(x._data if isinstance(x, Tensor) else x) for x in leaves(value))
    return [x for x in arrays if (is_array(x) or isinstance(x, np.generic)) and is_float(x.dtype) and x.size]


def _has_nan(array: Array) -> bool:
    return bool(array_module(array).isnan(array).any())


def _describe(array: Array) -> str:
    values = widened(np.asarray(to_numpy(array)))
    return f"shape {values.shape}, from {values.min():.4g} to {values.max():.4g}"
