"""`tinygrad-gpt sample`"""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from tinygrad_gpt.cli import options

SEPARATOR = "---"
LONG_PREFILL = 2e10  # parameters times tokens: a third of a second on a CPU, and too long to repeat for a figure

# `chat` takes these too.
MaxNewTokens = Annotated[int, Option(metavar="N", help="The most tokens to add.")]
Temperature = Annotated[float | None, Option(metavar="X", help="Lower is safer; 0 takes the likeliest token.")]
TopK = Annotated[int | None, Option(metavar="N", help="Keep the N likeliest tokens.")]
TopP = Annotated[float | None, Option(metavar="X", help="Keep the likeliest that add up to X.")]
MinP = Annotated[float | None, Option(metavar="X", help="Keep those at least X times as likely as the top.")]
RepetitionPenalty = Annotated[float | None, Option(metavar="X", help="Above 1, seen tokens get less likely.")]
Stop = Annotated[list[str] | None, Option(metavar="TEXT", help="End before this text. May be repeated.")]
Seed = Annotated[int | None, Option(metavar="N", help="Makes the draws repeatable.")]
Slide = Annotated[
    int | None, Option(metavar="N", help="Tokens to drop when the context is full. [default: a quarter of it]")
]
NoCache = Annotated[bool, Option("--no-cache", help="Read the whole window again for each token.")]
LogProbs = Annotated[bool, Option("--log-probs", help="Also list each new token's log-probability.")]


def command(
    source: options.Model,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="The text to continue.")] = None,
    prompt_file: Annotated[str | None, Option(metavar="FILE", help="Read the prompt; - is standard input.")] = None,
    interactive: Annotated[bool, Option("--interactive", "-i", help="Continue each line that you type.")] = False,
    truncate: Annotated[bool, Option("--truncate", help="Drop the start of a prompt that does not fit.")] = False,
    max_new_tokens: MaxNewTokens = 200,
    num_samples: Annotated[
        int, Option(metavar="N", min=1, max=4096, help="Continuations, which share one prefill.")
    ] = 1,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: RepetitionPenalty = None,
    stop: Stop = None,
    seed: Seed = None,
    slide: Slide = None,
    no_cache: NoCache = False,
    log_probs: LogProbs = False,
    as_json: options.Json = False,
    quantize: options.Quantize = None,
    dtype: options.Dtype = None,
    tokenizer: options.ModelTokenizer = None,
    encoding: options.Encoding = None,
    special: options.Special = False,
    device: options.Device = "auto",
) -> None:
    """Continue a prompt. The text goes to stdout as it comes, and the speed to stderr."""
    from tinygrad_gpt.text.reading import read_text

    if (prompt is not None) + (prompt_file is not None) + interactive > 1:
        raise ValueError("--prompt, --prompt-file and --interactive each give the prompt; use one of them")
    text = read_text(prompt_file, encoding) if prompt_file else options.as_typed(prompt or "")
    rules = checked_rules(temperature, top_k, top_p, min_p, repetition_penalty)
    model = options.open_model(source, device, quantize or options.IF_EXACT, tokenizer, dtype)
    if prompt is None and prompt_file is None and not interactive and options.is_piped():
        print("Standard input is not read; to take the prompt from it, add --prompt-file -", file=sys.stderr)
    rules.update(seed=seed, slide=slide, use_cache=not no_cache, stop=[options.as_typed(text) for text in stop or ()])
    rules.update(details=log_probs or as_json, truncate=truncate)
    cold = True

    def answer(text: str) -> None:
        nonlocal cold
        ids = model.tokenizer.with_start(model.tokenizer.encode(text, special=special))
        decoded, times = _continue(model, text, ids, num_samples, max_new_tokens, rules, as_json)
        if len(times) > 1:
            _report_prefill(model, ids, times[1] - times[0], cold, rules)
            cold = False
        if len(times) > 2:
            _report("decode", decoded, times[-1] - times[1])

    if not interactive:
        return answer(text)
    for line in typed_lines("a prompt"):
        try:
            answer(line)
        except KeyboardInterrupt:  # it ends this answer only
            print()
        except ValueError as error:
            options.print_error(error)
    return None


def checked_rules(*values: float | None) -> dict[str, Any]:
    """Those that were given, in the order of `Sampler`'s. A bad value need not wait for the model to load."""
    from tinygrad_gpt.generation import Sampler
    from tinygrad_gpt.models.metadata import SAMPLING

    rules: dict[str, Any] = {name: value for name, value in zip(SAMPLING, values, strict=True) if value is not None}
    Sampler(**rules)
    return rules


def typed_lines(what: str) -> Iterator[str]:
    print(f"Type {what} and press Enter. Ctrl-C ends an answer, and Ctrl-D quits.", file=sys.stderr)
    on_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if on_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
    with contextlib.suppress(EOFError):
        while True:
            yield options.as_typed(input("> " if on_terminal else "").removesuffix("\r"))


def show(text: str) -> str:
    """A terminal is sent no control codes. A file or a pipe gets the text as it is."""
    from tinygrad_gpt.text.terminal import visible

    return visible(text) if sys.stdout is not None and sys.stdout.isatty() else text


def print_json(prompt: str, text: str, result: Any) -> None:
    details = {"new_ids": result.new_ids, "log_probs": result.log_probs, "stop_reason": result.stop_reason}
    print(json.dumps({"format": options.JSON_FORMAT, "prompt": prompt, "text": text, **details}))


def print_log_probs(result: Any, tokenizer: Any) -> None:
    for token, log_prob in zip(result.new_ids, result.log_probs, strict=False):
        print(f"{log_prob:9.4f}  {token:6}  {tokenizer.decode([token])!r}")


def _continue(
    model: Any, text: str, ids: list[int], samples: int, length: int, rules: dict[str, Any], as_json: bool
) -> tuple[int, list[float]]:
    """The first sample is shown as it comes, and the others once all have ended.

    Gives the number of tokens that followed the prefill's, and the times of the start and of each step's end.
    """
    from tinygrad_gpt.generation import request
    from tinygrad_gpt.text import TextStream

    results, steps = request.start(model, [ids] * samples, length, **model.sampling | rules)
    streams = [TextStream(model.tokenizer, ids, rules["stop"]) for _ in results]

    def spell(stream: TextStream, tokens: list[int]) -> str:
        return "".join(stream.push(token) for token in tokens if token not in model.eos_token_ids)

    shown = 0
    if not as_json:
        print(show(text), end="", flush=True)
    times = [time.perf_counter()]
    for _ in steps:
        times.append(time.perf_counter())
        if not as_json:
            print(show(spell(streams[0], results[0].new_ids[shown:])), end="", flush=True)
            shown = len(results[0].new_ids)
    for index, (result, stream) in enumerate(zip(results, streams, strict=True)):
        rest = spell(stream, result.new_ids[0 if index else shown :]) + stream.flush()
        if as_json:
            print_json(text, rest, result)
            continue
        print(show(f"{SEPARATOR}\n{text}{rest}" if index else rest))
        print_log_probs(result, model.tokenizer)
    sys.stdout.flush()
    return sum(len(result.new_ids) - 1 for result in results), times


def _report_prefill(model: Any, ids: list[int], seconds: float, cold: bool, rules: dict[str, Any]) -> None:
    """The first prefill also loads the kernels, so it is timed again now that the text is out."""
    count = max(1, min(len(ids), model.setting("max_seq_len") or len(ids)))
    if cold and count * model.num_parameters() < LONG_PREFILL:
        print(f"first token: {seconds:.2f} s, with loading the kernels", file=sys.stderr)
        start = time.perf_counter()
        model.generate(ids, 1, **rules)
        seconds, cold = time.perf_counter() - start, False
    _report("prefill", count, seconds, ", with loading the kernels" if cold else "")


def _report(name: str, count: int, seconds: float, remark: str = "") -> None:
    tokens = "1 token" if count == 1 else f"{count} tokens"
    print(f"{name}: {tokens} in {seconds:.2f} s, {count / seconds:,.1f} tokens/s{remark}", file=sys.stderr)
