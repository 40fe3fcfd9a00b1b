"""The fields of a record: each is used, or is plain metadata, or is named in an error."""

import contextlib
import json
import re
from collections.abc import Collection, Container, Iterable
from typing import Any

DEFAULT_FIELD = "text"
PAIR = ("prompt", "completion")
CONVERSATION = "conversation"  # as a field, it asks for a conversation in any of its forms
MESSAGE_LISTS = (("messages",), ("conversations",), (CONVERSATION,))
CONVERSATION_FORMS = (*MESSAGE_LISTS, ("instruction", "output"), ("instruction", "response"))  # the last two: Alpaca
REASONING = ("reasoning_content", "thinking", "reasoning")
LEARN_FLAGS = ("train", "training", "trainable", "learn", "loss_mask", "weight")  # false or 0: do not learn this
METADATA = re.compile(
    r"(.*[_ .-])?(id|uid|uuid|idx|index|hash|source|url|date|time|timestamp|language|lang|category|topic|name)"
    r"|licen[cs]e|domain|subject|tags|dataset|subset|split|author|model|version|meta|metadata|(crea|upda)ted.*"
    r"|(unnamed: \d+)?"  # as pandas writes its index
)
Fields = dict[str, Any]


def fields_to_take(names: Iterable[str], field: str) -> list[str]:
    """`field` as `names` spells it. The default gives way to a prompt and a completion, or to a conversation."""
    names = list(names)
    others = {DEFAULT_FIELD: (PAIR, *CONVERSATION_FORMS), CONVERSATION: CONVERSATION_FORMS}.get(field, ())
    for wanted in ([field], *others):
        found = [[name for name in names if name == one] or _in_any_case(names, one) for one in wanted]
        if all(found):
            if twice := next((spellings for spellings in found if len(spellings) > 1), None):
                raise ValueError(f"has {' and '.join(map(repr, twice))}; rename those that do not hold the text")
            return [spellings[0] for spellings in found]
    return []


def has_field(names: Iterable[str], field: str) -> bool:
    with contextlib.suppress(ValueError):  # it has it twice
        return bool(fields_to_take(names, field))
    return True


def checked_string(text: Any, key: str, where: str) -> str:
    if not isinstance(text, str):
        raise ValueError(f"{where}, has {json.dumps(text)[:40]} as its {key!r}; it must be a string")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{where}, has half a character, {text[error.start]!a}, in its {key!r}; remove it") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _in_any_case(names: list[str], wanted: str) -> list[str]:
    return [name for name in names if name.strip().casefold() == wanted.strip().casefold()]


def by_plain_names(record: Fields, ignored: Collection[str]) -> Fields:
    """In lower case, and without the fields that the user asked to ignore."""
    unwanted = {name.strip().casefold() for name in ignored}
    return {key: value for name, value in record.items() if (key := name.strip().casefold()) not in unwanted}


def is_empty(value: object) -> bool:
    return value in (None, "", [], {}, "[]")


def is_learned(fields: Fields, where: str) -> bool:
    """By the flags among the fields, which are taken out. A table holds them as text."""
    flags = {name: value for name in LEARN_FLAGS if not is_empty(value := fields.pop(name, None))}
    spelled = {name: str(value).strip().casefold().removesuffix(".0") for name, value in flags.items()}
    for name in (name for name in flags if spelled[name] not in ("true", "false", "1", "0")):
        raise ValueError(
            f"{where}, has the {name} {flags[name]!r:.40}; use 1 or true to learn it, or 0 or false not to"
        )
    return not {"false", "0"} & set(spelled.values())


def check_unused(fields: Fields, where: str, used_texts: Container[str] = ()) -> None:
    """Each of the fields that are left must be empty, or metadata, or a copy of a text that was used."""
    for name, value in fields.items():
        if not (is_empty(value) or METADATA.fullmatch(name) or (isinstance(value, str) and value in used_texts)):
            raise ValueError(
                f"{where}, has {json.dumps(value)[:40]} as its {name[:40]!r}, and that field would not be used; move "
                "it into the text, remove the record, or name the field in ignore_fields"
            )
