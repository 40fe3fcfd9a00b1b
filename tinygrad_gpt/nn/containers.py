"""Modules that hold other modules or Parameters, in a row or by name."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from tinygrad_gpt.nn.module import Module
from tinygrad_gpt.nn.parameter import Parameter, in_place_of
from tinygrad_gpt.tensor import Tensor


class _Container(Module):
    _holds: type[Module] | type[Parameter]

    def _checked(self, item: Any) -> Any:
        if self._holds is Parameter and isinstance(item, Tensor) and not isinstance(item, Parameter):
            item = Parameter(item)
        if not isinstance(item, self._holds):
            raise TypeError(f"{type(self).__name__} holds {self._holds.__name__}s; got {type(item).__name__}")
        return item

    def extra_repr(self) -> str:
        return ", ".join(f"{name}: {member.shape}" for name, member in self._members() if isinstance(member, Parameter))


class _List(_Container):
    def __init__(self, items: Iterable[Any] | None) -> None:
        self._items: list[Any] = []
        self.extend(() if items is None else items)

    def _members(self) -> Iterator[tuple[str, Module | Tensor]]:
        return ((name.removeprefix("_items."), member) for name, member in super()._members())

    def append(self, module: Any) -> Self:
        self._items.append(self._checked(module))
        return self

    def extend(self, modules: Iterable[Any]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    def insert(self, index: int, module: Any) -> None:
        self._items.insert(index, self._checked(module))

    def pop(self, index: int = -1) -> Any:
        return self._items.pop(index)

    def add_module(self, name: str, module: Any) -> None:
        raise TypeError(f"the items of a {type(self).__name__} have numbers, not names; use append()")

    def __iadd__(self, modules: Iterable[Any]) -> Self:
        return self.extend(modules)

    def __getitem__(self, index: int | slice) -> Any:
        return self._items[index]

    def __setitem__(self, index: int, item: Any) -> None:
        self._items[index] = item

    def __delitem__(self, index: int | slice) -> None:
        del self._items[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)


class _Dict(_Container):
    """Its items are its attributes, so `layers["head"]` is `layers.head`."""

    def __init__(self, items: Any) -> None:
        self.update(() if items is None else items)

    def _as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if isinstance(value, self._holds)}

    def update(self, items: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        for key, item in dict(items).items():
            self[key] = item

    def keys(self) -> list[str]:
        return list(self._as_dict())

    def values(self) -> list[Any]:
        return list(self._as_dict().values())

    def items(self) -> list[tuple[str, Any]]:
        return list(self._as_dict().items())

    def pop(self, key: str) -> Any:
        item = self[key]
        delattr(self, key)
        return item

    def __getitem__(self, key: str) -> Any:
        if not isinstance(item := vars(self).get(key), self._holds):
            raise KeyError(key)
        return item

    def __setitem__(self, key: str, item: Any) -> None:
        if not isinstance(key, str) or not key or "." in key or hasattr(type(self), key):
            raise KeyError(f"a key of {type(self).__name__} is text with no dot that names no method; got {key!r}")
        replaces_values = isinstance(item, Tensor) and isinstance(vars(self).get(key), Parameter)
        setattr(self, key, item if replaces_values else self._checked(item))

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self._as_dict())


class ModuleList(_List):
    _holds = Module

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__(modules)

    def _with(self, modules: Iterable[Module]) -> "ModuleList":
        return ModuleList(modules)

    def __getitem__(self, index: int | slice) -> Any:
        return self._with(self._items[index]) if isinstance(index, slice) else self._items[index]

    def __add__(self, others: Iterable[Module]) -> "ModuleList":
        return self._with([*self, *others])

    def __radd__(self, others: Iterable[Module]) -> "ModuleList":
        return self._with([*others, *self])


class ParameterList(_List):
    """A plain Tensor that is put in becomes a Parameter."""

    _holds = Parameter

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__(values)

    def __setitem__(self, index: int, item: Tensor) -> None:
        is_values = isinstance(item, Tensor) and not isinstance(item, Parameter)
        self._items[index] = in_place_of(self[index], item, f"items[{index}]") if is_values else self._checked(item)


class ModuleDict(_Dict):
    _holds = Module

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        super().__init__(modules)


class ParameterDict(_Dict):
    _holds = Parameter

    def __init__(self, parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None = None) -> None:
        super().__init__(parameters)


class Sequential(ModuleList):
    def __init__(self, *modules: Module) -> None:
        super().__init__(modules)

    def _with(self, modules: Iterable[Module]) -> "Sequential":
        return Sequential(*modules)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x
