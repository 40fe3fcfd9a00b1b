"""`--minutes`, `--epochs`, `--held-out` and the closing advice. The machine's speed is made up, so nothing is timed."""

import json
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest

from tests.training import tiny
from tinygrad_gpt import reference
from tinygrad_gpt.models import GPT2, load_model
from tinygrad_gpt.text.batches import Dataset
from tinygrad_gpt.text.token_files import Tokens
from tinygrad_gpt.training import Recipe, evaluate, planning, setup, trainer
from tinygrad_gpt.training.parallel import World
from tinygrad_gpt.training.planning import rule, timing

OPEN = Recipe().replace(plot=False, sample_tokens=0)
SECONDS_A_STEP = timing.seconds_a_step
QUIET = ("--device=cpu", "--set=train.plot=false", "--set=train.sample_tokens=0")


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path, corpus):
    """A slow one, on which getting ready takes no time. The trial steps are really taken."""
    machine, trial = SimpleNamespace(step_seconds=10.0), timing.seconds_a_step
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "flops_a_second", lambda *_: 1e8)
    monkeypatch.setattr(timing, "seconds_a_step", lambda *given: trial(*given[:-1], 0) and machine.step_seconds)
    for module in (planning, trainer):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: 0.0))
    return machine


def test_a_plan_is_printed_and_repeats_and_resumes_exactly_on_a_machine_of_another_speed(cli, tmp_path, machine):
    command = ("train", "corpus.txt", "--minutes=1", *QUIET)
    assert re.search(r"Plan:.*\[model\].*embed_dim=\d+.*steps=5", cli(*command, "--out=whole").err, re.DOTALL)
    cli(*command, "--out=parts", "--stop-after=2")
    machine.step_seconds = 1.0
    assert "--minutes 2" in cli("train", "--minutes=2", "--out=parts", "--resume", status=1).err
    cli(*command, "--out=parts", "--resume")
    cli("train", "--recipe=whole/recipe.toml", "--out=again", "--device=cpu")
    for name in ("parts", "again"):  # the repeat took no trial steps, so those left no trace
        tiny.assert_identical(tmp_path / "whole", tmp_path / name)


def test_python_resumes_with_the_arguments_that_it_began_with(run):
    run("a", OPEN, minutes=1, stop_after=1)
    assert run("a", OPEN, minutes=1, resume=True).step == 5


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--steps=2 --batch-size=12 --optimizer=adamw", {"train.steps": 2, "optimizer.hidden_lr": None}),
        ("--lr=0.002 --dropout=0 --context=8", {"optimizer.lr": 0.002, "model.dropout": 0, "model.max_seq_len": 8}),
        ("--preset=mini --tokenizer=char", {"model.embed_dim": 128, "data.tokenizer": "char", "data.vocab_size": None}),
        ("--vocab-size=260 --set=model.embed_dim=100", {"model.vocab_size": 260, "model.embed_dim": 100}),
        ("--set=model.bias=false --set=model.num_heads=5", {"model.preset": "mini", "model.num_heads": 5}),
        ("--set=model.tie_embeddings=true", {"model.tie_embeddings": True, "model.embedding_std": 0.02}),
        ("--recipe=speedrun --batch-size=8", {"model.embed_dim": 96, "train.steps": 5, "schedule.warmup_steps": 10}),
    ],
)
def test_what_the_user_gives_wins(cli, flags, expected):
    cli("train", "corpus.txt", "--minutes=1", *QUIET, *flags.split(), "--out=run", "--stop-after=1")
    stored = Recipe.load("run/recipe.toml").flat()
    assert {key: stored.get(key) for key in expected} == expected


def test_a_trained_model_keeps_its_size_and_tokenizer_and_stops_after_a_few_epochs(cli, run, machine):
    first, machine.step_seconds = run("first"), 1e-4
    printed = cli("train", "--init=first", "--minutes=100", *QUIET, "--out=second")
    assert load_model("second").config == first.model.config and "ends early" in printed.err
    assert re.search(rf"read the text {rule.FINE_TUNING_EPOCHS}\.\d times", printed.out)
    assert "More text would help most.\nSample" in printed.out  # since more minutes would give no more steps


def test_the_tokenizer_of_a_long_text_is_learned_from_all_parts_of_it_and_repeats(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(rule, "vocab_sample_bytes", lambda _: 10_000)
    (tmp_path / "long.txt").write_text(" first" * 4000 + " last" * 4000)
    assert "vocab_sample=0.23" in cli("train", "long.txt", "--minutes=1", *QUIET, "--out=run").err
    assert len(load_model("run").tokenizer.encode(" first last")) == 2
    cli("train", "--recipe=run/recipe.toml", "--out=again", "--device=cpu")
    tiny.assert_identical(tmp_path / "run", tmp_path / "again")


def test_the_context_fits_the_conversations(cli, tmp_path):
    for name, words in (("short", 20), ("long", 300)):
        turns = [{"role": "user", "content": "a " * words}, {"role": "assistant", "content": "b"}]
        (tmp_path / f"{name}.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 3)
    for flags in ("short.jsonl", "long.jsonl --context=512 --out=base", "long.jsonl --init=base"):
        printed = cli("train", *flags.split(), "--minutes=1", *QUIET, "--stop-after=1").err
        assert "3 conversations\n" in printed  # and none is cut


def test_the_time_of_a_step_is_that_of_examples_of_average_length(monkeypatch):
    lengths, clock = np.resize([11, 51, 91], 60), [0.0]
    starts = np.cumsum(lengths) - lengths
    data = Dataset(
        Tokens([np.zeros(lengths.sum(), int)]), 128, np.stack([starts, starts + 1, starts + lengths], axis=1)
    )
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[-1]))
    model, recipe = tiny.Bigram(), OPEN.replace(batch_size=1)
    model.embedding.register_forward_hook(lambda _, ids, __: clock.append(clock[-1] + ids[0].size))  # a second a token
    assert SECONDS_A_STEP(model, data, recipe, World(), 0) == pytest.approx(50, abs=0.5)


@pytest.mark.parametrize(
    ("faster", "given", "own", "dtype"),
    [
        (True, None, False, "bfloat16"),
        (False, None, False, "auto"),
        (True, "float32", False, "float32"),
        (True, None, True, "auto"),
    ],
)
def test_minutes_choose_bfloat16_where_the_cpu_makes_it_faster(run, monkeypatch, faster, given, own, dtype):
    monkeypatch.setattr(setup, "bfloat16_is_faster", lambda: faster)
    monkeypatch.setattr(setup, "WIDE_ENOUGH_FOR_BFLOAT16", 16)
    model = GPT2.from_preset("mini", **tiny.SHAPE) if own else None
    with reference():  # bfloat16's kernels take long to compile, and have their own tests
        result = run("a", OPEN.replace(dtype=given), model, minutes=0.5)
    assert Recipe.load(result.folder / "recipe.toml").train.dtype == dtype
    assert result.model.dtype == dtype.replace("auto", "float32")


def test_a_module_of_ones_own_gets_only_its_steps(run):
    result = run("a", OPEN.replace(batch_size=2, held_out=0), tiny.Bigram(), minutes=1)
    assert (result.step, result.recipe.optimizer.name) == (5, "adamw")


def test_standard_input_is_planned_for_as_a_file_is(cli, tmp_path):
    for name, source in (("file", "corpus.txt"), ("piped", "-")):
        cli("train", source, "--minutes=1", *QUIET, "--out", name, stdin=tiny.TEXT.encode("utf-16"))
    tiny.assert_identical(tmp_path / "file", tmp_path / "piped")


def test_the_rule_never_shrinks_the_model_for_more_text_or_more_time():
    sizes = np.array(
        [
            [math.prod(rule.shape(int(tokens), flops)) for flops in np.logspace(8, 20, 25)]
            for tokens in np.logspace(2, 11, 19)
        ]
    )
    assert (np.diff(sizes, axis=0) >= 0).all() and (np.diff(sizes, axis=1) >= 0).all() and sizes[0, 0] < sizes[-1, -1]


def test_epochs_are_passes_over_the_text(cli):
    cli("train", "corpus.txt", *tiny.FLAGS, "--epochs=1.5", "--batch-size=16", "--accumulate=2", "--out=run")
    stored, tokens = Recipe.load("run/recipe.toml"), int(0.9 * len(tiny.TEXT.encode()))
    assert stored.train.steps == math.ceil(1.5 * (tokens // 16) / 32) and stored.schedule.warmup_steps == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--minutes=0", "above 0"),
        ("--minutes=nan", "above 0"),
        ("--epochs=inf", "above 0"),
        ("--minutes=1e308", "at most a million"),
        ("--epochs=1 --steps=800", "give one"),
        ("--held-out=0.05", "data.held_out"),
        ("--held-out=absent.txt", "no file or folder"),
        ("--held-out=.", "also in the text to train on"),
    ],
)
def test_mistakes_are_refused_and_leave_nothing(cli, tmp_path, flags, message):
    assert message in cli("train", "corpus.txt", *flags.split(), *QUIET, "--out=run", status=1).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("tokenizer", ["byte", "bpe"])
def test_named_held_out_text_is_scored_as_eval_scores_it_and_outlives_its_file(cli, tmp_path, tokenizer):
    (held_out := tmp_path / "held-out.txt").write_text("a café sat on the zebra.\n" * 30, encoding="utf-8")
    flags = (*tiny.FLAGS, "--steps=2", "--held-out=held-out.txt", f"--tokenizer={tokenizer}", "--out=run")
    began = cli("train", "corpus.txt", *flags, "--stop-after=1")
    assert f"{len(load_model('run').tokenizer.encode(tiny.TEXT)):,} tokens to train on" in began.err
    moved = held_out.rename(tmp_path / "moved.txt")
    score = re.search(r"Score: (\S+) bits per byte", cli("train", "--resume", "--out=run").out)[1]
    assert float(score) == pytest.approx(evaluate(load_model("run"), moved).bits_per_byte, abs=1e-3)


def test_the_advice_tells_a_short_run_from_one_that_overfitted(cli, tmp_path):
    noise = "".join(np.random.default_rng(0).choice(list("abcdefgh"), 400))
    (tmp_path / "noise.txt").write_text(noise)
    short = cli("train", "corpus.txt", *tiny.FLAGS, "--steps=3", "--out=short").out
    assert "did not overfit. Use short." in short and "More time" in short
    long = cli("train", "noise.txt", *tiny.FLAGS, "--steps=600", "--eval-every=50", "--lr=0.01", "--out=long").out
    assert re.search(r"overfitted.*Use long.best.*More text.*sample long.best", long, re.DOTALL)
    assert "No text was held out" in cli("train", "noise.txt", *tiny.FLAGS, "--steps=1", "--set=data.held_out=0").out
