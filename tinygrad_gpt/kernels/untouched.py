"""Is every line that a model runs the library's own, as it was tested? Only then may decoding skip its Python.

It goes by which classes and functions are in place, and never looks into a user's code.
"""

import functools
import itertools
import operator
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from tinygrad_gpt.backend.memory import is_lent, loans
from tinygrad_gpt.generation.cache_safety import NOT_IN_A_PASS, is_foreign, is_library_class, is_plain
from tinygrad_gpt.kernels.ties import digest_of_text, tested
from tinygrad_gpt.nn import Module
from tinygrad_gpt.tensor import Tensor, op

PACKAGE = Path(__file__).parents[1]
IN_A_PASS = ("tensor/", "nn/", "generation/loop.py", "generation/sampling.py")  # and the files of its own classes
TRUSTED = sys.stdlib_module_names - {"unittest"} | {"tinygrad_gpt", "numpy", "ml_dtypes"}  # a Mock may run anything


class Contents:
    """Which objects some collections hold. It compares identities, as `==` on a Tensor means something else."""

    def __init__(self, collections: Iterable[Collection[Any]]) -> None:
        self.collections = list(collections)
        self.items = list(itertools.chain(*self.collections))

    def are_the_same(self) -> bool:
        items = list(itertools.chain(*self.collections))
        if len(items) > len(self.items) and _are_the_same(_without_notes(items), _without_notes(self.items)):
            self.items = items
        return _are_the_same(items, self.items)


class Code(Contents):
    """The names in some of the library's files, and in their classes."""

    def __init__(self, files: Collection[str]) -> None:
        modules = [
            sys.modules["tinygrad_gpt." + name[:-3].replace("/", ".").removesuffix(".__init__")] for name in files
        ]
        members = dict.fromkeys(x for module in modules for x in vars(module).values() if isinstance(x, type | op))
        classes = [x for x in members if isinstance(x, type) and is_library_class(x)]
        self.ops = [x for x in members if isinstance(x, op)]
        super().__init__(vars(x).values() for x in (*modules, *classes))
        self.definitions = [x.definition for x in self.ops]
        self.is_as_tested = all(map(_is_as_tested, files)) and all(map(_is_trusted, self.items))

    def are_the_same(self) -> bool:
        return super().are_the_same() and self.definitions == [x.definition for x in self.ops]


_code: dict[frozenset[str], Code] = {}


class Untouched:
    """A model as it is now. It holds the model's attributes, and not the model, which is thus free to go."""

    def __init__(self, modules: Sequence[Module], code: Code) -> None:
        attributes = [vars(module).values() for module in modules]
        lists = [
            x.values() if isinstance(x, dict) else x for each in attributes for x in each if isinstance(x, list | dict)
        ]
        self.code, self.state = code, Contents([*attributes, *lists])
        self.tensors = [x for x in self.state.items if isinstance(x, Tensor)]
        self.arrays = [x._data for x in self.tensors]

    @classmethod
    def of(cls, model: Module, *others: object) -> "Untouched | None":
        """None if a user's code may run in the model, or in the `others`, such as its cache."""
        modules = list(model.modules())
        kinds = {base for kind in set(map(type, [*modules, *others])) for base in kind.__mro__}
        if not is_plain(modules) or any(_may_run_in_a_pass(kind) for kind in kinds if not _is_trusted(kind)):
            return None
        own = {kind.__module__.partition(".")[2].replace(".", "/") + ".py" for kind in filter(is_library_class, kinds)}
        files = frozenset(own | {name for name in tested()["files"] if name.startswith(IN_A_PASS)})
        if files not in _code or not _code[files].are_the_same():
            _code[files] = Code(files)
        code = _code[files]
        return cls(modules, code) if code.is_as_tested and not any([x.has_users_kernel for x in code.ops]) else None

    def is_current(self) -> bool:
        is_in_place = _are_the_same([x._data for x in self.tensors], self.arrays)
        return is_in_place and self.state.are_the_same() and self.code.are_the_same()

    def has_same_values(self, since: int) -> bool:
        if loans and any([is_lent(x._data) for x in self.tensors]):
            return False
        return all([x.version.changed < since > x.version.lent for x in self.tensors])


def _are_the_same(some: Sequence[Any], others: Sequence[Any]) -> bool:
    return len(some) == len(others) and all(map(operator.is_, some, others))


def _without_notes(items: Sequence[Any]) -> list[Any]:
    """Python keeps some in classes and modules, such as `__slotnames__` and `__warningregistry__`."""
    return [x for x in items if type(x) not in (list, dict)]


@functools.cache
def _is_as_tested(name: str) -> bool:
    file = PACKAGE / name
    return file.exists() and tested()["files"].get(name) == digest_of_text(file.read_text(encoding="utf-8"))


def _is_trusted(value: Any) -> bool:
    """Is it data, or the code of this library, of Python or of numpy?"""
    if isinstance(value, type):
        return value.__module__.partition(".")[0] in TRUSTED
    if not is_foreign(value):
        return True
    function = getattr(value, "fget", getattr(value, "__func__", value))
    home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    if home in ("functools", "contextlib") and hasattr(function, "__wrapped__"):
        return _is_trusted(function.__wrapped__)
    is_from_python = home.partition(".")[0] in TRUSTED or home.startswith("namedtuple_")
    return is_from_python and not isinstance(value, op | functools.partial)


def _may_run_in_a_pass(kind: type) -> bool:
    """Of a user's class. Even a property that only reads may stand in for an option, such as a dropout's p."""
    return any(is_foreign(member) for name, member in vars(kind).items() if name not in NOT_IN_A_PASS)
