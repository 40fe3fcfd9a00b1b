"""Hooks: functions that see, and may replace, what goes into and out of a Module in either pass."""

from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_gpt.backend import Array
from tinygrad_gpt.tensor import Rule, Tensor
from tinygrad_gpt.tensor.hooks import HookHandle
from tinygrad_gpt.tensor.operation import VJP, waiting

Gradients = tuple[Tensor | None, ...]


def call_with_hooks(module: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for handle in _handles(module, "before forward"):
        if (new := handle.call(module, args, *[kwargs] * handle.with_kwargs)) is not None:
            args, kwargs = new if handle.with_kwargs else (new if isinstance(new, tuple) else (new,), kwargs)
    watcher = _GradientWatcher(module, args) if _handles(module, "before backward", "backward") else None
    output = forward(*(watcher.inputs if watcher else args), **kwargs)
    for handle in _handles(module, "forward"):
        if (new := handle.call(module, args, *[kwargs] * handle.with_kwargs, output)) is not None:
            output = new
    return watcher.watch_output(output) if watcher else output


def _handles(module: Any, *when: str) -> list[HookHandle]:
    return [handle for handle in module._hooks if handle and handle.when in when]


class _GradientWatcher:
    """The backward hooks of one call. The inputs and the outputs each pass through an op that calls them."""

    def __init__(self, module: Any, args: tuple[Any, ...]) -> None:
        self.module, self.grad_output = module, Gradients()
        self.no_grad_input = None if any(map(_needs_grad, args)) else (None,) * len(args)
        self.inputs = _intercepted(args, self.after_backward)

    def watch_output(self, output: Any) -> Any:
        del self.inputs  # their node points here, and the graph is to have no cycles
        if isinstance(output, Tensor):
            return _intercepted((output,), self.before_backward)[0]
        if not isinstance(output, tuple):
            raise TypeError(
                f"a backward hook needs {type(self.module).__name__} to give a Tensor or a tuple; "
                f"got {type(output).__name__}"
            )
        return getattr(type(output), "_make", tuple)(_intercepted(output, self.before_backward))

    def before_backward(self, grads: Gradients) -> Gradients:
        for handle in _handles(self.module, "before backward"):
            grads = _replaced(grads, handle.call(self.module, grads))
        self.grad_output = grads
        if self.no_grad_input is not None:  # the backward pass will not reach the inputs
            self.after_backward(self.no_grad_input)
        return grads

    def after_backward(self, grads: Gradients) -> Gradients:
        for handle in _handles(self.module, "backward"):
            grads = _replaced(grads, handle.call(self.module, grads, self.grad_output))
        return grads


def _replaced(grads: Gradients, answer: Any) -> Gradients:
    new = grads if answer is None else tuple(answer) if isinstance(answer, tuple | list) else (answer,)
    shapes, given = ([x.shape if isinstance(x, Tensor) else None for x in each] for each in (grads, new))
    if shapes != given:
        raise ValueError(f"a backward hook must return None, or Tensors of shapes {shapes}; got {given}")
    return new


def _needs_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _intercepted(values: Sequence[Any], change: Callable[[Gradients], Gradients]) -> tuple[Any, ...]:
    """The same values. Their gradients go through `change`, with None for each value that has none."""
    places, count = [at for at, value in enumerate(values) if _needs_grad(value)], len(values)

    def change_some(grads: Sequence[Tensor]) -> list[Any]:
        changed = change(tuple(map(dict(zip(places, grads, strict=True)).get, range(count))))
        return [changed[at] for at in places]

    new = intercept(*(values[at] for at in places), change=change_some) if places else ()
    return tuple(map(dict(zip(places, new, strict=True)).get, range(count), values))


@waiting
def intercept(*values: Array, change: Callable[[Sequence[Tensor]], Sequence[Tensor]]) -> Rule:
    def backward(grads: Sequence[Array], *_: Any) -> list[Array]:
        # Copies go in and come out, since a hook may keep either.
        return [grad.detach().copy()._data for grad in change([Tensor(grad) for grad in grads])]

    return tuple(x.copy() for x in values), VJP(backward)


@intercept.on_tensors
def _intercept_on_tensors(*values: Tensor, change: Callable[[Sequence[Tensor]], Sequence[Tensor]]) -> Rule:
    return values, VJP(lambda grads, *_: change(grads))
