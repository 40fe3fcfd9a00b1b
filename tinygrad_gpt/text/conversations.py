"""Conversations as data: the forms in which records hold them, and which part of their text is to be learned."""

import copy
import itertools
import json
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from tinygrad_gpt.text.chat import END_OF_ANSWER, MESSAGE_END, ChatFormat, Message, unescaped
from tinygrad_gpt.text.fields import (
    LEARN_FLAGS,
    REASONING,
    Fields,
    by_plain_names,
    check_unused,
    checked_string,
    is_empty,
    is_learned,
)
from tinygrad_gpt.text.parsing import parsed
from tinygrad_gpt.text.terminal import visible
from tinygrad_gpt.text.tokenizer import Tokenizer, ending_with

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
}
# What a model with no template is given. START and END stand for the text of its own tokens.
PLAIN_TEMPLATE = (
    "START{% for message in messages %}{{ message['role'] | capitalize }}:\n{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}END{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
PLAIN_CHARACTERS = "System:User:Assistant:\n" + END_OF_ANSWER


@dataclass(frozen=True)
class Conversation:
    """A document of which only the assistant's turns are learned."""

    messages: list[Message]
    answers: list[int]  # the indices of the messages to learn
    where: str  # for errors

    def __iter__(self) -> Iterator[str]:
        """The text for a new tokenizer to learn from."""
        texts = (f"{message['role'].capitalize()}:\n{message['content']}\n" for message in self.messages)
        return (text.replace(END_OF_ANSWER, visible(END_OF_ANSWER)) for text in texts)

    def parts(self, chat: ChatFormat, special: bool = False) -> list[str]:
        """Its text under the template, as a prompt, an answer, a prompt and so on. An answer ends in the stop token."""
        if chat.stop_token is None:
            raise ValueError(
                "the model's chat template ends an answer with no token that could stop it; give it a template that "
                "writes eos_token there, or set the template to None for a plain one"
            )
        for name in (name for index in self.answers for name in REASONING if name in self.messages[index]):
            if not chat.writes_reasoning:
                raise ValueError(
                    f"the model's chat template does not write the field {name!r}; move it into the content, or name "
                    "it in ignore_fields"
                )
        marked = []
        for message in self.messages if special else chat.escaped(self.messages):
            words = message["content"].rstrip()  # the mark must not keep a template from trimming the content
            marked.append({**message, "content": words + MESSAGE_END + message["content"][len(words) :]})
        pieces = chat.render(marked).split(MESSAGE_END)  # each but the last ends with a message
        if len(pieces) != len(marked) + 1:
            raise ValueError("the model's chat template leaves out or repeats one of its messages")
        opening, closing = chat.around_answer
        if closing not in pieces[-1]:  # as in GLM-4, whose answers end with the token that opens the next question
            pieces[-1] = closing
        text, bounds = "".join(pieces), [0]
        ends = [0, *itertools.accumulate(map(len, pieces))]
        for index in self.answers:
            if opening in pieces[index]:
                start = ends[index] + pieces[index].index(opening) + len(opening)
            else:  # as in a greeting, or where the template cuts the reasoning out: what it kept of the content
                backwards = [pieces[index][::-1], marked[index]["content"].partition(MESSAGE_END)[0][::-1]]
                start = ends[index + 1] - len(os.path.commonprefix(backwards).rstrip())  # noqa: RUF071
            closed = pieces[index + 1].find(closing)
            bounds += [start, ends[index + 1] + (closed + len(closing) if closed >= 0 else 0)]
        if bounds != sorted(bounds) or not bounds[1]:
            raise ValueError("the model's chat template does not set the assistant's turns apart in it")
        return [text[start:stop] for start, stop in itertools.pairwise(bounds)]

    def is_whole_in(self, text: str) -> bool:
        """Whether the answers are in this text, spaces aside. Many templates leave out their reasoning."""
        said = (self.messages[index].get(key, "") for index in self.answers for key in (*REASONING, "content"))
        written = "".join(unescaped(text).split())
        return all("".join(each.split()) in written for each in said)


def with_template(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer itself if it has a chat template, or else a copy that has the plain one."""
    if tokenizer.chat_template:
        return tokenizer
    if tokenizer.eos_token_id is None:
        spelled = (token for token in range(tokenizer.vocab_size) if tokenizer.decode([token]) == END_OF_ANSWER)
        tokenizer = ending_with(tokenizer, next(spelled, None))
    if tokenizer.eos_token_id is None:
        raise ValueError(
            "this tokenizer has no token that could end an answer; train on conversations with the tokenizer byte or "
            "bpe, or from a model that has one of them"
        )
    start, end = tokenizer.decode(tokenizer.start_ids), tokenizer.decode([tokenizer.eos_token_id])
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = start + PLAIN_TEMPLATE.removeprefix("START").replace("END", end)
    return tokenizer


def read_conversation(fields: Fields, taken: list[str], where: str, ignored: Collection[str]) -> Conversation:
    """From a list of messages in the one field that is `taken`, or from Alpaca's instruction and output in the two.

    The fields that it uses are taken out of `fields`.
    """
    if unread := next((name for name in ("tools", "functions") if not is_empty(fields.get(name))), None):
        raise ValueError(f"{where}, has {unread!r}, and training on tool calls is not implemented; remove that record")
    messages = _as_list(fields.pop(taken[0]), taken[0], where) if len(taken) == 1 else _alpaca(fields, taken, where)
    turns = [_turn(message, where, ignored) for message in messages]
    if not is_empty(fields.get("system")) and not any(message["role"] == "system" for message, _ in turns):
        system = checked_string(fields.pop("system"), "system", where)
        turns.insert(0, _turn({"role": "system", "content": system}, where))
    answers = [index for index, (_, learned) in enumerate(turns) if learned]
    return Conversation([message for message, _ in turns], answers, where)


def _turn(message: object, where: str, ignored: Collection[str] = ()) -> tuple[Message, bool]:
    """A message, and whether to learn it. ShareGPT says "from" and "value" for "role" and "content"."""
    fields = by_plain_names(message, ignored) if isinstance(message, dict) else {}
    if fields.get("tool_calls") or fields.get("function_call"):
        raise ValueError(f"{where}, has a tool call, and training on those is not implemented; remove that record")
    keys = next((pair for pair in (("role", "content"), ("from", "value")) if fields.keys() >= {*pair}), None)
    if not keys:
        raise ValueError(
            f"{where}, has the message {json.dumps(message)[:60]}; each needs a 'role' and a 'content', or ShareGPT's "
            "'from' and 'value'"
        )
    name, content = map(fields.pop, keys)
    if (role := ROLES.get(str(name).strip().casefold())) is None:
        raise ValueError(f"{where}, has the role {name!r:.40}; use system, user or assistant")
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        for part in content:
            check_unused(by_plain_names(part, ["text", *ignored]), where, ("text", "input_text", "output_text"))
        content = "".join(checked_string(part["text"], "text", where) for part in content)
    turn = {"role": role, "content": checked_string(content, keys[1], where)}
    if role == "assistant" and (key := next((key for key in REASONING if fields.get(key)), None)):
        turn[key] = checked_string(fields.pop(key), key, where)
    flags = {key: fields[key] for key in LEARN_FLAGS if key in fields and key != "weight"}  # ShareGPT weighs all turns
    if (learned := is_learned(fields, where)) and role != "assistant":
        check_unused(flags, where)  # only answers can be learned
    check_unused(fields, where, turn.values())
    return turn, learned and role == "assistant" and bool(turn["content"].strip())


def _alpaca(fields: Fields, taken: list[str], where: str) -> list[Message]:
    texts = []
    for pair in _as_list(fields.pop("history", None) or [], "history", where):
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError(f"{where}, has {json.dumps(pair)[:40]} in its 'history'; give [question, answer] pairs")
        texts += [checked_string(text, "history", where) for text in pair]
    inputs = [key for key in ("input", "context") if not is_empty(fields.get(key))]
    *question, answer = (checked_string(fields.pop(key), key, where) for key in (taken[0], *inputs, taken[1]))
    texts += ["\n\n".join(text for text in question if text.strip()), answer]
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(("user", "assistant")), texts)]


def _as_list(value: Any, key: str, where: str) -> list[Any]:
    """A table's cell holds a list as JSON."""
    try:
        items = parsed(json.loads, value) if isinstance(value, str) else value
    except ValueError:
        items = None
    if not isinstance(items, list):
        raise ValueError(f"{where}, has {json.dumps(value)[:40]} as its {key!r}; it must be a list, in JSON")
    return items
