"""Module: a plain class whose attributes are walked to find its parameters and its children."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from tinygrad_gpt.backend import DType, as_dtype, is_array, is_float
from tinygrad_gpt.backend.context import Switch, context, switched
from tinygrad_gpt.nn import options, printing
from tinygrad_gpt.nn.hooks import call_with_hooks
from tinygrad_gpt.nn.parameter import Buffer, Parameter, State, in_place_of, running
from tinygrad_gpt.nn.pytorch import PyTorchNames
from tinygrad_gpt.tensor import Operand, Tensor, zeros_like
from tinygrad_gpt.tensor.hooks import Hook, HookHandle
from tinygrad_gpt.tensor.operation import is_ours
from tinygrad_gpt.tensor.pending import computed
from tinygrad_gpt.tensor.spellings import device_and_dtype
from tinygrad_gpt.tensor.writing import rebind

Found = TypeVar("Found")
Output = TypeVar("Output", covariant=True)


class Unmatched(NamedTuple):
    """The names that `load_state_dict` did not find, and those that it did not use."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class _Forwards(Protocol[Output]):
    """Tells type checkers that calling a Module gives what its forward() gives."""

    _hooks: tuple[HookHandle, ...]
    _through: Any

    def forward(self, *args: Any, **kwargs: Any) -> Output: ...


def evaluating() -> Switch:
    """Within the block every Module is in eval mode, for this thread or task alone."""
    return switched(evaluating=True)


class Module(PyTorchNames):
    cache_safe = False  # True says that a subclass's own Python sees earlier tokens only through attention or `History`
    _training = True
    _hooks: tuple[HookHandle, ...] = ()
    _through: Any = None  # what calls `forward`, such as `recompute`
    _saved: Mapping[str, type] = {}  # the kind of each Parameter and Buffer in its lists and dicts
    _fixed: tuple[str, ...] = ()  # see options.py
    _is_finished = False  # is it one of the library's, whose constructor has returned?

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Has each constructor end with `_finish`, since nobody need call `super().__init__()`."""
        super().__init_subclass__(**keywords)
        if build := vars(cls).get("__init__"):

            @functools.wraps(build)
            def construct(self: Module, /, *args: Any, **kwargs: Any) -> None:
                build(self, *args, **kwargs)
                if type(self).__init__ is construct:
                    self._finish()

            cls.__init__ = construct  # type: ignore[assignment, method-assign]

    def _finish(self) -> None:
        list(self._members())  # this notes the Buffers that were appended to lists
        if type(self).__module__.startswith("tinygrad_gpt."):
            self._is_finished = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs a forward() method")

    def __call__(self: _Forwards[Output], *args: Any, **kwargs: Any) -> Output:
        forward = self.forward if self._through is None else functools.partial(self._through, self.forward)
        (modules := running.modules).append(self)
        output: Any = None
        try:
            output = call_with_hooks(self, forward, args, kwargs) if self._hooks else forward(*args, **kwargs)
        finally:
            modules.pop()
            if running.objection:
                running.object_to(output)
        return output  # type: ignore[no-any-return]

    def __setattr__(self, name: str, value: Any) -> None:
        """New values for a Parameter or a Buffer become one too, or they would drop out of the state dict."""
        if isinstance(old := vars(self).get(name), State) and _is_values_for(type(old), value):
            value = in_place_of(old, value, name)
        if self._is_finished and not options.is_to_be_kept(self, name, value):
            return
        if isinstance(value, Parameter):
            value.holders = weakref.WeakSet([*value.holders, self])
            if isinstance(old, Parameter):
                old.replacement, value.replacement = value, None
        super().__setattr__(name, self._still_saved(name, value) if isinstance(value, list | dict | tuple) else value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """So that the Parameters of a copy know their Modules too."""
        vars(self).update(state)
        for value in state.values():
            if isinstance(value, Parameter):
                value.holders = weakref.WeakSet([*value.holders, self])

    def _still_saved(self, name: str, value: Any) -> Any:
        """A list does not say when an item is replaced. So a Tensor that is found where a Buffer was becomes one."""
        if isinstance(value, list | dict):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if (new := self._still_saved(f"{name}.{key}", item)) is not item:
                    value[key] = new
        elif type(value) is tuple and any(isinstance(item, Tensor | list | dict | tuple) for item in value):
            items = [self._still_saved(f"{name}.{at}", item) for at, item in enumerate(value)]
            return value if all(map(operator.is_, items, value)) else tuple(items)
        elif isinstance(value, State) and self._saved.get(name) is not type(value):
            vars(self)["_saved"] = {**self._saved, name: type(value)}
        elif name in self._saved and _is_values_for(self._saved[name], value):
            if issubclass(self._saved[name], Parameter):
                raise TypeError(
                    f"{name} was a Parameter, and is now a plain {type(value).__name__}; use assign(values)"
                )
            return in_place_of(Buffer(()), value, name) if isinstance(value, Tensor) else Buffer(value)
        return value

    # Hooks. If one returns something, that replaces what it is shown.

    def register_forward_pre_hook(self, hook: Hook, *, with_kwargs: bool = False) -> HookHandle:
        """Show `inputs` to `hook(module, inputs)` before each forward pass."""
        return self._add_hook(HookHandle(hook, "before forward", with_kwargs))

    def register_forward_hook(self, hook: Hook, *, with_kwargs: bool = False) -> HookHandle:
        """Show `output` to `hook(module, inputs, output)` after each forward pass."""
        return self._add_hook(HookHandle(hook, "forward", with_kwargs))

    def register_full_backward_pre_hook(self, hook: Hook) -> HookHandle:
        """Show `grad_output` to `hook(module, grad_output)`. It has a gradient or None for each output."""
        return self._add_hook(HookHandle(hook, "before backward"))

    def register_full_backward_hook(self, hook: Hook) -> HookHandle:
        """Show `grad_input` to `hook(module, grad_input, grad_output)`. It covers the positional inputs."""
        return self._add_hook(HookHandle(hook, "backward"))

    def _add_hook(self, handle: HookHandle) -> HookHandle:
        self._hooks = (*filter(None, self._hooks), handle)
        return handle

    def is_stock(self, kind: type[Module]) -> bool:
        """Is calling it exactly the library's `kind.forward`? Only then may anything else stand in for it."""
        unpatched = "forward" not in vars(self) and is_ours(kind.forward)
        return type(self) is kind and not any(self._hooks) and unpatched

    # Walking the attributes

    def _members(self) -> Iterator[tuple[str, Module | Tensor]]:
        for name, value in list(vars(self).items()):
            if isinstance(value, list | dict | tuple) and name != "_saved":
                vars(self)[name] = value = self._still_saved(name, value)
            yield from _flatten(name, value)

    def _walk(self, prefix: str = "", above: tuple[Module, ...] = ()) -> Iterator[tuple[str, Module | Tensor]]:
        for name, member in self._members():
            if not any(member is parent for parent in (self, *above)):  # a child may refer back to its parent
                yield prefix + name, member
                if isinstance(member, Module):
                    yield from member._walk(f"{prefix}{name}.", (self, *above))

    def _find(self, *kinds: type[Found], recurse: bool = True) -> list[tuple[str, Found]]:
        """Every member of these kinds, at any depth. One that is shared comes once, under its first name."""
        found: dict[int, tuple[str, Found]] = {}
        for name, member in self._walk() if recurse else self._members():
            if isinstance(member, kinds) and member is not self:
                found.setdefault(id(member), (name, member))
        return list(found.values())

    def named_modules(self) -> list[tuple[str, Module]]:
        return [("", self), *self._find(Module)]

    def modules(self) -> list[Module]:
        return [module for _, module in self.named_modules()]

    def named_children(self) -> list[tuple[str, Module]]:
        return self._find(Module, recurse=False)

    def children(self) -> list[Module]:
        return [module for _, module in self._find(Module, recurse=False)]

    def named_parameters(self, *, recurse: bool = True) -> list[tuple[str, Parameter]]:
        return self._find(Parameter, recurse=recurse)

    def parameters(self, recurse: bool = True) -> list[Parameter]:
        named = self.named_parameters() if recurse else self._find(Parameter, recurse=False)
        return [parameter for _, parameter in named]

    def named_buffers(self, *, recurse: bool = True) -> list[tuple[str, Buffer]]:
        return self._find(Buffer, recurse=recurse)

    def buffers(self, recurse: bool = True) -> list[Buffer]:
        return [buffer for _, buffer in self._find(Buffer, recurse=recurse)]

    def apply(self, fn: Callable[[Any], object]) -> Self:
        """Call `fn(module)` once on every module, children before their parent and this one last."""
        seen = {id(self)}

        def visit(module: Module) -> None:
            for _, child in module._find(Module, recurse=False):
                if id(child) not in seen:
                    seen.add(id(child))
                    visit(child)
            fn(module)

        visit(self)
        return self

    def named_state(self) -> dict[str, Tensor]:
        """The Parameters and Buffers themselves, where `state_dict` gives copies."""
        return dict(self._find(Parameter, Buffer))

    def num_parameters(self) -> int:
        return sum(parameter.size for parameter in self.parameters())

    def replace_modules(self, replacements: Mapping[Any, Module]) -> None:
        """Put each value in the place of its key, wherever below this module that is."""

        def replaced(value: Any) -> Any:
            if isinstance(value, Module):
                return replacements.get(value, value)
            if not any(isinstance(member, Module) for _, member in _flatten("", value)):
                return value
            if isinstance(value, dict):
                return {key: replaced(item) for key, item in value.items()}
            return getattr(type(value), "_make", type(value))(map(replaced, value))

        for module in self.modules():
            vars(module).update(replaced(vars(module)))

    # State

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of every Parameter and Buffer, by name."""
        copies = {name: Tensor(tensor) for name, tensor in self.named_state().items()}
        for each in copies.values():
            each.version.is_snapshot = True
        return copies

    def load_state_dict(self, state_dict: Mapping[str, Operand], strict: bool = True) -> Unmatched:
        """Copy in the values. If a shape is off, or with `strict` a name, raise and change nothing."""
        own, owner = self.named_state(), type(self).__name__
        state = {name: value if isinstance(value, Tensor) else Tensor(value) for name, value in state_dict.items()}
        first_names = {tensor: name for name, tensor in own.items()}
        for name, member in self._walk():  # PyTorch saves a tied weight under each of its names
            if name in state and name not in own and isinstance(member, State) and member in first_names:
                value, first = state.pop(name), first_names[member]
                if not np.array_equal(state.setdefault(first, value).numpy(), value.numpy(), equal_nan=True):
                    raise ValueError(f"{first} and {name} are one Tensor in this {owner}, but their values differ")
        unmatched = Unmatched([name for name in own if name not in state], [name for name in state if name not in own])
        if not strict:
            if state and len(unmatched.unexpected_keys) == len(state):
                raise ValueError(
                    f"nothing would be loaded: this {owner} has none of the names given, such as {next(iter(state))}; "
                    f"rename them to its own, such as {next(iter(own), None)}"
                )
            own = {name: tensor for name, tensor in own.items() if name in state}
            state = {name: state[name] for name in own}
        check_state({name: value.shape for name, value in state.items()}, own, owner)
        for name, tensor in own.items():
            tensor.assign(state[name])
        return unmatched

    @property
    def training(self) -> bool:
        return self._training and not context().evaluating

    @training.setter
    def training(self, value: bool) -> None:
        self._training = value

    def train(self, mode: bool = True) -> Self:
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def to(self, device: str | DType | None = None, dtype: DType | None = None) -> Self:
        """Move every Tensor, in place. Only floats change dtype."""
        device, dtype = device_and_dtype(device, dtype)
        if dtype is not None and not is_float(as_dtype(dtype)):
            raise TypeError(f"weights must stay floats, not {as_dtype(dtype)}; for int8 use model.quantize('int8')")
        for _, tensor in self._find(Tensor):
            detached = tensor.detach()
            moved = detached.to(device, dtype if is_float(tensor.dtype) else None)
            if moved is not detached:
                grad = tensor.grad
                rebind(tensor, computed(moved._data))
                tensor.grad = grad
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            parameter.grad = None if set_to_none or parameter.grad is None else zeros_like(parameter)

    # Printing

    def extra_repr(self) -> str:
        return printing.arguments_of(self)

    def __repr__(self) -> str:
        return printing.as_text(self)

    def _repr_html_(self) -> str:
        return printing.as_html(self)


def _is_values_for(kind: type, value: object) -> bool:
    is_number = issubclass(kind, Buffer) and isinstance(value, np.generic | float | int)
    return (isinstance(value, Tensor) or is_array(value) or is_number) and not isinstance(value, State)


def _flatten(name: str, value: object) -> Iterator[tuple[str, Module | Tensor]]:
    if isinstance(value, Module | Tensor):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(f"{name}.{key}", item)


def check_state(shapes: Mapping[str, tuple[int, ...]], own: Mapping[str, Tensor], owner: str) -> None:
    """Raise unless `shapes` has exactly the names and shapes of `own`."""
    problems = [f"{name} is missing" for name in own if name not in shapes]
    problems += [f"{name} is unexpected" for name in shapes if name not in own]
    problems += [
        f"{name} has shape {shapes[name]}, not {tensor.shape}"
        for name, tensor in own.items()
        if shapes.get(name, tensor.shape) != tensor.shape
    ]
    if problems:
        more = f"; and {len(problems) - 6} more" if len(problems) > 6 else ""
        raise ValueError(f"the weights do not fit this {owner}: {'; '.join(problems[:6])}{more}")
