"""Tokenizers: text to ids and back. All of them are saved as a `tokenizer.json`."""

import copy
import functools
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt.text.chat import ChatFormat, Message, check_arguments
from tinygrad_gpt.text.model_settings import end_tokens, spelling, tokenizer_settings
from tinygrad_gpt.text.parsing import read_optional, write_object
from tinygrad_gpt.text.sources import GENERATION, TOKENIZER_FILES, Source, model_folder
from tinygrad_gpt.text.writing import check_no_strays, check_ours, replacing

Ids = NDArray[np.integer[Any]]
LEARNED = ("char", "bpe")  # from the text that they will encode
KINDS = ("byte", *LEARNED)
SIGN = '"added_tokens"'  # which any tokenizer.json has near its start
END_OF_TEXT_NAMES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


class Tokenizer:
    """Any tokenizer that the `tokenizers` library can describe."""

    settings: Mapping[str, Any] = {}  # of its tokenizer_config.json, such as the chat template; they are saved again

    def __init__(self, description: str) -> None:
        self.description = description  # the text of tokenizer.json
        self.vocab_size: int = self._plain.built.get_vocab_size()
        known = (self._plain.built.token_to_id(name) for name in END_OF_TEXT_NAMES)
        self.eos_token_id: int | None = next((token for token in known if token is not None), None)

    @functools.cached_property
    def _parts(self) -> dict[str, Any]:
        """The description without the vocabulary, which is nearly all of its size."""
        return {name: part for name, part in json.loads(self.description).items() if name != "model"}

    @functools.cached_property
    def start_ids(self) -> list[int]:
        """What its model expects before a text, such as Llama's <s>. Most expect nothing."""
        return _start_ids(self._parts.get("post_processor"))

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        """The markers that only `special=True` reads as tokens, each with its id."""
        return {token["content"]: token["id"] for token in self._parts.get("added_tokens", []) if token["special"]}

    @property
    def chat_template(self) -> str | None:
        """The Jinja text that `apply_chat_template` runs. Assign one to change it."""
        template = self._chat_templates.get("default")
        return template if template and isinstance(template, str) else None

    @chat_template.setter
    def chat_template(self, template: str | None) -> None:
        self.settings = {**self.settings, "chat_template": template}

    @property
    def _chat_templates(self) -> dict[str, Any]:
        """A model may have several, by name."""
        stored = self.settings.get("chat_template")
        if isinstance(stored, list):
            return {each.get("name"): each.get("template") for each in stored}
        return stored if isinstance(stored, dict) else {"default": stored}

    @functools.cached_property
    def _plain(self) -> "_Engine":
        return _Engine(self.description, special=False)

    @functools.cached_property
    def _special(self) -> "_Engine":
        return _Engine(self.description, special=True)

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """With `special`, a marker such as "<|endoftext|>" becomes its own token. Without, it is plain text."""
        _check_text(text)
        return (self._special if special else self._plain).encode(text)

    def apply_chat_template(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = False,
        *,
        tokenize: bool = True,
        special: bool = False,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        **variables: Any,
    ) -> Any:
        """The ids of a conversation, such as [{"role": "user", "content": "Hello"}], as the model expects it.

        add_generation_prompt: end with the words that open the assistant's turn
        tokenize: False gives the text
        special: read a marker such as "<|im_end|>" inside a message as its token, which lets a message forge a turn
        continue_final_message: end within the last message, so that the model goes on with it
        chat_template: the name or the text of another template
        variables: for the template, such as `tools`, or Qwen3's `enable_thinking=False`
        """
        check_arguments(messages, variables)
        if (add_generation_prompt, continue_final_message) not in ((False, False), (True, False), (False, True)):
            raise ValueError("add_generation_prompt and continue_final_message are True or False, and not both True")
        templates = self._chat_templates
        usual = templates.get("tool_use") if variables.get("tools") is not None else None
        chat = ChatFormat(self, templates.get(chat_template, chat_template) if chat_template else usual)
        if tokenize and not special:
            messages = chat.escaped(messages)
            variables |= {name: chat.escaped(x) for name, x in variables.items() if not name.endswith("_token")}
        if continue_final_message:
            text = chat.continued(messages, **variables)
        else:
            text = chat.render(messages, add_generation_prompt, **variables)
        return chat.encode(text) if tokenize else text

    def with_start(self, ids: Iterable[int]) -> list[int]:
        """The ids of a text after the `start_ids`, which are not doubled if the text spelled them out."""
        ids = list(ids)
        return ids if ids[: len(self.start_ids)] == self.start_ids else self.start_ids + ids

    def encode_batch(self, texts: Sequence[str], *, special: bool = False) -> list[Ids]:
        """An array of ids for each text, using all cores."""
        return (self._special if special else self._plain).encode_batch(texts)

    def decode(self, ids: Iterable[int]) -> str:
        """Bytes that form no character become U+FFFD."""
        return str(self._plain.built.decode(self._checked(ids), skip_special_tokens=False))

    def vocabulary(self) -> dict[str, int]:
        """Each token's id, by its spelling in tokenizer.json."""
        return dict(self._plain.built.get_vocab())

    def _checked(self, ids: Iterable[int]) -> list[int]:
        tokens = [int(token) for token in ids]
        for token in tokens:
            if not 0 <= token < self.vocab_size:
                raise ValueError(f"token id {token} is out of range: this tokenizer has ids 0 to {self.vocab_size - 1}")
        return tokens

    def save(self, folder: Source) -> None:
        """Files of a tokenizer that it replaces are deleted, since they would outrank its own."""
        check_ours(path := Path(folder).expanduser() / "tokenizer.json", SIGN)
        check_no_strays(path.parent, () if path.exists() else TOKENIZER_FILES)
        with replacing(path.parent, TOKENIZER_FILES) as aside:
            (aside / path.name).write_text(self.description, encoding="utf-8")
            if self.settings:
                write_object(aside / "tokenizer_config.json", self.settings)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(vocab_size={self.vocab_size})"


class _Engine:
    """Hides how version 1 of the library, which compiles a tokenizer and takes options by call, differs from 0.x."""

    def __init__(self, description: str, special: bool) -> None:
        import tokenizers

        self.built = tokenizers.Tokenizer.from_str(description)
        self.options: dict[str, Any] = {"add_special_tokens": False}
        if hasattr(self.built, "compile"):
            self.built = self.built.compile()
            self.options.update(encode_special_tokens=not special, padding=None, truncation=None)
        else:
            self.built.no_truncation()
            self.built.no_padding()
            self.built.encode_special_tokens = not special

    def encode(self, text: str) -> list[int]:
        return list(self.built.encode(text, **self.options).ids)

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        encode = getattr(self.built, "encode_batch_fast", self.built.encode_batch)  # the fast one tracks no offsets
        return [np.array(encoding.ids, np.uint32) for encoding in encode(list(texts), **self.options)]


class ByteTokenizer(Tokenizer):
    """A token is a byte of UTF-8, so any text fits in 256 ids."""

    def __init__(self) -> None:
        self.description, self.vocab_size, self.eos_token_id = _byte_description(), 256, None

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        _check_text(text)
        return list(text.encode())

    def encode_batch(self, texts: Sequence[str], *, special: bool = False) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(self._checked(ids)).decode(errors="replace")


class CharTokenizer(Tokenizer):
    """A token is a character. They are numbered in the order given, and any other character is an error."""

    def __init__(self, characters: Iterable[str]) -> None:
        self._ids = {character: index for index, character in enumerate(dict.fromkeys(characters))}
        self.description, self.vocab_size, self.eos_token_id = _char_description(self._ids), len(self._ids), None

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        _check_text(text)
        try:
            return [self._ids[character] for character in text]
        except KeyError as error:
            (unknown,) = error.args
            raise ValueError(
                f"the character {unknown!r} (U+{ord(unknown):04X}) is not among the {self.vocab_size} that this "
                "tokenizer learned; leave it out, or train with --tokenizer byte, which takes any text"
            ) from None

    def encode_batch(self, texts: Sequence[str], *, special: bool = False) -> list[Ids]:
        return [np.array(self.encode(text), np.uint32) for text in texts]


def _start_ids(processor: Mapping[str, Any] | None) -> list[int]:
    """What a post-processor puts before a text. transformers too goes by this, and not by `add_bos_token`."""
    match processor:
        case {"processors": steps}:
            return [token for step in reversed(steps) for token in _start_ids(step)]
        case {"single": template, "special_tokens": tokens}:
            before = itertools.takewhile(lambda piece: "SpecialToken" in piece, template)
            return [token for piece in before for token in tokens[piece["SpecialToken"]["id"]]["ids"]]
        case {"cls": [_, token]}:
            return [token]
    return []


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"encode takes one str; got {type(text).__name__}")


def byte_symbols() -> list[str]:
    """How byte-level tokenizers spell each byte: printable ones as themselves, the rest from U+0100 on."""
    spare = iter(range(256, 512))
    return [chr(byte if chr(byte).isprintable() and byte != 32 else next(spare)) for byte in range(256)]


@functools.cache
def _byte_description() -> str:
    """Byte-level BPE with no merges."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    model = {"type": "BPE", "vocab": {symbol: byte for byte, symbol in enumerate(byte_symbols())}, "merges": []}
    parts = {"version": "1.0", "added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}
    return json.dumps(parts)


def _char_description(ids: dict[str, int]) -> str:
    """BPE with no merges, on characters."""
    model = {"type": "BPE", "vocab": ids, "merges": []}
    return json.dumps({"version": "1.0", "added_tokens": [], "decoder": {"type": "Fuse"}, "model": model})


def _from_description(description: str) -> Tokenizer:
    if description == _byte_description():
        return ByteTokenizer()
    if description.startswith(_char_description({}).partition('"model"')[0]):
        characters = CharTokenizer(json.loads(description)["model"]["vocab"])
        if characters.description == description:
            return characters
    return Tokenizer(description)


def ending_with(tokenizer: Tokenizer, token: object) -> Tokenizer:
    """With this end-of-text token, if it has such an id. A tokenizer.json names none, so its own is only a guess."""
    if token == tokenizer.eos_token_id or not (
        isinstance(token, int | np.integer) and 0 <= token < tokenizer.vocab_size
    ):
        return tokenizer
    tokenizer = copy.copy(tokenizer)
    tokenizer.eos_token_id = int(token)
    return tokenizer


def read_tokenizer(path: Path) -> Tokenizer:
    try:
        tokenizer = _from_description(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises plain Exceptions
        raise ValueError(f"{path} is not a valid tokenizer.json ({error}); fetch or save it again") from None
    if path.name != "tokenizer.json":  # under another name it is not the one that the files beside it describe
        return tokenizer
    tokenizer.settings = tokenizer_settings(path.parent)
    if end := spelling(tokenizer.settings.get("eos_token")):
        added = tokenizer._parts.get("added_tokens", [])
        return ending_with(tokenizer, next((token["id"] for token in added if token["content"] == end), None))
    return tokenizer


def load_tokenizer(source: Source, *, revision: str | None = None) -> Tokenizer:
    """From "byte", a tokenizer.json, a model or run folder, or a hub id."""
    if source == "byte":
        return ByteTokenizer()
    if not Path(source).exists() and (kind := str(source).lower().removesuffix("s")) in KINDS:
        problem = "is learned from text, by `train` or `prepare`" if source == kind else f"should be spelt {kind!r}"
        raise ValueError(f"the tokenizer {source!r} {problem}")
    file = Path(source).expanduser()
    path = file if file.is_file() else model_folder(source, revision) / "tokenizer.json"
    if not path.is_file():
        raise FileNotFoundError(f"{source} has no tokenizer.json; save one there, or load the tokenizer from elsewhere")
    tokenizer = read_tokenizer(path)
    if path.name != "tokenizer.json":
        return tokenizer
    config, generation = (read_optional(path.with_name(name)) for name in ("config.json", GENERATION))
    return ending_with(tokenizer, next(iter(end_tokens(config, generation, tokenizer.eos_token_id)), None))
