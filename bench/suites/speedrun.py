"""Time to a good model on Tiny Shakespeare, whole processes. It exits with 1 if the target is missed.

PyTorch runs both recipes, so that the recipe and the engine are credited apart.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from bench.harness.process import run_python
from bench.harness.report import environment

TARGET_LOSS, TARGET_SPEEDUP = 1.88, 10


def ours(corpus: Path, *flags: object) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = ("train", corpus, "--recipe", "speedrun", "--device", "cpu", "--out", folder, *flags)
        seconds = run_python("-m", "tinygrad_gpt", *command).seconds
        last = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
    return {"seconds": seconds, "held_out_loss": last["val_loss"]}


def pytorch(corpus: Path, recipe: str) -> dict[str, float]:
    seconds, _, printed = run_python("-m", "bench.suites.torch_training", recipe, corpus)
    return {"seconds": seconds, "held_out_loss": float(printed)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.suites.speedrun", description=__doc__)
    parser.add_argument("corpus", type=Path, help="Tiny Shakespeare")
    corpus = parser.parse_args().corpus
    ours(corpus, "--steps", 2)  # fills the kernel cache
    seeds = [ours(corpus, "--seed", 0)]  # ours go before, between and after the peer's, to meet the same noise
    nanogpt = pytorch(corpus, "shakespeare-cpu")
    seeds.append(ours(corpus, "--seed", 1))
    same_recipe = pytorch(corpus, "speedrun")
    seeds.append(ours(corpus, "--seed", 2))
    speedup = nanogpt["seconds"] / max(seed["seconds"] for seed in seeds)
    met = speedup >= TARGET_SPEEDUP and all(seed["held_out_loss"] <= TARGET_LOSS for seed in seeds)
    results = {"ours": seeds, "pytorch_on_nanogpts_recipe": nanogpt, "pytorch_on_our_recipe": same_recipe}
    print(json.dumps({**environment(), **results, "speedup_of_our_slowest": speedup, "met": met}, indent=2))
    sys.exit(not met)


if __name__ == "__main__":
    main()
