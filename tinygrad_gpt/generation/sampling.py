"""From one row of logits to the next token."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

MASS_TOLERANCE = 1e-6  # float32 logits blur a partial sum that equals top_p by about this much

Logits = NDArray[Any]
LogitsRule = Callable[[Logits, Sequence[int]], Logits | None]


def check_count(name: str, value: Any, least: int, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        bounds = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a whole number, {bounds}; got {value!r}")


def _check_number(name: str, value: Any, holds: Callable[[float], bool], expected: str) -> None:
    if not isinstance(value, Real) or not holds(float(value)):
        raise ValueError(f"{name} must be {expected}; got {value!r}")


@dataclass(frozen=True)
class Sampler:
    """The rules apply in this order: repetition penalty, `logits_rule`, temperature, top-k, top-p, min-p."""

    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int | None = None  # keep this many of the likeliest
    top_p: float | None = None  # keep the fewest of the likeliest whose probabilities add up to this
    min_p: float | None = None  # keep those at least this fraction as likely as the likeliest
    repetition_penalty: float = 1.0  # above 1, tokens that have occurred become less likely
    logits_rule: LogitsRule | None = None  # (logits, ids so far) -> logits; -inf forbids a token
    known_tokens: int | None = None  # ids from here on pad the vocabulary, and are never chosen

    def __post_init__(self) -> None:
        _check_number("temperature", self.temperature, lambda x: 0 <= x < math.inf, "0 or more")
        _check_number("repetition_penalty", self.repetition_penalty, lambda x: 0 < x < math.inf, "above 0")
        if self.top_k is not None:
            check_count("top_k", self.top_k, 1)
        if self.top_p is not None:
            _check_number("top_p", self.top_p, lambda x: 0 < x <= 1, "above 0 and at most 1")
        if self.min_p is not None:
            _check_number("min_p", self.min_p, lambda x: 0 <= x <= 1, "from 0 to 1")

    def choose(self, logits: Logits, history: Sequence[int], generator: np.random.Generator) -> int:
        return self.token_at(generator.random(), logits, history)

    def token_at(self, draw: float, logits: Logits, history: Sequence[int] = ()) -> int:
        """Lay the candidates end to end in the order of their ids, as the GPU does, and take the one at `draw`."""
        tokens, probabilities = self.distribution(logits, history)
        if len(tokens) < len(logits) or self.top_p is not None:
            order = tokens.argsort()
            tokens, probabilities = tokens[order], probabilities[order]
        cumulative = probabilities.cumsum(dtype=np.float64)
        return int(tokens[cumulative.searchsorted(min(draw, 1 - 2**-53) * cumulative[-1], side="right")])

    @property
    def needs_history(self) -> bool:
        return self.repetition_penalty != 1 or self.logits_rule is not None

    def distribution(self, logits: Logits, history: Sequence[int] = ()) -> tuple[NDArray[np.intp], Logits]:
        """The tokens that may come next, and their probabilities."""
        logits = self._adjusted(logits, history)[: self.known_tokens]
        best = logits.argmax()
        if not np.isfinite(logits[best]):
            raise no_token(logits[best])
        if self.temperature == 0 or self.top_k == 1:
            return np.array([best]), np.ones(1)
        tokens = _likeliest(logits, self.top_k or len(logits))
        with np.errstate(over="ignore"):  # a tiny temperature sends the losers to -inf, which is right
            weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self.temperature)
        if self.top_p is not None and self.top_p < 1:
            kept = _nucleus(weights / weights.sum(), self.top_p)
            tokens, weights = tokens[kept], weights[kept]
        if self.min_p:
            tokens, weights = tokens[weights >= self.min_p], weights[weights >= self.min_p]
        return tokens, weights / weights.sum()

    def _adjusted(self, logits: Logits, history: Sequence[int]) -> Logits:
        if not self.needs_history:
            return logits
        logits = logits.copy()
        seen = np.unique(np.array(history, np.intp))
        logits[seen] *= np.where(logits[seen] > 0, 1 / self.repetition_penalty, self.repetition_penalty)
        ruled = self.logits_rule(logits, list(history)) if self.logits_rule else None
        if ruled is not None and np.shape(ruled) != logits.shape:
            raise ValueError(f"logits_rule got shape {logits.shape} and returned {np.shape(ruled)}")
        return logits if ruled is None else np.asarray(ruled)


def no_token(top_logit: object) -> ValueError:
    return ValueError(f"no token can be chosen, as the top logit is {top_logit}; check the weights and logits_rule")


def _likeliest(scores: Logits, count: int) -> NDArray[np.intp]:
    """The indices of the `count` highest, without a full sort. Among equals the lower index wins, as in argmax."""
    if count >= len(scores):
        return np.arange(len(scores))
    candidates = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return candidates[np.argsort(-scores[candidates], kind="stable")[:count]]


def _nucleus(probabilities: Logits, top_p: float) -> NDArray[np.intp]:
    """The fewest indices whose probabilities reach `top_p`. Only a shortlist that holds enough mass is sorted."""
    needed, floor = top_p - MASS_TOLERANCE, probabilities.max()
    while True:
        floor /= 64
        shortlist = np.flatnonzero(probabilities >= floor)
        if probabilities[shortlist].sum() >= needed:
            ranked = shortlist[np.argsort(-probabilities[shortlist], kind="stable")]
            return ranked[: probabilities[ranked].cumsum().searchsorted(needed) + 1]


def log_probability(logits: Logits, token: int) -> float:
    """By the model alone, before any rule."""
    shifted = logits - logits.max()
    return float(shifted[token] - np.log(np.exp(shifted).sum(dtype=np.float64)))
