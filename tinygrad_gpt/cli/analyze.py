"""`tinygrad-gpt analyze`"""

import dataclasses
import json
from typing import Annotated, Any, Literal

from typer import Argument, Option

from tinygrad_gpt.cli import options

Size = Annotated[int | None, Option(metavar="N", help="Replaces this field of the config.")]


def command(
    sources: Annotated[
        list[str], Argument(metavar="MODEL|PRESET|config.json...", help="Of any family. Several are compared.")
    ],
    num_layers: Size = None,
    num_heads: Size = None,
    num_kv_heads: Size = None,
    embed_dim: Size = None,
    ff_dim: Size = None,
    vocab_size: Size = None,
    max_seq_len: Size = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="FIELD=VALUE", help="Replaces any field. May be repeated.")
    ] = None,
    dtype: Annotated[Literal["float32", "bfloat16", "float16", "float64"], Option(help="Of all values.")] = "float32",
    batch_size: Annotated[int, Option(metavar="N", help="Sequences at a time.")] = 1,
    context: Annotated[int | None, Option(metavar="N", help="Tokens a sequence. [default: the model's]")] = None,
    hardware: Annotated[
        list[str] | None, Option(metavar="a100|h100", help="The card to bound the speed on. [default: both]")
    ] = None,
    tflops: Annotated[float | None, Option(metavar="X", help="The peak TFLOP/s of your own hardware.")] = None,
    bandwidth: Annotated[float | None, Option(metavar="X", help="The GB/s of your own hardware's memory.")] = None,
    as_json: options.Json = False,
) -> None:
    """Count parameters, and estimate memory, FLOPs and speed. No weights are loaded."""
    from tinygrad_gpt.analysis import Hardware, analyze
    from tinygrad_gpt.analysis.configs import find_blueprint
    from tinygrad_gpt.analysis.speed import CARDS
    from tinygrad_gpt.analysis.table import comparison
    from tinygrad_gpt.training.recipe import parse_assignment

    machines: list[str | Hardware] = list(hardware or ())
    if tflops is not None and bandwidth is not None:
        machines.append(Hardware("your hardware", tflops * 1e12, bandwidth * 1e9))
    elif tflops is not None or bandwidth is not None:
        raise ValueError("your own hardware needs both --tflops and --bandwidth")

    sizes = {"num_layers": num_layers, "num_heads": num_heads, "num_kv_heads": num_kv_heads, "embed_dim": embed_dim}
    sizes |= {"ff_dim": ff_dim, "vocab_size": vocab_size, "max_seq_len": max_seq_len}
    overrides: dict[str, Any] = {name: size for name, size in sizes.items() if size is not None}
    overrides |= {key.removeprefix("model."): value for key, value in map(parse_assignment, assignments or ())}

    analyses = []
    for source in sources:
        config = find_blueprint(source).replace(**overrides)
        analysis = analyze(config, dtype=dtype, batch_size=batch_size, context=context, hardware=machines or [*CARDS])
        analyses.append(dataclasses.replace(analysis, name=source))
    objects = [{"format": options.JSON_FORMAT, **dataclasses.asdict(analysis)} for analysis in analyses]
    print(json.dumps(objects if len(objects) > 1 else objects[0], indent=2) if as_json else comparison(analyses))
