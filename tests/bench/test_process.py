import warnings

import pytest

from bench.harness.process import forbid_fallbacks, run_python
from tinygrad_gpt import KernelWarning

FALL_BACK = "import warnings; from tinygrad_gpt import KernelWarning; warnings.warn('slow', KernelWarning)"


@pytest.mark.parametrize("echo", [False, True])
def test_a_child_gives_its_output_and_its_peak(capsys, echo):
    code = "import os, sys; held = b'x' * 10**8; print(os.environ['WORD'] * 10**5); print('aside', file=sys.stderr)"
    finished = run_python("-c", code, variables={"WORD": "ab"}, echo=echo)
    assert finished.printed == "ab" * 10**5 + "\n" and 100 < finished.peak_mb < 100_000
    assert capsys.readouterr().err == "aside\n" * echo


@pytest.mark.parametrize(("code", "message"), [("1 / 0", "(?s)ZeroDivisionError.*status 1"), (FALL_BACK, "fell back")])
def test_a_child_that_fails_or_falls_back_ends_the_benchmark(code, message):
    with pytest.raises(SystemExit, match=message):
        run_python("-c", code)


def test_a_fallback_in_this_process_is_an_error():
    warnings.simplefilter("ignore")  # pytest restores its own filters, which already make it one
    forbid_fallbacks()
    with pytest.raises(KernelWarning):
        warnings.warn("slow", KernelWarning, stacklevel=1)
