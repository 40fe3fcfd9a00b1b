"""Upper bounds on speed. A pass can be no faster than its arithmetic, nor than reading what it needs from memory."""

import math
from dataclasses import dataclass

from tinygrad_gpt.analysis.anatomy import Anatomy
from tinygrad_gpt.models.config import unknown_name


@dataclass(frozen=True)
class Hardware:
    name: str
    flops: float  # a second, at the peak, in the dtype that is analysed
    bandwidth: float  # bytes a second
    memory: float | None = None  # bytes

    def __post_init__(self) -> None:
        if not (0 < self.flops < math.inf and 0 < self.bandwidth < math.inf):
            raise ValueError(f"the FLOP/s and the bandwidth must be above 0; got {self.flops} and {self.bandwidth}")


# NVIDIA's figures for the SXM cards with 80 GB: GB/s, and dense TFLOP/s by the bytes of a value (float32 as TF32).
CARDS = {"a100": (2039, {2: 312.0, 4: 156.0, 8: 19.5}), "h100": (3350, {2: 989.0, 4: 495.0, 8: 67.0})}


def find_hardware(name: str, value_bytes: int) -> Hardware:
    if name.lower() not in CARDS:
        raise unknown_name("hardware", name, CARDS)
    bandwidth, peaks = CARDS[name.lower()]
    return Hardware(name.upper(), peaks[value_bytes] * 1e12, bandwidth * 1e9, 80 * 2**30)


@dataclass(frozen=True)
class Bound:
    tokens_per_second: float  # over the whole batch
    limited_by: str  # "compute" or "memory"


@dataclass(frozen=True)
class Speed:
    hardware: Hardware
    prefill: Bound
    decode: Bound


def speed_on(hardware: Hardware, anatomy: Anatomy, value_bytes: int, batch_size: int, context: int) -> Speed:
    """Prefill reads prompts that fill the context. Decode adds the last token to each."""
    head_flops = 2 * anatomy.head.weights  # once a row: only a prompt's last token needs logits
    # Either pass reads each matrix once, and writes or reads the whole cache. An embedding is only looked up in.
    values = anatomy.block_weights + anatomy.head.weights + batch_size * anatomy.kv_values(context)
    moving = values * value_bytes / hardware.bandwidth

    def bound(tokens: int, flops: float) -> Bound:
        computing = batch_size * flops / hardware.flops
        return Bound(batch_size * tokens / max(computing, moving), "compute" if computing > moving else "memory")

    prefill = bound(context, context * anatomy.flops((context + 1) / 2) + head_flops)
    return Speed(hardware, prefill, decode=bound(1, anatomy.flops(context) + head_flops))
