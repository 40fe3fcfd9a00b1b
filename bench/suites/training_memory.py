"""The peak memory of `prepare` as the text grows, and of `train` against its own estimate.

python -m bench.suites.training_memory prepare CORPUS [--tokenizer openai-community/gpt2]
python -m bench.suites.training_memory train CORPUS [any flags of train]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from bench.harness.process import run_python

MEGABYTES = (20, 200)
COMPARED_MEGABYTES = 3  # encoding a text whole takes about 150 times its size


def peak_megabytes(*arguments: object) -> float:
    """Of one command, in a process of its own."""
    return run_python("-m", "tinygrad_gpt", *arguments, echo=True).peak_mb


def prepare(corpus: Path, folder: Path, flags: list[str]) -> None:
    text = corpus.read_bytes()
    for megabytes in (*MEGABYTES, COMPARED_MEGABYTES):
        with (folder / "text.txt").open("wb") as file:
            while file.tell() < megabytes * 1e6:
                file.write(text)
        peak = peak_megabytes("prepare", folder / "text.txt", "--out", folder / str(megabytes), *flags)
        print(f"{megabytes} MB of text: a peak of {peak:.0f} MB", flush=True)

    from tinygrad_gpt.text.reading import read_text  # only now: a child's peak starts from its parent's size
    from tinygrad_gpt.text.token_files import open_tokens

    prepared = open_tokens([folder / str(COMPARED_MEGABYTES)])
    whole = prepared.tokenizer and prepared.tokenizer.encode(read_text(folder / "text.txt"))
    if prepared.tokens.read(0, len(prepared.tokens)).tolist() != whole:
        sys.exit("the ids differ from those of the whole text")
    print(f"The {len(prepared.tokens):,} ids of the last equal those of encoding it whole.")


def train(corpus: Path, folder: Path, flags: list[str]) -> None:
    brief = ["--steps=2", "--device=cpu", "--set=data.held_out=0.001", "--set=train.plot=false"]
    peak = peak_megabytes("train", corpus, *brief, "--set=train.sample_tokens=0", "--out", folder, *flags)
    print(f"A peak of {peak / 1e3:.2f} GB; the estimate is above.")


def main() -> None:
    commands = {"prepare": prepare, "train": train}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("command", choices=commands)
    parser.add_argument("corpus", type=Path)
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        commands[arguments.command](arguments.corpus, Path(folder), flags)


if __name__ == "__main__":
    main()
