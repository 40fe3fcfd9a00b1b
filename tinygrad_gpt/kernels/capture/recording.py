"""A recording is one segment's work as a list of steps: runs of CPU launches, pieces of numpy, and one CUDA graph.

A replay reads and writes the very memory that the recorded run did. An input that is the same array on every call,
such as a weight, is used where it lies. Any other is **staged**: it is copied into the recording's memory first.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array, array_module, device_of, is_array, owner
from tinygrad_gpt.backend.gpu import lasting
from tinygrad_gpt.backend.memory import is_same_memory, view_at
from tinygrad_gpt.backend.trees import leaves, tree_map
from tinygrad_gpt.kernels.capture.segments import Place, Segment, changed_shape
from tinygrad_gpt.kernels.cpu.arena import Arena
from tinygrad_gpt.kernels.cuda.graphs import ALIGNMENT, Graph, Graphs
from tinygrad_gpt.kernels.generator.steps import Forward
from tinygrad_gpt.kernels.state import this_thread, working
from tinygrad_gpt.tensor.operation import VJP
from tinygrad_gpt.tensor.ops.arithmetic import transfer


class Recording:
    held: Any = None  # small launches on a GPU that wait to be joined: see kernels/cuda/chain.py

    def __init__(self, segment: Segment, varying: Collection[int], arena: Arena, chains: bool) -> None:
        self.arena, self.chains = arena, chains
        inputs = {position: segment.values[position] for position in segment.inputs.values()}
        self.resident = {position: x for position, x in inputs.items() if position not in varying}
        self.staged = {position: _laid_out_like(x) for position, x in inputs.items() if position in varying}
        self.resident_owners = segment.owners_besides(varying)
        self.written = {position for place in segment.places for position in place.written} & self.staged.keys()
        self.numbers = np.zeros(len(segment.numbers))
        self.results: dict[int, Any] = {}  # what outlives the segment
        self.owners: list[Array] = []  # of their memory, where that is the recording's
        self.steps: list[Callable[[], Any]] = []
        self.graph: Graph | None = None
        self._launches: list[bytes] = []
        self._kept: list[Any] = []

    def record(self, segment: Segment, alive: Collection[int], graphs: Graphs | None) -> None:
        """It also does the work."""
        values = list(map((self.resident | self.staged).get, range(len(segment.values))))
        self._stage(segment)
        self.graph = graph = Graph(graphs, _room_for_uploads(segment)) if graphs else None
        numbers = functools.cache(lambda on_gpu: graph.upload(self.numbers) if graph and on_gpu else self.numbers)
        indices = {position: index for index, position in enumerate(segment.numbers)}

        def prepare(place: Place) -> None:
            if not isinstance(place.key[0], Forward):
                self.release()
            for position in indices.keys() & place.reads:
                values[position] = numbers(place.on_gpu)[indices[position], ...]

        with self.graph or nullcontext(), working(self):
            segment.run(values, alive, prepare)
            self.release()
            self.results = {position: values[position] for position in alive}
            given = {id(owner(x)) for x in (*self.resident.values(), *self.staged.values())}
            owners = {id(owner(x)): owner(x) for x in self.results.values() if is_array(x)}
            self.owners = [x for key, x in owners.items() if key not in given]
            if self.graph and not self.chains:  # decoding seldom reads its result
                self.graph.hand_over(self.owners)
        self._end_launches()
        if self.graph:
            self.steps.append(self.graph.launch)
            self.graph.launch()
        self._write_back(segment)

    def replay(self, segment: Segment) -> None:
        self._stage(segment)
        self.run()
        self._write_back(segment)

    def run(self) -> None:
        with np.errstate(all="ignore"), working():
            for step in self.steps:
                step()

    def other_inputs(self, segment: Segment) -> list[int]:
        """The positions at which this segment has another array than the one that is recorded."""
        values = segment.values
        return [
            at
            for at, x in self.resident.items()
            if values[at] is not x and (callable(x) or not is_same_memory(values[at], x))
        ]

    def _stage(self, segment: Segment) -> None:
        self.numbers[:] = [segment.values[position] for position in segment.numbers]
        for position, place in self.staged.items():
            place[...] = segment.values[position]

    def _write_back(self, segment: Segment) -> None:
        for position in self.written:
            if getattr(segment.values[position].flags, "writeable", True):
                segment.values[position][...] = self.staged[position]

    # What kernels tell it

    def launched(self, run: Callable[[bytes], None], packed: bytes) -> None:
        self._run = run
        self._launches.append(packed)

    def keep(self, arrays: Sequence[Array]) -> Sequence[Array]:
        """Arrays that a launch can refer to for as long as the recording lives."""
        self._kept += (kept := list(map(self.arena.untracked, arrays)))  # temporaries share memory, as in a plain call
        return kept

    def release(self) -> None:
        """Other work is about to go to the GPU, so the launches that were held back go first."""
        held, self.held = self.held, None
        if held:
            held()

    def repeat(self, function: Callable[..., Any], arguments: Sequence[Any], is_pure: bool = False) -> Any:
        """numpy's work. A replay does it again, and writes the new result into the arrays of this one."""
        if any(device_of(x) != "cpu" for x in leaves(arguments)):
            self.release()
            return function(*arguments)  # the graph takes its launches
        with working():  # what happens inside is part of this one step
            result = tree_map(_as_array, function(*arguments))
        owners = {id(owner(x)) for x in leaves(arguments)}
        outputs = [_writable(x) if is_array(x) and id(owner(x)) not in owners else None for x in leaves(result)]
        if not is_pure or any(x is not None for x in outputs):  # a view needs no step
            self._end_launches()
            self.steps.append(functools.partial(_run_again, function, arguments, outputs))
        return result

    def _end_launches(self) -> None:
        if self._launches:
            self.steps.append(functools.partial(self._run, b"".join(self._launches)))
            self._launches.clear()

    def repeat_op(self, definition: Callable[..., Any], arrays: Sequence[Any]) -> Any:
        """A replay's backward uses the functions of that replay's forward."""
        latest: list[Any] = []

        def forward(*arrays: Any) -> Any:
            latest[:] = definition(*arrays)
            return latest[0]

        def backward(index: int, *operands: Any) -> Any:
            return getattr(latest[index], "backward", latest[index])(*operands)

        def repeated_rule(index: int) -> Any:
            is_vjp, rule = type(latest[index]) is VJP, functools.partial(backward, index)
            run = functools.partial(_repeated_rule, rule, not is_vjp)
            return latest[index] and (VJP(run) if is_vjp else run)

        value = self.repeat(forward, arrays, is_pure=True)
        return value, *map(repeated_rule, range(1, len(latest)))


def _repeated_rule(rule: Callable[..., Any], is_pure: bool, *operands: Any) -> Any:
    recording = this_thread.recording
    return recording.repeat(rule, operands, is_pure) if recording else rule(*operands)


def _room_for_uploads(segment: Segment) -> int:
    """In bytes. Besides what is moved there, a kernel may send a table with a row for each of its operands."""
    moved = [place.outputs[0].layout for place in segment.places if getattr(place.key[0], "op", None) is transfer]
    tables = sum(ALIGNMENT + 64 * len(place.reads) for place in segment.places)
    return sum(ALIGNMENT + size * dtype.itemsize for _, dtype, size, *_ in moved) + tables + 2 * ALIGNMENT


def _laid_out_like(x: Array) -> Array:
    """With the same strides, since kernels are chosen by those. The gaps are never touched."""
    reach = [max(size - 1, 0) * stride for size, stride in zip(x.shape, x.strides, strict=True)]
    with lasting(xp := array_module(x)):
        memory = xp.empty(sum(map(abs, reach)) + x.itemsize, np.uint8)
    return view_at(memory, -sum(min(0, each) for each in reach), x.shape, x.dtype, x.strides)


def _as_array(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, np.generic | float | int) else x  # a replay could not write to a scalar


def _writable(array: Array) -> Array | None:
    """A broadcast array is read-only, though what it views is not. None for a constant."""
    if not array.flags.writeable:
        if not owner(array).flags.writeable:
            return None
        array = array.view()
        array.flags.writeable = True
    return array


def _run_again(function: Callable[..., Any], arguments: Sequence[Any], outputs: Sequence[Any]) -> None:
    result = function(*arguments)
    for output, value in zip(outputs, leaves(result), strict=False):
        if output is not None:
            if value.shape != output.shape:
                raise changed_shape()
            output[...] = value
