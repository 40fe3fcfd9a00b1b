"""How long a user waits before anything happens. Each figure is a whole process: the median of five, or one if cold."""

import compileall
import json
import statistics
import tempfile
from collections.abc import Callable
from importlib import resources

from bench.harness.process import Finished, run_python
from bench.harness.report import environment
from bench.sides import PRETRAINED

COMMAND = ("-m", "tinygrad_gpt")


def one_step(**variables: str) -> Finished:
    with tempfile.TemporaryDirectory() as folder:
        only_the_step = ("--set", "data.held_out=0", "--set", "train.plot=false", "--set", "train.sample_tokens=0")
        return run_python(
            *COMMAND, "train", "--steps", "1", "--device", "cpu", "--out", folder, *only_the_step, variables=variables
        )


def new_formula() -> dict[str, float]:
    """The seconds of its first call and of its first backward pass, in a process that has run another formula."""
    code = """
import time, tinygrad_gpt as tg
from bench.sides.formula_models import gelu, layer_norm
x, gain, shift = (tg.randn(shape, requires_grad=True) for shape in ((768, 128), 128, 128))
tg.nn.functional.relu(x)
start = time.perf_counter()
y = tg.fused(lambda *inputs: gelu(layer_norm(*inputs)))(x, gain, shift)
middle = time.perf_counter()
y.backward(x.detach())
print(middle - start, time.perf_counter() - middle)
"""
    with tempfile.TemporaryDirectory() as empty:
        forward, backward = map(float, run_python("-c", code, variables={"TINYGRAD_GPT_CACHE": empty}).printed.split())
    return {"forward_seconds": round(forward, 3), "backward_seconds": round(backward, 3)}


def one_token(*flags: str, **variables: str) -> Finished:
    prompt = ("--prompt", "Hello", "--max-new-tokens", "1")
    return run_python(*COMMAND, "sample", PRETRAINED, *prompt, "--device", "cpu", *flags, variables=variables)


def main() -> None:
    compileall.compile_dir(str(resources.files("tinygrad_gpt")), quiet=1)  # as pip does when it installs
    warm: dict[str, Callable[[], Finished]] = {
        "import tinygrad_gpt": lambda: run_python("-c", "import tinygrad_gpt"),
        "--help": lambda: run_python(*COMMAND, "--help"),
        "train, one step": one_step,
        "sample, one token": one_token,
        "sample, one token, int8": lambda: one_token("--quantize", "int8"),
    }
    results = {name: [measure() for _ in range(6)][1:] for name, measure in warm.items()}
    for name, cold in (("train, one step", one_step), ("sample, one token", one_token)):
        with tempfile.TemporaryDirectory() as empty:
            results[f"{name}, cold kernel cache"] = [cold(TINYGRAD_GPT_CACHE=empty)]
    figures = {
        name: {
            "seconds": round(statistics.median(run.seconds for run in runs), 3),
            "peak_mb": round(max(run.peak_mb for run in runs)),
        }
        for name, runs in results.items()
    }
    print(json.dumps({**environment(), **figures, "a new formula": new_formula()}, indent=2))


if __name__ == "__main__":
    main()
