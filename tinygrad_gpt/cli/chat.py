"""`tinygrad-gpt chat`"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from tinygrad_gpt.cli import options, sample


def command(
    source: options.Model,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message. [default: the template's]")] = None,
    max_new_tokens: sample.MaxNewTokens = 512,
    temperature: sample.Temperature = None,
    top_k: sample.TopK = None,
    top_p: sample.TopP = None,
    min_p: sample.MinP = None,
    repetition_penalty: sample.RepetitionPenalty = None,
    stop: sample.Stop = None,
    seed: sample.Seed = None,
    slide: sample.Slide = None,
    no_cache: sample.NoCache = False,
    log_probs: sample.LogProbs = False,
    as_json: options.Json = False,
    quantize: options.Quantize = None,
    dtype: options.Dtype = None,
    tokenizer: options.ModelTokenizer = None,
    encoding: options.Encoding = None,
    special: options.Special = False,
    device: options.Device = "auto",
) -> None:
    """Talk to a model through its chat template. Each line of standard input is a turn."""
    from tinygrad_gpt.generation import Chat

    rules = sample.checked_rules(temperature, top_k, top_p, min_p, repetition_penalty)
    model = options.open_model(source, device, quantize or options.IF_EXACT, tokenizer, dtype)
    chat = Chat(model, system and options.as_typed(system), special=special)
    rules.update(slide=slide, use_cache=not no_cache, stop=[options.as_typed(text) for text in stop or ()])
    rules.update(details=log_probs or as_json, max_new_tokens=max_new_tokens)

    for turn, line in enumerate(filter(str.strip, _lines(encoding))):
        try:
            _answer(chat, line, {**rules, "seed": None if seed is None else seed + turn}, as_json)
        except (KeyboardInterrupt, ValueError) as error:
            if not sys.stdin.isatty():  # a script's later turns count on this one
                raise
            print(f"error: {error}" if isinstance(error, ValueError) else "", file=sys.stderr)


def _lines(encoding: str | None) -> Iterator[str]:
    from tinygrad_gpt.text.decoding import STANDARD_INPUT, lines, read_blocks
    from tinygrad_gpt.text.reading import MAX_SMALL_FILE

    if sys.stdin is not None and sys.stdin.isatty():
        return sample.typed_lines("a message")
    piped = lines(read_blocks(STANDARD_INPUT, "standard input", encoding), "standard input", MAX_SMALL_FILE)
    return (line.removeprefix("\ufeff").removesuffix("\n") for line in piped)


def _answer(chat: Any, line: str, rules: dict[str, Any], as_json: bool) -> None:
    dropped_before = chat.dropped
    if as_json:
        sample.print_json(line, chat.reply(line, **rules), chat.last)
    else:
        with contextlib.closing(chat.stream(line, **rules)) as pieces:
            for piece in pieces:
                print(sample.show(piece), end="", flush=True)
        print()
        sample.print_log_probs(chat.last, chat.tokenizer)
    sys.stdout.flush()
    if chat.dropped > dropped_before:
        print(f"The context is full. Oldest turns that the model no longer sees: {chat.dropped}.", file=sys.stderr)
    if chat.last.stop_reason == "length":
        print(f"The answer was cut at {rules['max_new_tokens']} tokens; raise --max-new-tokens.", file=sys.stderr)
