"""What commits 6c63ea4 (version 0.1.0) and 4c9f368 wrote. Never make these fixtures again: users have such files."""

import json
import shutil
from pathlib import Path

import pytest

from tinygrad_gpt.models import load_adapter, load_model
from tinygrad_gpt.text.batches import Dataset, split
from tinygrad_gpt.text.token_files import open_tokens
from tinygrad_gpt.training import Recipe, evaluate

RELEASE = Path(__file__).parent / "fixtures/release-0.1.0"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


def test_its_model_folder_scores_its_token_files_as_it_did():
    model = load_model(RELEASE / "model")
    corpus = open_tokens([RELEASE / "tokens"])
    cut = Dataset(corpus.tokens, model.config.max_seq_len, corpus.examples, cut=True)  # as its `evaluate` did
    loss = model.loss(*cut.batch(cut.evaluation_spans())).item()
    assert loss == pytest.approx(EXPECTED["loss_on_tokens"], abs=1e-5)
    assert evaluate(model, RELEASE / "tokens").tokens == (corpus.examples[:, 2] - corpus.examples[:, 1]).sum()
    assert load_model(RELEASE / "run").config == model.config


def test_its_recipe_repeats_its_run(run):
    again = run(
        "again",
        Recipe.load(RELEASE / "run/recipe.toml").replace(tokenizer=RELEASE / "model"),
        text=RELEASE / "run/tokens",
    )
    assert [row["loss"] for row in again.metrics] == pytest.approx(EXPECTED["losses"], abs=1e-4)


def test_its_run_resumes_though_it_read_a_file_that_is_now_passed_over(resume, tmp_path):
    resumed = resume(text=RELEASE / "books", out=shutil.copytree(RELEASE / "run", tmp_path / "run"))
    assert [row["loss"] for row in resumed.metrics] == pytest.approx(EXPECTED["losses"], abs=1e-4)


def copied(commit, tmp_path):
    """With what that commit computed from these files."""
    folder = shutil.copytree(RELEASE.with_name(f"release-{commit}"), tmp_path / "release")
    return folder, json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize(
    ("commit", "name", "text"),
    [
        ("6c63ea4", "pairs", ["pairs.jsonl"]),  # most of them are cut
        ("4c9f368", "chats", []),  # cut too, with LoRA and held-out conversations, from the run's own tokens
        ("4c9f368", "twice", ["train.bin", "train.bin"]),
    ],
)
def test_their_runs_resume_with_the_same_losses_and_keep_their_tokens(resume, tmp_path, commit, name, text):
    folder, expected = copied(commit, tmp_path)
    resume(text=[folder / each for each in text] or None, out=folder / name, stop_after=4)
    rows = resume(out=folder / name).metrics
    for key in ("loss", "val_loss"):
        assert [row.get(key, 0) for row in rows] == pytest.approx([row.get(key, 0) for row in expected[name]], abs=1e-5)
    assert (folder / name / "tokens").is_dir() == (name != "twice") and load_model(folder / name)


def test_an_adapter_loads_and_its_run_exports_it_again(tmp_path, cli):
    folder, expected = copied("4c9f368", tmp_path)
    config = json.loads((path := folder / "adapter/adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": str(folder / "base")}))
    cli("export", folder / "chats", "--format=peft", "--base", folder / "base", "--out", folder / "again")
    loaded = load_adapter(load_model(folder / "base"), path.parent)
    for model in (loaded, *(load_model(folder / name) for name in ("adapter", "again", "chats"))):
        assert model([list(b"why")]).numpy()[0, -1, :8] == pytest.approx(expected["adapter_logits"], abs=1e-5)
        assert model.tokenizer.chat_template and model.eos_token_ids == [4]


def test_token_files_of_conversations_give_the_same_targets_in_any_context(tmp_path):
    folder, expected = copied("4c9f368", tmp_path)
    for context in (1000, 16):
        dataset = split(open_tokens([folder / "tokens"]), context, 0)[0]
        targets = dataset.batch(dataset.evaluation_spans())[1]
        assert bytes(targets[targets >= 0].tolist()).decode() == expected["targets_in_tokens"]
    assert evaluate(load_model(folder / "base"), folder / "tokens").tokens == len(expected["targets_in_tokens"])
