"""A run learns all of its examples and none of its held-out text, and saves what it learned."""

import json
import random

import numpy as np
import pytest

from tests.models.families import byte_model
from tests.training import tiny
from tinygrad_gpt.models import GPT2, load_model
from tinygrad_gpt.text.batches import count_targets, split
from tinygrad_gpt.text.token_files import open_tokens
from tinygrad_gpt.training import Recipe, evaluate, evaluation
from tinygrad_gpt.training.loop.step import Stepper

SHORT = Recipe().replace(steps=2, batch_size=2, plot=False, sample_tokens=0)


@pytest.mark.parametrize(("room", "context"), [(512, 302), (64, 64)])
def test_long_completions_are_whole_or_in_windows(run, tmp_path, monkeypatch, room, context):
    (model := byte_model(max_seq_len=room, num_layers=1)).save_pretrained(tmp_path / "base")
    (pairs := tmp_path / "pairs.jsonl").write_text(
        10 * (json.dumps({"prompt": "Go:", "completion": "ab" * 150}) + "\n")
    )
    monkeypatch.setattr(evaluation, "LONGEST_DEFAULT_WINDOW", 100)
    result = evaluate(model, pairs)
    assert (result.tokens, result.window) == (3000, context)
    rows, call = [], Stepper.__call__
    monkeypatch.setattr(Stepper, "__call__", lambda self, step: rows.append(self.data) or call(self, step))
    tuned = run("a", SHORT.replace(init=tmp_path / "base"), text=pairs)
    epoch = rows[0].training_spans(0, 0, len(rows[0].examples))
    assert (tuned.recipe.train.context, count_targets(epoch)) == (context, 2700)
    assert tuned.val_loss == pytest.approx(evaluate(tuned.model, pairs).loss, abs=1e-4)


def test_the_context_fits_named_held_out_examples_too(run, tmp_path):
    byte_model(max_seq_len=512, num_layers=1).save_pretrained(tmp_path / "base")
    for name, length in (("short", 5), ("long", 300)):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"prompt": "a", "completion": "b" * length}))
    recipe = SHORT.replace(init=tmp_path / "base", held_out_text=[tmp_path / "long.jsonl"])
    assert run("a", recipe, text=tmp_path / "short.jsonl").recipe.train.context == 300


@pytest.mark.parametrize("kind", ["text", "text whose end has long tokens", "examples", "prepared"])
def test_bpe_learns_nothing_from_the_held_out_part(run, cli, corpus, tmp_path, kind):
    """Only the held-out part has the letter z."""
    if kind == "examples":
        pairs = [{"prompt": "the cat", "completion": " sat" if n < 18 else " zzzz" * 99} for n in range(20)]
        corpus.write_text("\n".join(map(json.dumps, pairs)))
    elif kind == "text whose end has long tokens":  # so the last tenth of the tokens spells most of the text
        noise = "".join(random.Random(0).choices("abcdefghijklmnop ", k=3000))
        corpus.write_text(" cat" * 50 + noise + " cat cat cat zzzz" * 40 + " cat" * 100)
    else:
        corpus.write_text(tiny.TEXT + " zzzz" * 20, encoding="utf-8")
    if kind == "prepared":
        cli("prepare", corpus, "--tokenizer=bpe", "--vocab-size=300", "--out", tmp_path / "a/tokens")
    else:
        run("a", tiny.recipe({"data.tokenizer": "bpe", "data.vocab_size": 300}), stop_after=1)
    tokenizer = (tokens := open_tokens([tmp_path / "a/tokens"])).tokenizer
    held_out = split(tokens, 16, 0.1)[1]
    targets = held_out.batch(held_out.evaluation_spans())[1]
    assert "zzzz" in tokenizer.decode(targets[targets >= 0])
    assert len(tokenizer.encode(" cat")) == 1 and not any("zz" in token for token in tokenizer.vocabulary())


@pytest.mark.parametrize("name", ["text.txt", "train.bin"])
def test_a_file_is_read_once_under_whichever_names(run, tmp_path, name):
    (folder := tmp_path / "data").mkdir()
    text = tiny.TEXT.encode()
    (path := folder / name).write_bytes(text if name == "text.txt" else np.array(list(text), "<u2").tobytes())
    (link := tmp_path / name).hardlink_to(path)
    tiny.assert_identical(
        run("a", text=path).folder, run("b", text=[path, folder / ".." / "data" / name, link, folder]).folder
    )


@pytest.mark.parametrize("stray", ["test.bin", "train.bin", "val.bin"])
def test_a_stray_token_file_does_not_hide_the_text_beside_it(run, tmp_path, stray):
    (folder := tmp_path / "data").mkdir()
    (folder / "input.txt").write_text(tiny.TEXT, encoding="utf-8")
    np.arange(200, dtype="<u2").tofile(folder / stray)
    with pytest.raises(ValueError, match=f"{stray} may hold tokens, and .*input.txt text"):
        run("a", text=folder)
    for name in ("train.bin", "val.bin"):  # as nanoGPT leaves it
        np.arange(200, dtype="<u2").tofile(folder / name)
    assert run("a", text=folder).step == 10


def test_a_bfloat16_run_saves_its_master_weights(run):
    masters = []

    def note(progress):
        masters.append(progress.optimizers[0].state[progress.model.norm.weight]["master"].copy())

    result = run("a", tiny.recipe(dtype="bfloat16", lr=1e-4), callbacks=[note])
    assert (result.model.norm.weight.numpy() == 1).all() and (masters[-1] != 1).all()
    np.testing.assert_array_equal(load_model(result).norm.weight.numpy(), masters[-1])
    assert {array.dtype.name for array in tiny.weights(result.folder).values()} == {"float32"}


def test_a_run_saves_a_window_and_says_before_its_first_step_what_it_cannot_save(run, capsys):
    model = GPT2.from_preset("mini", **tiny.SHAPE)
    model.blocks[0].attention.set_window(2)
    model.norm.register_forward_hook(lambda *_: None)
    loaded = load_model(run("a", tiny.recipe(recompute=True), model))
    np.testing.assert_allclose(loaded([1, 2, 3, 4]).numpy(), model([1, 2, 3, 4]).numpy(), atol=1e-5)
    model.blocks[1].register_forward_hook(lambda _, __, y: -y)
    capsys.readouterr()
    folder = run("b", model=model).folder
    assert "a hook on blocks.1" in capsys.readouterr().err.partition("step 1/")[0]
    with pytest.raises(FileNotFoundError, match=r"no config\.json describes"):
        load_model(folder)
    with pytest.warns(UserWarning, match=r"a hook on blocks\.1"):
        run("c", model=model, quiet=True)


def test_a_change_during_a_run_leaves_no_config_that_would_load_another_model(run):
    def change(progress):
        if progress.step == 6:
            progress.model.norm.register_forward_hook(lambda _, __, y: -y)

    assert not (run("a", tiny.recipe(save_every=5), callbacks=[change]).folder / "config.json").exists()
