"""The families of models that a folder or a recipe can name."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from tinygrad_gpt.models.config import config_class_of
from tinygrad_gpt.models.formats import VARIANT_PREFIX, FamilyFormat, Format

ModelClass = TypeVar("ModelClass", bound=type)


class Family(NamedTuple):
    model_type: str
    model_class: type
    format: Format

    def as_variant(self) -> "Family":
        """In our own layout, under a `model_type` that other readers refuse."""
        return Family(VARIANT_PREFIX + self.model_type, self.model_class, Format())

    def for_config(self, config: Any) -> "Family":
        return self.as_variant() if self.format.beyond(config, config_class_of(self.model_class)) else self


families: dict[str, Family] = {}
RESERVED = ("gpt2", "llama", "qwen2", "qwen3")  # any other name of ours may have been a user's first, and gives way


def register_model(name: str, format: type[FamilyFormat] | None = None) -> Callable[[ModelClass], ModelClass]:
    """Let `load_model` open folders of this `model_type` with a class, once it is imported. They never carry code.

    With a `format`, they are transformers' folders of that family. Without, they are in a layout of our own.
    """
    if format is not None and not (isinstance(format, type) and issubclass(format, FamilyFormat)):
        raise TypeError(f"a format is a subclass of FamilyFormat, and not an instance; got {format!r}")

    def register(model_class: ModelClass) -> ModelClass:
        owner = _full_name(families[name].model_class if name in families else model_class)
        gives_way = owner.startswith("tinygrad_gpt.") and name not in RESERVED
        if owner != _full_name(model_class) and not gives_way:  # a notebook may define it again
            raise ValueError(f"the model name {name!r} belongs to {owner}; choose another")
        families[name] = Family(name, model_class, (format or Format)())
        return model_class

    return register


def family_of(model: object) -> Family | None:
    return next((family for family in families.values() if family.model_class is type(model)), None)


def _full_name(model_class: type) -> str:
    return f"{model_class.__module__}.{model_class.__qualname__}"


def presets() -> dict[str, tuple[Any, Any]]:
    """The class and the config behind each preset of every family."""
    found: dict[str, tuple[Any, Any]] = {}
    for family in families.values():
        for name, config in getattr(family.model_class, "presets", {}).items():
            found.setdefault(name, (family.model_class, config))  # a subclass inherits its parent's
    return found
