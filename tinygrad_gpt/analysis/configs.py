"""Finding the class and the config that a name, a file or a model stands for. No weights are read."""

import contextlib
import os
from pathlib import Path
from typing import Any

from tinygrad_gpt.analysis.anatomy import Anatomy, Blueprint
from tinygrad_gpt.models import LanguageModel, folders
from tinygrad_gpt.models.config import config_class_of, unknown_name
from tinygrad_gpt.models.registry import Family, families, presets
from tinygrad_gpt.text.sources import Source, hub_id, model_folder


def anatomy_of(source: object) -> Anatomy:
    blueprint = find_blueprint(source)
    try:
        return Anatomy(blueprint)
    except (AttributeError, IndexError, NotImplementedError) as error:
        raise ValueError(
            f"analyze takes a transformer with `blocks`, a cache_shape() and the usual fields in its config, and not "
            f"{blueprint.model_class.__name__} ({error}); a built model counts its own with num_parameters()"
        ) from None


def find_config(source: object) -> Any:
    return find_blueprint(source).config


def find_blueprint(source: Any) -> Blueprint:
    """From a config, a model, a preset's name, a config.json, a model or run folder, or a hub id."""
    if isinstance(source, Blueprint):
        return source
    if isinstance(source, LanguageModel):
        return Blueprint(type(source), source.config)
    if not isinstance(source, str | os.PathLike):
        classes = {config_class_of(each.model_class): each.model_class for each in reversed(families.values())}
        for kind in filter(classes.get, type(source).__mro__):
            return Blueprint(classes[kind], source)
        raise ValueError(f"analyze takes a language model, its config or its name, and not {type(source).__name__}")
    path = Path(source).expanduser()
    if source in presets() and not (path / "config.json").is_file():
        return Blueprint(*presets()[str(source)])
    if path.suffix == ".json" and not path.is_dir():
        if not path.is_file():
            raise FileNotFoundError(f"there is no file {source}; give a config.json, a model or a preset")
        return _read(source, *folders.read_settings_file(path, source))
    if not path.exists() and len(path.parts) == 1 and not hub_id(source):
        raise unknown_name("folder or preset", path.name, presets())
    return _read(source, *folders.read_settings(model_folder(source), source))


def _read(source: Source, settings: dict[str, Any], family: Family) -> Blueprint:
    try:
        config = config_class_of(family.model_class)(**family.format.read_config(settings, None) or {})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"cannot analyze {source}: {error}") from None
    # A file spells out sizes that follow from others. Left open, they follow an override too.
    for name, size in (("head_dim", "head_size"), ("num_kv_heads", "kv_heads")):
        with contextlib.suppress(AttributeError, ValueError):
            if getattr(left_open := config.replace(**{name: None}), size) == getattr(config, size):
                config = left_open
    return Blueprint(family.model_class, config)
