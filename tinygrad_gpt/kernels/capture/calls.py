"""One call of a captured function: it follows the tree of places, puts work off, and runs it a segment at a time.

A segment runs op by op the first time that a call ends it at some place, is recorded the second time, and is replayed
from then on. So whatever the Python does, the same work is done as without `capture`, in the same order.

Nobody outside holds on to a recording's memory. A value that is handed out, or that outlives its call, is copied.
"""

import itertools
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tinygrad_gpt.backend import Array, is_array, owner
from tinygrad_gpt.backend.context import Context, context
from tinygrad_gpt.backend.gpu import free_dropped_graphs
from tinygrad_gpt.backend.memory import address, is_lent, loans, moved, twin
from tinygrad_gpt.backend.profiling import KernelWarning, note_slow_path
from tinygrad_gpt.backend.trees import leaves
from tinygrad_gpt.kernels.capture.recording import Recording
from tinygrad_gpt.kernels.capture.segments import Deferred, Place, Segment, filled_in, held
from tinygrad_gpt.kernels.cpu.arena import Arena, shared_arena
from tinygrad_gpt.kernels.cuda.graphs import Graphs
from tinygrad_gpt.kernels.loading import SLOWER
from tinygrad_gpt.kernels.state import this_thread, working
from tinygrad_gpt.tensor.capturing import capture
from tinygrad_gpt.tensor.operation import as_arrays
from tinygrad_gpt.tensor.pending import unfinished

PATIENCE = 8  # calls in a row that are no replays, after which it runs plainly for a while
LONGEST_PAUSE = 512
MOST_PATHS = 32
SPARE_BYTES = 1 << 28  # recordings that hold more make room for a call that takes a new path


def perform(
    function: Any,
    operands: Sequence[Any],
    options: dict[str, Any],
    writes: bool,
    floats_vary: bool = False,
    may_wait: bool = True,
    name: str = "",
) -> Any:
    """`function(*arrays, **options)`: now, or later if this is a captured call. It may write to its operands."""
    if not unfinished:
        return function(*map(held, operands), **options)
    if not may_wait:  # it is a user's
        return function(*as_arrays(operands, writes), **options)
    if (call := this_thread.call) and not context().watchers:
        if len(unfinished) > 1 or loans:
            operands = held(operands)
            others = [work for work in unfinished if type(work) is Call and work is not call]  # of other threads
            arrays = list(filter(is_array, leaves(operands))) if loans or others else ()
            may_wait = not any(map(is_lent, arrays))  # anybody may read or write that at any time
            for other, array in itertools.product(others, arrays):
                other.finish_with(array, writes)
        if may_wait:
            return call.defer(function, operands, options, writes, floats_vary, name)
    arrays = as_arrays(operands, writes)
    with working():
        return function(*arrays, **options)


class End(Place):
    """Where a segment ends. The calls that end there differ at most in the values of their inputs and numbers."""

    def __init__(self, segment: Segment) -> None:
        super().__init__()
        arrays = {at: x for at in segment.inputs.values() if is_array(x := segment.values[at])}
        self.seen = {at: (weakref.ref(owner(x)), address(x)) for at, x in arrays.items()}
        self.changes: Counter[int] = Counter()  # an input that has been replaced twice is staged from then on
        self.recording: Recording | None = None
        self.failure: str | None = None


class Memory:
    """A captured function's places and recordings. They share their temporaries, so only one call may use them."""

    def __init__(self) -> None:
        self.root, self.paths = Place(), 0
        self.arena = Arena(gives_back=False)
        self.graphs: Graphs | None = None
        self.lodger: Call | None = None  # an earlier call, some of whose values may still lie here

    def size(self) -> int:
        return sum(chunk.size for chunk in self.arena.chunks) + (self.graphs.pool.total_bytes() if self.graphs else 0)


class Recordings:
    """What a `capture` keeps from call to call."""

    def __init__(self) -> None:
        self.memory, self.in_use = Memory(), threading.Lock()
        self.misses = self.pause = self.next_pause = 0
        self.chains = self.has_warned = False
        self.obstacle: str | None = None  # the latest since the last replay
        self.last: list[Recording] | None = None  # those that the last call consisted of

    def clear(self) -> None:
        if lodger := self.memory.lodger:
            lodger.vacate()
        self.memory, self.last = Memory(), None
        free_dropped_graphs()


def call_captured(captured: capture[..., Any], function: Callable[[], Any]) -> Any:
    state = context()
    if this_thread.call or this_thread.formula or state.watchers or state.tape:
        return NotImplemented
    recordings = captured.recordings = captured.recordings or Recordings()
    if not recordings.in_use.acquire(blocking=False):  # another thread has them
        return NotImplemented
    try:
        if recordings.pause:
            recordings.pause -= 1
            return function()
        this_thread.call = call = Call(recordings, captured.is_the_librarys)
        unfinished.append(call)
        try:
            return function()
        finally:
            call.close()
            _take_stock(captured, recordings, call)
    finally:
        recordings.in_use.release()


def _take_stock(captured: capture[..., Any], recordings: Recordings, call: "Call") -> None:
    recordings.last = None if call.obstacle else call.recordings_run
    if len([each for each in call.recordings_run if each.graph]) > 1:
        note_slow_path("a step is several CUDA graphs, as an op, an optimizer or a sum over ranks runs in Python")
    if call.recordings_run and not call.obstacle and not call.has_recorded:
        captured.replays, captured.obstacle, recordings.obstacle = captured.replays + 1, None, None
        recordings.misses = recordings.next_pause = 0
    elif call.obstacle or call.has_recorded:
        recordings.misses += 1
        if call.obstacle and recordings.memory.paths != 1:  # the first path has to be new
            recordings.obstacle = call.obstacle
    if recordings.misses >= PATIENCE:
        captured.obstacle = recordings.obstacle or "the arrays that it reads keep being replaced"
        recordings.misses, recordings.next_pause = 0, min(2 * recordings.next_pause + PATIENCE, LONGEST_PAUSE)
        recordings.pause = recordings.next_pause
        if not (captured.is_the_librarys or recordings.has_warned):
            recordings.has_warned, name = True, getattr(captured.function, "__name__", "the function")
            message = f"capture cannot replay {name}, as {captured.obstacle}. It runs op by op: {SLOWER}"
            warnings.warn(message, KernelWarning, stacklevel=7)
    call.recordings_run = []  # a Tensor that is kept refers to the call
    if recordings.pause or recordings.memory.paths > MOST_PATHS:
        recordings.clear()


class Call:
    def __init__(self, recordings: Recordings, is_the_librarys: bool) -> None:
        self.recordings, self.is_the_librarys = recordings, is_the_librarys
        self.memory, self.place, self.segment = recordings.memory, recordings.memory.root, Segment()
        self.lock = threading.RLock()  # another thread may ask for one of its values
        self.obstacle: str | None = None  # why it has left the recorded paths
        self.recordings_run: list[Recording] = []
        self.has_recorded = False
        self.survivors: list[weakref.ref[Deferred]] = []
        # By the id of an owner in the recordings' memory: an array there, and its counterpart outside if it has one.
        self.counterparts: dict[int, list[Array]] = {}

    perform = staticmethod(perform)

    def defer(
        self,
        function: Any,
        operands: Sequence[Any],
        options: dict[str, Any],
        writes: bool,
        floats_vary: bool,
        name: str,
    ) -> Any:
        with self.lock:
            segment = self.segment
            of_options = segment.describe([*options.items()]) if options else (list,)
            key = function, context().tf32, segment.describe(operands, floats_vary), of_options
            if (place := self.place.next.get(key)) is not None:
                outputs = segment.promise(place, self)
            else:
                place, values = self._learn(key, writes, name or function.op.name)
                for output, value in zip(outputs := segment.promise(place, self), values, strict=True):
                    output.value = value
            self.place = place
            return filled_in(place.result, outputs)

    def _learn(self, key: Any, writes: bool, name: str) -> tuple[Place, list[Any]]:
        self._leave_paths(f"its work keeps changing, in its shapes, its options or its branches, at '{name}'")
        self._run_op_by_op()
        before, self.place = self.place, Place()  # where it is if the work fails
        place = Place(key, Context(grad_enabled=context().grad_enabled, tf32=context().tf32))
        place.writes = writes
        with working():
            values = self.segment.learn(place)
        before.next[key] = place
        return place, values

    def _leave_paths(self, obstacle: str) -> None:
        if not self.obstacle:
            self.obstacle = obstacle
            self.memory.paths += 1
            if self.memory.size() > SPARE_BYTES:
                self.recordings.clear()
                self.memory, self.place = self.recordings.memory, Place()

    def _run_op_by_op(self) -> None:
        segment = self.segment
        if not segment.has_run:
            segment.has_run, alive, values = True, segment.alive(), list(segment.values)
            with working():
                segment.run(values, alive)
            for position, x in alive.items():
                x.value = values[position]

    def flush(self) -> None:
        """Run the segment, and begin a new one."""
        with self.lock:
            if not (segment := self.segment).places:
                return
            alive = segment.alive()
            before, self.place = self.place, Place()
            try:
                if (end := before.next.get(key := tuple(alive))) is None:
                    self._leave_paths("the values that it reads or keeps differ from call to call")
                    end = before.next[key] = End(segment)
                if self.obstacle or not self._run_recording(end, alive):
                    self._run_op_by_op()
                self.place = end if self.memory is self.recordings.memory else self.place
            finally:
                for x in alive.values():
                    x.segment = None
                self.survivors += map(weakref.ref, alive.values())
                self.segment = Segment()

    def _run_recording(self, end: End, alive: dict[int, Deferred]) -> bool:
        """Replay the segment, or record it. False if it has to run op by op."""
        segment, memory, recording = self.segment, self.memory, end.recording
        if (lodger := memory.lodger) and lodger is not self and not lodger.vacate():
            self.recordings.clear()  # that graph keeps the memory
            self.obstacle = "a graph that it made outlives the next call; call backward() sooner, or use no_grad()"
            return False
        if recording and (replaced := recording.other_inputs(segment)):
            end.changes.update(replaced)
            end.recording = recording = None
            end.next.clear()  # a recording must be younger than those before it, or it might overwrite their results
        varying = recording.staged if recording else self._varying(end)
        self.obstacle = end.failure or _hazard(segment, varying, recording)
        if self.obstacle:
            return False
        memory.lodger = self
        if recording:
            recording.replay(segment)
        elif (recording := self._record(end, alive, varying)) is None:
            return False
        self.recordings_run.append(recording)
        handed_over = recording.graph.handed_over if recording.graph else {}
        self.counterparts |= {id(x): [x, handed_over.get(id(x))] for x in recording.owners}
        self.counterparts |= {id(owner(x)): [x, segment.values[at]] for at, x in recording.staged.items()}
        for position, x in alive.items():
            x.value = recording.results[position]
        return True

    def _varying(self, end: End) -> list[int]:
        for position, (first_owner, first_address) in end.seen.items():
            x = self.segment.values[position]
            is_same = first_owner() is owner(x) and first_address == address(x)
            end.changes[position] = 0 if is_same or id(owner(x)) in self.counterparts else 2
        end.seen = {}
        return [
            position for position, count in end.changes.items() if count > 1 and is_array(self.segment.values[position])
        ]

    def _record(self, end: End, alive: dict[int, Deferred], varying: Collection[int]) -> Recording | None:
        on_gpu, memory = any(place.on_gpu for place in self.segment.places), self.memory
        memory.graphs = memory.graphs or (Graphs() if on_gpu else None)
        shared_arena.trim()  # what the work took when it ran op by op
        recording = Recording(self.segment, varying, memory.arena, self.recordings.chains)
        try:
            recording.record(self.segment, alive, memory.graphs if on_gpu else None)
        except Exception as error:
            if not on_gpu or isinstance(error, MemoryError):
                raise
            self.obstacle = end.failure = f"it could not be recorded as a CUDA graph ({type(error).__name__}: {error})"
            warnings.warn(f"a step is launched from Python, as {end.failure}: {SLOWER}", KernelWarning, stacklevel=2)
            return None  # none of its work has reached the GPU
        end.recording, self.has_recorded = recording, True
        return recording

    def close(self) -> None:
        try:
            self.flush()
        finally:
            this_thread.call = None
            unfinished.remove(self)
            is_lodger = self.memory.lodger is self
            del self.recordings, self.memory, self.place
            if not is_lodger:
                self.vacate()

    # Values on their way out

    def finish_with(self, array: Array, to_write: bool) -> None:
        segment = self.segment
        if not segment.places or this_thread.is_working:
            return
        if array is None:
            is_due = this_thread.call is self and not self.is_the_librarys
        else:
            memory = owner(array)
            is_due = id(memory) in segment.written() or (
                to_write and any(owner(segment.values[at]) is memory for at in list(segment.inputs.values()))
            )
        if is_due:
            self.flush()

    def finish_nodes(self) -> None:
        pass

    def current(self, x: Deferred) -> Any:
        """Its value, which follows its memory once that has been copied out. If it has none yet, itself."""
        if x.segment:
            return x
        inside, outside = self.counterparts.get(id(owner(x.value)), (None, None))
        if outside is not None:
            x.value = moved(x.value, inside, outside)
        return x.value

    def fetch(self, x: Deferred, briefly: bool) -> None:
        with self.lock:
            if x.segment or id(owner(x.value)) in self.segment.written():
                self.flush()
            pair = self.counterparts.get(id(owner(x.value)))
            if pair and pair[1] is None and not (briefly and this_thread.call is self):
                pair[1] = twin(pair[0])
            self.current(x)

    def vacate(self) -> bool:
        """Copy out every value that is still in use. False if a backward function is, which cannot move."""
        with self.lock:
            alive = [x for reference in self.survivors if (x := reference())]
            for x in alive:
                self.fetch(x, briefly=False)
                x.call = x.base = None
            self.survivors, self.counterparts = [], {}
        return not any(callable(x.value) for x in alive)


def _hazard(segment: Segment, staged: Collection[int], recording: Recording | None) -> str | None:
    """What a recording would get wrong."""
    owners = [id(owner(segment.values[position])) for position in staged]
    others = recording.resident_owners if recording else segment.owners_besides(staged)
    if any([(x in others or owners.count(x) > 1) and x in segment.written() for x in owners]):
        return "it writes to memory that it also gets as a new view on each call"
    on_cpu = [] if recording else [place for place in segment.places if not place.on_gpu]
    if len(on_cpu) < len(segment.places) and any(place.writes for place in on_cpu):
        return "it updates values on the CPU in between its work on the GPU"
    return None
