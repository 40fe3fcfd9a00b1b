"""Scaled rotary positions, which stretch the context of a model's first training."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt.nn.functional.positions import position_frequencies

KEYS = {  # of each rope_type
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def type_of(scaling: Any) -> str:
    """Which rope_type has these settings."""
    if isinstance(scaling, Mapping) and all(type(x) in (int, float) and 0 < x < math.inf for x in scaling.values()):
        for kind, keys in KEYS.items():
            if set(scaling) == set(keys) and scaling.get("low_freq_factor", 0) < scaling.get("high_freq_factor", 1):
                return kind
    raise ValueError(
        f"rope_scaling needs a factor above 0, or for rope_type 'llama3' such a number for each of "
        f"{', '.join(KEYS['llama3'])}, with the low factor below the high one; got {scaling!r}"
    )


def scaled_frequencies(head_size: int, base: float, scaling: Mapping[str, float]) -> NDArray[np.float64]:
    """Pairs become `factor` times slower. In Llama 3, those that turn often in the original context do not."""
    frequencies = np.array(position_frequencies(head_size, base))
    if type_of(scaling) == "linear":
        return np.asarray(frequencies / scaling["factor"])
    factor, few, many, context = (scaling[key] for key in KEYS["llama3"])
    turns = frequencies * context / (2 * math.pi)
    kept = np.clip((turns - few) / (many - few), 0, 1)  # 0 below `few` turns, 1 above `many`, and a ramp between
    return np.asarray(frequencies * (kept + (1 - kept) / factor))
