"""Kernels load and compile on first use. One that cannot gives a warning, and the definition runs."""

import functools
import importlib
import warnings
from types import ModuleType

from tinygrad_gpt.backend.profiling import KernelWarning

SLOWER = "the same results, more slowly"


class CompileError(RuntimeError):
    """A kernel could not be compiled. It has changed nothing yet, so the definition can still run."""


class Declined(str):
    """What a GPU kernel's `accepts` may give in place of False: the reason. An empty one means that nothing is lost."""

    def __bool__(self) -> bool:
        return False


@functools.cache
def load(module: str, library: str | None = None) -> ModuleType | None:
    """Import kernels, after the library that they need. A failure is a warning, and is given once."""
    try:
        return importlib.import_module(module) if library is None or load(library) else None
    except Exception as error:
        remedy = "" if library else f". To fix it: pip install {module}"
        message = f"{module} did not load ({type(error).__name__}: {error}), so ops run without it: {SLOWER}{remedy}"
        warnings.warn(message, KernelWarning, stacklevel=2)
        return None
