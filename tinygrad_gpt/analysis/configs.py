"""Finding the config that a name, a file or a model stands for. No weights are read."""

import contextlib
import os
from pathlib import Path
from typing import Any

from tinygrad_gpt.analysis.anatomy import Anatomy
from tinygrad_gpt.models import GPT2Config, LlamaConfig, folders, registry
from tinygrad_gpt.models.config import config_class_of, unknown_name
from tinygrad_gpt.models.registry import Family, presets
from tinygrad_gpt.text.sources import Source, hub_id, model_folder


def anatomy_of(source: object) -> Anatomy:
    return Anatomy(find_config(source))


def find_config(source: Any) -> Any:
    """From a config, a model, a preset's name, a config.json, a model or run folder, or a hub id."""
    if isinstance(source, GPT2Config | LlamaConfig):
        return source
    if not isinstance(source, str | os.PathLike):
        _check_family(type(source))
        return find_config(source.config)
    path = Path(source).expanduser()
    if source in presets() and not (path / "config.json").is_file():
        model_class, config = presets()[str(source)]
        _check_family(model_class)
        return find_config(config)
    if path.suffix == ".json" and not path.is_dir():
        if not path.is_file():
            raise FileNotFoundError(f"there is no file {source}; give a config.json, a model or a preset")
        return _read(source, *folders.read_settings_file(path, source))
    if not path.exists() and len(path.parts) == 1 and not hub_id(source):
        raise unknown_name("folder or preset", path.name, presets())
    return _read(source, *folders.read_settings(model_folder(source), source))


def _check_family(model_class: type) -> None:
    if model_class not in (known := registry.family_formats()):
        raise ValueError(
            f"analyze has formulas for {' and '.join(kind.__name__ for kind in known)}, and not for "
            f"{model_class.__name__}; a built model counts its own with num_parameters()"
        )


def _read(source: Source, settings: dict[str, Any], family: Family) -> Any:
    _check_family(family.model_class)
    try:
        config = config_class_of(family.model_class)(**family.format.read_config(settings, None) or {})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"cannot analyze {source}: {error}") from None
    # A file spells out sizes that follow from others. Left open, they follow an override too.
    for name in ("head_dim", "num_kv_heads"):
        with contextlib.suppress(ValueError):
            if anatomy_of(left_open := config.replace(**{name: None})).block == anatomy_of(config).block:
                config = left_open
    return config
