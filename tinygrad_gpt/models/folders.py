"""Model folders: `config.json`, `model.safetensors` and `tokenizer.json`, as Hugging Face has them."""

import contextlib
import math
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from tinygrad_gpt import nn
from tinygrad_gpt.backend import is_float
from tinygrad_gpt.models import adapters, rebuilding, registry
from tinygrad_gpt.models.formats import VARIANT_PREFIX, Format
from tinygrad_gpt.models.metadata import read_metadata, write_metadata
from tinygrad_gpt.models.registry import Family
from tinygrad_gpt.models.weights import Arrays, StoredWeights, write_weights
from tinygrad_gpt.nn.module import check_state
from tinygrad_gpt.text import Tokenizer, sources
from tinygrad_gpt.text.parsing import read_object
from tinygrad_gpt.text.sources import ADAPTER_CONFIG, WEIGHTS, Source, model_folder
from tinygrad_gpt.text.tokenizer import SIGN
from tinygrad_gpt.text.writing import check_no_strays, check_ours, replacing


def load_model(source: Source, *, revision: str | None = None, **overrides: Any) -> Any:
    """Open a hub id, a model folder or a run folder, of whichever family it holds. The model is in eval mode.

    A peft adapter gives its base model, with the adapter on.

    revision: a branch, a tag or a commit of a hub model
    """
    return load_as(None, source, revision, overrides)


def load_as(wanted: type | None, source: Source, revision: str | None, overrides: Mapping[str, Any]) -> Any:
    if not (has_adapter := ((folder := model_folder(source, revision)) / ADAPTER_CONFIG).is_file()):
        read_settings(folder, source)  # a family that we lack need not wait for its weights
    folder = model_folder(source, revision, weights=True)
    if not has_adapter:
        return _load(wanted, folder, source, overrides)
    if not (folder / sources.weight_files(folder)[0]).is_file():
        return adapters.load_adapter(_load_base(wanted, folder, source, overrides), folder)
    model, base = _load(wanted, folder, source, overrides), adapters.stored_identity(folder)
    with contextlib.suppress(FileNotFoundError):
        base = base or adapters.identity(_load_base(None, folder, source, overrides))
    # An adapter beside a model that is not its base was merged into that one, or has nothing to do with it.
    return model if adapters.difference(model, base) else adapters.load_adapter(model, folder)


def _load(wanted: type | None, folder: Path, source: Source, overrides: Mapping[str, Any]) -> Any:
    settings, family = read_settings(folder, source)
    if wanted is None or issubclass(family.model_class, wanted):
        wanted = family.model_class
    elif not issubclass(wanted, family.model_class):
        raise ValueError(f"{source} holds a {family.model_class.__name__}, not a {wanted.__name__}; use load_model()")
    weights = StoredWeights(folder)
    try:
        fields = family.format.read_config(settings, weights)
        with _within_reach_of(weights):
            model = rebuilding.skeleton(wanted, None if fields is None else family.format.overridden(fields, overrides))
        _fill(model, weights, family.format)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        named = {ours: key for ours, key in family.format.keys.items() if re.search(rf"\b{ours}\b", str(error))}
        keys = "".join(f". Its config.json gives {ours} as {key}" for ours, key in named.items() if ours != key)
        raise ValueError(f"cannot load {source}: {error}{keys}") from None
    read_metadata(model, folder, family.format.unused(settings))
    return model.eval()


def _load_base(wanted: type | None, folder: Path, source: Source, overrides: Mapping[str, Any]) -> Any:
    """The model that the adapter in `folder` names. We give a path from that folder, and peft from the working one."""
    config = adapters.read_adapter_config(folder)
    try:
        if not isinstance(name := config.get("base_model_name_or_path"), str) or not name:
            raise FileNotFoundError("it names none")
        base = folder / name if name.startswith(".") and (folder / name).is_dir() else name
        base = model_folder(base, config.get("revision") if sources.hub_id(base) else None, weights=True)
        if (base / ADAPTER_CONFIG).is_file() and not (base / sources.weight_files(base)[0]).is_file():
            raise FileNotFoundError(f"{name} is an adapter too")
        return _load(wanted, base, name, overrides)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"the adapter {source} needs its base model, but {error}. "
            f"Set base_model_name_or_path in its {ADAPTER_CONFIG}"
        ) from None


def read_settings(folder: Path, source: Source) -> tuple[dict[str, Any], Family]:
    if (folder / "config.json").is_file():
        return read_settings_file(folder / "config.json", source)
    if not (folder / "run.json").is_file():
        raise FileNotFoundError(f"{source} has no config.json; give a model folder, a run folder or a hub id")
    if not (folder / WEIGHTS).is_file():
        raise FileNotFoundError(f"the run {source} has no checkpoint yet; wait for one, or resume the run")
    raise FileNotFoundError(
        f"the run {source} trained a Module that no config.json describes; build it in Python, and give "
        "its load_state_dict the run's model.safetensors"
    )


def read_settings_file(path: Path, source: Source) -> tuple[dict[str, Any], Family]:
    settings = read_object(path)
    model_type, families = str(settings.get("model_type")), registry.families
    if model_type not in families and model_type.removeprefix(VARIANT_PREFIX) in families:
        return settings, families[model_type.removeprefix(VARIANT_PREFIX)].as_variant()
    if model_type not in families:
        raise ValueError(
            f"{source} holds a model of type {model_type!r}, and the known ones are {', '.join(families)}. "
            "To add one, import the module with its @register_model first; a command does that with --import FILE"
        )
    return settings, families[model_type]


def _fill(model: Any, weights: StoredWeights, format: Format) -> None:
    state = model.named_state()
    places = {name: format.locate(name) for name in state}
    spelled = format.to_read(weights, model)
    check_state(
        {name: weights.shapes[stored] for name, stored in spelled.items()},
        {place.name: state[name].detach().T if place.transposed else state[name] for name, place in places.items()},
        type(model).__name__,
    )

    def load(name: str) -> None:
        stored, tensor = spelled[places[name].name], state[name]
        if is_float(weights.dtype(stored)) != is_float(tensor.dtype):
            raise ValueError(f"{stored} has dtype {weights.dtype(stored)}, where the model holds {tensor.dtype}")
        array = weights.read(stored, places[name].transposed)
        tensor.data = array if array.dtype == np.float64 else array.astype(tensor.dtype, copy=False)

    with ThreadPoolExecutor(2) as threads:  # one reads while the other transposes
        list(threads.map(load, state))


def _within_reach_of(weights: StoredWeights) -> contextlib.AbstractContextManager[None]:
    """Stops the build of a model far larger than its weights, before that takes much time or memory."""
    stored = sum(map(math.prod, weights.shapes.values()))
    message = f"config.json asks for far more than the {stored:,} values that the weights hold"
    return nn.init.limited(4 * stored + 10**8, 4 * len(weights.shapes) + 1000, lambda *_: ValueError(message))


def save(model: nn.Module, folder: Source, tokenizer: Tokenizer | None, weights: Arrays | None = None) -> None:
    """With `weights` in place of the model's own. A model that is in the folder stays whole until all is written."""
    family, config = rebuilding.checked(model)
    sources.check_name(folder := Path(folder).expanduser())
    replaces_a_model = _holds_a_model(folder)
    arrays = {}
    for own_name, values in rebuilding.merged_weights(model, weights).items():
        for name, array in family.format.with_fillers(own_name, values, config):
            place = family.format.locate(name)
            arrays[place.name] = array.T if place.transposed else array
    with replacing(folder, (sources.GENERATION, *sources.TOKENIZER_FILES) if replaces_a_model else ()) as aside:
        write_metadata(model, aside, family.format.write_config(family.model_type, config), tokenizer)
        write_weights(arrays, aside / WEIGHTS)


def _holds_a_model(folder: Path) -> bool:
    """Of a kind that we write. Raises if saving there would overwrite anything else."""
    if (folder / ADAPTER_CONFIG).exists():
        raise FileExistsError(f"{folder} holds an adapter, which would be put on this model; choose another folder")
    with contextlib.suppress(OSError, ValueError):
        settings = read_object(folder / "config.json")
        if "tinygrad_gpt_format" in settings or str(settings.get("model_type")) in registry.families:
            return True
    for name in ("config.json", WEIGHTS):
        check_ours(folder / name)
    check_ours(folder / "tokenizer.json", SIGN)
    has_tokenizer = (folder / "tokenizer.json").exists()
    check_no_strays(folder, (sources.GENERATION, *(() if has_tokenizer else sources.TOKENIZER_FILES)))
    return False


def save_adapter(model: nn.Module, folder: Source, base: Source) -> None:
    """Write the model's adapters and its tokenizer. `base` is the hub id or the folder of the model that they adapt."""
    if Path(base).expanduser().is_dir():
        adapters.check_base(load_model(base), adapters.identity(model), base)
    adapters.write(model, Path(folder).expanduser(), base)
