"""What a user types, on the CUDA path: train, resume, sample and eval."""

import functools
import json

import numpy as np
import pytest

from tests.training import tiny
from tinygrad_gpt.models import load_model


@pytest.fixture
def cli(cli, cupy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_text(tiny.TEXT[:2000], encoding="utf-8")
    return cli


def train(cli, out, device, *flags, **options):
    return cli("train", "corpus.txt", *tiny.FLAGS, "--steps=6", f"--out={out}", f"--device={device}", *flags, **options)


def losses(folder):
    return [row["loss"] for row in tiny.metrics(folder)]


def test_train_then_sample_and_eval(cli, tmp_path):
    assert "on cuda" in train(cli, "gpu", "auto", "--batch-size=2", "--accumulate=2").err
    train(cli, "cpu", "cpu", "--batch-size=2", "--accumulate=2")
    np.testing.assert_allclose(losses(tmp_path / "gpu"), losses(tmp_path / "cpu"), rtol=2e-3)
    sample = ["sample", "gpu", "--prompt=the", "--seed=1", "--max-new-tokens=20"]
    assert cli(*sample, "--device=cuda").out == cli(*sample, "--device=cpu").out != ""
    evaluate = ["eval", "gpu", "corpus.txt", "--json"]
    on_cuda, on_cpu = (json.loads(cli(*evaluate, f"--device={device}").out) for device in ("cuda", "cpu"))
    assert on_cuda == pytest.approx(on_cpu, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"optimizer.name": "muon", "train.recompute": True}], ids=str)
def test_a_run_in_bfloat16_resumes_exactly_and_can_go_on_on_the_cpu(cli, tmp_path, changes):
    from tinygrad_gpt.training import train

    run = functools.partial(train, None, "corpus.txt", tiny.recipe(changes, steps=6, dropout=0.1), quiet=True)
    assert run(out="whole", device="cuda").model.dtype == "bfloat16"
    assert load_model(tmp_path / "whole").dtype == np.float32
    for out, device in (("halves", "cuda"), ("moved", "cpu")):
        run(out=out, device="cuda", stop_after=3)
        run(out=out, device=device, resume=True)
    tiny.assert_identical(tmp_path / "whole", tmp_path / "halves")
    np.testing.assert_allclose(losses(tmp_path / "moved"), losses(tmp_path / "whole"), rtol=2e-3)


def test_running_out_of_memory_suggests_a_batch_size_and_accumulate(cli, card):
    card.largest_allocation = 200_000
    message = train(cli, "run", "cuda", "--batch-size=48", status=1).err
    assert "ran out of memory" in message and "--batch-size 24 --accumulate 2" in message


def test_a_resumed_run_stays_on_its_device(cli, tmp_path):
    train(cli, "run", "cpu", "--stop-after=2")
    assert "on cpu" in cli("train", "--resume", "--out=run", "--stop-after=3").err
    for flags in (["--device=cuda"], []):  # it is at step 3 already, so these take no step
        assert "on cuda" in cli("train", "--resume", "--out=run", "--stop-after=3", *flags).err
    assert json.loads((tmp_path / "run/run.json").read_text())["device"] == "cuda"


def test_the_pools_free_memory_counts_once(card, cupy, monkeypatch):
    from types import SimpleNamespace

    from tinygrad_gpt.training import memory, parallel

    pool = SimpleNamespace(free_bytes=lambda: 20, total_bytes=lambda: 30)
    monkeypatch.setattr(cupy.cuda.runtime, "memGetInfo", lambda: (100, 200))
    monkeypatch.setattr("tinygrad_gpt.backend.gpu.pools", lambda: [pool])
    assert memory.available("cuda", parallel.World()) == 130
