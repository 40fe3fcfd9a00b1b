"""`tinygrad-gpt eval`"""

import dataclasses
import json
import math
from typing import Annotated, Any, Literal

from typer import Argument, Option

from tinygrad_gpt.cli import options

LINES = {
    "accuracy": "accuracy       {accuracy:.2%}",
    "accuracy_norm": "accuracy_norm  {accuracy_norm:.2%}",
    "loss": "loss           {loss:.4f}",
    "perplexity": "perplexity     {perplexity:.2f}",
    "bits_per_byte": "bits per byte  {bits_per_byte:.4f}",
    "tokens": "tokens         {tokens:,} (window {window}, stride {stride})",
    "examples": "examples       {examples:,}",
}


def command(
    source: options.Model,
    text: Annotated[list[str], Argument(metavar="TEXT...", help=options.TEXT_HELP)],
    task: Annotated[
        Literal["lambada", "choices"] | None,
        Option(help="Score JSON Lines of questions: guess the last word of `text`, or pick among `choices`."),
    ] = None,
    window: Annotated[
        int | None,
        Option(
            "--window",
            "--context",
            metavar="N",
            help="Tokens a row. [default: the model's context; for text, up to 2048]",
        ),
    ] = None,
    stride: Annotated[
        int | None, Option(metavar="N", help="Tokens between windows; less gives more context. [default: the window]")
    ] = None,
    as_json: options.Json = False,
    quantize: options.Quantize = None,
    dtype: options.Dtype = None,
    tokenizer: options.ModelTokenizer = None,
    encoding: options.Encoding = None,
    field: options.Field = None,
    ignore_fields: options.IgnoreFields = None,
    special: options.Special = False,
    device: options.Device = "auto",
) -> None:
    """Measure loss, perplexity and bits per byte on a text, or accuracy on a task."""
    from tinygrad_gpt.training import evaluate
    from tinygrad_gpt.training.tasks import evaluate_task

    if task and (stride is not None or (field and task == "choices")):
        raise ValueError(f"{'--field' if stride is None else '--stride'} does not apply to --task {task}; leave it out")
    model = options.open_model(source, device, quantize or options.IF_EXACT, tokenizer, dtype)
    how: dict[str, Any] = {"window": window, "encoding": encoding, "field": field or "text", "special": special}
    how.update(ignore_fields=ignore_fields or (), quiet=False)
    result = evaluate_task(model, text, task, **how) if task else evaluate(model, text, stride=stride, **how)
    figures = {name: value for name, value in dataclasses.asdict(result).items() if value is not None}
    if as_json:
        figures |= {name: None for name, x in figures.items() if isinstance(x, float) and not math.isfinite(x)}
        print(json.dumps({"format": options.JSON_FORMAT, **figures}))
    else:
        print("\n".join(line.format(**figures) for name, line in LINES.items() if name in figures))
