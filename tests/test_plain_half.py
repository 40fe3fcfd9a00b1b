"""The plain half stands alone, is short to follow, and is what runs: an edit or a patch of it takes effect."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tinygrad_gpt as tg
from tests import ties as tie_writer
from tinygrad_gpt import nn, optim
from tinygrad_gpt.kernels import ties
from tinygrad_gpt.models import GPT2
from tinygrad_gpt.nn import functional as F

PACKAGE = Path(tg.__file__).parent
PROGRAM = """
import json, sys, tempfile
import numpy as np
import tinygrad_gpt as tg
from tinygrad_gpt.models import GPT2, Llama, load_model

if sys.argv[1] == "cuda":
    import pytest
    from tests.cuda import stand_in
    stand_in.install(pytest.MonkeyPatch())
ids, results = np.random.default_rng(0).integers(0, 64, (4, 17)), []
for kind, preset in ((GPT2, "mini"), (Llama, "llama-mini"))[: int(sys.argv[2])]:
    tg.manual_seed(0)
    model = kind.from_preset(preset, num_layers=1, embed_dim=32, num_heads=2, vocab_size=64).to(sys.argv[1])
    model.blocks[0].attention_norm.weight.data *= 8  # so that the scores matter
    optimizer = tg.optim.AdamW(model.parameters(), 3e-3)

    @tg.capture
    def step():
        optimizer.zero_grad()
        (loss := model.loss(ids[:, :-1], ids[:, 1:])).backward()
        optimizer.step()
        return loss

    results += [step().item() for _ in range(5)]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        results += load_model(folder).to(sys.argv[1]).generate([1, 2], 10, temperature=0, details=True).log_probs
print(json.dumps(results))
"""
WITHOUT_COMPILERS = "import sys; sys.modules.update(dict.fromkeys(['numba', 'llvmlite', 'scipy']))\n"


@pytest.fixture
def copied(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "tinygrad_gpt", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path / "tinygrad_gpt"


def run(package, code, *arguments, **variables):
    paths = os.pathsep.join([str(package.parent), str(Path(__file__).parents[1])])
    command, environment = [sys.executable, "-c", code, *arguments], os.environ | {"PYTHONPATH": paths} | variables
    done = subprocess.run(command, capture_output=True, text=True, cwd=package.parent, env=environment, timeout=600)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    return done.stdout


def results(package, device="cpu", models=1, prefix="", **variables):
    return np.array(json.loads(run(package, prefix + PROGRAM, device, str(models), **variables)))


def test_with_the_fast_half_deleted_models_train_save_load_and_generate(copied):
    shutil.rmtree(copied / "kernels")
    np.testing.assert_allclose(results(copied, "cpu", 2, WITHOUT_COMPILERS), results(PACKAGE, "cpu", 2), atol=1e-4)


def test_with_the_fast_half_deleted_the_commands_work(copied):
    shutil.rmtree(copied / "kernels")
    shutil.copytree(PACKAGE.parent / "models", copied.parent / "models")
    (copied.parent / "text.txt").write_text("to be or not to be " * 300)
    code = WITHOUT_COMPILERS + "from tinygrad_gpt.cli import main; main(sys.argv[1:])"
    run(copied, code, "train", "text.txt", "--out", "run", "--steps", "2", "--set", "train.plot=false")
    assert run(copied, code, "sample", "run", "--prompt", "to be", "--max-new-tokens", "9").startswith("to be")


EDITS = {
    "adam": ("optim/adam.py", "return weight - lr", "return weight + lr"),
    "scores": ("nn/functional/attention.py", "_for_each_head(k, q)) * scale", "_for_each_head(k, q)) * scale * 2"),
}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_the_source_takes_effect(edit, device, copied, request):
    if device == "cuda":
        request.getfixturevalue("card")
    name, old, new = EDITS[edit]
    source = (copied / name).read_text(encoding="utf-8")
    assert old in source
    (copied / name).write_text(source.replace(old, new), encoding="utf-8")
    edited = results(copied, device)
    np.testing.assert_allclose(edited, results(copied, TINYGRAD_GPT_REFERENCE="1"), atol=2e-4)
    assert np.abs(edited - results(PACKAGE)).max() > 5e-3


SIDE_EFFECTS = """
import tinygrad_gpt as tg
from tinygrad_gpt.models import GPT2
from tinygrad_gpt.optim import sgd

for sgd.SCALE in (1.0, 0.5):
    (w := tg.zeros(8, requires_grad=True)).sum().backward()
    tg.optim.SGD([w], lr=1.0).step()
    print(w[0].item(), (tg.ones(200, 200) - 3.0).sum().item())
print((tg.ones(32, 32) @ tg.ones(32, 32))[0, 0].item())
tg.manual_seed(0)
print(GPT2.from_preset("mini", num_layers=1, embed_dim=32).generate([1, 2, 3], 12, temperature=0))
"""


def test_an_edit_with_side_effects_or_far_from_an_op_takes_effect(copied):
    for name, old, new in [
        ("optim/sgd.py", "return weight - lr", "return weight - SCALE * lr"),
        (
            "tensor/ops/arithmetic.py",
            "    return a - b,",
            "    a.shape == (200, 200) and print(type(a))\n    return a - b,",
        ),
        ("backend/arrays.py", "return a @ b if", "return a @ b + (a.shape == (32, 32)) if"),
        ("generation/loop.py", "return self.logits(ids, cache", "return -self.logits(ids, cache"),
    ]:
        source = (copied / name).read_text(encoding="utf-8")
        assert old in source
        (copied / name).write_text(source.replace(old, new), encoding="utf-8")
    assert run(copied, SIDE_EFFECTS) == run(copied, SIDE_EFFECTS, TINYGRAD_GPT_REFERENCE="1")


def doubled(function):
    return lambda x, *others, **options: function(x * 2, *others, **options)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "patched",
    [
        (optim.adam, "adam_update"),
        (F.attention, "softmax"),
        (F.attention, "dot_products"),
        (F.attention.attend, "definition"),
        (F.linear, "definition"),
        (F.losses, "log_softmax"),
        (F, "cross_entropy"),
        (tg.Tensor, "__matmul__"),
    ],
    ids=lambda patched: patched[1],
)
def test_a_patch_takes_effect_between_two_replays(patched, device, monkeypatch, request):
    if device == "cuda":
        request.getfixturevalue("cupy")

    def losses(patch_at):
        tg.manual_seed(0)
        model = GPT2.from_preset("mini", num_layers=1, embed_dim=32, num_heads=2, vocab_size=64).to(device)
        model.blocks[0].attention_norm.weight.data *= 8
        optimizer, ids, found = optim.AdamW(model.parameters()), np.arange(64).reshape(4, 16), []

        @tg.capture
        def step():
            optimizer.zero_grad()
            (loss := model.loss(ids, ids[::-1])).backward()
            optimizer.step()
            return loss

        with monkeypatch.context() as patches:
            for index in range(7):
                if index == patch_at:
                    patches.setattr(*patched, doubled(getattr(*patched)))
                found.append(step().item())
        return np.array(found)

    with tg.reference():
        expected = losses(3)
    np.testing.assert_allclose(losses(3), expected, rtol=2e-5)
    assert np.abs(losses(None) - expected).max() > 1e-3


def test_the_kernels_are_tied_to_the_definitions_as_they_are():
    assert tie_writer.current() == ties.tested(), "once the kernels agree with them, run: python -m tests.ties"


def test_the_variable_runs_a_program_on_the_definitions():
    code = "import sys, tinygrad_gpt as tg; tg.ones(999, 99).relu(); print('llvmlite' in sys.modules)"
    assert [run(PACKAGE, code, TINYGRAD_GPT_REFERENCE=value).strip() for value in "10"] == ["False", "True"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_profile_leads_to_the_source_of_a_generated_kernel(device, request):
    if device == "cuda":
        request.getfixturevalue("cupy")

    @tg.fused
    def wave(x):
        return x.sqrt() * x

    weight = nn.Parameter(tg.ones(999, device=device))
    with tg.profile() as ran:
        wave(weight).sum().backward()
        optim.Adam([weight]).step()
    sources = {row.name: row.source for row in ran.rows}
    assert all("sqrt" in sources[name] for name in ("wave", "wave backward", "adam_update"))


def files_entered(function):
    files = set()
    sys.setprofile(lambda frame, event, _: event == "call" and files.add(Path(frame.f_code.co_filename)))
    try:
        with tg.reference():
            function()
    finally:
        sys.setprofile(None)
    return {file.relative_to(PACKAGE).as_posix() for file in files if file.is_relative_to(PACKAGE)}


def test_a_reader_has_few_files_to_follow():
    layer, x = nn.Linear(8, 8), tg.ones(4, 8)
    model, ids = GPT2.from_preset("mini"), np.zeros((2, 8), int)
    of_layer = files_entered(lambda: layer(x).sum().backward())
    of_model = files_entered(lambda: model.loss(ids, ids).backward())
    assert len(of_layer) <= 12, sorted(of_layer)
    assert len(of_model) <= 25, sorted(of_model)
