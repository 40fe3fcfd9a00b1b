"""Large copies and sums by generated kernels. On the CPU they use all threads, and a replay stays out of Python."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from tinygrad_gpt.backend import Array, Shape
from tinygrad_gpt.kernels.generator.arrays import copy, fill, joined, like, reshaped, zeros
from tinygrad_gpt.tensor.graph import add_gradients, copy_gradient
from tinygrad_gpt.tensor.operation import VJP, Rule
from tinygrad_gpt.tensor.ops.indexing import At, index
from tinygrad_gpt.tensor.ops.views import along, concat, reshape, split_at


@reshape.kernel("cpu")
def reshape_kernel(x: Array, *, shape: Shape) -> Rule:
    before = x.shape
    return reshaped(x, *shape), lambda grad: reshaped(grad, *before)


@index.kernel("cpu", accepts=lambda x, at: not any(isinstance(part, bool) for part in at))
def index_kernel(x: Array, *, at: At) -> Rule:
    shape = x.shape

    def backward(grad: Array, _: Any, into: Sequence[Array | None]) -> list[Array]:
        total = zeros(grad, shape) if into[0] is None else into[0]
        fill(view := total[at], operator.add, view, grad)
        return [total]

    return x[at], VJP(backward)


@split_at.kernel("cpu")
@split_at.kernel("cuda")
def split_kernel(x: Array, *, edges: tuple[int, ...], axis: int) -> Rule:
    return split_at.definition(x, edges=edges, axis=axis)[0], lambda grads: joined(grads, axis, may_be_view=True)


def _are_alike(*parts: Any, axis: int) -> bool:
    layouts = {(getattr(x, "shape", None), getattr(x, "dtype", None)) for x in parts}
    return len(layouts) == 1 and -parts[0].ndim <= axis < parts[0].ndim


@concat.kernel("cpu", accepts=_are_alike)
def concat_kernel(*parts: Array, axis: int) -> Rule:
    edges = range(0, (len(parts) + 1) * parts[0].shape[axis], parts[0].shape[axis])
    places = [along(axis % parts[0].ndim, slice(*span)) for span in itertools.pairwise(edges)]
    return joined(parts, axis % parts[0].ndim), *(operator.itemgetter(at) for at in places)


@add_gradients.kernel("cpu")
@add_gradients.kernel("cuda")
def add_gradients_kernel(total: Array, grad: Array, *, in_place: bool) -> Array:
    return fill(total if in_place else like(total), operator.add, total, grad)


@copy_gradient.kernel("cpu")
def copy_gradient_kernel(grad: Array) -> Array:
    return copy(grad)
