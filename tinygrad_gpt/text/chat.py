"""Chat templates: the Jinja text in which a model's folder says how a conversation is written out for it."""

import functools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NoReturn

from tinygrad_gpt.text.fields import REASONING
from tinygrad_gpt.text.model_settings import spelling
from tinygrad_gpt.text.terminal import visible

if TYPE_CHECKING:
    from tinygrad_gpt.text.tokenizer import Tokenizer

Message = Mapping[str, Any]  # {"role": "user", "content": "Hello"}
NO_TEMPLATE = (
    "this model has no chat template, so it can only continue a text; take an instruct model, or fine-tune this one "
    "on conversations, which gives it a template"
)
# Unicode keeps these characters for a program's own use, so they can mark places in a text.
ESCAPED, MESSAGE_END = re.compile("\ufdd0([0-9a-f]+)\ufdd1"), "\ufdd2"
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")  # around an answer; it writes nothing
END_OF_ANSWER = "\x04"  # ASCII's "end of transmission", for a tokenizer that has no end-of-text token
# Arguments of transformers' `apply_chat_template` that ask for something other than a text or its ids.
NOT_IMPLEMENTED = re.compile(
    "padding|truncation|max_length|tokenizer_kwargs|return_(tensors|dict|assistant_tokens_mask)"
)


class ChatFormat:
    """A tokenizer's template, with the special tokens that the template may write."""

    def __init__(self, tokenizer: "Tokenizer", template: str | None = None) -> None:
        if (template := template or tokenizer.chat_template) is None:
            raise ValueError(NO_TEMPLATE)
        self.tokenizer, self.template = tokenizer, _compiled(template)
        named = {key: spelling(token) for key, token in tokenizer.settings.items() if key.endswith("_token")}
        self.variables = {key: token for key, token in named.items() if isinstance(token, str)}
        if tokenizer.eos_token_id is not None:
            self.variables.setdefault("eos_token", tokenizer.decode([tokenizer.eos_token_id]))
        self.markers = _any_of(tokenizer.special_tokens)
        self._disguised = _any_of([*tokenizer.special_tokens, *self._end_of_text, "\ufdd0", MESSAGE_END])

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = False, **variables: Any) -> str:
        given = {
            "messages": [*map(_as_templates_expect, messages)],
            "add_generation_prompt": add_generation_prompt,
            **variables,
        }
        try:
            return str(self.template.render({"tools": None, "documents": None, **self.variables, **given}))
        except Exception as error:  # a template is a program, and may fail in any way
            raise ValueError(f"the model's chat template failed on this conversation: {error}") from None

    def continued(self, messages: Sequence[Message], **variables: Any) -> str:
        """The text up to the end of the last message's content. A space after it shows if the template trims."""
        if not isinstance(content := messages[-1].get("content"), str):
            raise ValueError("continue_final_message needs a last message whose content is a string")
        text = self.render([*messages[:-1], {**messages[-1], "content": f"{content}{MESSAGE_END} "}], **variables)
        before, found, after = text.rpartition(MESSAGE_END)
        if not found or content.strip() not in before:
            raise ValueError("the model's chat template does not write the last message whole, so it cannot go on")
        return before if after.startswith(" ") else before.rstrip()

    def escaped(self, value: Any) -> Any:
        """With each special token in its texts disguised, so that `encode` can tell it from the template's own."""
        if isinstance(value, Mapping):
            return {key: self.escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escaped(item) for item in value]
        if isinstance(value, str):
            return self._disguised.sub(lambda found: f"\ufdd0{found[0].encode().hex()}\ufdd1", value)
        return value

    def encode(self, text: str) -> list[int]:
        """The template's special tokens become their ids, and the escaped ones become plain text."""
        if not ESCAPED.search(text):
            return self.tokenizer.encode(text, special=True)
        if END_OF_ANSWER in self._end_of_text:  # it has no id but the one that ends an answer, so it is spelled out
            text = text.replace(self.escaped(END_OF_ANSWER), visible(END_OF_ANSWER))
        ids = []
        for index, piece in enumerate(self.markers.split(text)):  # text and markers in turn
            ids += self.tokenizer.encode(unescaped(piece), special=index % 2 == 1)
        return ids

    @functools.cached_property
    def around_answer(self) -> tuple[str, str]:
        """What the template writes between a question and its answer, and after the answer up to the stop token."""
        question, answer = ({"role": role, "content": MESSAGE_END} for role in ("user", "assistant"))
        asked, answered = self.render([question], True), self.render([question, answer])
        if asked.count(MESSAGE_END) != 1 or answered.count(MESSAGE_END) != 2:
            raise ValueError("the model's chat template does not write each message once; give it another template")
        _, before, after = answered.split(MESSAGE_END)
        stops = _any_of([*self.tokenizer.special_tokens, *self._end_of_text])
        if not (stop := stops.search(after)):  # then the token that opens the next question may be what ends it
            stop = stops.search(self.render([question, answer, question]).split(MESSAGE_END)[2])
        opening = os.path.commonprefix([asked.split(MESSAGE_END)[1], before])  # noqa: RUF071
        return opening, stop.string[: stop.end()] if stop else after

    @functools.cached_property
    def writes_reasoning(self) -> bool:
        answer = {"role": "assistant", "content": "b", "reasoning": MESSAGE_END}
        return MESSAGE_END in self.render([{"role": "user", "content": "a"}, answer])

    @functools.cached_property
    def stop_token(self) -> int | None:
        """The token with which the template ends an answer. A base model's config may not list it as an end."""
        closing = self.around_answer[1]
        if closing.endswith(self._end_of_text):
            return self.tokenizer.eos_token_id
        return next((token for text, token in self.tokenizer.special_tokens.items() if closing.endswith(text)), None)

    @property
    def _end_of_text(self) -> tuple[str, ...]:
        token = self.tokenizer.eos_token_id
        return () if token is None else (self.tokenizer.decode([token]),)


def unescaped(text: str) -> str:
    return ESCAPED.sub(lambda found: bytes.fromhex(found[1]).decode(), text)


def _as_templates_expect(message: Message) -> Message:
    """As transformers passes it on: with no field that is None, and with its reasoning under both usual names."""
    message = {key: value for key, value in message.items() if value is not None}
    reasoning = next((message[key] for key in REASONING if key in message), None)
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


def check_arguments(messages: Sequence[Message], variables: Mapping[str, Any]) -> None:
    if name := next((name for name, value in variables.items() if value and NOT_IMPLEMENTED.fullmatch(name)), None):
        raise ValueError(f"apply_chat_template gives one text or a list of its ids, and does not implement {name}")
    if not all(isinstance(tool, Mapping) for tool in variables.get("tools") or ()):
        raise ValueError("each of the tools must be a dict that holds its JSON schema")
    example = "[{'role': 'user', 'content': 'Hello'}]"
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"a conversation is a list of one or more messages, such as {example}; got {messages!r:.60}")
    for message in messages:
        if not isinstance(message, Mapping) or "role" not in message or not {"content", "tool_calls"} & set(message):
            raise ValueError(f"each message needs a role and a content, as in {example}; got {message!r:.60}")


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> Any:
    """A template comes with a download, so it runs in Jinja's sandbox. It gets the names that transformers gives it."""
    import jinja2.sandbox

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML
    sandbox.globals.update(raise_exception=refuse, strftime_now=lambda format: datetime.now().strftime(format))
    try:
        return sandbox.from_string(GENERATION_TAG.sub(r"\1with", source))
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise ValueError(f"the model's chat template is not valid Jinja ({error}); fetch or save it again") from None
