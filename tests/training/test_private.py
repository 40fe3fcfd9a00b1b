"""A run leaves no copy of its text for others, tells no path, and is never blocked by what a kill left."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest

from tests.training import tiny
from tinygrad_gpt.text import CharTokenizer
from tinygrad_gpt.text.sources import anchored, shareable
from tinygrad_gpt.training import Recipe, data, run_folder
from tinygrad_gpt.training.loop import Loop

needs_modes = pytest.mark.skipif(os.name != "posix", reason="needs modes")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "other.txt").write_text("a dog sat on the secret.\n" * 9)
    return tiny.recipe(kind="constant", held_out_text=[tmp_path / "other.txt"])


@needs_modes
def test_tokens_can_be_read_by_their_owner_alone(run, recipe, corpus, cli, tmp_path):
    folder = run("a", recipe, stop_after=1).folder
    cli("prepare", corpus, "--out", tmp_path / "prepared")
    copies = [path for path, content in contents(tmp_path).items() if b"sat on" in content and path.suffix != ".txt"]
    assert len(copies) == 3 and {stat.S_IMODE(path.stat().st_mode) for path in copies} == {0o600}
    assert stat.S_IMODE((folder / "tokens").stat().st_mode) == 0o700


def test_a_finished_run_holds_no_text_and_no_path(run, recipe, tmp_path):
    base = run("base", recipe).folder
    tuned = run("tuned", Recipe().replace(init=base, tokenizer=base, steps=1, batch_size=2, sample_tokens=0)).folder
    for content in (contents(base) | contents(tuned)).values():
        assert b"sat on" not in content and tmp_path.name.encode() not in content


def test_a_path_below_the_home_folder_does_not_tell_its_name(tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(home := tmp_path / "somebody"))
    for folder, name in ((tmp_path / "run", "~/a.txt"), (home / "run", "../a.txt"), (home, "./a.txt")):
        folder.mkdir(parents=True, exist_ok=True)
        assert shareable(home / "a.txt", folder) == name and anchored(name, folder) == home / "a.txt"


@pytest.mark.parametrize("kind", ["text", "conversations"])
def test_a_finished_run_reads_its_text_again_to_go_on_also_when_both_have_moved(run, resume, recipe, tmp_path, kind):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    (home := tmp_path / "first").mkdir()
    for name, count in (("a.txt", 30), ("b.txt", 9)):
        (home / name).write_text(
            count * (json.dumps({"messages": turns} if kind != "text" else {"text": "Hi Ho"}) + "\n")
        )
    recipe, text = recipe.replace(held_out_text=[home / "b.txt"], warmup_steps=0, eval_every=5), home / "a.txt"
    whole = run("whole", recipe, tiny.Bigram(), text)
    run("first/run", recipe.replace(steps=5), tiny.Bigram(), text)
    folder = home.rename(tmp_path / "second") / "run"
    resume(tiny.Bigram(), None, Recipe.load(folder / "recipe.toml").replace(steps=10), out=folder)
    tiny.assert_identical(whole.folder, folder)
    assert not list(folder.glob("*tokens"))


def test_other_text_is_refused_when_a_finished_run_needs_its_own(cli, corpus, tmp_path):
    flags = [*tiny.FLAGS, "--steps=2", "--schedule=constant", "--out"]
    cli("train", corpus, *flags, tmp_path / "file")
    cli("train", "-", *flags, tmp_path / "piped", stdin=tiny.TEXT.encode())
    corpus.write_text(changed := tiny.TEXT.replace("cat", "rat", 1), encoding="utf-8")
    longer, anew = ["train", "--resume", "--steps=4", "--out"], ["train", "--out", tmp_path / "new", "--init"]
    for command in (longer, anew):
        assert "corpus.txt has changed" in cli(*command, tmp_path / "file", status=1).err
    assert "standard input, and keeps no copy" in cli(*anew, tmp_path / "piped", status=1).err
    assert "does not give the tokens" in cli(*longer, tmp_path / "piped", stdin=changed.encode(), status=1).err
    assert not (tmp_path / "piped/tokens").exists()
    cli(*longer, tmp_path / "piped", stdin=tiny.TEXT.encode())
    assert len(tiny.metrics(tmp_path / "piped")) == 4


@pytest.mark.parametrize(
    ("owner", "name"), [(data, "write_tokens"), (run_folder, "write_record"), (Loop, "run")], ids=lambda x: str(x)[:12]
)
def test_after_a_kill_before_the_first_step_the_same_command_starts_again(
    run, recipe, tmp_path, monkeypatch, owner, name
):
    plain = getattr(owner, name)

    def as_a_kill_leaves_it(*arguments):
        if not (tmp_path / "killed").exists():
            shutil.copytree(tmp_path / "whole", tmp_path / "killed")
        return plain(*arguments)

    monkeypatch.setattr(owner, name, as_a_kill_leaves_it)
    tiny.assert_identical(run("whole", recipe).folder, run("killed", recipe).folder)
    assert {path.name for path in (tmp_path / "killed").iterdir()} == {p.name for p in (tmp_path / "whole").iterdir()}


@needs_modes
def test_a_runs_files_keep_their_modes_and_best_is_not_written_through_a_link(run, resume):
    folder = run("a", tiny.recipe(eval_every=5), stop_after=5).folder
    (folder / "model.safetensors").chmod(0o600)
    resume(out=folder)
    assert stat.S_IMODE((folder / "model.safetensors").stat().st_mode) == 0o600
    before = contents(folder / "best") | contents(folder / "checkpoints")
    assert Path.samefile(folder / "tokenizer.json", folder / "best/tokenizer.json")
    CharTokenizer("ab").save(folder)
    assert contents(folder / "best") | contents(folder / "checkpoints") == before
