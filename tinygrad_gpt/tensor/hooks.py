"""Watching one Tensor's gradient during the backward pass: `retain_grad` and `register_hook`."""

from collections.abc import Callable
from typing import Any, Self

from tinygrad_gpt.backend.trees import leaves
from tinygrad_gpt.tensor.tensor import Node, Tensor, now

Hook = Callable[..., Any]


class HookHandle:
    """Takes a hook off again: with `remove()`, or at the end of a `with` block. It is true until then.

    It holds the hook itself, so it still works on a layer that took the hook over.
    """

    has_replaced = False  # has the hook ever returned something new or written to a Tensor, and not only watched?

    def __init__(self, hook: Hook, when: str = "backward", with_kwargs: bool = False) -> None:
        if not callable(hook):
            raise TypeError(f"a hook is a function; got {type(hook).__name__}")
        self.hook: Hook | None = hook
        self.when, self.with_kwargs = when, with_kwargs

    def call(self, *arguments: Any) -> Any:
        before = now()
        answer = None if self.hook is None else self.hook(*arguments)  # an earlier hook may have removed it
        written = (x.version.changed > before for x in leaves(arguments) if isinstance(x, Tensor))
        self.has_replaced = self.has_replaced or _is_new(answer, arguments) or any(written)
        return answer

    @property
    def steers(self) -> bool:
        """Is it still on, and has it changed a value of a forward pass?"""
        return bool(self) and self.has_replaced and self.when.endswith("forward")

    def remove(self) -> None:
        self.hook = None

    def __bool__(self) -> bool:
        return self.hook is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _is_new(answer: Any, arguments: tuple[Any, ...]) -> bool:
    """Not if the hook only handed back its last arguments, such as the output."""
    returned = [] if answer is None else [id(x) for x in leaves(answer)]
    return bool(returned) and returned != [id(x) for x in leaves(arguments)][-len(returned) :]


def retain_grad(x: Tensor) -> None:
    """Keep `.grad` here too, although this is no leaf."""
    if (node := _watched_node(x)).op:
        node.retained = node.retained or Node(x._data)


def register_hook(x: Tensor, hook: Callable[[Tensor], Tensor | None]) -> HookHandle:
    """Show this Tensor's gradient to `hook` in each backward pass. What it returns replaces the gradient."""
    node, handle = _watched_node(x), HookHandle(hook)
    node.hooks = (*filter(None, node.hooks), handle)
    return handle


def _watched_node(x: Tensor) -> Node:
    if x.node is None:
        raise RuntimeError("this Tensor has no gradient to watch; give an input requires_grad=True")
    return x.node
