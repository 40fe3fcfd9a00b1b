"""Scoring a model on questions, by the protocol of lm-evaluation-harness. docs/generation.md describes it."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinygrad_gpt.models.config import setting, unknown_name
from tinygrad_gpt.text import Tokenizer
from tinygrad_gpt.text.decoding import read_blocks
from tinygrad_gpt.text.fields import DEFAULT_FIELD, by_plain_names, check_unused, checked_string, fields_to_take
from tinygrad_gpt.text.listing import Report, text_files
from tinygrad_gpt.text.records import json_records
from tinygrad_gpt.text.sources import Source, as_sources
from tinygrad_gpt.training.console import Console
from tinygrad_gpt.training.evaluation import checked_tokenizer, checked_window, perplexity_of
from tinygrad_gpt.training.likelihood import Request, log_likelihoods

TASKS = ("lambada", "choices")


@dataclass(frozen=True)
class TaskScore:
    task: str
    examples: int
    cut: int  # the examples that lost the start of their context, to fit the window
    accuracy: float  # from 0 to 1
    perplexity: float | None = None  # lambada: of the last word
    accuracy_norm: float | None = None  # choices: with each log-likelihood divided by the choice's characters


class Question(NamedTuple):
    context: str
    choices: list[str]  # each is scored after the context and one space
    gold: int  # the index of the right one
    where: str


def evaluate_task(
    model: Any,
    source: Source | Sequence[Source],
    task: str,
    *,
    tokenizer: Tokenizer | None = None,
    window: int | None = None,
    encoding: str | None = None,
    field: str = DEFAULT_FIELD,
    special: bool = False,
    ignore_fields: Sequence[str] = (),
    quiet: bool = True,
) -> TaskScore:
    """From JSON Lines: a `text` whose last word is to be guessed, or a `query` with its `choices` and `gold`."""
    if task not in TASKS:
        raise unknown_name("task", task, TASKS)
    tokenizer, console = checked_tokenizer(model, tokenizer), Console(quiet)
    window = checked_window(model, setting(model, "max_seq_len") if window is None else window)
    records = _records(as_sources(source), encoding, console)
    questions = [_last_word(*each, field) if task == "lambada" else _choices(*each, ignore_fields) for each in records]
    if not questions:
        raise ValueError("there are no records to score; give a file of JSON Lines that has some")
    requests = [_requests(question, tokenizer, window, special) for question in questions]
    cut = sum(any(len(request.ids) > window + 1 for request in some) for some in requests)
    if cut:
        console.note(f"{cut:,} of {len(questions):,} examples lose the start of their context, to fit {window} tokens.")
    fitted = [request._replace(ids=request.ids[-window - 1 :]) for some in requests for request in some]
    with console.bar("Evaluating", sum(request.scored for request in fitted)) as advance:
        scores, greedy = log_likelihoods(model, fitted, advance)
    if np.isnan(scores).any():
        raise FloatingPointError("the model's logits hold NaN, so it has no score; take an earlier checkpoint")
    if task == "lambada":
        return TaskScore(task, len(questions), cut, float(greedy.mean()), perplexity_of(-float(scores.mean())))
    by_question = np.split(scores, np.cumsum([len(question.choices) for question in questions])[:-1])

    def accuracy(divisor: Callable[[str], int]) -> float:
        pairs = zip(questions, by_question, strict=True)
        return math.fsum(np.argmax(own / [*map(divisor, q.choices)]) == q.gold for q, own in pairs) / len(questions)

    return TaskScore(task, len(questions), cut, accuracy(lambda _: 1), accuracy_norm=accuracy(len))


def _requests(question: Question, tokenizer: Tokenizer, window: int, special: bool) -> list[Request]:
    """Each text is encoded whole, and scored from the first token in which any of them is unlike the context alone."""
    try:  # spaces at the end of the context belong to the next token
        texts = [question.context.rstrip(), *(f"{question.context} {choice}" for choice in question.choices)]
        context, *wholes = (tokenizer.with_start(tokenizer.encode(text, special=special)) for text in texts)
        shared = len(os.path.commonprefix([context, *wholes]))  # noqa: RUF071 (these are no paths)
        start = [] if shared else tokenizer.encode("\n") if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        for choice, ids in zip(question.choices, wholes, strict=True):
            if not 0 < (scored := len(ids) - shared) <= window:
                raise ValueError(f"{choice[:40]!r} has {scored:,} tokens, and it must have from 1 to {window:,}")
    except ValueError as error:
        raise ValueError(f"{question.where}: {error}") from None
    return [Request(start + ids, len(ids) - shared) for ids in wholes]


def _records(sources: list[str], encoding: str | None, console: Console) -> Iterator[tuple[dict[str, Any], str]]:
    with text_files(sources, report := Report()) as files:
        for file in files:
            for line, record in json_records(file.name, read_blocks(file.path, file.name, encoding)):
                yield record, f"{file.name}, line {line}"
    for note in report.lines():
        console.note(note)


def _field(record: dict[str, Any], name: str, where: str) -> Any:
    try:
        (key,) = fields_to_take(record, name)
    except ValueError:
        raise ValueError(
            f"{where}, needs one field {name!r}, and has {[key[:40] for key in record][:50]}. The task lambada reads "
            "'text', and choices reads 'query', 'choices' and 'gold'"
        ) from None
    return record[key]


def _last_word(record: dict[str, Any], where: str, field: str) -> Question:
    context, _, word = checked_string(_field(record, field, where), field, where).rstrip().rpartition(" ")
    if not context.strip():  # or a text with no-break spaces would be scored as one long word
        raise ValueError(f"{where}, has no last word after a plain space in its {field!r}; repair or remove it")
    return Question(context, [word], 0, where)


def _choices(record: dict[str, Any], where: str, ignored: Sequence[str]) -> Question:
    query, choices, gold = (_field(record, name, where) for name in ("query", "choices", "gold"))
    check_unused(by_plain_names(record, ["query", "choices", "gold", *as_sources(ignored)]), where)
    if not isinstance(choices, list) or not choices or "" in choices:
        raise ValueError(f"{where}, has {json.dumps(choices)[:40]} as its 'choices'; give a list of texts, none empty")
    choices = [checked_string(choice, "choices", where) for choice in choices]
    if isinstance(gold, str):  # the choice itself, or its index in quotes
        meant = {index for index, choice in enumerate(choices) if gold.strip() in (choice.strip(), str(index))}
    else:
        meant = {index for index in range(len(choices)) if index == gold and not isinstance(gold, bool)}
    if len({choices[index] for index in meant}) != 1:
        raise ValueError(
            f"{where}, has {json.dumps(gold)[:40]} as its 'gold'; give the index of the right choice, as a number "
            f"from 0 to {len(choices) - 1}"
        )
    return Question(checked_string(query, "query", where), choices, min(meant), where)
