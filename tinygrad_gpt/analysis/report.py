"""`analyze`: what a model would cost, from its shapes. No weight is allocated, so size does not matter."""

import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tinygrad_gpt.analysis.anatomy import optimizer_bytes
from tinygrad_gpt.analysis.configs import anatomy_of, find_blueprint
from tinygrad_gpt.analysis.remarks import remarks_on
from tinygrad_gpt.analysis.speed import CARDS, Hardware, Speed, find_hardware, speed_on
from tinygrad_gpt.generation.sampling import check_count
from tinygrad_gpt.models.config import unknown_name

VALUE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float64": 8}
TOKENS_PER_PARAMETER = 20  # the Chinchilla rule of thumb for the best loss at a fixed amount of compute
LARGEST_SIZE = 10**12


@dataclass(frozen=True)
class Analysis:
    """Print it for a table."""

    name: str
    family: str
    config: dict[str, Any]
    dtype: str
    batch_size: int
    context: int
    # Exact
    parameters: int
    components: dict[str, int]
    tying_saves: int  # parameters; 0 if the head is not tied
    kv_heads: int
    head_dim: int
    ff_dim: int
    score_scale: float
    kv_values_per_token: int
    kv_cache_bytes: int
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    # Estimates
    activation_bytes: int
    recomputed_activation_bytes: int
    forward_flops_per_token: int
    training_flops_per_token: int
    compute_optimal_tokens: int
    speeds: list[Speed]
    remarks: list[str]

    def __str__(self) -> str:
        from tinygrad_gpt.analysis.table import comparison  # that module imports this one

        return comparison([self])


def analyze(
    source: Any,
    *,
    dtype: str = "float32",
    batch_size: int = 1,
    context: int | None = None,
    hardware: Sequence[str | Hardware] | str | Hardware = tuple(CARDS),
    **overrides: Any,
) -> Analysis:
    """`source` is a preset's name, a config, a model, a config.json, a folder or a hub id, of any family.

    `context` is the model's whole context by default. Overrides change the config: `num_layers=24`.
    """
    if dtype not in VALUE_BYTES:
        raise unknown_name("dtype", dtype, VALUE_BYTES)
    blueprint, value_bytes = find_blueprint(source).replace(**overrides), VALUE_BYTES[dtype]
    config = blueprint.config
    fields = dataclasses.asdict(config)
    context = config.max_seq_len if context is None else context
    sizes = {name: size for name, size in fields.items() if type(size) is int and size > 0}
    for name, size in {**sizes, "batch_size": batch_size, "context": context}.items():
        check_count(name, size, 1, LARGEST_SIZE)
    if context > config.max_seq_len:
        raise ValueError(f"a context of {context} exceeds the model's {config.max_seq_len}; raise max_seq_len too")

    anatomy, tokens = anatomy_of(blueprint), batch_size * context
    family = blueprint.model_class.__name__.replace("GPT2", "GPT-2")
    given = [hardware] if isinstance(hardware, str | Hardware) else hardware
    machines = [find_hardware(one, value_bytes) if isinstance(one, str) else one for one in given]
    weight_bytes = anatomy.parameters * value_bytes
    kv_cache_bytes = batch_size * anatomy.kv_values(context) * value_bytes
    flops = round(anatomy.flops((context + 1) / 2)) + 2 * anatomy.head.weights  # on average, a token sees half
    return Analysis(
        name=os.fspath(source) if isinstance(source, str | os.PathLike) else family,
        family=family,
        config=fields,
        dtype=dtype,
        batch_size=batch_size,
        context=context,
        parameters=anatomy.parameters,
        components=anatomy.components,
        tying_saves=anatomy.head.weights if anatomy.tied else 0,
        kv_heads=anatomy.kv_heads,
        head_dim=anatomy.head_dim,
        ff_dim=anatomy.ff_size,
        score_scale=anatomy.head_dim**-0.5,
        kv_values_per_token=anatomy.kv_values(1),
        kv_cache_bytes=kv_cache_bytes,
        weight_bytes=weight_bytes,
        gradient_bytes=weight_bytes,
        optimizer_bytes=anatomy.parameters * optimizer_bytes(value_bytes),
        activation_bytes=tokens * anatomy.activations(recompute=False) * value_bytes,
        recomputed_activation_bytes=tokens * anatomy.activations(recompute=True) * value_bytes,
        forward_flops_per_token=flops,
        training_flops_per_token=3 * flops,  # backward takes two products for each one of forward
        compute_optimal_tokens=TOKENS_PER_PARAMETER * anatomy.parameters,
        speeds=[speed_on(machine, anatomy, value_bytes, batch_size, context) for machine in machines],
        remarks=[*remarks_on(anatomy), *_too_small(machines, weight_bytes + kv_cache_bytes)],
    )


def _too_small(machines: Sequence[Hardware], needed: int) -> Iterator[str]:
    for machine in machines:
        if machine.memory and needed > machine.memory:
            count = math.ceil(needed / machine.memory)
            yield f"The weights and the cache take at least {count:,} {machine.name} cards; speeds are for each."
