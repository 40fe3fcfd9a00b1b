"""May a model decode from its cache? Then a layer is shown only the newest token, and one that looks back goes wrong.

We cannot see what a user's Python does, so it runs on the whole window until its author says `cache_safe = True`.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from tinygrad_gpt.nn import KVCache, LogSoftmax, Module, Softmax, channel_norms, convolution
from tinygrad_gpt.nn.history import LooksBack
from tinygrad_gpt.tensor.operation import is_ours, op

# A subclass may replace these without changing what a forward pass computes.
NOT_IN_A_PASS = {"__init__", "__repr__", "extra_repr", "generate", "stream", "save_pretrained", "from_pretrained"}
NOT_IN_A_PASS |= {"from_preset", "num_parameters", "state_dict", "load_state_dict", "train", "eval", "to"}
NOT_IN_A_PASS |= {"loss", "cache_shape", "new_cache", "quantize", "parameters", "named_parameters"}


class CacheWarning(UserWarning):
    """Generation runs without the cache: the right text, more slowly."""


def own_code_in(modules: Iterable[Module]) -> list[str]:
    """The methods that a user wrote and has not vouched for, such as "Shift.forward"."""
    found: list[str] = []
    unvouched_methods = functools.cache(_unvouched_methods)  # for this call only, since a class may be patched later
    for module in modules:
        kind: type = type(module)
        attributes = vars(module)
        if not attributes.get("cache_safe"):
            # A class that vouches for its code does so for the functions that it keeps, but not for a patched method.
            set_on_it = [name for name in attributes if not module.cache_safe or hasattr(kind, name)]
            patched = [name for name in set_on_it if _holds_own_code(attributes[name])]
            found += [f"{kind.__name__}.{x}" for x in (*unvouched_methods(kind), *patched) if x not in NOT_IN_A_PASS]
    return list(dict.fromkeys(found))


def is_library_class(kind: type) -> bool:
    return kind.__module__.startswith("tinygrad_gpt.")


def is_foreign(value: Any) -> bool:
    """Is it code that a user wrote?"""
    if isinstance(value, functools.partial):
        return any(map(is_foreign, (value.func, *value.args, *value.keywords.values())))
    value = getattr(value, "fget", getattr(value, "__func__", value))
    if getattr(value, "__globals__", None) is vars(contextlib) and hasattr(value, "__wrapped__"):
        return is_foreign(value.__wrapped__)  # under no_grad() or the like
    value = value.definition if isinstance(value, op) else value
    return callable(value) and not isinstance(value, Module | type) and not is_ours(value)


def _holds_own_code(value: object) -> bool:
    """A partial counts even if its function is ours, since it may name the axis of time."""
    if isinstance(value, list | tuple | dict):
        return any(map(_holds_own_code, value.values() if isinstance(value, dict) else value))
    if isinstance(value, functools.partial):
        return not getattr(value, "cache_safe", False)
    return callable(value) and is_foreign(value)


def _mixes_axes(module: Module) -> bool:
    if isinstance(module, Softmax | LogSoftmax):
        return module.axis != -1
    return type(module).__module__ in (convolution.__name__, channel_norms.__name__)


def _unvouched_methods(kind: type) -> list[str]:
    """A class vouches for its own methods and those that it inherits, but not for what a subclass replaces."""
    vouched = {above for base in kind.__mro__ if vars(base).get("cache_safe") for above in base.__mro__}
    called = {name for base in kind.__mro__[:-1] if base in vouched or is_library_class(base) for name in vars(base)}
    others = [base for base in kind.__mro__[:-1] if base not in vouched]
    members = [item for base in others for item in vars(base).items()]
    # A property that can be set may stand in for a layer.
    return [name for name, x in members if (name in called or getattr(x, "fset", None)) and is_foreign(x)]


def why_not_cached(modules: Sequence[Module]) -> str | None:
    """What can be told before the model runs."""
    mixing = [module for module in modules if _mixes_axes(module)]  # their owner knows which axis is time
    owned = {id(x) for owner in modules if mixing and owner.cache_safe for x in owner.modules()}
    if methods := own_code_in(modules) or [type(module).__name__ for module in mixing if id(module) not in owned]:
        return (
            f"{', '.join(methods)} might look at earlier tokens. If such code sees them only through attention that is "
            "given the cache, nn.History or nn.RecurrentState, put `cache_safe = True` in its class or on the layer"
        )
    return None


class Watch:
    """Finds what shows only once the model has run. A hook that only watches, for one, is harmless."""

    def __init__(self, modules: Sequence[Module]) -> None:
        self.modules = modules
        self.histories = [module for module in modules if isinstance(module, LooksBack) and not module.cache_safe]

    def why_unsafe(self, cache: KVCache) -> str | None:
        if cache.missed_by:
            return (
                f"a {min(cache.missed_by)} was not given the cache. Pass it a `cache[layer]` of its own, "
                "or set `cache_safe = True` on that layer if it does not attend over time"
            )
        for kind in (type(layer).__name__ for layer in self.histories if not cache.has_state(layer)):
            return (
                f"a {kind} kept nothing in the cache, which it finds only inside the model's features(). "
                "Move it there, or set `cache_safe = True` on it if generation does not use it"
            )
        hooks = [x.hook for module in self.modules if module._hooks for x in module._hooks if x.steers]
        if not all(getattr(hook, "cache_safe", False) for hook in hooks):
            return (
                "a hook replaces or writes to a value, and might look at earlier tokens. If it treats each token "
                "alone, set `hook.cache_safe = True` on its function"
            )
        return None


def is_plain(modules: Sequence[Module]) -> bool:
    """Does only the library's code run? Any other might look back, even in the head."""
    return not (own_code_in(modules) or any(module.cache_safe or any(module._hooks) for module in modules))


def warn_uncached(reason: str) -> None:
    message = f"generation reads the whole window again for each token, which is slow, because {reason}"
    warnings.warn(f"{message}. use_cache=False hides this warning", CacheWarning, stacklevel=2)
