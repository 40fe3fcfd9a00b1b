"""The CPU's kernels: `ops` are written by hand, on `products` and the `runtime`, and writer.py generates the rest."""

from tinygrad_gpt.kernels.loading import load


def bfloat16_is_faster() -> bool:
    """Does this CPU multiply bfloat16 faster than float32? Intel's instruction for it only keeps level."""
    native = load(f"{__name__}.runtime.native", "llvmlite")
    return bool(native and "+avx512bf16" in native.FEATURES.split(",") and native.CPU.startswith("znver"))
