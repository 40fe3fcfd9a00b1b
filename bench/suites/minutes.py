"""`train --minutes` on a text of yours, as a whole process. It exits with 1 if a target is missed.

The end of the text is held out from the model and from its tokenizer, and scored in bits per byte. The run must take
at most 1.2 times what was asked, beat a plain `train` by 0.2, and come within 0.1 of each --by-hand.
"""

import argparse
import json
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench.harness.process import run_python
from bench.harness.report import environment

MOST_TIME, GAIN_OVER_DEFAULT, LOSS_TO_HAND = 1.2, 0.2, 0.1


def scored_run(texts: Path, *flags: object) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as run:
        data = (texts / "train.txt", "--held-out", texts / "held-out.txt")
        seconds = run_python("-m", "tinygrad_gpt", "train", *data, "--device=cpu", "--out", run, *flags).seconds
        score = run_python("-m", "tinygrad_gpt", "eval", run, texts / "held-out.txt", "--device=cpu", "--json").printed
        recipe = json.loads(Path(run, "run.json").read_text(encoding="utf-8"))["recipe"]
    sizes = {key: recipe[key] for key in ("model.vocab_size", "model.embed_dim", "model.num_layers", "train.steps")}
    return {"seconds": seconds, "bits_per_byte": json.loads(score)["bits_per_byte"], **sizes}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.suites.minutes", description=__doc__)
    parser.add_argument("text", type=Path, help="one file of UTF-8")
    parser.add_argument("--minutes", type=float, default=1, help="(default: 1)")
    parser.add_argument("--held-out", type=float, default=0.1, metavar="SHARE", help="(default: 0.1)")
    parser.add_argument("--at-most", type=float, metavar="BITS", help="a score to reach, in place of beating `train`")
    parser.add_argument("--by-hand", action="append", default=[], metavar="FLAGS", help="of another run to compare")
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8")
    end = int(len(text) * (1 - arguments.held_out))
    with tempfile.TemporaryDirectory() as name:
        texts = Path(name)
        (texts / "train.txt").write_text(text[:end], encoding="utf-8")
        (texts / "held-out.txt").write_text(text[end:], encoding="utf-8")
        for dropout in (0, 0.1):  # to fill the kernel cache
            scored_run(texts, "--minutes", arguments.minutes, "--steps", 3, "--dropout", dropout)
        planned = scored_run(texts, "--minutes", arguments.minutes)
        default = None if arguments.at_most else scored_run(texts)
        by_hand = {flags: scored_run(texts, *shlex.split(flags)) for flags in arguments.by_hand}
    limits = [default["bits_per_byte"] - GAIN_OVER_DEFAULT if default else arguments.at_most]
    limits += [run["bits_per_byte"] + LOSS_TO_HAND for run in by_hand.values()]
    met = planned["bits_per_byte"] <= min(limits) and planned["seconds"] <= MOST_TIME * 60 * arguments.minutes
    results = {"planned": planned, "default": default, "by_hand": by_hand, "met": met}
    print(json.dumps({**environment(), **results}, indent=2))
    sys.exit(not met)


if __name__ == "__main__":
    main()
