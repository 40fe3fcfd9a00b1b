"""`tinygrad-gpt train`"""

import contextlib
import sys
import threading
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from tinygrad_gpt.cli import options

PIPE_SECONDS = 2


def command(
    text: Annotated[list[str] | None, Argument(metavar="[TEXT]...", help=options.TEXT_HELP)] = None,
    preset: Annotated[str | None, Option(metavar="NAME", help="A new model: mini, small, ... [default: mini]")] = None,
    init: Annotated[str | None, Option(metavar="MODEL", help="Fine-tune this model.")] = None,
    lora: Annotated[int | None, Option(metavar="RANK", help="With --init: train only low-rank adapters.")] = None,
    recipe: Annotated[str | None, Option(metavar="NAME|FILE", help="The settings that flags override.")] = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="[default: runs/<date and time>]")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out.")] = False,
    minutes: Annotated[float | None, Option(metavar="N", help="Choose all other settings to suit this time.")] = None,
    epochs: Annotated[float | None, Option(metavar="N", help="How many times to read the text.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="The length of the run, in updates of the weights.")] = None,
    held_out: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="Score on this, and train on all of TEXT. [default: its last 10%]"),
    ] = None,
    stop_after: Annotated[int | None, Option(metavar="STEP", help="Save and exit here, to resume later.")] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Rows of text in one pass, over all ranks.")] = None,
    accumulate: Annotated[int | None, Option(metavar="N", help="Passes in one step.")] = None,
    context: Annotated[int | None, Option(metavar="N", help="Tokens in one row.")] = None,
    lr: Annotated[float | None, Option(metavar="X", help="The peak learning rate.")] = None,
    dropout: Annotated[float | None, Option(metavar="X", help="The share of activations to drop.")] = None,
    optimizer: Annotated[Literal["adamw", "muon"] | None, Option(help="Muon takes the hidden matrices.")] = None,
    schedule: Annotated[Literal["cosine", "linear", "constant"] | None, Option(help="After the warm-up.")] = None,
    recompute: Annotated[bool, Option("--recompute", help="Save memory by running each block twice.")] = False,
    tokenizer: options.NewTokenizer = None,
    vocab_size: options.VocabSize = None,
    encoding: options.Encoding = None,
    field: options.Field = None,
    ignore_fields: options.IgnoreFields = None,
    special: options.Special = False,
    save_every: Annotated[int | None, Option(metavar="N", help="Steps between checkpoints.")] = None,
    eval_every: Annotated[int | None, Option(metavar="N", help="Steps between held-out losses.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Of the weights, the batches and dropout.")] = None,
    device: Annotated[
        Literal["auto", "cpu", "cuda"] | None,
        Option(help="auto takes a GPU if there is one. [default: auto; with --resume, the run's]"),
    ] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any key of the recipe: model.num_layers=2.")
    ] = None,
) -> None:
    """Train or fine-tune a model. With no arguments: mini, on Python's help text, in about a minute."""
    from tinygrad_gpt.training import Recipe, train
    from tinygrad_gpt.training.recipe import parse_assignment
    from tinygrad_gpt.training.run_folder.resuming import stored_recipe

    tables: dict[str, dict[str, Any]] = {
        "model": {"preset": preset, "init": init, "lora": lora, "dropout": dropout},
        "data": {"tokenizer": tokenizer, "vocab_size": vocab_size, "encoding": encoding, "field": field},
        "optimizer": {"name": optimizer, "lr": lr},
        "schedule": {"kind": schedule},
        "train": {"steps": steps, "batch_size": batch_size, "accumulate": accumulate, "context": context},
    }
    tables["data"].update(special=special or None, held_out_text=held_out or None, ignore_fields=ignore_fields or None)
    tables["train"].update(seed=seed, save_every=save_every, eval_every=eval_every, recompute=recompute or None)
    changes = {f"{name}.{k}": v for name, table in tables.items() for k, v in table.items() if v is not None}
    changes.update(map(parse_assignment, assignments or ()))

    if recipe:
        base = Recipe.load(recipe)
    elif resume and out:
        base = stored_recipe(out.expanduser())
    elif minutes is not None:
        base = Recipe()
    else:  # the rate is left to suit whichever model the flags choose
        base = Recipe.load("gpt2-finetune" if "model.init" in changes else "gpt2-mini").replace({"optimizer.lr": None})
    if not resume or recipe:  # a flag that names the model replaces the recipe's choice of one
        for chosen, replaced in (("model.init", "preset"), ("model.preset", "init")):
            if chosen in changes and replaced in base.model:
                base.model = {key: value for key, value in base.model.items() if key == "dropout"}
    if not (text or resume or base.data.text or "data.text" in changes) and options.is_piped():
        _refuse_piped_text()
    length: dict[str, Any] = {"minutes": minutes, "epochs": epochs, "stop_after": stop_after}
    train(None, text or None, base.replace(changes), out=out, resume=resume, device=device, **length)


def _refuse_piped_text() -> None:
    """Other programs may leave standard input open and never write to it, so this cannot wait for its end."""
    first: list[bytes] = []

    def read() -> None:
        with contextlib.suppress(OSError):  # not the buffer, whose lock would keep Python from exiting
            first.append(getattr(sys.stdin.buffer, "raw", sys.stdin.buffer).read(1))

    (reader := threading.Thread(target=read, daemon=True)).start()
    reader.join(PIPE_SECONDS)
    if any(first):
        raise ValueError("standard input holds text; to train on it, give - as TEXT, or else add `< /dev/null`")
    if reader.is_alive():
        print("Standard input is not read; to train on it, give - as TEXT.", file=sys.stderr)
