"""The two kinds of Tensor that a Module saves, and what becomes of other values that are put in their place."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from tinygrad_gpt.backend import is_float
from tinygrad_gpt.backend.trees import leaves
from tinygrad_gpt.tensor import Operand, Tensor, no_grad
from tinygrad_gpt.tensor.graph import nodes_below


class _Running(threading.local):
    objection: Callable[[Tensor], None] | None = None  # a hook that raises, for the outputs of all those Modules

    def __init__(self) -> None:
        self.modules: list[Any] = []  # those whose forward pass this thread is in, the innermost last

    def object_to(self, output: Any) -> None:
        objection, self.objection = self.objection, self.objection if self.modules else None
        assert objection
        in_graph = [x for x in leaves(output) if isinstance(x, Tensor) and not x.is_leaf]
        for x in in_graph:
            x.register_hook(objection)
        if output is not None and not (in_graph or self.modules):  # no backward pass would meet it
            objection(output)


running = _Running()


def _update(write: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`layer.weight *= 0.5` needs no `no_grad`. In a forward pass it is more likely a slip, and is refused."""

    def update(weight: Tensor, other: Operand) -> Tensor:
        if running.modules or not weight.is_leaf or (isinstance(other, Tensor) and other.requires_grad):
            return write(weight, other)
        with no_grad():
            return write(weight, other)

    return update


class Parameter(Tensor):
    """A Tensor that its Module saves and that optimizers update."""

    is_optimized = False  # has an optimizer been given it?
    replacement: "Parameter | None" = None  # what has taken its place in its Module
    holders: "weakref.WeakSet[Any] | tuple[()]" = ()  # the Modules that it has been an attribute of

    def __init__(self, data: Any, requires_grad: bool = True, **options: Any) -> None:
        super().__init__(data.detach() if isinstance(data, Tensor) else data, requires_grad, **options)

    __iadd__, __isub__, __imul__, __itruediv__, __ipow__ = map(
        _update, (Tensor.__iadd__, Tensor.__isub__, Tensor.__imul__, Tensor.__itruediv__, Tensor.__ipow__)
    )

    def is_held(self, times: int = 1) -> bool:
        """Do its Modules have it under that many names or more? With two it is tied."""
        return sum(value is self for module in self.holders for value in vars(module).values()) >= times


class Buffer(Tensor):
    """A Tensor that its Module saves but does not train. A plain Tensor attribute is moved, but not saved."""

    __slots__ = ()


State = Parameter | Buffer


def in_place_of(old: Tensor, value: Operand, name: str) -> Any:
    """`value` as a Parameter or a Buffer, whichever `old` is, with its memory and its place in the graph."""
    if not isinstance(value, Tensor):
        value = Tensor(value, dtype=old.dtype if is_float(old.dtype) else None, device=old.device)
    if isinstance(old, Parameter) and (loser := _who_would_miss(old, value)):
        raise ValueError(
            f"{name} would become a new Parameter, which {loser}. To change its values, write "
            f"`{name}.assign(values)`; to replace it on purpose, write `{name} = nn.Parameter(values)`"
        )
    value.share(new := (Parameter if isinstance(old, Parameter) else Buffer).wrap(value._data))
    new.node = value.node
    if isinstance(old, Parameter) and old.requires_grad:
        new.requires_grad = is_float(new.dtype)
    return new


def _who_would_miss(old: Parameter, value: Tensor) -> str | None:
    """A value with a graph that reaches other weights too, as in meta-learning, passes its gradient on to `old`."""
    if old.is_held(2):
        return "the layer that it is tied to does not have"
    if value.node is None:
        return "its optimizer does not have" if old.is_optimized else None
    sources = [node for node in nodes_below(value.node) if not node.op]
    return "is only a function of the old one, and cannot be trained" if sources == [old.node] else None
