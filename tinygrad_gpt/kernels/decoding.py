"""The decode loop with a captured step, since the Python around its hundred ops can take longer than they do.

If every line that the step runs is the library's own, untouched, its recording is replayed with no Python at all.
"""

import math
import time
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt.backend import Array, array_module, device_of, to_numpy, widened
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.backend.profiling import KernelWarning
from tinygrad_gpt.generation.loop import Decoder, Row
from tinygrad_gpt.generation.sampling import Sampler, log_probability
from tinygrad_gpt.kernels.dispatch import plan_of
from tinygrad_gpt.kernels.guessing import Guesser
from tinygrad_gpt.kernels.loading import SLOWER
from tinygrad_gpt.kernels.state import this_thread
from tinygrad_gpt.kernels.untouched import Untouched
from tinygrad_gpt.models.quantized import MAX_EXACT_ROWS
from tinygrad_gpt.nn import KVCache, evaluating, lora
from tinygrad_gpt.nn.cache import PADDING
from tinygrad_gpt.nn.functional import linear
from tinygrad_gpt.nn.functional.attention import attend
from tinygrad_gpt.tensor import Tensor, capture, no_grad
from tinygrad_gpt.tensor.operation import routine
from tinygrad_gpt.tensor.pending import Pending
from tinygrad_gpt.tensor.tensor import now

RUN_AHEAD = 16  # tokens between two reads by the host
CHECKED_AT_ONCE = 8  # tokens in a pass that checks guesses
WORTH_RECORDING = 8  # tokens; recording costs about three plain steps
FIRST_COST, MARGIN = 1.0, 0.1  # right guesses that a pass must promise: before it has been timed, and beyond its time
LEAST_CAPACITY = 256  # of a cache that is kept, so that it suits the next call too
MOST_KEPT_BYTES = 1 << 30

kept_steps: "weakref.WeakKeyDictionary[Any, Step]" = weakref.WeakKeyDictionary()  # for a model's next call


def rules_of(sampler: Sampler) -> NDArray[np.float64]:
    """As an array, so that one graph serves any rules. 0 stands for None."""
    rules = sampler.temperature, sampler.top_k, sampler.top_p, sampler.min_p, sampler.known_tokens
    return np.array([min(rule or 0, 1e30) for rule in rules], np.float64)


@routine
def sample_next(logits: Array, ids: Array, positions: Array, draws: Array, chosen: Array, rules: Array) -> None:
    """Choose each row's token, put it in `ids`, and advance its position. A row at position -1 is passed over.

    `draws` (batch, ring) holds uniform numbers. `chosen` (batch, ring, 2) gets the token and its log-probability.
    A row uses the place `position % ring` of both. Where no token can be chosen, a kernel gives NaN and cannot raise.
    """
    temperature, top_k, top_p, min_p, known = to_numpy(rules).tolist()
    sampler = Sampler(temperature, int(top_k) or None, top_p or None, min_p, known_tokens=int(known) or None)
    for row, (position,) in enumerate(to_numpy(positions).tolist()):
        if position >= 0:
            place, scores = position % draws.shape[1], widened(to_numpy(logits[row]))
            token = sampler.token_at(float(draws[row, place]), scores)
            ids[row], positions[row] = token, position + 1
            chosen[row, place, 0], chosen[row, place, 1] = token, log_probability(scores, token)


sample_next.waits = sample_next.is_watched = True


class Step:
    """A pass through an untouched model. Its inputs stay on the device, where on a GPU sampling advances them."""

    def __init__(self, model: Any, cache: KVCache, owns_cache: bool, untouched: Untouched, length: int = 1) -> None:
        xp, batch = array_module(cache.keys), len(cache.lengths)
        self.cache, self.owns_cache, self.untouched = cache, owns_cache, untouched
        self.ids, self.positions = ids, positions = [xp.zeros((batch, length), np.int64) for _ in range(2)]
        self.draws, self.chosen = xp.zeros((batch, RUN_AHEAD), np.float32), xp.zeros((batch, RUN_AHEAD, 2), np.float64)
        self.rules = xp.zeros(len(rules_of(Sampler())), np.float64)
        self.on_gpu = on_gpu = device_of(ids) != "cpu"
        self.user: Any = lambda: None  # a weak reference to the decoder that has it
        self.is_kept = False
        self.logits: Any = None  # where a replay leaves them, once there can be one with no Python
        self.seconds = math.inf  # of a replay
        self.checking: Step | None = None  # the longer pass that checks guesses
        owner: Any = weakref.ref(model)
        state = (ids, positions, self.draws, self.chosen, self.rules)

        @no_grad()
        @evaluating()
        def step() -> Tensor:
            logits: Tensor = owner()(Tensor.wrap(ids), cache=cache.at(Tensor.wrap(positions)))
            if on_gpu:
                sample_next(logits[:, -1], *state)
            return logits

        self.captured = capture(step)
        self.captured.is_the_librarys = True

    def set_inputs(self, ids: Sequence[Sequence[int]], active: NDArray[np.bool_]) -> None:
        xp, length = array_module(self.ids), len(ids[0])
        if length < self.ids.shape[1]:
            self.positions[:, length:] = PADDING
        self.ids[:, :length] = xp.asarray(np.array(ids))
        positions = self.cache.lengths[:, None] + np.arange(length)
        self.positions[:, :length] = xp.asarray(np.where(active[:, None], positions, PADDING))

    def __call__(self, ids: Sequence[Sequence[int]], active: NDArray[np.bool_]) -> Tensor:
        """It leaves the cache's lengths as they are."""
        self.set_inputs(ids, active)
        if self.logits is not None and not context().watchers:
            start = time.perf_counter()
            self.replay()
            self.seconds = min(time.perf_counter() - start, 1.05 * self.seconds)  # it grows with the text
            return Tensor.wrap(self.logits)
        logits: Tensor = self.captured()
        recordings = not context().watchers and self.captured.recordings and self.captured.recordings.last
        if recordings and not any(each.staged for each in recordings):  # an op that ran in Python would stage its value
            for graph in [each.graph for each in recordings if each.graph]:
                graph.inputs.clear()  # they are constants, such as a norm's eps, and are on the GPU by now
            self.logits = logits._data
            while isinstance(self.logits, Pending):
                self.logits = self.logits.value  # type: ignore[attr-defined]
        return logits

    def replay(self) -> None:
        for recording in self.captured.recordings.last:
            recording.run()

    def warm_up(self, ids: Sequence[Sequence[int]], active: NDArray[np.bool_]) -> bool:
        """On a card that we never saw, the graph is checked. A step may be repeated: it writes the same keys again."""
        plain, recorded = (self(ids, active).numpy().astype(np.float32) for _ in range(2))
        return bool(np.allclose(recorded, plain, rtol=0, atol=0.03 * np.abs(plain).max(), equal_nan=True))

    def run_ahead(self, sampler: Sampler, draws: NDArray[np.float64], active: NDArray[np.bool_]) -> NDArray[np.float64]:
        """A step for each column of `draws`. Gives (batch, steps, 2): each token and its log-probability."""
        (batch, steps), xp = draws.shape, array_module(self.ids)
        places = np.arange(batch)[:, None], (self.cache.lengths[:, None] + np.arange(steps)) % RUN_AHEAD
        ring = np.zeros((batch, RUN_AHEAD), np.float32)
        ring[places] = draws
        self.draws[...], self.rules[...] = xp.asarray(ring), xp.asarray(rules_of(sampler))
        for _ in range(steps):
            self.replay()
        self.cache.lengths += steps * active
        chosen: NDArray[np.float64] = to_numpy(self.chosen)[places]
        return chosen


def _step_for(model: Any, cache: KVCache, sampler: Sampler, may_swap: bool) -> Step | None:
    """It is kept for the model's next call, whose cache, if that is new, gives way to the kept one."""
    kept = kept_steps.pop(model, None)
    if (untouched := Untouched.of(model, cache, sampler)) is None or not cache.can_take_back(RUN_AHEAD):
        return None
    if kept and kept.user() is None and kept.untouched.is_current():
        is_alike = len(cache.lengths) == len(kept.ids) and cache.capacity <= kept.cache.capacity
        if cache is kept.cache or (is_alike and kept.owns_cache and may_swap):
            return kept
    capacity = max(LEAST_CAPACITY, 1 << (cache.capacity - 1).bit_length()) if may_swap else cache.capacity
    most_bytes = 2 * math.prod(model.cache_shape()) * len(cache.lengths) * capacity * cache.keys.itemsize
    keeps = most_bytes <= MOST_KEPT_BYTES
    own = model.new_cache(len(cache.lengths), capacity) if keeps and may_swap else cache
    step = Step(model, own, own is not cache, untouched)
    step.is_kept = keeps
    return step


class CapturedDecoder(Decoder):
    def __init__(self, plain: Decoder, recorded: Step | None) -> None:
        super().__init__(**vars(plain))
        self.in_python: Any = capture(Decoder.step)
        self.in_python.is_the_librarys = True
        self.recorded, self.ran_at = recorded, 0
        self.ahead: list[Any] = []  # what is known of the next steps, if the model stays as it is
        if recorded:
            self.cache, recorded.user = recorded.cache, weakref.ref(self)
            if recorded.owns_cache:
                recorded.cache.reset()
            if recorded.is_kept:  # only now that it has a user, or another thread might take it too
                kept_steps[self.model] = recorded

    def add_tokens(self, rows: Sequence[Row], left: int) -> None:
        state, recorded = context(), self.recorded  # the caller of `stream` may have changed anything since
        is_switched = state.reference or lora.is_disabled.get() or (state.watchers and recorded and recorded.on_gpu)
        if recorded and (is_switched or not recorded.untouched.is_current()):
            self.recorded = None
        if self.ahead and not (self.recorded and self.recorded.untouched.has_same_values(self.ran_at)):
            self.take_back(rows)
        self.add_checked_tokens(rows, left)

    def add_checked_tokens(self, rows: Sequence[Row], left: int) -> None:
        super().add_tokens(rows, left)

    def take_back(self, rows: Sequence[Row]) -> None:
        self.ahead = []

    def step(self, ids: list[list[int]], continuing: NDArray[np.bool_]) -> Tensor:
        if not self.recorded:
            return self.in_python(self, ids, continuing)  # type: ignore[no-any-return]
        logits = self.recorded(ids, continuing)
        self.recorded.cache.lengths += continuing
        return logits


class GuessingDecoder(CapturedDecoder):
    """For one row on the CPU. `ahead` has each guess that a pass has checked, with the logits that follow it.

    The plain loop draws each token as ever. If that is the guess, its step has been taken already.
    """

    def __init__(self, plain: Decoder, recorded: Step, length: int) -> None:
        super().__init__(plain, recorded)
        self.guesser, self.length, self.left = Guesser(), length, 0

    def add_checked_tokens(self, rows: Sequence[Row], left: int) -> None:
        self.guesser.read(rows[0].tokens)
        self.left = left
        super().add_checked_tokens(rows, left)

    def step(self, ids: list[list[int]], continuing: NDArray[np.bool_]) -> Tensor:
        if not (self.ahead and self.ahead[0][0] == ids[0][0]):
            self.ahead = self._check_guesses(self.recorded, ids[0], continuing) if self.recorded else []
        if not (self.ahead and self.cache):
            return super().step(ids, continuing)
        self.cache.lengths += 1
        return Tensor.wrap(self.ahead.pop(0)[1][None, None])

    def _check_guesses(self, step: Step, ids: list[int], active: NDArray[np.bool_]) -> list[tuple[int, Array]]:
        room = min(self.context, step.cache.capacity) - int(step.cache.lengths[0])
        guesses, expected = self.guesser.guess(min(self.length, self.left, room) - 1)
        is_timed = step.checking and max(step.checking.seconds, step.seconds) < math.inf
        if step.checking and is_timed:
            pays = 1 + expected > step.checking.seconds / step.seconds + MARGIN
        else:
            pays = expected > FIRST_COST and self.left >= WORTH_RECORDING
        if not pays:
            return []
        step.checking = step.checking or Step(self.model, step.cache, False, step.untouched, self.length)
        self.ran_at, logits = now(), step.checking([ids + guesses], active).numpy()[0]
        step.cache.lengths += len(ids + guesses)  # so that a ring knows what they have overwritten
        step.cache.take_back(len(ids + guesses))
        return list(zip(ids + guesses, logits, strict=False))


class GraphDecoder(CapturedDecoder):
    """On a GPU, which also samples. `ahead` has the steps that it has taken: a token and a log-probability a row."""

    def add_checked_tokens(self, rows: Sequence[Row], left: int) -> None:
        self.ahead = self.ahead or self._run_ahead(rows, left)
        if not self.ahead:
            super().add_checked_tokens(rows, left)
        for row, (token, log_prob) in zip(rows, self.ahead.pop(0) if self.ahead else (), strict=False):
            if not row.done:
                self.extend(row, int(token), log_prob)

    def step(self, ids: list[list[int]], continuing: NDArray[np.bool_]) -> Tensor:
        self._warm_up(ids, continuing)
        return super().step(ids, continuing)

    def _warm_up(self, ids: list[list[int]], active: NDArray[np.bool_]) -> None:
        step = self.recorded
        if step and step.logits is None:
            if not (agrees := step.warm_up(ids, active)):
                message = f"a decoding step gave other logits as a CUDA graph, so its ops are launched apart: {SLOWER}"
                warnings.warn(message, KernelWarning, stacklevel=2)
                self.in_python = Decoder.step
            if not agrees or step.logits is None:
                self.recorded = None
                kept_steps.pop(self.model, None)

    def _run_ahead(self, rows: Sequence[Row], most: int) -> list[list[list[float]]]:
        """As many steps as the GPU can take alone: none if a row must be read first, or a rule needs the host."""
        if not (self.recorded and self.cache) or self.sampler.needs_history:
            return []
        ids, active = [row.tokens[-1:] for row in rows], np.array([not row.done for row in rows])
        lengths = self.cache.lengths[active]
        if not (steps := min(most, RUN_AHEAD, self.cache.capacity - int(lengths.max()))) or not lengths.all():
            return []
        self._warm_up(ids, active)
        if not self.recorded:
            return []
        self.recorded.set_inputs(ids, active)
        self.ran_at, draws = now(), np.array([row.generator.random(steps) for row in rows])
        return list(self.recorded.run_ahead(self.sampler, draws, active).swapaxes(0, 1).tolist())

    def take_back(self, rows: Sequence[Row]) -> None:
        assert self.cache
        self.cache.take_back([len(self.ahead) * (not row.done) for row in rows])
        for row in rows:
            row.generator.bit_generator.advance(-len(self.ahead))  # type: ignore[attr-defined]
        self.ahead = []


def decode(
    decoder: Decoder, rows: Sequence[Row], max_new_tokens: int, *, owns_cache: bool, speculate: bool
) -> Iterator[None]:
    if decoder.cache is None or max_new_tokens < WORTH_RECORDING or this_thread.call:
        return decoder.run(rows, max_new_tokens)
    step, model = _step_for(decoder.model, decoder.cache, decoder.sampler, owns_cache), decoder.model
    if step and step.on_gpu:
        decoder = GraphDecoder(decoder, step)
    elif step and speculate and len(rows) == 1 and not decoder.sampler.logits_rule and _is_exact(step.cache):
        decoder = GuessingDecoder(decoder, step, MAX_EXACT_ROWS if model.quantized == "int8" else CHECKED_AT_ONCE)
    else:
        decoder = CapturedDecoder(decoder, step)
    return decoder.run(rows, max_new_tokens)


def _is_exact(cache: KVCache) -> bool:
    """Do a token's logits have the same bits in a pass of several? Our kernels see to that, and numpy does not."""
    has_kernels = all(plan_of(x).kernels("cpu") for x in (linear, attend))
    return has_kernels and cache.keys.dtype.name in ("float32", "bfloat16") and cache.can_take_back(CHECKED_AT_ONCE)
