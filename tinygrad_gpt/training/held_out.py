"""The text that a run is scored on: the last share of its text, or other text that the user names."""

import math
from pathlib import Path

from tinygrad_gpt.text import ByteTokenizer
from tinygrad_gpt.text.batches import Dataset, count_targets, split
from tinygrad_gpt.text.token_files import Corpus
from tinygrad_gpt.training import data
from tinygrad_gpt.training.recipe import Recipe


def fingerprints(sources: list[str], trained_on: list[dict[str, str]]) -> list[dict[str, str]]:
    """Of its files, none of which may be trained on."""
    if any(not path.exists() and path.name.strip("%").replace(".", "").isdecimal() for path in map(Path, sources)):
        raise ValueError("--held-out takes files and folders; for a share of the text, give --set data.held_out=0.05")
    found, hashes = data.fingerprints(sources), {file["sha256"] for file in trained_on}
    for file in found:
        if file["sha256"] in hashes and Path(file["path"]).stat().st_size:
            raise ValueError(
                f"the held-out {file['path']} is also in the text to train on, so its score would mean nothing; "
                "move it out of there"
            )
    return found


def datasets(corpus: Corpus, named: Corpus | None, recipe: Recipe, cut: bool) -> tuple[Dataset, Dataset]:
    """The training and held-out sets, if there is enough for both."""
    rows, context, share = recipe.train.batch_size, recipe.train.context or 1, 0 if named else recipe.data.held_out
    training, held_out = split(corpus, context, share, cut)
    needed = rows * context + 1
    if training.examples is not None and not len(training.examples):
        raise ValueError("too few examples: none is left once some are held out; give more, or --set data.held_out=0")
    if training.examples is None and (len(training.tokens) < needed or (share and len(held_out.tokens) < 2)):
        if corpus.held_out is None and share:
            needed = math.ceil(max(needed / (1 - share), 2 / share))
        unit = "tokens (bytes)" if isinstance(corpus.tokenizer, ByteTokenizer) else "tokens"
        raise ValueError(
            f"too little text: found {len(corpus.tokens):,} {unit}, and {needed:,} are needed for one batch of "
            f"{rows} x {context} and the held-out part; give more text, or lower --batch-size or --context"
        )
    if named:
        held_out = Dataset(named.held_out or named.tokens, context, named.examples, named.gaps, cut)
        if not count_targets(held_out.evaluation_spans()):
            raise ValueError("the held-out text is too short to score; give more")
    return training, held_out
