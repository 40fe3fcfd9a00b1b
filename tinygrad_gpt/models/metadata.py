"""What a model folder says besides the architecture and the weights: special tokens, and what we only pass on."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tinygrad_gpt.generation import Sampler
from tinygrad_gpt.text import Tokenizer
from tinygrad_gpt.text.chat import END_OF_ANSWER
from tinygrad_gpt.text.model_settings import end_tokens, token_ids
from tinygrad_gpt.text.parsing import read_optional, write_object
from tinygrad_gpt.text.sources import GENERATION
from tinygrad_gpt.text.tokenizer import ending_with, read_tokenizer

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Metadata:
    config: dict[str, Any] = field(default_factory=dict)  # the keys of config.json that our config does not hold
    generation: dict[str, Any] = field(default_factory=dict)
    tokens: dict[str, list[int]] = field(default_factory=dict)  # the model's "bos" and "eos" when it was loaded

    def __post_init__(self) -> None:
        try:
            Sampler(**self.sampling)
        except ValueError as error:
            raise ValueError(f"the model's {GENERATION if self.generation else 'config.json'}: {error}") from None

    @property
    def sampling(self) -> dict[str, Any]:
        """The defaults of `generate`. Older folders keep them in config.json."""
        settings = self.generation or self.config
        rules = {name: settings[name] for name in SAMPLING if settings.get(name) is not None}
        if rules.get("top_k") in (0, -1):  # both mean no limit
            del rules["top_k"]
        return rules | ({"temperature": 0} if settings.get("do_sample") is False else {})


def read_metadata(model: Any, folder: Path, config: dict[str, Any]) -> None:
    """Give the model its tokenizer and special tokens, and keep the rest for `write_metadata`."""
    generation, path = read_optional(folder / GENERATION), folder / "tokenizer.json"
    tokenizer = read_tokenizer(path) if path.is_file() else None

    def in_vocabulary(ids: list[int]) -> list[int]:
        return [token for token in ids if token < (model.setting("vocab_size") or token + 1)]

    if starts := in_vocabulary(token_ids(config.get("bos_token_id")) + token_ids(generation.get("bos_token_id"))):
        model.bos_token_id = starts[0]
    if ends := in_vocabulary(end_tokens(config, generation, tokenizer.eos_token_id if tokenizer else None)):
        model.eos_token_id = ends
    model.tokenizer = tokenizer and ending_with(tokenizer, model.eos_token_id)
    model._metadata = Metadata(config, generation, special_tokens(model, model.tokenizer))


def special_tokens(model: Any, tokenizer: Tokenizer | None) -> dict[str, list[int]]:
    """A model with no start token starts from its end-of-text token."""
    ends = list(model._eos_token_ids) or token_ids(tokenizer and tokenizer.eos_token_id)
    starts = [int(model.bos_token_id)] if model.bos_token_id is not None else tokenizer.start_ids if tokenizer else []
    return {"bos": (starts or ends)[:1], "eos": ends}


def write_metadata(model: Any, folder: Path, config: dict[str, Any], tokenizer: Tokenizer | None) -> None:
    """Every file but the weights. Each names the special tokens as it did when it was loaded, unless they changed."""
    kept, tokens = model._metadata, special_tokens(model, tokenizer)
    changed = {role: ids for role, ids in tokens.items() if ids != kept.tokens.get(role)}

    def as_keys(roles: dict[str, list[int]]) -> dict[str, Any]:
        return {f"{role}_token_id": ids if len(ids) > 1 else next(iter(ids), None) for role, ids in roles.items()}

    write_object(folder / "config.json", config | as_keys(tokens) | kept.config | as_keys(changed))
    if kept.generation:
        write_object(folder / GENERATION, kept.generation | as_keys(changed))
    if tokenizer is not None:
        spellings = {token: text for text, token in tokenizer.vocabulary().items()}

        def as_names(roles: dict[str, list[int]]) -> dict[str, str]:
            named = {role: ids[0] for role, ids in roles.items() if ids and ids[0] in spellings}
            # That byte is spelled as a letter, which transformers would then take for it in any text.
            return {
                f"{role}_token": spellings[t] for role, t in named.items() if tokenizer.decode([t]) != END_OF_ANSWER
            }

        # Without these, transformers would assume the family's usual tokenizer and add its special tokens.
        usual = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        stated = {"bos": model.bos_token_id is not None, "eos": bool(model._eos_token_ids)}  # or the tokenizer's stay
        renamed = as_names({role: ids for role, ids in changed.items() if stated[role]})
        described = copy.copy(tokenizer)
        described.settings = {**usual, **as_names(tokens), **tokenizer.settings, **renamed}
        described.save(folder)
