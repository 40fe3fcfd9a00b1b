"""`capture`, as it is defined: it calls the function. The fast half only makes that call faster."""

import functools
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from tinygrad_gpt.tensor.operation import shortcut

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class capture(Generic[Arguments, Result]):
    """The same function, with less time between its kernels: `step = capture(step)`.

    Its Python runs on every call, but its ops only note what is to be done. That work runs in one go when a value is
    read or the function returns. The second time that a call asks for the same work, it is recorded, and from the
    third it is a **replay**. `replays` counts those, and `obstacle` says why there are none, if there is a reason.
    """

    is_the_librarys = False  # then nobody asked for replays, and nobody reads an optimizer's state in between

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        if not callable(function):
            raise TypeError(f"capture takes a function, as in `step = capture(step)`; got {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.function, self.replays = function, 0
        self.obstacle: str | None = None
        self.recordings: Any = None  # the fast half's

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result: Result = call_captured(self, functools.partial(self.function, *args, **kwargs))
        return result

    def reset(self) -> None:
        """Drop the recordings, and with them the memory that they hold."""
        if self.recordings:
            self.recordings.clear()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"recordings": None}

    def __get__(self, instance: Any, _: Any = None) -> Any:
        """So that it can decorate a method."""
        return self if instance is None else types.MethodType(self, instance)


@shortcut
def call_captured(captured: Any, call: Callable[[], Result]) -> Result:
    return call()
