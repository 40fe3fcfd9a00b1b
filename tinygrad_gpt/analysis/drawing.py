"""`draw_graph`: a small computation as boxes and arrows, with each value and its gradient."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_gpt import nn
from tinygrad_gpt.analysis.layout import draw_boxes
from tinygrad_gpt.backend import Array, is_array, is_float, to_numpy, widened
from tinygrad_gpt.backend.context import reference
from tinygrad_gpt.backend.profiling import Watcher, watching
from tinygrad_gpt.tensor import Tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_OPS = 60
MOST_VALUES = 4  # a larger array is shown by its shape and its range
INPUT, CONSTANT, OP = "#dbeafe", "#f1f5f9", "#fef3c7"


def draw_graph(function: Callable[..., Tensor], /, **inputs: Any) -> Figure:
    """Call `function(**inputs)` on copies, run backward from its one value, and draw both passes.

    Inputs are Tensors, numbers, lists or Modules. It gives a matplotlib figure: `.savefig("graph.png")`.
    """
    recorder = _Recorder()
    arguments: dict[str, Any] = {}
    leaves: dict[str, Tensor] = {}
    for name, value in inputs.items():
        if isinstance(value, nn.Module):
            arguments[name] = module = copy.deepcopy(value)
            module.zero_grad()
            leaves.update({f"{name}.{path}": parameter for path, parameter in module.named_parameters()})
        else:
            leaf = Tensor(value, dtype="float32" if type(value) is int else None)
            leaf.requires_grad = is_float(leaf.dtype)
            arguments[name] = leaves[name] = leaf
    for name, leaf in leaves.items():
        recorder.add(name, leaf._data, INPUT)
    with reference(), watching(recorder):
        result = function(**arguments)
    if not isinstance(result, Tensor):
        raise TypeError(f"draw_graph needs a function that returns a Tensor; got {type(result).__name__}")
    result.backward()
    recorder.gradients.update({id(leaf._data): leaf.grad.data for leaf in leaves.values() if leaf.grad is not None})

    texts = []
    for box in recorder.boxes:
        grad = recorder.gradients.get(id(box.value))
        texts.append([box.title, f"value {_show(box.value)}", *([] if grad is None else [f"grad  {_show(grad)}"])])
    return draw_boxes(texts, [box.colour for box in recorder.boxes], [box.sources for box in recorder.boxes])


@dataclass
class _Box:
    title: str
    value: Array
    colour: str
    sources: list[int] = field(default_factory=list)


class _Recorder(Watcher):
    """The graph keeps neither values nor inner gradients, so this notes them as they pass. It knows arrays by id."""

    def __init__(self) -> None:
        self.boxes: list[_Box] = []
        self.box_of: dict[int, int] = {}
        self.gradients: dict[int, Array] = {}
        self.seen: list[Array] = []  # kept alive, so that no id is used twice
        self.ops = self.depth = 0

    def add(self, title: str, value: Any, colour: str, sources: list[int] | None = None) -> int:
        self.box_of[id(value)] = len(self.boxes)
        self.boxes.append(_Box(title, value, colour, sources or []))
        return len(self.boxes) - 1

    def source(self, value: Any) -> int:
        value = value._data if isinstance(value, Tensor) else value
        known = self.box_of.get(id(value)) if is_array(value) else None
        if known is None and is_array(value) and value.dtype.kind == "i":  # layers copy ids as they check them
            inputs = (index for index, box in enumerate(self.boxes) if box.colour == INPUT)
            known = next((index for index in inputs if self.boxes[index].value.tolist() == value.tolist()), None)
        return self.add("constant", value, CONSTANT) if known is None else known

    def watch(self, name: str, implementation: str, run: Callable[..., Any]) -> Callable[..., Any]:
        def recorded(*arguments: Any, **options: Any) -> Any:
            self.depth += 1
            result = run(*arguments, **options)
            self.depth -= 1
            parts = result if isinstance(result, tuple) else (result,)
            if isinstance(parts[0], Tensor):  # a fused op, which gets one box for all the ops in it
                values = [part._data for part in parts]
            elif len(parts) > 1:
                values, result = self.tapped(*parts)
            else:
                return result  # work that has no gradient, such as a write to a cache
            if not self.depth:
                self.ops += 1
                if self.ops > MOST_OPS:
                    raise ValueError(f"draw_graph draws up to {MOST_OPS} ops; draw a part, or use trace() on a model")
                sources = [self.source(argument) for argument in arguments if argument is not None]
                for index, value in enumerate(values):
                    self.add(f"{name}[{index}]" if len(values) > 1 else name, value, OP, sources)
            return result

        return recorded

    def tapped(self, value: Any, *backward: Any) -> tuple[list[Array], tuple[Any, ...]]:
        """A primitive's values, and its result with backward functions that also note the gradient they get."""
        several = isinstance(value, tuple)
        values = [x[...] if is_array(x) else np.asarray(x) for x in (value if several else [value])]  # new ids
        self.seen += values

        def tap(derive: Callable[[Any], Array]) -> Callable[[Any], Array]:
            def noting(grad: Any) -> Array:
                for x, part in zip(values, grad if several else [grad], strict=True):
                    self.gradients[id(x)] = part.copy()
                return derive(grad)

            return noting

        return values, (tuple(values) if several else values[0], *(tap(f) if callable(f) else f for f in backward))


def _show(value: Any) -> str:
    array = widened(np.asarray(to_numpy(value) if is_array(value) else value))
    if array.size > MOST_VALUES:
        return f"{array.shape}: {float(array.min()):.3g} to {float(array.max()):.3g}"
    text = np.array2string(array, separator=", ", formatter={"float_kind": lambda x: f"{x + 0:.4g}"})
    return " ".join(text.split())
