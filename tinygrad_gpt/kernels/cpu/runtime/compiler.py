"""How a Python function becomes a kernel: numba's options, the types of its arguments, and its launch."""

import contextlib
import functools
import inspect
import itertools
import operator
import struct
import sys
from collections.abc import Callable
from itertools import compress
from pathlib import Path
from typing import Annotated, Any, Concatenate, Generic, ParamSpec, TypeVar, cast, get_args

import numba.extending
import numpy as np
from llvmlite import binding
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from tinygrad_gpt.kernels.cpu.runtime import cache, native, threads
from tinygrad_gpt.kernels.cpu.runtime.assembly import Assembly, name_of
from tinygrad_gpt.kernels.cpu.runtime.bfloat16 import bfloat16
from tinygrad_gpt.kernels.loading import CompileError

Arguments = ParamSpec("Arguments")
Task = tuple[int, int]  # (index, count)
Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered, so that they vectorise. "nnan" and "ninf" are left out: a NaN must come through.
OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    "_nrt": False,  # no kernel makes an array, so nothing counts references. Their workspaces are arguments
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
}

# A kernel's annotations are its compiled signature. Inputs are read-only, so they may be memory-mapped. Any of these
# may be given a bfloat16 array: the kernel is then compiled once more, to widen what it reads and round what it writes.
Vector = Annotated[NDArray[np.float32], types.Array(types.float32, 1, "C", readonly=True)]
Matrix = Annotated[NDArray[np.float32], types.Array(types.float32, 2, "C", readonly=True)]
Strided = Annotated[NDArray[np.float32], types.Array(types.float32, 2, "A", readonly=True)]
Indices = Annotated[NDArray[np.int64], types.Array(types.int64, 1, "C", readonly=True)]
VectorOut = Annotated[NDArray[np.float32], types.Array(types.float32, 1, "C")]
MatrixOut = Annotated[NDArray[np.float32], types.Array(types.float32, 2, "C")]
StridedOut = Annotated[NDArray[np.float32], types.Array(types.float32, 2, "A")]
Heads = Annotated[NDArray[np.float32], types.Array(types.float32, 4, "A", readonly=True)]  # (batch, heads, time, size)
HeadsOut = Annotated[NDArray[np.float32], types.Array(types.float32, 4, "A")]
Workspace = Annotated[NDArray[np.float32], types.Array(types.float32, 3, "C")]  # a matrix for each task
_SCALARS = {int: types.int64, float: types.float32, bool: types.boolean}

C_CONTIGUOUS, WRITEABLE = 0x1, 0x400  # numpy's flags
_TASK = types.UniTuple(types.int64, 2)
_subroutines: dict[str, Callable[[], None]] = {}  # by name: what makes each one callable
_itemsize = operator.attrgetter("itemsize")

# A float literal is a double to numba, and would widen a whole loop. Kernels write `f32(0.5)`.
f32: Any = np.float32


def parameter_types(function: Callable[..., Any], skip: int = 0) -> list[Any]:
    annotations = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    return [_SCALARS.get(annotation) or get_args(annotation)[1] for annotation in annotations[skip:]]


def intrinsic(define: Callable[..., Any]) -> Any:
    """A function for kernels that is written in LLVM's terms. `define` gets the types, and gives (signature, emit)."""
    return numba.extending.intrinsic(prefer_literal=False)(define)


def literal_intrinsic(define: Callable[..., Any]) -> Any:
    """One that needs the value of a constant argument at compile time."""
    return numba.extending.intrinsic(prefer_literal=True)(define)


def helper(function: Function) -> Function:
    """Make `function` callable from kernels. It is compiled with them, for whichever types they pass."""
    return cast(Function, numba.njit(**OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A helper for inner loops, where a call would stop vectorisation."""
    return cast(Function, numba.njit(forceinline=True, **OPTIONS)(function))


def subroutine(function: Function) -> Function:
    """A large helper, compiled for its annotated types when a kernel first needs it. Kernels call it by name."""
    signature = types.none(*parameter_types(function))
    name = f"{function.__module__}.{function.__name__}"
    link = _subroutines[name] = functools.cache(lambda: binding.add_symbol(name, compiled_address(function, signature)))

    @intrinsic
    def call(_: Any, *arguments: Any) -> Any:
        link()

        def emit(context: Any, builder: Any, given: Any, values: Any) -> None:
            items = zip(cgutils.unpack_tuple(builder, values[0]), arguments, signature.args, strict=True)
            values = [context.cast(builder, *item) for item in items]
            kind = context.call_conv.get_function_type(types.none, signature.args)
            target = cgutils.get_or_insert_function(builder.module, kind, name)
            status, _ = context.call_conv.call_function(builder, target, types.none, signature.args, values)
            with cgutils.if_unlikely(builder, status.is_error):
                context.call_conv.return_status_propagate(builder, status)

        return types.none(types.StarArgTuple.from_types(arguments)), emit

    return cast(Function, call)


@inlined
def share(task: Task, total: int) -> tuple[int, int]:
    """The start and stop of this task's even share of `total` items."""
    index, count = task
    return total * index // count, total * (index + 1) // count


class parallel(Generic[Arguments]):
    """Makes a kernel of `body(task, ...)`. Calling it as `kernel(count, ...)` runs `count` tasks on the pool."""

    def __init__(self, body: Callable[Concatenate[Task, Arguments], None]) -> None:
        self.body, self.kinds = body, parameter_types(body, skip=1)
        self.is_array = [isinstance(kind, types.Array) for kind in self.kinds]
        self.is_number = [not is_array for is_array in self.is_array]
        numbers = "".join("f4x" if kind == types.float32 else "q" for kind in compress(self.kinds, self.is_number))
        self.layout = struct.Struct("4q" + numbers + "Q" * sum(self.is_array))
        self._variants: dict[tuple[int, ...], tuple[int, int]] = {}  # by the arrays' item sizes

    @functools.cached_property
    def addresses(self) -> tuple[int, int]:
        """Compiles it. A forward pass asks for those of its backward, while the definition can still take over."""
        return self._compile(self.kinds)

    def __call__(self, count: int, /, *arguments: Arguments.args, **_: Arguments.kwargs) -> None:
        arrays: list[Any] = list(compress(arguments, self.is_array))
        if (sizes := tuple(map(_itemsize, arrays))) not in self._variants:
            given = zip(self.kinds, arguments, strict=True)
            self._variants[sizes] = self._compile([_as_given(kind, value) for kind, value in given])
        entry, body = self._variants[sizes]
        threads.launch(self.layout, (entry, count, body, *compress(arguments, self.is_number)), arrays)

    def _compile(self, kinds: list[Any]) -> tuple[int, int]:
        body = compiled_address(self.body, types.none(_TASK, *kinds))
        return native.address_of(self._entry(kinds).source())[0], body

    def _entry(self, kinds: list[Any]) -> Assembly:
        """What the pool calls. It checks each array, takes it apart as numba does, and calls the body."""
        f = Assembly("entry", "ptr %words, i64 %task, i64 %tasks")
        numbers, arrays, arguments = itertools.count(1), itertools.count(1 + sum(self.is_number)), []
        for kind in kinds:
            if not isinstance(kind, types.Array):
                scalar = {types.float32: "float", types.boolean: "i8"}.get(kind, "i64")
                arguments.append(f.load(scalar, f.after("ptr %words", next(numbers), "i64")))
                continue
            array = f.load("ptr", f.after("ptr %words", next(arrays), "i64"))
            dtype = np.dtype("V2" if kind.dtype == bfloat16 else str(kind.dtype))
            description = f.after(f.field("ptr", array, "descr"), object.__basicsize__)
            flags = (kind.layout == "C") * C_CONTIGUOUS | kind.mutable * WRITEABLE
            for found, wanted in [
                (f.load("i8", f.after(description, 8)), ord(dtype.kind)),
                (f.load("i64", f.after(description, 24)), dtype.itemsize),
                (f.field("i32", array, "nd"), kind.ndim),
                (f.binary("and", f.field("i32", array, "flags"), flags), flags),
            ]:
                with f.when(f.binary("icmp ne", found, wanted)):
                    f.lines.append(f"ret i64 {threads.WRONG_ARRAY}")
            shape, strides = (
                [f.load("i64", f.after(f.field("ptr", array, name), axis, "i64")) for axis in range(kind.ndim)]
                for name in ("dimensions", "strides")
            )
            size = functools.reduce(functools.partial(f.binary, "mul"), shape)
            arguments += [
                "ptr null",
                "ptr null",
                size,
                f"i64 {dtype.itemsize}",
                f.field("ptr", array, "data"),
                *shape,
                *strides,
            ]
        unused, body = f.let("ptr", "alloca [2 x ptr]"), name_of(f.load("ptr", "ptr %words"))
        status = f.let("i32", f"call i32 {body}({unused}, {unused}, i64 %task, i64 %tasks, {', '.join(arguments)})")
        with f.when(f.binary("icmp sgt", status, 0)):  # it raised
            f.lines.append("ret i64 1")
        return f


def _as_given(kind: Any, value: Any) -> Any:
    is_narrow = isinstance(kind, types.Array) and kind.dtype == types.float32 and value.itemsize == 2
    return kind.copy(dtype=bfloat16) if is_narrow else kind


def compiled_address(function: Callable[..., Any], signature: Any) -> int:
    """Compile `function` now, or load its machine code from the cache."""
    own_file = Path(function.__code__.co_filename).read_bytes()
    key = cache.digest(
        _all_source(),
        own_file,
        function.__qualname__,
        str(signature),
        numba.__version__,
        native.TARGET,
    )
    if (stored := cache.read(key)) is None:
        _explain_the_pause()
        _say(f"  {Path(function.__code__.co_filename).stem}: {function.__name__.strip('_').replace('_', ' ')}")
        try:  # some of these names are private to numba, and may move
            with numba.core.compiler_lock.global_compiler_lock:
                (compiled,) = numba.njit(signature, **OPTIONS)(function).overloads.values()
                _, _, (code, _) = compiled.library.serialize_using_object_code()
                stored = compiled.fndesc.llvm_func_name.encode() + b"\0" + code
        except Exception as error:
            raise CompileError(f"the kernel {function.__name__} did not compile ({error})") from error
        cache.write(key, stored)
    name, code = stored.split(b"\0", 1)
    for link in [link for callee, link in _subroutines.items() if callee.encode() in code]:
        link()
    return native.load(code, name.decode())[0]


@functools.cache
def _all_source() -> str:
    """A kernel's machine code also depends on its helpers' files."""
    return cache.digest(*(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))))


@functools.cache
def _explain_the_pause() -> None:
    then = (
        "later runs reuse them" if cache.is_writable() else "set TINYGRAD_GPT_CACHE to a writable folder to keep them"
    )
    _say(f"Compiling CPU kernels ({then})...")


def _say(line: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # nobody may be reading any more
        print(line, file=sys.stderr)
