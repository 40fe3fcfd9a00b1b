"""LoRA adapters in the format of the peft library: `adapter_config.json` and `adapter_model.safetensors`."""

import contextlib
import dataclasses
import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tinygrad_gpt import nn
from tinygrad_gpt.backend import as_dtype
from tinygrad_gpt.models import rebuilding, registry
from tinygrad_gpt.models.config import Count, checked, fields_of
from tinygrad_gpt.models.formats import Format
from tinygrad_gpt.models.metadata import write_metadata
from tinygrad_gpt.models.weights import StoredWeights, write_weights
from tinygrad_gpt.text import sources
from tinygrad_gpt.text.model_settings import token_ids, tokenizer_settings
from tinygrad_gpt.text.parsing import read_object, read_optional, write_object
from tinygrad_gpt.text.sources import ADAPTER_CONFIG, ADAPTER_WEIGHTS, GENERATION, Source
from tinygrad_gpt.text.tokenizer import ending_with, read_tokenizer
from tinygrad_gpt.text.writing import check_no_strays, check_ours, replacing

Model = TypeVar("Model", bound=nn.Module)
PREFIX = "base_model.model."  # peft wraps a model twice
BASE_KEY = "tinygrad_gpt_base_1"  # in the header of the weights, since peft warns of a key that its config lacks
# The keys of adapter_config.json that we implement, or that leave the logits alone. Any other must be unset.
KNOWN = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "ensure_weight_tying"),
}
ALLOWED: dict[str, list[str | None]] = {"peft_type": ["LORA"], "task_type": ["CAUSAL_LM", None], "bias": ["none", None]}
REASONS = {
    "use_dora": "DoRA also rescales each row of a weight",
    "modules_to_save": "it replaces whole layers",
    "trainable_token_indices": "it replaces rows of the embedding",
    "lora_bias": "it adds a bias to each adapter",
    "layer_replication": "it repeats layers",
}
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, change the base weights
MERGE_IT = "Merge it in peft with merge_and_unload(), save that model, and load it here"


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Raises unless it describes plain LoRA."""
    config = read_object(folder / ADAPTER_CONFIG)
    problems = [
        f"it sets {key} to {config.get(key)!r}, and only {allowed[0]!r} is implemented"
        for key, allowed in ALLOWED.items()
        if config.get(key) not in allowed
    ]
    if (start := config.get("init_lora_weights", True)) not in PLAIN_STARTS:
        problems.append(f"its init_lora_weights is {start!r}, which changes the base model's weights")
    for key in (key for key, value in config.items() if value and key not in KNOWN):
        problems.append(f"it sets {key}, which is not implemented: {REASONS.get(key, 'it is not plain LoRA')}")
    if problems:
        raise ValueError(f"cannot load the adapter {folder}: {problems[0]}. {MERGE_IT}")
    return config


def identity(model: nn.Module) -> dict[str, object]:
    """A base model's settings, and a checksum of each weight in bfloat16, which that precision leaves as it is."""
    found: dict[str, object] = {}
    with contextlib.suppress(ValueError):  # a class that is not registered has no settings to go by
        fields = fields_of(rebuilding.rebuilt(model)[2].config)
        found |= {name: repr(value) for name, value in fields.items() if not re.search("dropout|seq_len", name)}
    for name, tensor in model.named_state().items():
        if ".lora_" not in name and tensor.dtype != np.float16:
            found[name] = zlib.crc32(tensor.numpy().astype(as_dtype("bfloat16")).tobytes())
    return found


def stored_identity(folder: Path) -> dict[str, object]:
    """Of an adapter's base. It is empty if another program wrote the adapter."""
    return dict(json.loads(StoredWeights(folder, [ADAPTER_WEIGHTS]).metadata.get(BASE_KEY, "{}")))


def difference(model: nn.Module, base: Mapping[str, object]) -> str | None:
    """The first setting or weight in which the model is unlike the one of this identity."""
    own = identity(model) if base else {}
    return next((key for key, value in own.items() if base.get(key, value) != value), None)


def check_base(model: nn.Module, base: Mapping[str, object], name: object) -> None:
    if key := difference(model, base):
        raise ValueError(f"{name} is not the base that the adapters were trained on: {key} differs; give that one")


def load_adapter(model: Model, source: Source, *, revision: str | None = None) -> Model:
    """Put an adapter from a folder or the hub on this model, in place, and freeze the rest, as `add_lora` does."""
    folder = sources.model_folder(source, revision, weights=True)
    if not (folder / ADAPTER_CONFIG).is_file():
        raise FileNotFoundError(f"{source} has no {ADAPTER_CONFIG}; give the folder of an adapter")
    config = read_adapter_config(folder)
    try:
        check_base(model, stored_identity(folder), "the model")
        adapters = _read_adapters(model, config, StoredWeights(folder, [ADAPTER_WEIGHTS]))
        _take_tokenizer(model, folder)
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise ValueError(f"cannot load the adapter {source}: {error}") from None
    nn.lora.freeze_all_but_adapters(model)
    model.replace_modules({linear: nn.LoRALinear.holding(linear, *parts) for linear, parts in adapters.items()})
    return model


def _read_adapters(model: nn.Module, config: Mapping[str, Any], weights: StoredWeights) -> dict[Any, Any]:
    """The two matrices and the scale for each Linear. Every stored tensor must find its place."""
    adapters, unread = {}, dict(weights.shapes)
    for linear, own_name in nn.lora.adaptable(model).items():
        older = _format_of(model).locate(f"{own_name}.weight").name.removesuffix(".weight")
        name = older if f"{PREFIX}{older}.lora_A.weight" in unread else _stored_name(model, own_name)
        a, b, copy = (f"{PREFIX}{name}.{part}.weight" for part in ("lora_A", "lora_B", "base_layer"))
        if a not in unread or b not in unread:
            continue
        rank = checked("r", _by_pattern(config.get("rank_pattern"), name, config.get("r", 8)), Count)
        alpha = checked(
            "lora_alpha", _by_pattern(config.get("alpha_pattern"), name, config.get("lora_alpha", 8)), float
        )
        if (shapes := (unread.pop(a), unread.pop(b))) != ((rank, linear.in_features), (linear.out_features, rank)):
            raise ValueError(
                f"{name} has matrices of shapes {shapes}, which do not fit the rank {rank} and a layer from "
                f"{linear.in_features} to {linear.out_features} features; it belongs to another base model"
            )
        if not _is_target(config, name):
            raise ValueError(f"it has weights for {name}, which its {ADAPTER_CONFIG} does not target; save it again")
        if copy in unread and np.array_equal(weights.read(copy), linear.weight.numpy()):  # peft stores a head whole
            del unread[copy]
        scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
        adapters[linear] = weights.read(a), weights.read(b), scale
    if unread or not adapters:
        raise ValueError(
            f"it holds {next(iter(unread), 'no tensors')}, and only pairs of lora_A and lora_B on this model's Linear "
            f"layers are implemented, not on embeddings, a tied head or a layer that has an adapter already. "
            f"Check the base model. Or else: {MERGE_IT}"
        )
    return adapters


def _by_pattern(patterns: Mapping[str, Any] | None, name: str, default: Any) -> Any:
    return next((value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", name)), default)


def _is_target(config: Mapping[str, Any], name: str) -> bool:
    """peft takes a string as a regular expression, and a list as the ends of names."""

    def matches(names: Any) -> bool:
        if isinstance(names, str):
            return names == "all-linear" or bool(re.fullmatch(names, name))
        return any(f".{name}".endswith(f".{end}") for end in names)

    layers, layer = config.get("layers_to_transform"), re.search(r"\.(\d+)\.", name)
    targets = config.get("target_modules") or ".*"
    is_spelled_out = isinstance(targets, str) or name in targets  # then peft does not look at the layers
    in_layers = is_spelled_out or layers in (None, []) or not layer or int(layer[1]) in np.atleast_1d(layers)
    return in_layers and matches(targets) and not matches(config.get("exclude_modules") or [])


def _take_tokenizer(model: Any, folder: Path) -> None:
    """An adapter that taught a base model to chat brings its template, its end tokens and its sampling settings."""
    tokenizer = getattr(model, "tokenizer", None)
    if (folder / "tokenizer.json").is_file():
        tokenizer = read_tokenizer(folder / "tokenizer.json")
        if tokenizer.vocab_size > (model.setting("vocab_size") or tokenizer.vocab_size):
            raise ValueError(f"its tokenizer has more tokens than the base model, which was resized for it. {MERGE_IT}")
    elif tokenizer and (template := tokenizer_settings(folder).get("chat_template")):
        tokenizer.chat_template = template
    generation = read_optional(folder / GENERATION)
    model._metadata = dataclasses.replace(model._metadata, generation=model._metadata.generation | generation)
    ends = token_ids(generation.get("eos_token_id")) + token_ids(tokenizer and tokenizer.eos_token_id)
    if new := [token for token in dict.fromkeys(ends) if token not in model.eos_token_ids]:
        model.eos_token_id = model.eos_token_ids + new
    model.tokenizer = tokenizer and ending_with(tokenizer, model.eos_token_id)


def write(model: Any, folder: Path, base: Source) -> None:
    adapters = {_stored_name(model, name): m for name, m in model.named_modules() if isinstance(m, nn.LoRALinear)}
    if not adapters:
        raise ValueError("this model has no LoRA adapters; add them with nn.add_lora, or use save_pretrained")
    if trained := next((n for n, p in model.named_parameters() if p.requires_grad and ".lora_" not in n), None):
        raise ValueError(f"{trained} is trained too, and an adapter would leave it out; use save_pretrained")
    if registry.family_of(model):
        rebuilding.checked(model)
    sources.check_name(folder)
    if (folder / "config.json").exists():
        raise FileExistsError(f"{folder} holds a whole model; save the adapter in a folder of its own")
    check_ours(folder / ADAPTER_CONFIG, '"peft_type"')
    if not (folder / ADAPTER_CONFIG).exists():
        has_tokenizer = (folder / "tokenizer.json").exists()
        check_no_strays(folder, () if has_tokenizer else (GENERATION, *sources.TOKENIZER_FILES))
    arrays = {}
    for name, adapter in adapters.items():
        arrays[f"{PREFIX}{name}.lora_A.weight"] = adapter.lora_a.numpy().astype(np.float32)
        arrays[f"{PREFIX}{name}.lora_B.weight"] = adapter.lora_b.numpy().astype(np.float32)
    with replacing(folder, sources.TOKENIZER_FILES if (folder / ADAPTER_CONFIG).exists() else ()) as aside:
        write_metadata(model, aside, {}, model.tokenizer)
        (aside / "config.json").unlink()
        generation = read_optional(aside / GENERATION)
        write_object(aside / GENERATION, generation | {"eos_token_id": model.eos_token_ids or None})
        write_object(aside / ADAPTER_CONFIG, _config_of(model, adapters, folder, base))
        write_weights(arrays, aside / ADAPTER_WEIGHTS, **{BASE_KEY: json.dumps(identity(model))})


def _config_of(model: nn.Module, adapters: Mapping[str, nn.LoRALinear], folder: Path, base: Source) -> dict[str, Any]:
    ranks = {name: len(adapter.lora_a) for name, adapter in adapters.items()}
    alphas = {name: adapter.scale * ranks[name] for name, adapter in adapters.items()}
    alphas = {name: int(alpha) if float(alpha).is_integer() else alpha for name, alpha in alphas.items()}
    rank, alpha = next(iter(ranks.values())), next(iter(alphas.values()))
    # Short names such as q_proj, which servers expect, unless they would also match a layer that has no adapter.
    short = {name.rpartition(".")[2] for name in adapters}
    others = (_stored_name(model, name) for name in nn.lora.adaptable(model).values())
    hub_id = sources.hub_id(base)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": hub_id["name"] if hub_id else sources.shareable(sources.anchored(base), folder),
        "revision": hub_id and hub_id["revision"],
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(adapters if any(name.rpartition(".")[2] in short for name in others) else short),
        "rank_pattern": {name: value for name, value in ranks.items() if value != rank},
        "alpha_pattern": {name: value for name, value in alphas.items() if value != alpha},
        "fan_in_fan_out": _format_of(model).locate("blocks.0.attention.out_proj.weight").transposed,
        "inference_mode": True,
    }


def _format_of(model: Any) -> Format:
    return family.for_config(model.config).format if (family := registry.family_of(model)) else Format()


def _stored_name(model: nn.Module, name: str) -> str:
    """transformers 5 calls every head `lm_head`, whatever its name in the files."""
    stored = _format_of(model).locate(f"{name}.weight").name.removesuffix(".weight")
    return "lm_head" if name == "head" != stored else stored
