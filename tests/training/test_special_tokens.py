"""A model whose config.json ends a text with another token than the one that its tokenizer's names suggest."""

import json

import pytest

from tests.training import tiny
from tinygrad_gpt.models import GPT2, load_model
from tinygrad_gpt.text import ByteTokenizer, load_tokenizer, train_bpe
from tinygrad_gpt.text.token_files import open_tokens
from tinygrad_gpt.training import Recipe, evaluate
from tinygrad_gpt.training.console import Console
from tinygrad_gpt.training.data import prepare_folder

END = 2
ONE_STEP = Recipe().replace(steps=1, batch_size=2, plot=False, sample_tokens=0)


@pytest.fixture
def model():
    model = GPT2.from_preset("mini", vocab_size=260, **tiny.SHAPE)
    model.tokenizer, model.eos_token_id = train_bpe(tiny.TEXT, 260), END
    assert model.tokenizer.eos_token_id == 259
    return model


@pytest.fixture
def base(model, tmp_path):
    model.save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def pairs(tmp_path):
    (tmp_path / "pairs.jsonl").write_text(20 * (json.dumps({"prompt": "the", "completion": " cat"}) + "\n"))
    return tmp_path / "pairs.jsonl"


@pytest.mark.parametrize("way", ["init", "python", "new model"])
def test_completions_end_in_the_token_that_the_trained_model_stops_at(run, model, base, pairs, way):
    recipe = {
        "init": ONE_STEP.replace(init=base, steps=2),
        "python": ONE_STEP.replace(steps=2),
        "new model": tiny.recipe(tokenizer=base),
    }
    result = run("a", recipe[way], model if way == "python" else None, pairs, stop_after=1)
    tokens = open_tokens([result.folder / "tokens"]).tokens
    assert tokens.read(0, len(tokens))[-1] == load_model(result).eos_token_id == END


def test_a_tokenizer_takes_its_end_from_the_model_beside_it(base):
    assert load_tokenizer(base).eos_token_id == load_tokenizer(base / "tokenizer.json").eos_token_id == END
    (base / "config.json").write_text("[")
    with pytest.raises(ValueError, match=r"config\.json is not a JSON object"):
        load_tokenizer(base)


def test_completions_that_were_prepared_with_another_end_are_refused(run, base, pairs, tmp_path):
    def prepared(name, tokenizer):
        prepare_folder(Recipe().replace(text=pairs, tokenizer=tokenizer).data, tmp_path / name, Console(quiet=True))
        return tmp_path / name

    (tmp_path / "tokenizer.json").write_bytes((base / "tokenizer.json").read_bytes())
    with pytest.raises(ValueError, match=r"end in the token 259, and the model stops at 2.*--tokenizer MODEL"):
        run("a", ONE_STEP.replace(init=base), text=prepared("guessed", tmp_path / "tokenizer.json"))
    assert run("b", ONE_STEP.replace(init=base), text=prepared("stated", base)).step == 1


def test_a_start_token_of_its_own_survives_saving_and_starts_an_empty_prompt(base, tmp_path):
    model = load_model(base)
    model.bos_token_id = ord("A")
    model.save_pretrained(tmp_path / "again")
    model = load_model(tmp_path / "again")
    saved, names = (json.loads((tmp_path / "again" / n).read_text()) for n in ("config.json", "tokenizer_config.json"))
    assert (saved["bos_token_id"], saved["eos_token_id"], names["bos_token"]) == (ord("A"), END, "A")
    assert (
        model.generate([], 1, details=True, seed=0).log_probs
        == model.generate([ord("A")], 1, details=True, seed=0).log_probs
    )


def test_evaluate_refuses_another_tokenizer_than_the_models(model, corpus):
    with pytest.raises(ValueError, match="its own tokenizer"):
        evaluate(model, corpus, tokenizer=ByteTokenizer())
