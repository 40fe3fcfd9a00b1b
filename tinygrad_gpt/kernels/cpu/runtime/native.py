"""From LLVM's assembly language to the address of machine code for this CPU."""

import contextlib
import os
import threading

from llvmlite import binding

from tinygrad_gpt.kernels.cpu.runtime import cache
from tinygrad_gpt.kernels.loading import CompileError

binding.initialize_native_target()
binding.initialize_native_asmprinter()

# numba's two variables choose another CPU for all our kernels alike.
TRIPLE, CPU = binding.get_process_triple(), os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
FEATURES = ""
with contextlib.suppress(RuntimeError):  # LLVM cannot list them on every system
    FEATURES = "" if CPU == "generic" else binding.get_host_cpu_features().flatten()
if TRIPLE.startswith("arm64-apple") and "+dotprod" not in FEATURES:  # every such Mac has it, but LLVM may not say so
    FEATURES = ",".join(filter(None, [FEATURES, "+dotprod"]))
FEATURES = os.environ.get("NUMBA_CPU_FEATURES", FEATURES)
TARGET = TRIPLE, CPU, FEATURES, binding.llvm_version_info
LANES = 16 if "+avx512f" in FEATURES.split(",") else 8 if "+avx" in FEATURES.split(",") else 4  # floats in a register


def _machine() -> binding.TargetMachine:
    return binding.Target.from_triple(TRIPLE).create_target_machine(CPU, FEATURES, opt=2, jit=True)


_compiler, _lock = _machine(), threading.Lock()
_engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())


def address_of(source: str, *entries: str) -> list[int]:
    """Compile `source`, or load it from the cache. Gives the addresses of these functions, or else of `@entry`."""
    key, entries = cache.digest(source, TARGET), entries or ("entry",)
    with _lock:
        if (code := cache.read(key)) is None:
            for name in entries:  # all code shares one table of names
                source = source.replace(f"@{name}(", f"@{name}_{key}(")
            try:
                module = binding.parse_assembly(source)
                module.verify()
            except RuntimeError as error:
                raise CompileError(f"a CPU kernel did not compile ({error})") from None
            module.triple, module.data_layout = TRIPLE, str(_compiler.target_data)
            cache.write(key, code := _compiler.emit_object(module))
    return load(code, *(f"{name}_{key}" for name in entries))


def load(code: bytes, *names: str) -> list[int]:
    """The addresses of functions in an object file. They are good for as long as the process lives."""
    with _lock:
        if not _engine.get_function_address(names[0]):
            _engine.add_object_file(binding.ObjectFileRef.from_data(code))
            _engine.finalize_object()
        return [_engine.get_function_address(name) for name in names]


def _replace_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_lock)
