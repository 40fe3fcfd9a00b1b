"""`tinygrad-gpt prepare`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tinygrad_gpt.cli import options


def command(
    text: Annotated[
        list[str],
        Argument(metavar="TEXT...", help="Files or folders of text, CSV, JSON or gzip; - is standard input."),
    ],
    out: Annotated[Path, Option(metavar="FOLDER", help="A new folder for the token files.")],
    tokenizer: options.NewTokenizer = "byte",
    vocab_size: options.VocabSize = None,
    encoding: options.Encoding = None,
    field: options.Field = None,
    ignore_fields: options.IgnoreFields = None,
    special: options.Special = False,
) -> None:
    """Tokenize a corpus of any size once, into files that `train` and `eval` map into memory."""
    from tinygrad_gpt.text.terminal import quoted
    from tinygrad_gpt.training import Recipe
    from tinygrad_gpt.training.console import Console
    from tinygrad_gpt.training.data import prepare_folder

    settings = {"text": text, "tokenizer": tokenizer, "vocab_size": vocab_size, "encoding": encoding, "field": field}
    recipe = Recipe().replace(
        {f"data.{key}": value for key, value in settings.items()}, special=special, ignore_fields=ignore_fields
    )
    corpus = prepare_folder(recipe.data, out.expanduser(), Console())
    print(f"Wrote {len(corpus.tokens):,} tokens. To train on them: tinygrad-gpt train {quoted(out)}")
