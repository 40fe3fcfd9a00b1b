"""An option that is assigned to one of the library's layers takes effect, or is refused.

A layer keeps as attributes the options that its `forward` reads, and lists in `_fixed` those that it keeps only to
show them. The other arguments of its constructor, and the fields of a model's config, have been used up.
"""

import inspect
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tinygrad_gpt.nn.parameter import Parameter

Value = TypeVar("Value")
RESIZABLE = ("vocab_size", "max_seq_len", "num_layers", "ff_dim")  # a config may follow its model's layers in these


class derived(Generic[Value]):
    """A size that is read from the layer's weights. Unlike a property, it can be assigned in a user's subclass."""

    def __init__(self, read: Callable[[Any], Value]) -> None:
        self.read = read

    def __get__(self, layer: Any, _: Any = None) -> Value:
        return self if layer is None else self.read(layer)  # type: ignore[return-value]


def is_to_be_kept(layer: Any, name: str, value: Any) -> bool:
    """Raises if the assignment would do nothing, or not what it says. False if it only repeats what is so."""
    kind, kept = type(layer).__name__, vars(layer)
    fields = getattr(kept.get("config"), "__dict__", {})
    if name == "config":
        for field in (field for field in fields if field not in RESIZABLE and getattr(value, field) != fields[field]):
            raise _used_up(kind, field)
    if name in ("weight", "bias") and "bias" in kept and kept[name] is None and not isinstance(value, Parameter | None):
        raise TypeError(f"{kind}.{name} takes an nn.Parameter or None; got {type(value).__name__}")
    if hasattr(kept.get(name), "requires_grad_") and isinstance(value, int | float | str):  # a layer or a Tensor
        raise TypeError(f"{kind}.{name} is a {type(kept[name]).__name__}, and takes another; got {value!r}")
    if name in kept and name not in layer._fixed:
        return True
    arguments = inspect.signature(type(layer)).parameters
    if name == "dim" and "axis" in arguments:
        raise AttributeError(f"{kind} keeps dim as `axis`; assign that")
    is_option = name in (*arguments, *fields, *layer._fixed)
    if is_option and not (hasattr(layer, name) and getattr(layer, name) == value):
        raise _used_up(kind, name)
    return not is_option


def _used_up(kind: str, name: str) -> AttributeError:
    remedy = "call to()" if name in ("device", "dtype") else f"build another {kind}, or change its weights or layers"
    return AttributeError(f"{kind} reads {name} only when it is built, so a new value would do nothing; {remedy}")
