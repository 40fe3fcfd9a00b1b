"""The context: every switch that a `with` block can set. Each thread and each asyncio task has its own."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from contextlib import _GeneratorContextManager

Switch: TypeAlias = "_GeneratorContextManager[None]"  # for `with`, or as a decorator


class Context(NamedTuple):
    grad_enabled: bool = True  # `no_grad`
    evaluating: bool = False  # `nn.evaluating`
    reference: bool = False  # `reference`
    tf32: bool = False  # `tf32`
    watchers: tuple[Any, ...] = ()  # `profile`, `trace` and the like: who is shown each op that runs
    tape: Any = None  # `grad` and `nn.recompute`: who lists the ops, to run them again
    stream: Any = None  # `seeded`: of random numbers, if not the global one
    collector: Any = None  # `nn.collect`: of auxiliary losses and logged values
    history: Any = None  # the cached forward pass in which `nn.History` layers keep their state
    initializing: bool = True  # `nn.init.skipped`
    on_new_parameter: Callable[[tuple[int, ...]], Any] | None = None  # `nn.init.limited`. It may give the array


_start = Context(reference=os.environ.get("TINYGRAD_GPT_REFERENCE", "").lower() not in ("", "0", "false", "no", "off"))
_current = ContextVar("tinygrad_gpt", default=_start)
context = _current.get


@contextmanager
def switched(**changes: Any) -> Iterator[None]:
    before = context()
    _current.set(before._replace(**changes))
    try:
        yield
    finally:  # only these, since a generator may leave its block later than others that began after it
        _current.set(context()._replace(**{name: getattr(before, name) for name in changes}))


def no_grad() -> Switch:
    """Within the block, no graph is recorded. Also works as a decorator, `@no_grad()`."""
    return switched(grad_enabled=False)


def enable_grad() -> Switch:
    """For code that needs a graph of its own, even if it is called under `no_grad`."""
    return switched(grad_enabled=True)


def reference() -> Switch:
    """Within the block, every op runs as defined, and no kernel does."""
    return switched(reference=True)
