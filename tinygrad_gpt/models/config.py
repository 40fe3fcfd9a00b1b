"""What model configs share, and the one check of a value against its annotation, which recipes use too."""

import contextlib
import dataclasses
import difflib
import math
import os
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar, Union, get_args, get_origin, get_type_hints

AnyConfig = TypeVar("AnyConfig")


class Limit(NamedTuple):
    holds: Callable[[Any], bool]
    expected: str


Count = Annotated[int, Limit(lambda n: n > 0, "a whole number above 0")]
Rate = Annotated[float, Limit(lambda x: 0 <= x < math.inf, "a number, 0 or more")]
BelowOne = Annotated[float, Limit(lambda x: 0 <= x < 1, "a number from 0 up to, but not including, 1")]
Windows = Annotated[tuple[int, ...], Limit(lambda sizes: min(sizes, default=-1) >= 0, "whole numbers, 0 or more")]
PLAIN = {int: "a whole number", float: "a number", bool: "true or false", str: "a string", type(None): "None"}


def checked(name: str, value: Any, hint: Any) -> Any:
    """The value as the plain Python type that `hint` names, or an error. A hint of any other kind lets all pass."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        if type(value) in arguments:
            return value
        for alternative in arguments[1:]:
            with contextlib.suppress(ValueError):
                return checked(name, value, alternative)
        return checked(name, value, arguments[0])
    if origin is Literal and value not in arguments:
        raise unknown_name(name, value, map(str, arguments))
    kind, *notes = arguments if origin is Annotated else (hint,)
    limit = next((note for note in notes if isinstance(note, Limit)), None)
    if limit is None and kind not in tuple(PLAIN):
        return value
    with contextlib.suppress(TypeError, OverflowError):
        plain = _as(kind, value, name)
        if limit is None or limit.holds(plain):
            return plain
    raise ValueError(f"{name} must be {limit.expected if limit else PLAIN[kind]}; got {value!r}")


def _as(kind: Any, value: Any, name: str) -> Any:
    if container := get_origin(kind):  # a list or a tuple, of one kind of item
        items = value if isinstance(value, list | tuple) else [value]
        return container(checked(name, item, get_args(kind)[0]) for item in items)
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
        value = value.item()  # numpy's scalars are no JSON
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    value = float(value) if kind is float and type(value) is int else value
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise TypeError
    return value


def fits_json(value: Any) -> bool:
    """Does it come back from a JSON file as it went in? A tuple counts, though it comes back as a list."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and fits_json(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return not hasattr(value, "_fields") and all(map(fits_json, value))
    return isinstance(value, int | float | str | None) and not isinstance(value, Enum)


def unknown_name(kind: str, name: str, known: Iterable[str]) -> ValueError:
    known = list(known)
    close = difflib.get_close_matches(str(name), known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(known)}"
    return ValueError(f"unknown {kind} {name!r}; {hint}")


@dataclasses.dataclass(frozen=True)
class Config:
    """Checks each field against its annotation: an `int` is any whole number, and a `Count` is one above 0."""

    def __post_init__(self) -> None:
        hints = get_type_hints(type(self), include_extras=True)
        for name, value in fields_of(self).items():
            object.__setattr__(self, name, checked(name, value, hints[name]))

    @classmethod
    def or_default(cls, config: object) -> Self:
        """What a model's constructor was given, or the defaults for None."""
        if config is not None and not isinstance(config, cls):
            raise TypeError(f"the model takes a {cls.__name__}, not {config!r}; see from_preset and from_pretrained")
        return config or cls()

    def replace(self, /, **changes: Any) -> Self:
        return replaced(self, changes)


def setting(model: Any, name: str) -> Any:
    """A field of any Module's config, or else its attribute. None if it has neither."""
    return getattr(getattr(model, "config", None), name, getattr(model, name, None))


def fields_of(config: Any) -> dict[str, Any]:
    """Those that its constructor takes. A model may have None for a config."""
    return {x.name: getattr(config, x.name) for x in dataclasses.fields(config) if x.init} if config else {}


def config_class_of(model_class: type) -> Any:
    """The dataclass that `config` is annotated with, in the constructor or in the class, or None."""
    found = None
    for owner in (model_class.__init__, model_class):  # type: ignore[misc]
        with contextlib.suppress(NameError):  # an annotation that is a string may name something out of reach
            annotation = get_type_hints(owner).get("config")
            for candidate in (annotation, *get_args(annotation)):
                if dataclasses.is_dataclass(candidate) and issubclass(candidate, found or object):  # type: ignore[arg-type]
                    found = candidate
    return found


def replaced(config: AnyConfig, changes: Mapping[str, Any], model_class: type | None = None) -> AnyConfig:
    """A copy of any dataclass, with changes. A misspelt field gets a suggestion.

    If `model_class` takes a subclass of this config, as when it inherits a preset, the copy is of that subclass.
    """
    base: Any = type(config)
    wanted = model_class and config_class_of(model_class)
    kind = wanted if wanted and issubclass(wanted, base) else base
    names = [field.name for field in dataclasses.fields(kind)]
    for name in changes.keys() - names:
        raise unknown_name(f"{kind.__name__} field", name, names)
    kept = fields_of(config)
    if kind is not base:  # a field of another type means something else there
        ours, theirs = get_type_hints(base), get_type_hints(kind)
        kept = {name: value for name, value in kept.items() if ours[name] == theirs[name]}
    changed: AnyConfig = kind(**{**kept, **changes})
    return changed
