"""The arithmetic that a case needs, and the most that a device can do."""

import functools
import struct
import time

import numpy as np

from bench.harness.cases import FORMULAS, Case
from tinygrad_gpt.analysis.configs import anatomy_of, find_config
from tinygrad_gpt.analysis.speed import CARDS
from tinygrad_gpt.backend.gpu import gpu_name
from tinygrad_gpt.backend.host import thread_count
from tinygrad_gpt.kernels.cpu.products import dots
from tinygrad_gpt.kernels.cpu.runtime import native, threads
from tinygrad_gpt.kernels.cpu.runtime.assembly import Assembly

CHAINS, TURNS = 12, 1 << 22  # independent sums, enough to hide an instruction's latency; and additions to each


def flops_of(case: Case) -> float | None:
    """What a model must do, as `tinygrad-gpt analyze` counts it: masked attention scores are left out."""
    if (
        case.kind in ("chain", "gelu", "layer", "fine-tune")
        or case.model in ("custom", *FORMULAS)
        or not case.use_cache
    ):
        return None
    anatomy = anatomy_of(find_config(case.model))
    head, keys = 2 * anatomy.head.weights, (case.length + 1) / 2
    if case.kind == "prefill":
        return case.units * anatomy.flops(keys) + case.batch * head
    if case.kind == "decode":
        return case.units * (anatomy.flops(case.prompt + keys) + head)
    return 3 * case.units * (anatomy.flops(keys) + head)


@functools.cache
def peak_flops(device: str, precision: str = "float32") -> float | None:
    """For a GPU, NVIDIA's figure for dense bfloat16, if the card is known. For the CPU, it is measured."""
    if device == "cuda":
        name = gpu_name().lower().replace("h200", "h100")  # the same chip, with other memory
        if "h100" in name and ("pcie" in name or "nvl" in name):  # slower than the SXM card that is listed
            return None
        return next((peaks[2] * 1e12 for card, (_, peaks) in CARDS.items() if card in name), None)
    if precision == "int8":
        return _pace_of(*dots.available(dots.INT8_DOTS)[0], "i32", 4)
    plain = _pace_of(native.LANES, dots.FLOAT32, "float", 1)
    return (
        plain if precision != "bfloat16" else max(plain, _pace_of(*dots.available(dots.BFLOAT16_DOTS)[0], "float", 2))
    )


def _pace_of(lanes: int, dot: dots.Dot, total: str, per_word: int) -> float:
    """Of a loop of this one instruction, on registers alone, on all threads."""
    f = Assembly("entry", "ptr %words, i64 %task, i64 %tasks")
    memory = f.field("ptr", f.load("ptr", "ptr %words"), "data")
    sums = [f.load(f"<{lanes} x {total}>", f.after(memory, 64 * i)) for i in range(CHAINS)]
    factor = f.load(f"<{lanes} x i32>", memory)
    with f.each("i64 0", f"i64 {TURNS}", 1, sums):
        # A product of constants would be lifted out of the loop, where the step is several instructions.
        sums[:] = [dot.write(f, each, each if total == "i32" else factor, factor) for each in sums]
    for i, each in enumerate(sums):
        f.store(each, f.after(memory, 64 * i))
    words, seconds = (native.address_of(f.source())[0], thread_count()), []
    for _ in range(100):  # long enough for a new worker to get a core of its own
        start = time.perf_counter()
        threads.launch(struct.Struct("4q"), words, [np.zeros(16 * CHAINS, np.float32)])
        seconds.append(time.perf_counter() - start)
    return 2 * per_word * lanes * CHAINS * TURNS * thread_count() / min(seconds)
