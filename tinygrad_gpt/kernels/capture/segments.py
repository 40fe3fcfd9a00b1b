"""A segment is the work that a captured call puts off between two moments at which somebody needs a value.

Each piece of work is a function on arrays. It is known by its **description**: the function, its options, and where
each operand comes from. Descriptions form a tree of **places**, through which each call takes a path. A place
remembers the shapes of what its work gives, so a later call needs to run nothing to know them.
"""

import operator
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_gpt.backend import Array, Shape, device_of, is_array, owner
from tinygrad_gpt.backend.context import Context, switched
from tinygrad_gpt.backend.trees import leaves, tree_map
from tinygrad_gpt.kernels.state import this_thread
from tinygrad_gpt.tensor.operation import as_arrays
from tinygrad_gpt.tensor.pending import Pending
from tinygrad_gpt.tensor.tensor import Tensor

GIVEN, CONSTANT = "given", "constant"  # how a description begins, if it is not of a container
SIMPLE = frozenset([int, bool, str, type(None), type(...)])


class Deferred(Pending):
    """What a piece of work gives: an array, or a backward function, which is then called as one."""

    __slots__ = ("base", "call", "position", "segment", "strides", "value")
    base: Array  # what it is a view of, or None
    call: Any  # None once its value has left the recordings' memory for good
    position: int
    segment: "Segment | None"  # None once that has run
    strides: Shape
    value: Any

    def result(self, briefly: bool) -> Array:
        if call := self.call:
            call.fetch(self, briefly)
        if self.value is None:
            raise RuntimeError("this Tensor has no values, since the captured call that was to compute them failed")
        return self.value

    def __call__(self, *operands: Any) -> Any:
        if (call := self.call) and call is this_thread.call:
            return call.perform(pull, (self, *operands), {}, True, name="backward")
        return pull(*as_arrays((self, *operands), to_write=True))


def pull(backward: Callable[..., Any], grad: Array, *others: Any) -> Any:
    """Where a VJP has added to the array that it was given, there is nothing to hand on."""
    parts = backward(grad, *others)
    return [None if x is into else x for x, into in zip(parts, others[1], strict=False)] if len(others) == 2 else parts


def held(x: Any) -> Any:
    """What an operand stands for: arrays, and this thread's `Deferred`s. A formula that it comes from runs now."""
    if isinstance(x, Tensor):
        if type(x._data) is not np.ndarray:
            x._data = held(x._data)
        return x._data
    while isinstance(x, Pending) and not (type(x) is Deferred and x.call is this_thread.call is not None):
        x = x.result(False)
    if isinstance(x, (list, tuple)):
        return getattr(x, "_make", type(x))([y if y is None or type(y) is np.ndarray else held(y) for y in x])
    return x


class Output(NamedTuple):
    position: int
    base: int | None  # the position of the operand that it is a view of
    layout: tuple[Any, ...]  # shape, dtype, size, strides and device


class Nth(int):
    """In a place's result: its output of this number."""


class Place:
    def __init__(self, key: Any = None, state: Context | None = None) -> None:
        self.next: dict[Any, Any] = {}
        self.key, self.state = key, state
        self.result: Any = None
        self.outputs: list[Output] = []
        self.reads: list[int] = []
        self.written: list[int] = []  # the positions of the inputs to whose memory it may write
        self.on_gpu = self.writes = False

    def run(self, values: Any) -> Any:
        (function, _, operands, options), state = self.key, self.state or Context()
        with switched(**state._asdict()), np.errstate(all="ignore"):  # it may be far from its line by now
            return tree_map(_as_array, function(*_rebuilt(operands, values), **dict(_rebuilt(options, values))))


class Segment:
    """`values` has each input, each number, and a weak reference to each output. A position is an index into that."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.inputs: dict[int, int] = {}  # their positions, by id
        self.numbers: list[int] = []
        self.places: list[Place] = []  # those that have work to do
        self.has_run = False  # once a place is new, each piece of work is done at once
        self.promised: list[weakref.ref[Deferred]] = []
        self._written, self._places_seen = set[int](), 0

    def describe(self, items: Sequence[Any], floats_vary: bool = False) -> tuple[Any, ...]:
        """Of operands, none of which waits in a formula. One that the segment knows is described by its position."""
        description: list[Any] = [type(items)]
        values, inputs = self.values, self.inputs
        for x in items:
            if isinstance(x, Tensor):
                x = x._data
            kind = type(x)
            if kind is not np.ndarray and isinstance(x, Pending):
                if type(x) is not Deferred or x.segment is not self:
                    x = held(x)
                if type(x) is Deferred:
                    description.append(x.position if x.segment is self else self._of_earlier(x))
                    continue
                kind = type(x)
            if kind in SIMPLE:
                description.append((CONSTANT, kind, x))  # with its type, since True equals 1
            elif kind is np.ndarray or (kind is not list and kind is not tuple and is_array(x)):
                if (position := inputs.get(id(x))) is None:
                    inputs[id(x)] = position = len(values)
                    values.append(x)
                description.append((GIVEN, position, x.shape, x.dtype, x.strides, kind))
            elif kind is list or isinstance(x, tuple):
                description.append(self.describe(x, floats_vary))
            elif kind is float and floats_vary:
                description.append((GIVEN, len(values)))
                self.numbers.append(len(values))
                values.append(x)
            elif kind is slice:
                description.append((kind, *self.describe((x.start, x.stop, x.step))[1:]))
            else:
                description.append((CONSTANT, str(x) if kind is float and not x else kind, x))  # 0.0 equals -0.0
        return tuple(description)

    def _of_earlier(self, x: Deferred) -> Any:
        """An array or a backward function that an earlier segment of this call gave."""
        if not callable(value := x.call.current(x)):
            return self.describe([value])[1]
        if id(value) not in self.inputs:
            self.inputs[id(value)] = len(self.values)
            self.values.append(value)
        return GIVEN, self.inputs[id(value)]

    def written(self) -> set[int]:
        """The ids of the owners of the memory that its work may write to."""
        for place in self.places[self._places_seen :]:
            self._written.update([id(owner(self.values[position])) for position in place.written])
        self._places_seen = len(self.places)
        return self._written

    def owners_besides(self, positions: Collection[int]) -> set[int]:
        return {id(owner(self.values[at])) for at in self.inputs.values() if at not in positions}

    def learn(self, place: Place) -> list[Any]:
        """Do a new place's work, and note there what it gives. Gives the values of its outputs."""
        place.reads = _positions_in(place.key[2])
        read = {at: x() if type(x := self.values[at]) is weakref.ref else x for at in place.reads}
        values = {at: x.value if type(x) is Deferred else x for at, x in read.items()}
        for x in read.values() if place.writes else ():
            while type(x) is Deferred:
                x = x.base
            place.written += [self.inputs[id(x)]] if is_array(x) else []
        owners, found = {id(owner(x)): at for at, x in values.items()}, list[Any]()

        def output(x: Any) -> Any:
            if not (is_array(x) or callable(x)):
                return x
            layout = (None,) * 5 if callable(x) else (x.shape, x.dtype, x.size, x.strides, device_of(x))
            place.outputs.append(Output(len(self.values) + len(found), owners.get(id(owner(x))), layout))
            found.append(x)
            return Nth(len(found) - 1)

        place.result = tree_map(output, place.run(values))
        place.on_gpu = any(device_of(x) != "cpu" for x in (*values.values(), *found))
        return found

    def promise(self, place: Place, call: Any) -> list[Deferred]:
        if place.result is not NotImplemented:
            self.places.append(place)
        made, values = [], self.values
        for position, base, layout in place.outputs:
            x = Deferred()
            x.shape, x.dtype, x.size, x.strides, x.device = layout
            x.call, x.segment, x.position, x.value = call, self, position, None
            x.base = None if base is None else given() if type(given := values[base]) is weakref.ref else given
            values.append(reference := weakref.ref(x))
            self.promised.append(reference)
            made.append(x)
        return made

    def alive(self) -> dict[int, Deferred]:
        return {x.position: x for x in filter(None, map(operator.call, self.promised))}

    def run(self, values: list[Any], kept: Collection[int], before: Callable[[Place], None] | None = None) -> None:
        """Do the work, on and into `values`. An array is freed after its last use, unless it is to be `kept`."""
        last_use = {position: place for place in self.places for position in place.reads}
        for place in self.places:
            if before:
                before(place)
            _store(place, leaves(place.run(values)), values)
            for position in (*place.reads, *(output.position for output in place.outputs)):
                if last_use.get(position, place) is place and position not in kept:
                    values[position] = None


def _store(place: Place, results: Sequence[Any], values: list[Any]) -> None:
    outputs = [x for x in results if is_array(x) or callable(x)]
    if [getattr(x, "shape", None) for x in outputs] != [output.layout[0] for output in place.outputs]:
        raise changed_shape()
    for output, value in zip(place.outputs, outputs, strict=True):
        values[output.position] = value


def changed_shape() -> Exception:
    return RuntimeError("an op of the library gave another shape than before; make it with @waiting in place of @op")


def filled_in(result: Any, outputs: Sequence[Deferred]) -> Any:
    if not isinstance(result, (list, tuple)):
        return outputs[result] if type(result) is Nth else result
    parts = [outputs[x] if type(x) is Nth else x if type(x) in SIMPLE else filled_in(x, outputs) for x in result]
    return parts if type(result) is list else tuple.__new__(type(result), parts)  # type: ignore[type-var]


def _as_array(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, np.generic) else x  # numpy gives scalars for 0-d results


def _rebuilt(description: Any, values: Any) -> Any:
    if type(description) is int:
        return values[description]
    kind, *parts = description
    if kind is GIVEN or kind is CONSTANT:
        return values[parts[0]] if kind is GIVEN else parts[1]
    items = [_rebuilt(part, values) for part in parts]
    return slice(*items) if kind is slice else getattr(kind, "_make", kind)(items)


def _positions_in(description: Any) -> list[int]:
    if type(description) is int or description[0] is GIVEN:
        return [description if type(description) is int else description[1]]
    return [] if description[0] is CONSTANT else [at for part in description[1:] for at in _positions_in(part)]
