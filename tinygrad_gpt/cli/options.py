"""Arguments that several commands share, and opening the model that they name."""

import contextlib
import os
import stat
import sys
from typing import Annotated, Any, Literal

from typer import Argument, Option

Model = Annotated[str, Argument(metavar="MODEL", help="A run folder, a model folder or a Hugging Face id.")]
Device = Annotated[Literal["auto", "cpu", "cuda"], Option(help="auto takes a GPU if there is one.")]
Quantize = Annotated[
    Literal["int8", "bfloat16"] | None, Option(help="Run on narrower weights. [default: bfloat16, if it loses nothing]")
]
Dtype = Annotated[
    Literal["float32", "bfloat16"] | None, Option(help="bfloat16 halves the weights' memory. [default: float32]")
]
Encoding = Annotated[str | None, Option(metavar="NAME", help="Of text that is not UTF-8, such as cp1252.")]
Field = Annotated[
    str | None,
    Option(metavar="NAME", help="The column or JSON field with the text; none reads files whole. [default: text]"),
]
IgnoreFields = Annotated[
    list[str] | None, Option("--ignore-field", metavar="NAME", help="A field of records to leave out. May be repeated.")
]
Special = Annotated[bool, Option("--special", help="Read <|endoftext|> and the like as tokens, not as plain text.")]
NewTokenizer = Annotated[
    str | None, Option(metavar="byte|char|bpe|MODEL", help="char and bpe are learned from the text.")
]
ModelTokenizer = Annotated[str | None, Option(metavar="byte|FILE|MODEL", help="For a model that has no tokenizer.")]
VocabSize = Annotated[int | None, Option(metavar="N", help="Of --tokenizer bpe. [default: 4096]")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
IF_EXACT = "bfloat16, if it loses nothing"
JSON_FORMAT = 1
TEXT_HELP = "Files or folders of text, CSV, JSON, gzip or tokens; - is standard input."
FLAGS = {"with truncate=True": "with --truncate", "in ignore_fields": "with --ignore-field"}  # for the library's names


def print_error(error: BaseException) -> None:
    from tinygrad_gpt.text.terminal import visible

    message = visible(str(error)) or type(error).__name__
    for argument, flag in FLAGS.items():
        message = message.replace(argument, flag)
    print(f"error: {message}", file=sys.stderr)


def open_model(
    source: str, device: str, quantize: str | None = None, tokenizer: str | None = None, dtype: str | None = None
) -> Any:
    """On its device, and with a tokenizer."""
    from tinygrad_gpt.backend import choose_device
    from tinygrad_gpt.models import load_model
    from tinygrad_gpt.models.quantized import is_exact_in_bfloat16

    device, passed_over = choose_device(device)
    model = load_model(source)
    if tokenizer:
        from tinygrad_gpt.text import load_tokenizer
        from tinygrad_gpt.training.recipe.building import check_vocabulary, tokenizer_for

        model.tokenizer = tokenizer_for(model, load_tokenizer(tokenizer))
        check_vocabulary(model, model.tokenizer, pretrained=False)
    if model.tokenizer is None:
        raise ValueError(f"{source} has no tokenizer.json; name its tokenizer with --tokenizer")
    if passed_over:
        print(f"Using the CPU: {passed_over}.", file=sys.stderr)
    model.to(device, dtype)
    if quantize == IF_EXACT:  # as it is for a model that was published in bfloat16
        quantize = "bfloat16" if device == "cpu" and not dtype and is_exact_in_bfloat16(model) else None
    return model.quantize(quantize) if quantize else model


def as_typed(argument: str) -> str:
    """Under a locale that is not UTF-8, Python hands on the bytes that it could not decode as surrogates."""
    try:
        argument.encode()
    except UnicodeEncodeError:
        try:
            return os.fsencode(argument).decode()
        except UnicodeError:
            raise ValueError(f"{argument!a} is not UTF-8; put it in a file, and give its --encoding") from None
    return argument


def is_piped() -> bool:
    """Is standard input a pipe or a file, and not a terminal or the null device?"""
    with contextlib.suppress(OSError):
        return sys.stdin is not None and not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)
    return not sys.stdin.isatty()
