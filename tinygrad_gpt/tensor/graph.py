"""The backward pass: walk the graph from the newest node to the oldest, and apply the chain rule at each."""

import math
from operator import attrgetter
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array, Shape, array_module, sum_to_shape
from tinygrad_gpt.backend.context import context, no_grad
from tinygrad_gpt.backend.profiling import watched
from tinygrad_gpt.tensor import mistakes
from tinygrad_gpt.tensor.operation import as_arrays, routine
from tinygrad_gpt.tensor.pending import Pending, finish_nodes, unfinished
from tinygrad_gpt.tensor.tensor import Node, Operand, Tensor, like


def backward(y: Tensor, grad: Operand | None = None, retain_graph: bool = False, **pytorch: Any) -> None:
    """Add this value's derivative to `.grad` of every leaf that it was computed from.

    The graph is freed on the way, unless `retain_graph` keeps it for another call.
    """
    grad = pytorch.pop("gradient", grad)
    if pytorch:
        raise TypeError(f"backward() takes no {min(pytorch)}=; `grad(f)(x)` gives a gradient that is in the graph")
    if y.node is None:
        raise RuntimeError("this Tensor has no graph; give an input requires_grad=True, and stay outside no_grad()")
    if grad is None and math.prod(y.shape) != 1:
        raise ValueError(f"backward() needs a scalar, not shape {y.shape}; sum it first, or pass a gradient")
    walk(y.node, ones(y) if grad is None else copy_gradient(like(y, grad, "a gradient")), retain_graph)


def walk(root: Node, grad: Array, retain_graph: bool = False, since: int = -1) -> None:
    """Hand `grad` down from `root`. Nodes that were born before `since` receive theirs, and pass nothing on."""
    nodes, is_watched = sorted(nodes_below(root, since), key=attrgetter("birth")), context().watchers
    earlier = {node: node.grad for node in nodes if node.hooks and not node.op}  # hooks see what this pass brings
    for leaf in earlier:
        leaf.grad = None
    try:
        receive(root, grad, "backward")
        while nodes:
            node = nodes.pop()  # the newest first, so that its gradient is complete
            if node.grad is not None and (node.hooks or node.retained):
                _show_to_hooks(node)
            if node.op:
                if node.grad is not None:
                    (watched(f"{node.op} backward", node.ran_as, propagate) if is_watched else propagate)(node)
                node.grad = None
                if not retain_graph:
                    free(node)
    finally:
        for leaf, so_far in earlier.items():
            brought, leaf.grad, leaf.owns_grad = leaf.grad, so_far, True
            if brought is not None:
                receive(leaf, brought, "a hook", is_new=True)


def propagate(node: Node) -> None:
    """One step of the chain rule: from this node's gradient to its inputs'."""
    backward, grad = node.backward, node.grad
    if callable(backward):  # one function for all the inputs, as a kernel has. `multiply` has one for each
        for source, part, is_new in backward(grad, node.inputs):
            receive(source, part, node.op, is_new)
        return
    is_there = type(grad) is np.ndarray and not unfinished
    for each, rule in zip(node.inputs, backward):  # type: ignore[arg-type]
        if each:
            receive(each, rule(grad if is_there or isinstance(rule, Pending) else as_arrays(grad)), node.op)


def receive(node: Node, grad: Array, sender: str, is_new: bool = False) -> None:
    """Add to a node's gradient. The one rule: an array is overwritten only by the node that owns it.

    A node owns the arrays that were made for it. Any other may be shared, as `a + b` hands one array to both sides.
    """
    if not hasattr(grad, "strides") or grad.shape != node.shape or grad.dtype is not node.dtype or not node.shape:
        check_gradient(sender, grad, node.shape)
        if grad.shape != node.shape or grad.dtype != node.dtype or isinstance(grad, np.generic):
            grad, is_new = fit_gradient(grad, shape=node.shape, dtype=node.dtype), True
    if node.grad is not None:
        grad, is_new = add_gradients(node.grad, grad, in_place=node.owns_grad), True
    elif not node.op and not is_new:  # a leaf keeps it
        grad, is_new = copy_gradient(grad), True
    node.grad, node.owns_grad = grad, is_new


def check_gradient(sender: str, grad: Array, shape: Shape) -> None:
    """It may be larger than its value only by broadcasting."""
    added = len(grad.shape) - len(shape) if hasattr(grad, "strides") else -1
    if added < 0 or any([size not in (1, got) for size, got in zip(shape, grad.shape[added:], strict=True)]):
        raise mistakes.bad_gradient(sender, grad, shape)


def free(node: Node) -> None:
    """With its backward go the arrays that the op had kept."""
    for version in node.versions:
        if node.birth > version.moved:
            version.readers -= 1
    node.backward, node.inputs, node.versions = None, (), ()


def nodes_below(root: Node, since: int = -1) -> list[Node]:
    """All checks happen here, so a refused backward leaves the gradients as they were."""
    if unfinished:
        finish_nodes()
    nodes, seen = [root], {root}
    for node in nodes:  # the list grows as it is read
        if node.op:
            if node.backward is None:
                raise mistakes.graph_was_freed(node.op)
            for version in node.versions:
                if version.replaced > node.birth:
                    raise mistakes.input_was_changed(node.op)
            node.grad = None  # a backward() that failed may have left one
            for source in node.inputs:
                if source and source not in seen and source.birth > since:
                    seen.add(source)
                    nodes.append(source)
    return nodes


@no_grad()
def _show_to_hooks(node: Node) -> None:
    if node.hooks:
        grad, node.grad = Tensor.wrap(copy_gradient(node.grad)), None  # a hook may keep what it gets, and what it gives
        node.grad, node.owns_grad = copy_gradient(hooked(node, grad)), True
    if node.retained:
        receive(node.retained, node.grad, "retain_grad")


def hooked(node: Node, grad: Tensor) -> Tensor:
    """The gradient, after the node's hooks."""
    for handle in tuple(node.hooks):
        if (new := handle.call(grad)) is not None:
            if not isinstance(new, Tensor) or new.shape != grad.shape:
                raise ValueError(f"a hook must return None, or a Tensor of shape {grad.shape}; got {new!r}")
            grad = new.to(grad.dtype)
    return grad


@routine
def ones(y: Array) -> Array:
    return array_module(y).ones_like(y)


@routine
def add_gradients(total: Array, grad: Array, *, in_place: bool) -> Array:
    if in_place:
        total += grad
        return total
    return array_module(total).asarray(total + grad, order="C")


@routine
def copy_gradient(grad: Array) -> Array:
    return grad.copy()


@routine
def fit_gradient(grad: Array, *, shape: Shape, dtype: Any) -> Array:
    """Give a gradient the shape and the dtype of its value. What broadcasting copied, this sums."""
    return array_module(grad).asarray(grad if grad.shape == shape else sum_to_shape(grad, shape)).astype(dtype)
