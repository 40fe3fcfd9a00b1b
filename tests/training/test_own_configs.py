"""Registered models whose configs are the user's own dataclasses."""

import enum
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path

import pytest

from tests.training import tiny
from tinygrad_gpt import nn
from tinygrad_gpt.analysis import analyze
from tinygrad_gpt.models import GPT2, GPT2Config, LanguageModel, load_model, register_model, registry
from tinygrad_gpt.training import Recipe

SHORT = Recipe().replace(steps=2, batch_size=2, plot=False, sample_tokens=0)


class Kind(enum.StrEnum):
    PLAIN = "plain"


@dataclass(frozen=True)
class Inner:
    width: int = 4


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "families", dict(registry.families))


def bigram_with(**defaults):
    """A family with the preset "own", whose config has these fields too."""
    fields = {"vocab_size": 256, "max_seq_len": 8, **defaults}
    config_class = make_dataclass(
        "Sizes", [(name, type(value), field(default=value)) for name, value in fields.items()]
    )

    class Bigram(LanguageModel):
        def __init__(self, config: config_class):
            self.config, self.table = config, nn.Embedding(config.vocab_size, config.vocab_size)

        def forward(self, ids):
            return self.table(ids)

    Bigram.presets = {"own": config_class()}
    return register_model("own-bigram")(Bigram)


def test_a_plain_dataclass_serves_as_a_preset(run, resume):
    family = bigram_with(widths=(1, 2))
    assert family.from_preset("own", max_seq_len=4).config.max_seq_len == 4
    with pytest.raises(ValueError, match="did you mean 'max_seq_len'"):
        family.from_preset("own", max_seq_length=4)
    half = run("a", SHORT.replace(preset="own"), stop_after=1)
    assert type(load_model(resume(out=half.folder))) is family


def test_the_fields_of_one_family_do_not_break_the_training_of_another(run):
    bigram_with(context=3, lr=0.5, warmup_steps=1)
    assert run("a", SHORT, tiny.Bigram()).step == 2


@pytest.mark.parametrize("value", [Path("a"), Kind.PLAIN, Inner()], ids=lambda value: type(value).__name__)
def test_a_config_that_json_cannot_hold_is_not_saved_but_its_run_keeps_its_weights(run, resume, tmp_path, value):
    family = bigram_with(extra=value)
    with pytest.raises(ValueError, match=f"cannot hold the {type(value).__name__} in the config's field extra"):
        family(family.presets["own"]).save_pretrained(tmp_path / "model")
    result = resume(out=run("a", SHORT.replace(preset="own"), stop_after=1).folder)
    assert list(tiny.weights(result.folder)) == ["table.weight"] and result.model.config.extra == value


def test_a_config_of_another_class_than_its_annotation_is_not_saved(tmp_path):
    @dataclass(frozen=True)
    class Wider(GPT2Config):
        windows: tuple[int, ...] = (1, 2)

    @register_model("unannotated")
    class Unannotated(GPT2):
        pass

    with pytest.raises(ValueError, match=r"would not load again.*GPT2Config.*windows.*annotate"):
        Unannotated(Wider(vocab_size=8, **tiny.SHAPE)).save_pretrained(tmp_path)


def test_a_run_can_be_analyzed(run):
    result = run("a", tiny.recipe(steps=1))
    analysis = analyze(result)
    assert (analysis.parameters, analysis.name) == (result.model.num_parameters(), str(result.folder))


@dataclass(frozen=True)
class ExpertsConfig(GPT2Config):
    experts: int = 2
    shared: int = 0
    bias: float = -1.0
    top: int | float | str | None = 0.5
    windows: list[int] = (1, 2)


class Experts(GPT2):
    config: ExpertsConfig


def test_a_field_of_ones_own_takes_any_value_of_its_type():
    for top in (-1, 2.0, "all", None):
        assert type(ExpertsConfig(top=top).top) is type(top)
    assert (ExpertsConfig().shared, ExpertsConfig().bias, ExpertsConfig().windows) == (0, -1.0, (1, 2))
    for changes, message in [({"shared": 0.5}, "a whole number; got 0.5"), ({"num_layers": 0}, "above 0")]:
        with pytest.raises(ValueError, match=message):
            ExpertsConfig(**changes)


def test_an_inherited_preset_takes_the_fields_of_the_subclass(tmp_path):
    model = register_model("experts")(Experts).from_preset("mini", experts=8, num_layers=1)
    assert model.config == ExpertsConfig(256, 128, 4, 1, 64, experts=8)
    with pytest.raises(ValueError, match="did you mean 'experts'"):
        Experts.from_preset("mini", expert=8)
    model.save_pretrained(tmp_path)
    assert load_model(tmp_path).config.experts == 8
