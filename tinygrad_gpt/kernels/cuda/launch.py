"""Compiles the .cu files beside this one, and launches their kernels.

CuPy passes whatever it is given, so a Python float would reach a `float` parameter as half of a double. Here each
argument is checked against the kernel's own signature, and converted to it.
"""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np

from tinygrad_gpt.backend import Array, as_dtype
from tinygrad_gpt.kernels.loading import CompileError

FLOAT32, BFLOAT16 = np.dtype(np.float32), as_dtype("bfloat16")
PACK_BYTES = 16  # the widest load
THREADS = 256
OPTIONS = ("--std=c++17", "--maxrregcount=64")  # with more registers, a block of 1,024 threads would not launch
# In a formula a fused product would round unlike numpy's, and a value may go unused.
FORMULA_OPTIONS = ("--std=c++17", "--fmad=false", "--diag-suppress=177")
FOLDER = Path(__file__).parent

_TYPES = {
    "bool": np.bool_,
    "int8": np.int8,
    "int": np.int32,
    "unsigned": np.uint32,
    "int64": np.int64,
    "float": np.float32,
    "double": np.float64,
}


class Strided(NamedTuple):
    """Marks an array that need not be contiguous, because the kernel is told its strides."""

    array: Array


def source_of(code: str, dtype: np.dtype[Any], pack: int) -> str:
    """All the text of one variant. CuPy's cache on disk goes by this text, and would miss a change to an #include."""
    settings = f"#define PACK {pack}\n" + ("#define BFLOAT16\n" if dtype == BFLOAT16 else "")
    return f'{settings}#line 1 "common.cuh"\n{_read("common.cuh")}#line 1 "kernel"\n{code}'


def _read(file: str) -> str:
    return (FOLDER / file).read_text(encoding="utf-8")


def signatures(text: str) -> dict[str, list[tuple[str, bool, str]]]:
    """For each kernel: the type of each parameter, whether it is a pointer, and its name."""
    return {
        name: [(kind, bool(star), label) for kind, star, label in re.findall(r"(\w+)(\*?) (\w+)(?:,|$)", parameters)]
        for name, parameters in re.findall(r"^KERNEL (\w+)\(([^)]*)\)", text, re.MULTILINE)
    }


@functools.cache
def _module(source: str, *options: str) -> Any:
    return cupy.RawModule(code=source, options=options)


def compiled(source: str, name: str, *options: str) -> Any:
    try:
        return _module(source, *options).get_function(name)
    except MemoryError:
        raise
    except Exception as error:
        raise CompileError(f"the cuda kernel {name} did not compile ({type(error).__name__}: {error})") from None


def _converter(kernel: str, kind: str, is_pointer: bool, name: str, real: np.dtype[Any]) -> Callable[[Any], Any]:
    dtype = real if kind == "real" else np.dtype(_TYPES[kind])

    def pointer(value: Any) -> Any:
        if value is None:
            return np.uintp(0)
        array = value.array if type(value) is Strided else value
        if not isinstance(array, cupy.ndarray) or array.dtype != dtype:
            got = f"{type(array).__module__}.{type(array).__name__} of {getattr(array, 'dtype', None)}"
            raise TypeError(f"'{name}' of kernel {kernel} needs a GPU array of {dtype}; got {got}")
        if array is value and not array.flags.c_contiguous:
            raise TypeError(f"'{name}' of kernel {kernel} needs a contiguous array")
        return array

    def number(value: Any) -> Any:
        if not isinstance(value, int | np.integer) and not (
            dtype.kind == "f" and isinstance(value, float | np.floating)
        ):
            raise TypeError(f"'{name}' of kernel {kernel} needs a number that fits {dtype}; got {value!r}")
        return dtype.type(value if dtype.kind == "f" else int(value))  # an int that is out of range raises

    return pointer if is_pointer else number


class Launcher:
    """One kernel of one .cu file. Each variant is compiled when it is first launched."""

    def __init__(self, file: str, name: str) -> None:
        self.file, self.name = file, name
        self._variants: dict[tuple[np.dtype[Any], int], tuple[Any, list[Callable[[Any], Any]]]] = {}

    def __call__(
        self, blocks: int | tuple[int, ...], threads: int, *arguments: Any, pack: int = 1, real: Any = FLOAT32
    ) -> None:
        variant = self._variants.get((real, pack))
        if variant is None:
            parameters = signatures(code := _read(self.file))[self.name]
            function = compiled(source_of(code, real, pack), self.name, *OPTIONS)
            variant = self._variants[real, pack] = function, [_converter(self.name, *p, real) for p in parameters]
        function, converters = variant
        if len(arguments) != len(converters):
            raise TypeError(f"kernel {self.name} takes {len(converters)} arguments; got {len(arguments)}")
        converted = tuple([convert(value) for convert, value in zip(converters, arguments, strict=True)])
        function(blocks if isinstance(blocks, tuple) else (blocks,), (threads,), converted)

    def per_pack(self, like: Array, *arguments: Any, width: int | None = None) -> None:
        """A thread for each pack of `like`. No pack crosses a multiple of `width`."""
        pack = pack_for(like.dtype, width or like.size)
        self(blocks_for(like.size // pack), THREADS, *arguments, pack=pack, real=like.dtype)


def pack_for(dtype: np.dtype[Any], width: int) -> int:
    full = PACK_BYTES // dtype.itemsize
    return 1 if width % full else full


def blocks_for(count: int, per_block: int = THREADS) -> int:
    return -(-count // per_block)


def threads_for(count: int) -> int:
    """Whole warps, and no more than a block can have."""
    return min(1024, 32 * blocks_for(count, 32))
