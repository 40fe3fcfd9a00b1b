"""Tensor: an array, and its node in the graph. Its operators and most of its methods are added in methods.py."""

from __future__ import annotations

import itertools
import math
import operator
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt.backend import Array, DType, Shape, array_module, as_dtype, device_of, is_array, is_float, to_numpy
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.tensor import display, mistakes
from tinygrad_gpt.tensor.pending import Pending, computed, finish_nodes, unfinished
from tinygrad_gpt.tensor.spellings import Size, size_of

if TYPE_CHECKING:
    from tinygrad_gpt.tensor.methods import Methods
else:
    Methods = object  # see extend_tensor

Table = TypeVar("Table", bound=type)
Operand: TypeAlias = Any  # a Tensor, an array, a list or a scalar
Sources: TypeAlias = "Sequence[Node | None]"  # the nodes of an op's inputs, with None where no gradient is needed
# From the gradient of an op's value to its inputs': a function for each input, or one for all. That one gives each
# input's node, its gradient, and whether that is a new array.
Backward: TypeAlias = "tuple[Any, ...] | Callable[[Array, Sources], Iterable[tuple[Node, Array, bool]]]"

now = itertools.count().__next__  # a clock that ticks each time it is read


class Node:
    """A value that needs a gradient, and the op that made it. A leaf has no op, and keeps its gradient.

    It points to the nodes before it and never to a Tensor, so the graph has no cycles.
    """

    __slots__ = "backward birth dtype grad hooks inputs op owns_grad ran_as retained shape versions".split()  # noqa: SIM905

    def __init__(
        self,
        value: Array,
        op: str = "",
        backward: Backward | None = None,
        inputs: Sources = (),
        versions: Sequence[Version] = (),  # of the memory that `backward` may read
        ran_as: str = "definition",
    ) -> None:
        self.shape, self.dtype, self.op, self.ran_as = value.shape, value.dtype, op, ran_as
        self.backward, self.inputs, self.versions = backward, inputs, versions
        self.birth = now()  # a node is born after its inputs, which gives the order to walk in
        self.grad: Array | None = None
        self.owns_grad = False  # may that array be overwritten? See graph.py
        self.hooks: Sequence[Any] = ()
        self.retained: Node | None = None  # the leaf that keeps a copy of the gradient, after `retain_grad`
        for version in versions:
            version.readers += 1


class Version:
    """What keeps a write from spoiling a gradient. A Tensor shares it with its views. See writing.py."""

    readers = 0  # the nodes whose backward may yet read this memory
    moved = -1  # when the Tensors last moved to a copy, and left the old memory to those nodes
    changed = -1  # when the values were last overwritten
    replaced = -1  # the same, by an optimizer or a load, after which the graphs that used them refuse backward()
    lent = -1  # when `.data` last gave the array out
    is_gradient = False  # any backward pass may add to it
    is_snapshot = False  # `state_dict` made it
    views: dict[int, tuple[weakref.ref[Tensor], int]] | None = None  # by id: each, and which of them share a graph


class Tensor(Methods):
    """An array with a gradient. It follows numpy's names and broadcasting.

    The data is copied. An array keeps its dtype, and Python floats become float32. A list of Tensors is stacked, and
    stays in the graph unless `requires_grad` asks for a new leaf.
    """

    __slots__ = ("__weakref__", "_data", "node", "version")
    _data: Array
    node: Node | None  # its place in the graph, if it needs a gradient
    version: Version

    def __init__(
        self, data: Any, requires_grad: bool = False, *, dtype: DType | None = None, device: str | None = None
    ) -> None:
        if isinstance(requires_grad, str | type | np.dtype):
            raise TypeError(f"the second argument is requires_grad, and got {requires_grad!r}; write dtype= or device=")
        may_stay_in_graph = type(self) is Tensor and not requires_grad
        if holds_tensors(data):
            source = _stacked(data, dtype, device)
        elif isinstance(data, Tensor):
            _check_may_leave_graph(data)
            if may_stay_in_graph and type(data) is Tensor and not data.is_leaf and context().grad_enabled:
                warnings.warn(mistakes.LEAVES_THE_GRAPH, stacklevel=2)
            source = data.detach().to(device, dtype).copy()
        else:
            source = Tensor.wrap(_as_array(data, dtype))
            source = source if device is None else source.to(device)
        self._data, self.version = source._data, source.version
        self.node = source.node if may_stay_in_graph else None
        if requires_grad:
            self.requires_grad = True

    @classmethod
    def wrap(cls, array: Array) -> Self:
        """A Tensor on this very array, with no copy."""
        tensor = object.__new__(cls)
        tensor._data, tensor.node, tensor.version = array, None, Version()
        return tensor

    def share(self, view: Tensor, *, detached: bool = False) -> None:
        """Note that `view` is on this Tensor's memory, so that each will see what is written to the other."""
        view.version = version = self.version
        views = version.views = version.views or {}
        if (own := views.get(id(self))) is None or own[0]() is not self:
            own = views[id(self)] = weakref.ref(self), 0
        views[id(view)] = weakref.ref(view), now() if detached else own[1]

    # Gradients

    @property
    def requires_grad(self) -> bool:
        return self.node is not None

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value and not is_float(self.dtype):
            raise TypeError(f"only floats have gradients, and this Tensor is {self.dtype}; pass dtype='float32'")
        self.node = (self.node or Node(self._data)) if value else None

    @property
    def is_leaf(self) -> bool:
        """Is it made by no op of the graph?"""
        return not (self.node and self.node.op)

    @property
    def grad(self) -> Tensor | None:
        """The sum of what every backward() has brought here. Only leaves keep one, but see `retain_grad`."""
        if (leaf := _holder(self)) is None and self.node:
            warnings.warn("only leaves keep .grad; call retain_grad() on this Tensor before backward()", stacklevel=2)
        if leaf is None or leaf.grad is None:
            return None
        grad = Tensor.wrap(leaf.grad)
        grad.version.is_gradient = True
        return grad

    @grad.setter
    def grad(self, value: Operand | None) -> None:
        if leaf := _holder(self):
            leaf.grad = None if value is None else like(self, value, "a gradient").copy()._data
            leaf.owns_grad = True
        elif value is not None:
            raise RuntimeError("only a Tensor made with requires_grad=True holds a gradient")

    # What it holds

    @property
    def shape(self) -> Shape:
        shape: Shape = self._data.shape
        return shape

    @property
    def ndim(self) -> int:
        return len(self._data.shape)

    @property
    def size(self) -> Size:
        return size_of(self._data.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self._data.dtype
        return dtype

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def device(self) -> str:
        return self._data.device if isinstance(self._data, Pending) else device_of(self._data)

    def numpy(self) -> NDArray[Any]:
        """A copy on the host."""
        return np.array(_on_host(self))

    to_numpy = numpy  # matplotlib and pandas ask for it by this name

    def item(self) -> Any:
        if math.prod(self.shape) != 1:
            raise ValueError(f"a Tensor of shape {self.shape} is not one value; reduce or index it first")
        return _on_host(self).item()

    def tolist(self) -> Any:
        return _on_host(self).tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if can_get_gradient(self):
            raise TypeError(mistakes.NUMPY_DROPS_THE_GRADIENT)
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle, like a deep copy, is a leaf of its own."""
        grad = self.grad if self.is_leaf else None
        return _restored, (type(self), self.numpy(), self.device, self.requires_grad, grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copy = self.wrap(self.detach().copy()._data)
        copy.requires_grad = self.requires_grad
        return copy

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return operator.index(_on_host(self))

    def __len__(self) -> int:
        if not self._data.shape:
            raise TypeError("a Tensor of shape () has no len()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        return display.as_text(self, _on_host(self))

    def _repr_html_(self) -> str | None:
        return display.as_html(self, _on_host(self))


def like(x: Tensor, values: Operand, what: str) -> Tensor:
    """`values`, which must have the shape of `x`, in its dtype, on its device and outside the graph."""
    y = (values.detach() if isinstance(values, Tensor) else Tensor(values, dtype=x.dtype).detach()).to(x)
    if y.shape != x.shape:
        raise ValueError(f"got {what} of shape {y.shape} for a Tensor of shape {x.shape}")
    return y


def holds_tensors(data: Any) -> bool:
    """Is it a list or a tuple with a Tensor in it, at any depth?"""
    kinds = set(map(type, data)) if isinstance(data, list | tuple) else set()
    if kinds <= {float, int}:
        return False
    return any(isinstance(item, Tensor) or holds_tensors(item) for item in data)


def _stacked(data: Any, dtype: DType | None, device: str | None) -> Any:
    if isinstance(data, Tensor):
        return data.to(device, dtype)
    if not holds_tensors(data):
        return Tensor(data, dtype=dtype, device=device)
    device = device or next((item.device for item in data if isinstance(item, Tensor)), None)
    return np.stack([_stacked(item, dtype, device) for item in data])  # numpy hands this to our own `stack`


def _as_array(data: Any, dtype: DType | None) -> Array:
    typed = is_array(data) or isinstance(data, np.generic)
    array = array_module(data).array(data, order="C")
    if dtype is None:
        dtype = "float32" if array.dtype == np.float64 and not typed else array.dtype
    as_dtype(array.dtype)
    return array.astype(as_dtype(dtype), copy=False)


def glimpse(x: Tensor) -> Array:
    """The values, to be read at once and not kept."""
    return computed(x._data, briefly=True) if unfinished or isinstance(x._data, Pending) else x._data


def _on_host(x: Tensor) -> NDArray[Any]:
    _check_may_leave_graph(x)
    return to_numpy(glimpse(x))


def _check_may_leave_graph(x: Tensor) -> None:
    if x.node and (tape := context().tape) and tape.forbids_reading:
        raise TypeError("it takes a Tensor's values out of the graph, as np.asarray and compiled code do")


def can_get_gradient(x: Tensor) -> bool:
    """Not once its graph has been freed, as that of a loss has after backward()."""
    finish_nodes()
    return bool(x.node and context().grad_enabled and (x.node.backward or not x.node.op))


def gradient(x: Tensor) -> Array | None:
    """What `.grad` holds, which may be pending."""
    return leaf.grad if (leaf := _holder(x)) else None


def _holder(x: Tensor) -> Node | None:
    """The leaf that keeps its gradient."""
    return x.node.retained if x.node and x.node.op else x.node


def _restored(kind: type[Tensor], values: Array, device: str, requires_grad: bool, grad: Tensor | None) -> Tensor:
    tensor = kind.wrap(Tensor.wrap(values).to(device)._data)
    tensor.requires_grad = requires_grad
    tensor.grad = grad
    return tensor


def extend_tensor(table: Table) -> Table:
    """Give Tensor all that this class holds. The ops make Tensors, so they can become its methods only afterwards."""
    for name, member in vars(table).items():
        if name not in ("__module__", "__doc__", "__slots__"):
            setattr(Tensor, name, member)
    return table
