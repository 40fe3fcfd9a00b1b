import gc
import json
import math
import threading

import numpy as np
import pytest

from tests.training import tiny
from tinygrad_gpt import no_grad
from tinygrad_gpt.models import GPT2, load_model
from tinygrad_gpt.text import CharTokenizer, load_tokenizer
from tinygrad_gpt.training import Recipe, evaluate, memory, setup, train
from tinygrad_gpt.training.console import Console
from tinygrad_gpt.training.data import prepare_folder
from tinygrad_gpt.training.loop.step import Stepper
from tinygrad_gpt.training.recipe.optimizers import build_optimizers


@pytest.fixture
def examples(tmp_path):
    """Completions of very unequal lengths."""
    records = [{"prompt": f"{n}:", "completion": "ab" * (n % 6) + "."} for n in range(40)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    return tmp_path / "pairs.jsonl"


def test_a_run_learns_and_leaves_a_folder_that_is_a_model(run, capsys):
    result = run("a", tiny.recipe(steps=60, lr=1e-2, plot=True, sample_tokens=20, sample_every=30, save_every=2000))
    rows = result.metrics
    assert [row["step"] for row in rows] == list(range(1, 61))
    assert rows[0].keys() == {"step", "loss", "lr", "grad_norm", "tokens_per_second"}
    assert rows[0]["loss"] == pytest.approx(math.log(256), abs=0.1) and rows[-1]["val_loss"] < 3
    assert (result.folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert Recipe.load(result.folder / "recipe.toml") == result.recipe
    np.testing.assert_array_equal(load_model(result)([1, 2]).numpy(), result.model([1, 2]).numpy())
    assert load_tokenizer(result.folder).encode("a") == [97]
    printed = capsys.readouterr()
    assert "sample at step 30" in printed.err and f"tinygrad-gpt sample {result.folder}" in printed.out


def test_the_last_held_out_loss_is_that_of_the_whole_last_tenth(run):
    result = run("a", tiny.recipe(eval_tokens=32))
    tokens = list(tiny.TEXT.encode())
    tokens = tokens[int(0.9 * len(tokens)) :]
    windows = [tokens[start : start + 17] for start in range(0, len(tokens) - 1, 16)]
    with no_grad():
        total = sum(result.model.loss(w[:-1], w[1:]).item() * (len(w) - 1) for w in windows)
    assert result.val_loss == pytest.approx(total / (len(tokens) - 1), abs=1e-5)


def test_evaluating_saving_and_sampling_do_not_change_the_run(run):
    plain = run("a", tiny.recipe(dropout=0.1))
    busy = run("b", tiny.recipe(dropout=0.1, eval_every=1, save_every=1, sample_every=3, sample_tokens=5))
    np.testing.assert_equal(tiny.weights(plain.folder), tiny.weights(busy.folder))


def test_a_module_of_the_users_own_trains_and_keeps_its_weights(run, capsys):
    result = run("a", tiny.recipe(steps=30, lr=0.05), tiny.Bigram())
    assert result.val_loss < 3 and "load_state_dict" in capsys.readouterr().out
    again = tiny.Bigram()
    again.load_state_dict(tiny.weights(result.folder))
    np.testing.assert_array_equal(again.out.weight.numpy(), result.model.out.weight.numpy())


def test_a_changed_model_that_no_folder_describes_keeps_its_weights(run):
    class Mine(GPT2):
        pass

    result = run("a", model=Mine.from_preset("mini", **tiny.SHAPE))
    np.testing.assert_array_equal(tiny.weights(result.folder)["norm.weight"], result.model.norm.weight.numpy())


def test_with_no_text_it_trains_on_pythons_help(run, capsys):
    assert run("a", tiny.recipe(steps=1, held_out=0), text=None).step == 1
    assert "Python's help text" in capsys.readouterr().err


def test_it_runs_outside_the_main_thread(run, tmp_path):
    thread = threading.Thread(target=run, args=["a"])
    thread.start()
    thread.join()
    assert len(tiny.metrics(tmp_path / "a")) == 10


def test_accumulation_with_unequal_targets_equals_one_large_batch(run, examples):
    whole = run("a", tiny.recipe(batch_size=6), text=examples)
    tiny.assert_close(whole.folder, run("b", tiny.recipe(batch_size=2, accumulate=3), text=examples).folder, 1e-5)


def test_only_completions_count_in_the_loss(run, examples):
    result = run("a", text=examples)
    total = count = 0
    for n in range(36, 40):
        prompt, completion = f"{n}:".encode(), ("ab" * (n % 6) + ".").encode()
        ids = list(prompt + completion)
        total += result.model.loss(ids[:-1], [-100] * (len(prompt) - 1) + list(completion)).item() * len(completion)
        count += len(completion)
    assert result.val_loss == pytest.approx(total / count, abs=1e-5)


@pytest.mark.filterwarnings("error:generation reads the whole window")  # its samples keep the cache
def test_recomputation_gives_the_same_run_with_dropout(run):
    recomputed = run("b", tiny.recipe(dropout=0.2, recompute=True, sample_tokens=3))
    tiny.assert_close(run("a", tiny.recipe(dropout=0.2)).folder, recomputed.folder, 1e-5)
    assert "forward" not in vars(recomputed.model.blocks[0])


def test_a_run_lets_go_of_its_optimizer_and_its_token_files_at_once(run):
    run("a")  # a first import may keep the frames that led to it
    gc.collect()
    gc.disable()
    try:
        model = run("b").model
        assert not [x for x in gc.get_objects() if type(x) is Stepper and x.model is model]
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["cosine", "linear", "constant"])
@pytest.mark.parametrize("warmup", [0, 3, 50])
def test_schedule_edges_give_finite_rates_above_zero(run, kind, warmup):
    rates = [row["lr"] for row in run("a", tiny.recipe(steps=3, warmup_steps=warmup, kind=kind), tiny.Bigram()).metrics]
    assert all(0 < rate <= 3e-3 for rate in rates) and rates[0] == pytest.approx(3e-3 / max(1, warmup))


def test_each_group_has_its_own_rate(run):
    before = tiny.Bigram()
    after = run("a", tiny.recipe(embedding_lr=0), tiny.Bigram()).model
    assert (after.embedding.weight.numpy() == before.embedding.weight.numpy()).all()
    assert (after.out.weight.numpy() != before.out.weight.numpy()).all()


@pytest.mark.parametrize("hidden_lr", [None, 0.02])
def test_muon_trains_a_llama_with_a_rate_for_each_group(run, hidden_lr):
    rates = {"hidden_lr": hidden_lr, "embedding_lr": 0.1, "head_lr": 0.05, "lr": 0.01}
    recipe = tiny.recipe(preset="llama-mini", tie_embeddings=False, name="muon", kind="linear", steps=40, **rates)
    result = run("a", recipe)
    assert result.val_loss < 2 and type(load_model(result.folder)).__name__ == "Llama"
    muon, adamw = build_optimizers(result.model, result.recipe)
    in_blocks = {parameter for parameter in result.model.blocks.parameters() if parameter.ndim == 2}
    assert [(set(group["params"]), group["lr"]) for group in muon.param_groups] == [(in_blocks, hidden_lr or 0.01)]
    assert [group["lr"] for group in adamw.param_groups] == [0.1, 0.05, 0.01]


@pytest.mark.parametrize("recompute", [False, True])
def test_lora_trains_only_adapters_and_saves_them_merged(run, corpus, recompute):
    base = run("a", tiny.recipe(steps=60, name="muon", lr=0.02))
    corpus.write_text(tiny.TEXT[::-1], encoding="utf-8")
    recipe = Recipe().replace(init=base.folder, lora=2, steps=40, lr=0.02, plot=False, recompute=recompute)
    tuned = run("b", recipe.replace(sample_tokens=0))
    assert tuned.val_loss < evaluate(base.model, corpus).loss - 0.5
    for name, tensor in base.model.named_state().items():
        np.testing.assert_array_equal(tuned.model.named_state()[name].numpy(), tensor.numpy())
    np.testing.assert_allclose(load_model(tuned.folder)([1, 2]).numpy(), tuned.model([1, 2]).numpy(), atol=1e-5)


def test_a_step_that_is_not_finite_is_named_and_skipped(run, capsys):
    result = run("a", model=tiny.Bigram(broken_calls=[3]))
    assert "step 3: not finite" in capsys.readouterr().err
    assert [(row["step"], row["loss"]) for row in result.metrics if row.get("skipped")] == [(3, None)]
    assert math.isfinite(result.val_loss)


@pytest.mark.parametrize("steps", [30, 5])
def test_a_loss_that_stays_nan_stops_the_run_and_spares_the_checkpoint(run, tmp_path, steps):
    recipe = tiny.recipe(steps=steps, save_every=1, held_out=0)
    good = run("a", recipe, tiny.Bigram(), stop_after=2)
    with pytest.raises(FloatingPointError, match=r"since step 3.*checkpoint of step 2 is intact"):
        run("b", recipe, tiny.Bigram(broken_calls=range(3, 99)))
    np.testing.assert_equal(tiny.weights(tmp_path / "b"), tiny.weights(good.folder))


def test_a_rate_that_blows_up_never_saves_broken_weights(run, tmp_path):
    with pytest.raises(FloatingPointError, match="lower --lr"):
        run("a", tiny.recipe(lr=1e30, steps=40, save_every=1))
    assert all(np.isfinite(array).all() for array in tiny.weights(tmp_path / "a").values())


@pytest.mark.parametrize("changes", [{"data.tokenizer": "char"}, {"data.tokenizer": "bpe", "data.vocab_size": 270}])
def test_a_learned_tokenizer_travels_with_the_model_into_fine_tuning(run, changes):
    first = run("a", tiny.recipe(changes, steps=20, lr=1e-2))
    assert first.model.config.vocab_size == load_tokenizer(first.folder).vocab_size != 256
    second = run("b", Recipe().replace(init=first.folder, steps=3, batch_size=4, plot=False, dropout=0.1))
    assert second.metrics[0]["loss"] < first.metrics[0]["loss"] - 0.3
    assert second.tokenizer.description == first.tokenizer.description and second.model.config.dropout == 0.1


def test_token_files_train_as_their_text_does(run, corpus, tmp_path):
    prepare_folder(Recipe().replace(text=corpus).data, tmp_path / "tokens", Console())
    expected = run("a")
    tiny.assert_identical(expected.folder, run("b", text=tmp_path / "tokens").folder)
    (nano := tmp_path / "nano").mkdir()
    ids = np.array(list(tiny.TEXT.encode()), np.uint16)
    ids[: int(0.9 * len(ids))].tofile(nano / "train.bin")
    ids[int(0.9 * len(ids)) :].tofile(nano / "val.bin")
    tiny.assert_identical(expected.folder, run("c", text=nano).folder)
    (ids + 200).tofile(nano / "val.bin")
    with pytest.raises(ValueError, match="holds the id"):
        run("d", tiny.recipe(tokenizer="byte"), text=nano)


def test_the_wrong_tokenizer_is_refused_before_training(run, corpus, tmp_path):
    fine_tune = Recipe().replace(init=run("a").folder)
    prepare_folder(Recipe().replace(text=corpus, tokenizer="char").data, tmp_path / "chars", Console())
    for options in (
        {"recipe": fine_tune.replace(tokenizer="char")},
        {"recipe": fine_tune, "tokenizer": CharTokenizer(tiny.TEXT)},
        {"recipe": fine_tune, "text": tmp_path / "chars"},
        {"model": GPT2.from_preset("mini", **tiny.SHAPE, vocab_size=100)},
    ):
        with pytest.raises(ValueError, match="tokenizer"):
            run("b", **options)
        assert not (tmp_path / "b").exists()


def test_too_little_text_says_how_much_is_enough(run, corpus, tmp_path):
    corpus.write_text("a" * 72)
    with pytest.raises(ValueError, match=r"found 72 tokens.* 73 are needed.*--batch-size or --context"):
        run("a")
    assert not (tmp_path / "a").exists()
    corpus.write_text("a" * 73)
    assert run("a").step == 10


def test_a_batch_too_large_is_refused_with_one_that_fits(run, monkeypatch):
    monkeypatch.setattr(memory, "OVERHEAD", 0)
    monkeypatch.setattr(memory, "available", lambda *_: 2e6)
    with pytest.raises(MemoryError, match=r"needs about .* GB.*--batch-size \d+ --accumulate \d+") as refusal:
        run("a", tiny.recipe(batch_size=120))
    words = str(refusal.value).replace(".", "").split()
    size, passes = (int(words[words.index(flag) + 1]) for flag in ("--batch-size", "--accumulate"))
    assert size * passes == 120 and run("a", tiny.recipe(batch_size=size, accumulate=passes, steps=1)).step == 1


@pytest.mark.parametrize("changes", [{"num_layers": 10**8}, {"embed_dim": 10**6}, {"batch_size": 10**9}])
def test_absurd_sizes_are_refused_at_once(run, changes):
    with pytest.raises(MemoryError, match="GB"):
        run("a", tiny.recipe(**changes))


def test_nothing_is_ever_overwritten(run, corpus, tmp_path, monkeypatch):
    first = run("a")
    with pytest.raises(FileExistsError, match="--resume"):
        run("a")
    with pytest.raises(FileExistsError, match="not empty"):
        run(".")
    assert len(first.metrics) == 10
    monkeypatch.chdir(tmp_path)
    assert len({train(tiny.Bigram(), corpus, tiny.recipe(steps=1)).folder for _ in range(3)}) == 3


def test_evaluate_states_loss_perplexity_and_bits_per_byte(run, corpus):
    model = run("a", tiny.recipe({"data.tokenizer": "bpe", "data.vocab_size": 270})).model
    corpus.write_text(text := "the cat and the café dog sat on a mat and slept on", encoding="utf-8")
    ids = model.tokenizer.encode(text)
    losses = [
        model.loss(ids[max(0, i - 4) : i], [-100] * (min(i, 4) - 1) + [ids[i]]).item() for i in range(1, len(ids))
    ]
    result = evaluate(model, corpus, window=4, stride=1)
    assert (result.tokens, result.loss) == (len(losses), pytest.approx(np.mean(losses), abs=1e-5))
    assert result.perplexity == pytest.approx(math.exp(result.loss))
    scored = len(model.tokenizer.decode(ids[1:]).encode())
    assert result.bits_per_byte == pytest.approx(sum(losses) / math.log(2) / scored, abs=1e-5)
    for options in ({"window": 17}, {"window": 0}, {"stride": 17}):
        with pytest.raises(ValueError, match="must be from 1 to"):
            evaluate(model, corpus, **options)


def test_the_memory_estimate_counts_the_activations_around_adapters():
    from tinygrad_gpt.nn import add_lora

    model, recipe = GPT2.from_preset("mini"), Recipe().replace(context=64)
    plain = memory.estimate(model, recipe, 4, recompute=False)
    assert memory.estimate(add_lora(model, 2), recipe, 4, recompute=False).per_row == plain.per_row


def test_an_optimizer_that_would_train_nothing_is_refused(run):
    from tinygrad_gpt import nn, optim

    model = tiny.Bigram()
    with pytest.raises(ValueError, match="holds none"):
        run("a", model=model, optimizer=optim.SGD(tiny.Bigram().parameters()))
    with pytest.raises(ValueError, match=r"nn\.add_lora\(model, 2\)"):
        run("a", tiny.recipe(lora=2), model, optimizer=optim.SGD(model.parameters()))
    run("a", tiny.recipe(lora=2), nn.add_lora(model, 2), optimizer=optim.SGD(model.parameters()))
    assert model.out.lora_b.any()


def test_bfloat16_on_the_cpu_keeps_master_weights_and_resumes_exactly(run, resume):
    recipe = tiny.recipe(dtype="bfloat16", lr=0.01)
    whole, steps = run("whole", recipe), []
    half = run("parts", recipe, stop_after=5)
    assert resume(out=half.folder, callbacks=[steps.append]).metrics[-1]["val_loss"] == whole.val_loss
    assert whole.model.dtype == "bfloat16"
    assert {state["master"].dtype.name for state in steps[-1].optimizers[0].state.values()} == {"float32"}
    assert whole.val_loss == pytest.approx(run("float32", tiny.recipe(lr=0.01)).val_loss, abs=0.02)


@pytest.mark.parametrize(("faster", "dtype"), [(True, "auto"), (False, "auto"), (True, "float32")])
def test_auto_is_float32_on_the_cpu_and_the_run_says_when_bfloat16_is_faster(run, monkeypatch, capsys, faster, dtype):
    monkeypatch.setattr(setup, "bfloat16_is_faster", lambda: faster)
    monkeypatch.setattr(setup, "WIDE_ENOUGH_FOR_BFLOAT16", 16)
    assert run("a", tiny.recipe(steps=1, dtype=dtype)).model.dtype == "float32"
    assert ("train.dtype=bfloat16" in capsys.readouterr().err) == (faster and dtype == "auto")
