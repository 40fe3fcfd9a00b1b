import pytest

from tinygrad_gpt.training import Recipe
from tinygrad_gpt.training.recipe import parse_assignment, zoo
from tinygrad_gpt.training.recipe.building import find_preset


@pytest.mark.parametrize("name", zoo())
def test_each_recipe_of_the_zoo_loads_round_trips_and_has_a_row(tmp_path, name):
    recipe = Recipe.load(name)
    (tmp_path / "copy.toml").write_text(recipe.to_toml(), encoding="utf-8-sig", newline="\r\n")
    assert Recipe.load(tmp_path / "copy.toml") == recipe
    assert "init" in recipe.model or find_preset(recipe)
    assert f"`{name}`" in (zoo()[name].parent / "README.md").read_text(encoding="utf-8")


def test_gpt2_small_takes_half_a_million_tokens_a_step():
    recipe = Recipe.load("gpt2-small")
    assert recipe.train.batch_size * recipe.train.accumulate * recipe.train.context == 2**19
    assert (recipe.schedule.kind, recipe.schedule.warmup_steps) == ("cosine", 2000)


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("[train]\nstpes = 5", "did you mean 'train.steps'"),
        ("[train]\nlr = 0.1", "did you mean 'optimizer.lr'"),
        ("[optimizer]\nlearning_rate = 0.1", "did you mean 'optimizer.lr'"),
        ("[model]\nnum_layer = 2", "did you mean 'model.num_layers'"),
        ("[optimiser]\nlr = 0.1", "did you mean 'optimizer'"),
        ("steps = 5", "did you mean 'train.steps'"),
        ("[schedule]\nkind = 'cosin'", "did you mean 'cosine'"),
        ("[train]\nsteps = 0", "train.steps must be a whole number above 0; got 0"),
        ("[train]\nsteps = 2.5", "whole number"),
        ("[train]\nsteps = inf", "whole number"),
        ("[train]\nsteps = true", "whole number"),
        ("[train]\nplot = 'no'", "true or false"),
        ("[optimizer]\nlr = nan", "optimizer.lr must be a number"),
        ("[optimizer]\nbetas = [0.9]", "list of 2"),
        ("[train\n", "line 2"),
        pytest.param("[model]\nbias = " + "[" * 2000 + "]" * 2000, "100 levels", id="deep brackets"),
        pytest.param("[model" + ".bias" * 2000 + "]", "100 levels", id="deep tables"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, toml, message):
    (tmp_path / "mine.toml").write_text(f"format = 1\n{toml}")
    with pytest.raises(ValueError, match=rf"mine\.toml.*{message}"):
        Recipe.load(tmp_path / "mine.toml")


@pytest.mark.parametrize(
    ("toml", "message"), [("", "format = 1"), ("format = 2", "has format 2"), ('format = "1"', "no quotes")]
)
def test_the_format_is_checked(tmp_path, toml, message):
    (tmp_path / "mine.toml").write_text(toml)
    with pytest.raises(ValueError, match=message):
        Recipe.load(tmp_path / "mine.toml")


def test_a_misspelt_name_suggests_the_recipe():
    with pytest.raises(ValueError, match="did you mean 'gpt2-mini'"):
        Recipe.load("gpt2-mni")


def test_replace_copies_and_takes_keys_with_or_without_their_table():
    recipe = Recipe()
    changed = recipe.replace({"model.num_layers": 2}, steps=1e3, lr=1)
    assert (changed.model, changed.train.steps, changed.optimizer.lr) == ({"num_layers": 2}, 1000, 1.0)
    assert recipe == Recipe()
    with pytest.raises(ValueError, match=r"data\.vocab_size or model\.vocab_size"):
        recipe.replace(vocab_size=300)


@pytest.mark.parametrize(
    ("text", "value"), [("2", 2), ("1e-3", 1e-3), (".5", 0.5), ("False", False), ("[1, 2]", [1, 2]), ("a/b=c", "a/b=c")]
)
def test_set_takes_toml_or_bare_strings(text, value):
    assert parse_assignment(f"table.key={text}") == ("table.key", value)
