"""What the files beside a tokenizer.json say about it, and about the tokens that end a text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tinygrad_gpt.text.parsing import read_optional


def tokenizer_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with what transformers would add to it from other files, so that one file can hold all."""
    stored = read_optional(folder / "tokenizer_config.json")
    settings = {key: value for key, value in stored.items() if not key.endswith(("_file", "name_or_path"))}  # paths
    if "added_tokens_decoder" not in settings:  # the older layout
        settings |= {role: spelling(token) for role, token in read_optional(folder / "special_tokens_map.json").items()}
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        paths["default"] = folder / "chat_template.jinja"
    templates = [{"name": name, "template": path.read_text(encoding="utf-8")} for name, path in paths.items()]
    if templates:
        settings["chat_template"] = templates[0]["template"] if list(paths) == ["default"] else templates
    return settings


def spelling(token: Any) -> Any:
    """These files give a token as its text, or as an object that holds it."""
    if isinstance(token, list):
        return [spelling(each) for each in token]
    return token.get("content", token) if isinstance(token, dict) else token


def token_ids(value: object) -> list[int]:
    """From a key such as `eos_token_id`, which may hold one id, several or none."""
    return [token for token in (value if isinstance(value, list) else [value]) if type(token) is int and token >= 0]


def end_tokens(config: Mapping[str, Any], generation: Mapping[str, Any], tokenizers_own: int | None) -> list[int]:
    """All that either file names. The first is the one that training writes after a text."""
    ends = token_ids(config.get("eos_token_id")) + token_ids(generation.get("eos_token_id"))
    if tokenizers_own in ends and not isinstance(config.get("eos_token_id"), int):
        ends.sort(key=lambda token: token != tokenizers_own)
    return list(dict.fromkeys(ends))
