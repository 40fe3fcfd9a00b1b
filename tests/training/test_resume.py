import errno
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.training import tiny
from tinygrad_gpt import optim
from tinygrad_gpt.models import load_model
from tinygrad_gpt.text import writing
from tinygrad_gpt.training import Recipe, run_folder
from tinygrad_gpt.training.run_folder import checkpoints

FIXTURE = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize(
    "changes", [{}, {"accumulate": 2, "tokenizer": "bpe"}, {"name": "muon", "kind": "linear"}, {"dtype": "bfloat16"}]
)
def test_five_steps_and_five_more_equal_ten_bit_for_bit(run, resume, changes):
    recipe = tiny.recipe(dropout=0.1, eval_every=3, **changes)
    half = run("b", recipe, stop_after=5)
    assert (half.step, resume(out=half.folder).step) == (5, 10)
    tiny.assert_identical(run("a", recipe).folder, half.folder)
    assert resume(out=half.folder).step == 10 == len(half.metrics)


@pytest.mark.parametrize("lora", [None, 2])
def test_a_fine_tune_resumes_after_its_initial_model_has_gone(run, resume, lora):
    base = run("base").folder
    recipe = Recipe().replace(init=base, lora=lora, steps=6, batch_size=4, dropout=0.1, plot=False, sample_tokens=0)
    whole, half = run("a", recipe), run("b", recipe, stop_after=3)
    shutil.rmtree(base)
    tiny.assert_identical(whole.folder, resume(out=half.folder).folder)


def test_a_users_own_model_and_optimizer_resume(run, resume):
    def own():
        model = tiny.Bigram()
        return {"model": model, "optimizer": optim.SGD(model.parameters(), lr=0.1, momentum=0.9)}

    half = run("b", stop_after=4, **own())
    with pytest.raises(ValueError, match="its own model"):
        resume(out=half.folder)
    with pytest.raises(ValueError, match="its own optimizer"):
        resume(tiny.Bigram(), out=half.folder)
    tiny.assert_identical(run("a", **own()).folder, resume(out=half.folder, **own()).folder)


def test_a_failure_at_any_point_of_any_save_loses_nothing(run, resume, tmp_path, monkeypatch):
    """Every step of a save that touches the disk fails in turn, as on a full disk."""
    recipe = tiny.recipe(steps=3, save_every=1, eval_every=2, dropout=0.1, num_layers=1, eval_tokens=16, held_out=0.01)
    calls, failing = [], 0

    def sometimes_full(function):
        def call(*arguments, **options):
            calls.append((arguments[0] == tmp_path / "a", len(arguments)))
            if len(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments, **options)

        return call

    monkeypatch.setattr(writing, "sync", sometimes_full(lambda _: None))
    for module, name in ((Path, "replace"), (checkpoints, "write_weights"), (run_folder, "append_metrics")):
        monkeypatch.setattr(module, name, sometimes_full(getattr(module, name)))
    whole = run("a", recipe).folder
    second, third = [index for index, call in enumerate(calls, 1) if call == (True, 2)][1:]
    for failing in range(second, third + 1):
        calls.clear()
        with pytest.raises(OSError, match=r"No space left.*is intact.*--resume"):
            run(f"b{failing}", recipe)
        load_model(tmp_path / f"b{failing}")
        tiny.assert_identical(whole, resume(out=tmp_path / f"b{failing}").folder)


def test_rows_past_the_checkpoint_and_half_a_row_are_dropped(run, resume):
    half = run("b", stop_after=5)
    with (half.folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "loss": 1}\n{"step": 7, "lo')
    tiny.assert_identical(run("a").folder, resume(out=half.folder).folder)


def test_a_run_that_died_before_its_first_checkpoint_starts_again(run, resume):
    half = run("b", stop_after=5)
    shutil.rmtree(half.folder / "checkpoints")
    for name in ("config.json", "model.safetensors"):
        (half.folder / name).unlink()
    with pytest.raises(FileNotFoundError, match="no checkpoint yet"):
        load_model(half.folder)
    tiny.assert_identical(run("a").folder, resume(out=half.folder).folder)


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_the_step_that_it_arrived_in(run, resume, tmp_path, number, raised):
    class Interrupted(tiny.Bigram):
        def loss(self, ids, targets):
            if self.calls == 3:
                signal.raise_signal(number)
                signal.raise_signal(number)  # as a launcher echoes it
            return super().loss(ids, targets)

    handler = signal.getsignal(number)
    with pytest.raises(raised):
        run("b", model=Interrupted())
    assert signal.getsignal(number) is handler
    assert checkpoints.Checkpoints(tmp_path / "b").steps() == [4]
    tiny.assert_identical(run("a", model=tiny.Bigram()).folder, resume(tiny.Bigram(), out=tmp_path / "b").folder)


def test_the_latest_and_the_best_are_kept(run, resume, corpus):
    corpus.write_text("a" * 900 + "aaab" * 25)  # what is held out first gains from training, and then suffers
    recipe = tiny.recipe(steps=60, eval_every=5, lr=1e-2, kind="constant")
    result = resume(out=run("a", recipe, stop_after=50).folder)
    best = min((row["val_loss"], row["step"]) for row in result.metrics if "val_loss" in row)[1]
    kept = checkpoints.Checkpoints(result.folder)
    assert best < 50 and kept.steps() == [best, 60]
    np.testing.assert_equal(tiny.weights(result.folder / "best"), tiny.weights(kept.path(best)))


def test_changed_data_is_refused_by_name_and_moved_data_is_not(run, resume, corpus, tmp_path):
    half = run("b", stop_after=2)
    corpus.write_text(tiny.TEXT.replace("cat", "rat", 1), encoding="utf-8")
    with pytest.raises(ValueError, match=r"corpus\.txt has changed"):
        resume(out=half.folder)
    (tmp_path / "moved.txt").write_text(tiny.TEXT, encoding="utf-8")
    assert resume(None, tmp_path / "moved.txt", out=half.folder, stop_after=4).step == 4
    assert resume(out=half.folder).step == 10


@pytest.mark.parametrize("changes", [{"lr": 0.5}, {"steps": 20}, {"batch_size": 8}, {"num_layers": 3}, {"seed": 1}])
def test_conflicting_settings_are_refused_by_name(run, changes):
    run("a", stop_after=2)
    with pytest.raises(ValueError, match=rf"\.{next(iter(changes))}\b.* but the run has"):
        run("a", tiny.recipe(**changes), resume=True)


def test_an_edit_to_the_runs_recipe_is_refused_like_a_flag(run, resume):
    path = run("a", stop_after=2).folder / "recipe.toml"
    path.write_text(path.read_text().replace("lr = 0.003", "lr = 0.5"))
    with pytest.raises(ValueError, match=r"recipe\.toml has been edited.*optimizer\.lr"):
        resume(out=path.parent)


def test_settings_that_change_nothing_learned_may_differ(run):
    run("b", tiny.recipe(kind="constant", steps=6), stop_after=3)
    resumed = run("b", tiny.recipe(kind="constant", batch_size=2, accumulate=2, save_every=1), resume=True)
    tiny.assert_close(run("a", tiny.recipe(kind="constant")).folder, resumed.folder, 1e-5)


def test_a_second_process_on_the_run_is_refused(run, resume):
    half = run("a", stop_after=2)
    with run_folder.locked(half.folder), pytest.raises(BlockingIOError, match="another process"):
        resume(out=half.folder)


def test_a_missing_run_a_newer_one_and_a_damaged_one_are_named(run, resume, tmp_path):
    with pytest.raises(FileNotFoundError, match="no run to resume"):
        resume(out=tmp_path / "absent")
    folder = run("a", stop_after=2).folder
    os.truncate(folder / "checkpoints/step-0000002/state.safetensors", 100)
    with pytest.raises(ValueError, match="step-0000002 is damaged"):
        resume(out=folder)
    (folder / "run.json").write_text('{"format": 3}')
    with pytest.raises(ValueError, match=r"format 3.*upgrade"):
        resume(out=folder)


def test_the_run_of_format_1_still_resumes(resume, tmp_path):
    """Never make this fixture again: it stands for the runs that users already have."""
    shutil.copytree(FIXTURE / "run-format-1", tmp_path / "run")
    losses = [row["loss"] for row in resume(out=tmp_path / "run").metrics]
    assert losses == pytest.approx(json.loads((FIXTURE / "run-format-1-losses.json").read_text()), abs=1e-4)


@pytest.mark.parametrize("left", ["", "best"])
def test_a_run_that_lost_its_checkpoints_keeps_its_weights_and_metrics(run, resume, left):
    folder = run("a", tiny.recipe(eval_every=2), stop_after=5).folder
    shutil.rmtree(folder / "checkpoints")
    if left:
        (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="no checkpoint to resume from") as raised:
        resume(out=folder)
    assert str(raised.value).endswith(f"--init {folder / left}") and len(tiny.metrics(folder)) == 5


def test_only_a_damaged_checkpoint_with_one_before_it_is_to_be_deleted(run, resume):
    kept = checkpoints.Checkpoints(run("a", stop_after=2).folder)
    (kept.path(2) / "state.json").write_text("")
    with pytest.raises(ValueError, match=r"no earlier one.*--init"):
        resume(out=kept.run)
    kept.path(1).mkdir()
    with pytest.raises(ValueError, match="delete it"):
        resume(out=kept.run)
    (kept.path(2) / "state.json").unlink()
    (kept.path(2) / "state.json").mkdir()  # it cannot be read, which is no sign of damage
    with pytest.raises(OSError, match=r"state\.json"):
        resume(out=kept.run)


def test_a_signal_that_arrives_as_the_loop_looks_is_counted_whole_or_not_at_all(run, monkeypatch):
    from contextlib import nullcontext

    from tinygrad_gpt.training import loop, parallel

    class Late(list):
        def __bool__(self):
            self.append(signal.SIGTERM)
            return len(self) > 1

    sums = []
    monkeypatch.setattr(loop, "deferred_signals", lambda: nullcontext(Late()))
    monkeypatch.setattr(parallel.World, "sum", lambda _, values: sums.append(values) or np.array(values, float))
    with pytest.raises(SystemExit):
        run("a")
    assert sums == [[False, 0], [True, signal.SIGTERM]]
