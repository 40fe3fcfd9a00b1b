import re

import pytest

from tests.examples.paths import EXAMPLES

# What each must print even in its quick mode.
EXPECTED = {
    "depth_and_width": r"(?: ?\d+ heads of size +\d+: 834,304 parameters\n){5}",
    "gelu_and_relu": r"relu: held-out losses \[\d",
    "kv_cache": r"The same both ways: True",
    "order": r"neither: (4|5)\d\.\d% right; reordering moves the output by up to (0.0e\+00|\d\.\de-0[6-9])",
    "overfitting": r"step    0: training 5\.[456]",  # near log 256
    "post_norm": r"rate 0.003, +post-norm, no warm-up: held-out loss \d",
    "score_scale": r"one key takes 9\d% of the attention without the division, and 1\d% with it",
    "top_k_and_top_p": r"top-k 50: keeps 50 to 50 tokens(.|\n)*top-p 0.95: .* and 95% to",
}


def test_every_experiment_is_run_and_documented():
    assert {path.stem for path in (EXAMPLES / "experiments").glob("*.py")} == {*EXPECTED, "common"}
    page = (EXAMPLES.parent / "docs/inspecting.md").read_text(encoding="utf-8")
    assert all(f"{name}.py" in page for name in EXPECTED)


@pytest.mark.parametrize("name", EXPECTED)
def test_an_experiment_prints_its_finding_and_draws_it(script, tmp_path, name):
    printed = script(f"experiments/{name}.py", "--quick")
    assert re.search(EXPECTED[name], printed) and "Finding: " in printed and not re.search(r"\bnan\b", printed)
    assert (tmp_path / f"runs/experiments/{name}.png").read_bytes().startswith(b"\x89PNG")


def test_an_experiment_takes_the_users_text_if_there_is_enough(script, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("é" * 20_000, encoding="utf-8")
    printed = script("experiments/post_norm.py", "text.txt", "--quick")
    assert "each byte is gives 0.700" in printed  # log 2, and a little for the bytes that never occur
    (tmp_path / "text.txt").write_text("short")
    with pytest.raises(SystemExit):
        script("experiments/post_norm.py", "text.txt", "--quick")
    assert "has 5 characters; give 20,000 or more" in capsys.readouterr().err
