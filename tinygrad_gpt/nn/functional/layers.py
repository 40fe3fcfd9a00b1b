"""What the basic layers compute."""

import itertools
import math

import numpy as np

from tinygrad_gpt.backend import Array, array_module, is_array, random
from tinygrad_gpt.backend.bad_ids import Check
from tinygrad_gpt.tensor import Operand, Rule, Tensor, concatenate, fused, op
from tinygrad_gpt.tensor.ops.indexing import checked_ids


@fused
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x (..., in), weight (out, in), bias (out,) -> (..., out)"""
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"linear got input {x.shape} and weight {weight.shape}; they must be (..., in) and (out, in)")
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y: Tensor = (rows @ weight.T).reshape(*x.shape[:-1], len(weight))
    return y if bias is None else y + bias


def grouped_linear(x: Tensor, weight: Tensor, sizes: Operand) -> Tensor:
    """x (rows, in), weight (groups, out, in) -> (rows, out). It is how a mixture runs all its experts at once.

    The first `sizes[0]` rows go through `weight[0]`, the next `sizes[1]` through `weight[1]`, and so on.
    """
    if x.ndim != 2 or weight.ndim != 3 or x.shape[1] != weight.shape[2] or not len(weight):
        raise ValueError(f"grouped_linear needs (rows, in) and (groups, out, in); got {x.shape} and {weight.shape}")
    counts = np.asarray(sizes.tolist() if hasattr(sizes, "tolist") else sizes)
    if counts.shape != weight.shape[:1] or counts.dtype.kind not in "iu" or counts.min() < 0 or counts.sum() != len(x):
        raise ValueError(f"sizes must be {len(weight)} counts that add up to the {len(x)} rows; got {counts.tolist()}")
    return linear_by_group(x, weight, sizes=tuple(counts.tolist()))


@fused
def linear_by_group(x: Tensor, weight: Tensor, *, sizes: tuple[int, ...]) -> Tensor:
    edges = list(itertools.accumulate(sizes[:-1]))
    groups = zip(x.split(edges, axis=0), weight.split(len(weight), axis=0), strict=True)
    return concatenate([linear(rows, own.squeeze(0)) for rows, own in groups])


linear_by_group.waits = True  # its sizes are new on each call


def as_ids(values: Operand, limit: int, device: str, *, what: str = "token id", ignore: int | None = None) -> Tensor:
    """A list, array or Tensor of whole numbers in [0, limit), as an int64 Tensor on `device`.

    They are checked here, before any kernel uses them as addresses.
    """
    if isinstance(values, str):
        raise TypeError(f"{what}s must be whole numbers, not text; pass tokenizer.encode(text)")
    if not (isinstance(values, Tensor) or is_array(values)):
        try:
            values = np.array(list(values) if isinstance(values, bytes) else values)
        except ValueError:
            raise ValueError(f"rows of {what}s differ in length; pad them to one length") from None
    if values.size and values.dtype.kind not in "iu":
        raise TypeError(f"{what}s must be whole numbers; got dtype {values.dtype}")
    ids = values.to("int64") if isinstance(values, Tensor) else Tensor(values, dtype="int64")
    return checked_ids(ids, Check(what, limit, ignore)).to(device)


def embedding(ids: Operand, weight: Tensor) -> Tensor:
    """ids (...), weight (count, width) -> (..., width)"""
    return embedding_lookup(weight, as_ids(ids, len(weight), weight.device))


@fused
def embedding_lookup(weight: Tensor, ids: Tensor) -> Tensor:
    return weight[ids]


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each element with probability `p`, and scale the rest so that the mean stays."""
    check_probability(p)
    return seeded_dropout(x, new_seed(x.device), p=p) if training and p else x


def new_seed(device: str) -> Tensor:
    return Tensor(random.next_key(), dtype="uint32", device=device)


@fused
def seeded_dropout(x: Tensor, seed: Tensor, *, p: float) -> Tensor:
    """The backward kernel makes the mask again from the seed, so it is never stored."""
    kept = random_bits(seed, shape=x.shape) >= random.drop_threshold(p)
    return x * kept * (1 / (1 - p) if p < 1 else 0.0)


@op
def random_bits(seed: Array, *, shape: tuple[int, ...]) -> Rule:
    return random.random_bits(array_module(seed), seed, shape), None


def check_probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout must be between 0 and 1; got {p}")
    return p
