"""A small reverse-mode autograd framework, and GPT-2 on top of it."""

# isort: skip_file
# fmt: off
import importlib.util
import sys

from tinygrad_gpt import nn as nn, optim as optim
from tinygrad_gpt.backend import DeviceError as DeviceError, array_module as array_module, tf32 as tf32
from tinygrad_gpt.backend.random import manual_seed as manual_seed
from tinygrad_gpt.backend.context import reference as reference
from tinygrad_gpt.backend.profiling import KernelWarning as KernelWarning, profile as profile
from tinygrad_gpt.tensor import *  # noqa: F403 (Tensor, and the ops)

from tinygrad_gpt.tensor.ops.arithmetic import absolute as abs  # noqa: F401
from tinygrad_gpt.tensor.ops.functions import round as round
from tinygrad_gpt.tensor.ops.reductions import sum_of as sum  # noqa: F401
from tinygrad_gpt.tensor.ops.reductions import all as all, any as any, max as max, min as min
from tinygrad_gpt.tensor.pytorch import add_spellings

# As in nn/__init__.py, except that `import *` leaves Python's own names alone.
_left_out = ("abs", "all", "any", "max", "min", "round", "sum", "Operand", "Rule", "add_spellings")
globals()["__all__"] = ["nn", "optim", *(name for name in dir() if callable(globals()[name]) and name not in _left_out)]
add_spellings(sys.modules[__name__])
if importlib.util.find_spec("tinygrad_gpt.kernels"):  # the fast half. All works without it, more slowly
    importlib.import_module("tinygrad_gpt.kernels")

__version__ = "0.2.0"
