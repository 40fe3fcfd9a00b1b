"""`draw_graph`: a small computation as boxes and arrows, with each value and its gradient."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tinygrad_gpt import nn
from tinygrad_gpt.analysis.layout import draw_boxes
from tinygrad_gpt.backend import is_float, to_numpy, widened
from tinygrad_gpt.backend.context import reference, switched
from tinygrad_gpt.backend.trees import leaves
from tinygrad_gpt.tensor import Operand, Tensor, op
from tinygrad_gpt.tensor.derivatives import Tape, frozen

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
    for name, value in inputs.items():
        if isinstance(value, nn.Module):
            arguments[name] = module = copy.deepcopy(value)
            module.zero_grad()
            for path, parameter in module.named_parameters():
                recorder.add(f"{name}.{path}", parameter, INPUT)
        else:
            arguments[name] = leaf = Tensor(value, dtype="float32" if type(value) is int else None)
            leaf.requires_grad = is_float(leaf.dtype)
            recorder.add(name, leaf, INPUT)

    with reference(), switched(tape=recorder):
        result = function(**arguments)
    if not isinstance(result, Tensor):
        raise TypeError(f"draw_graph needs a function that returns a Tensor; got {type(result).__name__}")
    result.backward()

    texts = []
    for box in recorder.boxes:
        grad = box.value.grad if isinstance(box.value, Tensor) else None
        texts.append([*box.lines, *([] if grad is None else [f"grad  {_show(grad)}"])])
    return draw_boxes(texts, [box.colour for box in recorder.boxes], [box.sources for box in recorder.boxes])


class _Box(NamedTuple):
    lines: list[str]
    value: Operand
    colour: str
    sources: Sequence[int]


class _Recorder(Tape):
    """Makes a box for each value that an op gives. A fused op gets one for all the ops in it."""

    def __init__(self) -> None:
        super().__init__()
        self.boxes, self.ops = list[_Box](), 0

    def call(self, primitive: op, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
        self.ops += 1
        if self.ops > MOST_OPS:
            raise ValueError(f"draw_graph draws up to {MOST_OPS} ops; draw a part, or use trace() on a model")
        sources = [self.source(x) for x in inputs if x is not None]
        outputs = leaves(result := super().call(primitive, inputs, options))
        for index, y in enumerate(outputs):
            self.add(f"{primitive.name}[{index}]" if len(outputs) > 1 else primitive.name, y, OP, sources)
        return result

    def add(self, title: str, value: Operand, colour: str, sources: Sequence[int] = ()) -> int:
        if isinstance(value, Tensor) and value.requires_grad:
            value.retain_grad()
        self.boxes.append(_Box([title, f"value {_show(value)}"], frozen(value), colour, sources))
        return len(self.boxes) - 1

    def source(self, x: Operand) -> int:
        """The latest box that has this value, or else a new one."""
        held = {at: box.value for at, box in enumerate(self.boxes) if isinstance(box.value, Tensor)}
        if isinstance(x, Tensor):
            if same := [at for at, y in held.items() if (x.node is y.node if x.node else x._data is y._data)]:
                return same[-1]
            for at, y in held.items() if x.dtype.kind == "i" else ():  # layers copy ids as they check them
                if self.boxes[at].colour == INPUT and x.tolist() == y.tolist():
                    return at
        return self.add("constant", x, CONSTANT)


def _show(value: Operand) -> str:
    array = widened(value.numpy() if isinstance(value, Tensor) else to_numpy(value))
    if array.size > MOST_VALUES:
        return f"{array.shape}: {float(array.min()):.3g} to {float(array.max()):.3g}"
    text = np.array2string(array, separator=", ", formatter={"float_kind": lambda x: f"{x + 0:.4g}"})
    return " ".join(text.split())
