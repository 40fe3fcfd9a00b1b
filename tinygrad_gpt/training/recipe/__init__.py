"""Recipe: all that decides a run, as five tables of TOML."""

import dataclasses
import difflib
import functools
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, get_type_hints

from tinygrad_gpt.models.config import Count, checked, config_class_of, unknown_name
from tinygrad_gpt.models.registry import families, presets
from tinygrad_gpt.text.decoding import STANDARD_INPUT
from tinygrad_gpt.text.parsing import parsed
from tinygrad_gpt.text.reading import read_text
from tinygrad_gpt.text.sources import Source, anchored
from tinygrad_gpt.text.tokenizer import KINDS
from tinygrad_gpt.training.recipe.settings import DataSettings, OptimizerSettings, ScheduleSettings, TrainSettings

FORMAT = 1
MAX_WHOLE_NUMBER = 2**63 - 1  # TOML's limit
TABLES = {"data": DataSettings, "optimizer": OptimizerSettings, "schedule": ScheduleSettings, "train": TrainSettings}
MODEL_KEYS = {"preset": str, "init": str, "lora": Count}  # the other keys of [model] are fields of its config

OWN_MODEL = "If it belongs to a model of your own, import that first; a command does so with --import FILE"


@dataclass
class Recipe:
    model: dict[str, Any] = field(default_factory=dict)
    data: DataSettings = field(default_factory=DataSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    _given = frozenset[str]()  # keys that a file or `replace` has set, even if to their defaults

    @classmethod
    def load(cls, source: Source) -> Self:
        """From a TOML file, or by name from the zoo. In a run's own recipe, paths start from the run's folder."""
        path = Path(source).expanduser()
        if not path.is_file():
            if path.suffix == ".toml" or len(path.parts) > 1:
                raise FileNotFoundError(f"there is no recipe file {source}; the built-in ones are {', '.join(zoo())}")
            if str(source) not in zoo():
                raise unknown_name("recipe", str(source), zoo())
            path = zoo()[str(source)]
        try:
            tables = parsed(tomllib.loads, read_text(path))
            if (version := tables.pop("format", None)) != FORMAT:
                if isinstance(version, int):
                    raise ValueError(f"it has format {version}, and this version reads {FORMAT}; upgrade tinygrad_gpt")
                raise ValueError(f"it must start with the line `format = {FORMAT}`, with no quotes around the number")
            changes = {}
            for name, table in tables.items():
                if not isinstance(table, dict):
                    raise _unknown_key(name)
                if name not in ("model", *TABLES):
                    raise unknown_name("table", name, ["model", *TABLES])
                changes.update({f"{name}.{key}": value for key, value in table.items()})
            recipe = cls().replace(changes)
            recipe._given -= {"train.steps"}  # so that `minutes` and `epochs` set the length of any recipe
            return recipe.with_paths(anchored, path.parent) if path.with_name("run.json").is_file() else recipe
        except ValueError as error:
            raise ValueError(f"in the recipe {path}: {error}") from None

    def replace(self, changes: Mapping[str, Any] | None = None, /, **short: Any) -> Self:
        """A checked copy with changes: `replace({"model.num_layers": 2})`, or without the table, `replace(steps=5)`."""
        tables: dict[str, dict[str, Any]] = {name: {} for name in ("model", *TABLES)}
        changes, known = {**(changes or {}), **{_full_key(k): v for k, v in short.items()}}, known_keys()
        for key, value in {**self.flat(), **changes}.items():
            if key not in known:
                raise _unknown_key(key)
            table, name = key.split(".")
            tables[table][name] = None if value is None else _checked(key, value, known[key])
        given = {table: {k: v for k, v in values.items() if v is not None} for table, values in tables.items()}
        recipe = type(self)(given["model"], **{name: kind(**given[name]) for name, kind in TABLES.items()})
        recipe._given = frozenset(key for key in (*self._given, *changes) if changes.get(key, True) is not None)
        return recipe

    def with_paths(self, change: Callable[[str, Path], Source], folder: Path) -> Self:
        """A copy with `change(path, folder)` for each path. A hub id or a kind of tokenizer is none."""
        changes: dict[str, object] = {}
        for key, value in self.flat().items():
            if key in ("data.text", "data.held_out_text") and value:
                changes[key] = [path if path == STANDARD_INPUT else change(path, folder) for path in value]
            elif key in ("model.init", "data.tokenizer") and value not in KINDS:
                is_path = value.startswith((".", "~")) or Path(value).is_absolute() or (folder / value).exists()
                changes[key] = change(value, folder) if is_path else value
        return self.replace(changes)

    def given_keys(self) -> set[str]:
        """Those that somebody has chosen, which a plan leaves as they are."""
        defaults = Recipe().flat() | {"train.steps": self.train.steps}
        return {key for key, value in self.flat().items() if key in self._given or value != defaults.get(key)}

    def flat(self) -> dict[str, Any]:
        """Every key that has a value, as "table.key"."""
        tables = dataclasses.asdict(self)
        return {f"{name}.{k}": v for name, table in tables.items() for k, v in table.items() if v is not None}

    def to_toml(self) -> str:
        import tomli_w

        tables = {name: {k: v for k, v in t.items() if v is not None} for name, t in dataclasses.asdict(self).items()}
        return tomli_w.dumps({"format": FORMAT, **tables})


def zoo() -> dict[str, Path]:
    """The built-in recipes. A wheel carries a copy of the repository's `models/`."""
    here = Path(__file__).parents[1]
    folder = here / "zoo" if (here / "zoo").is_dir() else here.parents[1] / "models"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """ "train.steps=5" -> ("train.steps", 5). A value is TOML, or else a string that needs no quotes."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise ValueError(f"--set takes table.key=value, such as model.num_layers=2; got {assignment!r}")
    try:
        return key, parsed(tomllib.loads, f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        try:
            return key, float(text)  # TOML lacks ".5"
        except ValueError:
            return key, {"True": True, "False": False}.get(text, text)
    except ValueError as error:
        raise ValueError(f"cannot read the value of {key}: {error}") from None


def known_keys() -> dict[str, Any]:
    """The type of each key. Configs check their own fields."""
    owners: list[Any] = [(model_class, type(config)) for model_class, config in presets().values()]
    owners += [(family.model_class, None) for family in families.values()]  # those that only inherit presets
    return _keys_with(tuple(dict.fromkeys(owners)))


@functools.cache
def _keys_with(owners: tuple[Any, ...]) -> dict[str, Any]:
    config_classes = [kind for model_class, own in owners for kind in (own, config_class_of(model_class)) if kind]
    keys: dict[str, Any] = {}
    for table, kind in TABLES.items():
        keys.update({f"{table}.{name}": hint for name, hint in get_type_hints(kind, include_extras=True).items()})
    keys.update({f"model.{item.name}": Any for kind in config_classes for item in dataclasses.fields(kind)})
    return keys | {f"model.{name}": hint for name, hint in MODEL_KEYS.items()}


def _full_key(name: str) -> str:
    matches = [key for key in known_keys() if key.endswith(f".{name}")]
    if len(matches) > 1:
        raise ValueError(f"{name!r} could be {' or '.join(matches)}; give the whole key in a dict")
    return matches[0] if matches else name


def _unknown_key(key: str) -> ValueError:
    name = key.rpartition(".")[2]
    by_name = {known.partition(".")[2]: known for known in known_keys()}
    others_names = {"learning_rate": "lr", "max_iters": "steps", "block_size": "context", "n_layer": "num_layers"}
    others_names |= {"n_head": "num_heads", "n_embd": "embed_dim", "grad_clip": "clip"}
    close = difflib.get_close_matches(others_names.get(name, name), by_name, n=1)
    table = [known for known in known_keys() if known.startswith(key.partition(".")[0] + ".")]
    hint = f"did you mean {by_name[close[0]]!r}?" if close else f"use one of {', '.join(table or known_keys())}."
    return ValueError(f"unknown recipe key {key!r}; {hint}" + f" {OWN_MODEL}" * key.startswith("model."))


def _checked(key: str, value: Any, hint: Any) -> Any:
    if hint is Any:  # a field of a config, which checks its own
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    value = checked(key, int(value) if isinstance(value, float) and value.is_integer() else value, hint)  # as in 1e3
    if isinstance(value, int) and value > MAX_WHOLE_NUMBER:
        raise ValueError(f"{key} is too large: a whole number in a recipe is at most {MAX_WHOLE_NUMBER:,}")
    return value
