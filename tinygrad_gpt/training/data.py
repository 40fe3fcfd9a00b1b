"""From the user's sources to a corpus of tokens, and the checks that it suits the model and has not changed."""

import copy
import hashlib
import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tinygrad_gpt.models import LanguageModel
from tinygrad_gpt.text import Tokenizer, load_tokenizer
from tinygrad_gpt.text.batches import split
from tinygrad_gpt.text.chat import ChatFormat
from tinygrad_gpt.text.listing import Report, TextFile, is_stream, list_files, text_files, why_passed_over
from tinygrad_gpt.text.preparing import characters_of, learn_bpe, write_tokens
from tinygrad_gpt.text.reading import Text
from tinygrad_gpt.text.token_files import Corpus, files_beside, holds_tokens, open_tokens, token_paths
from tinygrad_gpt.text.tokenizer import LEARNED, ending_with
from tinygrad_gpt.text.writing import replacing
from tinygrad_gpt.training.console import Console
from tinygrad_gpt.training.recipe.settings import DataSettings

GPT2_TOKENIZER = "openai-community/gpt2"
DEFAULT_BPE_SIZE = 4096
MARGIN = 1.25  # on the share of the text that a tokenizer does not see, so that it is seldom learned twice


def are_tokens(sources: Sequence[str]) -> bool:
    kinds = {holds_tokens(source): source for source in sources}
    if len(kinds) > 1:
        raise ValueError(f"{kinds[True]} holds tokens and {kinds[False]} does not; give only one kind")
    return True in kinds


def prepare(
    data: DataSettings,
    folder: Path,
    console: Console,
    tokenizer: Tokenizer | None = None,
    settle: Callable[[Text], DataSettings] | None = None,
) -> None:
    """Tokenize the text into an empty folder, with `tokenizer` or else the one that `data` names.

    `settle` may replace `data` once it has seen the text, which a pipe gives only once.
    """
    if data.vocab_size and data.tokenizer != "bpe":
        raise ValueError(f"--vocab-size {data.vocab_size} sizes a tokenizer that is learned; add --tokenizer bpe")
    if data.vocab_sample and data.tokenizer != "bpe":
        raise ValueError("data.vocab_sample is for a tokenizer that is learned; add --tokenizer bpe")
    report = Report()
    with text_files(data.text, report) if data.text else _python_help() as found:
        text = Text(found, data.encoding, data.field, data.special, data.ignore_fields or ())
        data = settle(text) if settle else data
        learns = tokenizer is None and data.tokenizer == "bpe" and data.held_out and not data.held_out_text
        # A plan may later hold out less than the usual share, and its recipe must still give this tokenizer.
        needed = share = max(data.held_out, DataSettings().held_out) if learns else 0
        for attempt in itertools.count():  # how much text the last tokens spell shows only once they are made
            unseen = min(1, MARGIN * needed)
            made = tokenizer or _make_tokenizer(data, text, 1 - unseen, console)
            with console.bar("Tokenizing", text.size) as advance:
                write_tokens(text, made, folder, advance, None if attempt else report)
            if unseen in (0, 1) or (needed := _spelled_by_last(folder, made, share, data.special)) <= unseen:
                break
    if data.text:
        console.note("\n".join(report.lines()))
    if made.vocab_size < (data.vocab_size or 0):
        console.note(f"The text has enough pairs for only {made.vocab_size} tokens.")
    if open_tokens([folder]).gaps is not None and not made.chat_template:
        console.note("The tokenizer has no chat template, so it is given a plain one, with User: and Assistant: lines.")


def _make_tokenizer(data: DataSettings, text: Text, share: float, console: Console) -> Tokenizer:
    with console.bar("Learning tokens", text.size) as advance:
        if data.tokenizer == "bpe":
            return learn_bpe(text, data.vocab_size or DEFAULT_BPE_SIZE, share, data.vocab_sample or 1, advance)
        return characters_of(text, advance) if data.tokenizer == "char" else load_tokenizer(data.tokenizer or "byte")


def _spelled_by_last(folder: Path, bpe: Tokenizer, share: float, special: bool) -> float:
    """The share of the text that is held out with this share of its tokens. BPE spells a byte as a character."""
    if (corpus := open_tokens([folder])).examples is not None:
        return share
    lengths = np.array([len(spelling) for spelling, _ in sorted(bpe.vocabulary().items(), key=lambda x: x[1])], "u2")
    lengths[bpe.eos_token_id] *= special  # or else it only parts documents
    return sum(int(lengths[part].sum()) for part in split(corpus, 1, share)[1].tokens.parts) / (corpus.text_bytes or 1)


def prepare_folder(data: DataSettings, out: Path, console: Console) -> Corpus:
    """`prepare` into a new or empty folder. Hidden files do not count: systems and editors leave them everywhere."""
    if out.is_file() or any(out.glob("[!.]*")):
        raise FileExistsError(f"{out} already holds something, and would be overwritten; choose another --out")
    if are_tokens(data.text):
        raise ValueError(f"{data.text[0]} holds tokens already; give it to `train` as it is")
    with replacing(out) as aside:
        prepare(data, aside, console)
    return open_tokens([out])


@contextmanager
def opened_corpus(data: DataSettings, console: Console, tokenizer: Tokenizer) -> Iterator[Corpus]:
    """Token files as they are, or the tokens of a text, which last as long as the block."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if not (given_tokens := are_tokens(data.text)):
            prepare(data, Path(folder), console, tokenizer)
        yield open_with_tokenizer(data, console, tokenizer) if given_tokens else open_tokens([folder])


@contextmanager
def _python_help() -> Iterator[list[TextFile]]:
    """English that is there without a download."""
    from pydoc_data.topics import topics

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "topics.txt")
        path.write_text("\n".join(dict.fromkeys(topics.values())), encoding="utf-8")
        yield [TextFile(path, "Python's help text")]


def open_with_tokenizer(data: DataSettings, console: Console, tokenizer: Tokenizer | None) -> Corpus:
    """Open token files. If they do not name their tokenizer, it is `tokenizer`, the one in `data`, or a guess."""
    corpus, name = open_tokens(data.text, report := Report()), data.text[0]
    if corpus.held_out is None and corpus.text_bytes is None:  # nanoGPT's folders hold the text too, but also a val.bin
        texts = (path for path in files_beside(data.text) if path.suffix not in (".bin", ".py"))
        for text in (path for path in texts if path.stem.lower() != "readme" and not why_passed_over(path)):
            raise ValueError(f"{token_paths(text.parent)[0]} may hold tokens, and {text} text; name the one to read")
    console.note("\n".join(report.lines()))
    if tokenizer is None and data.tokenizer and data.tokenizer not in LEARNED:
        tokenizer = load_tokenizer(data.tokenizer)
    if corpus.tokenizer is not None:
        if tokenizer is not None and not same_tokens(tokenizer, corpus.tokenizer):
            raise ValueError(
                f"{name} was made with another tokenizer ({corpus.tokenizer.vocab_size:,} tokens) than the one to be "
                f"used ({tokenizer.vocab_size:,}); prepare the text again with `--tokenizer MODEL`"
            )
        template = tokenizer and tokenizer.chat_template
        if corpus.gaps is not None and template and template != corpus.tokenizer.chat_template:
            raise ValueError(
                f"the conversations in {name} were written out with another chat template than the model's; "
                "prepare them again with `--tokenizer MODEL`"
            )
        return corpus
    if tokenizer is None and data.tokenizer:
        raise ValueError(f"--tokenizer {data.tokenizer} is learned from text, and {name} holds tokens; name their own")
    largest = max(tokens.largest() for tokens in (corpus.tokens, corpus.held_out) if tokens is not None)
    if tokenizer is None:
        guess = "byte" if largest < 256 else GPT2_TOKENIZER
        console.note(f"{name} does not name its tokenizer. Taking {guess}; --tokenizer gives another.")
        tokenizer = load_tokenizer(guess)
    if largest >= tokenizer.vocab_size:
        raise ValueError(
            f"{name} holds the id {largest:,}, and the tokenizer has only {tokenizer.vocab_size:,} tokens; "
            "give the one that made it with --tokenizer"
        )
    corpus.tokenizer = tokenizer
    return corpus


def check_end_of_text(corpus: Corpus, models_token: int | None, name: str) -> None:
    """Completions that end in another token than the model's would teach it never to stop."""
    if corpus.examples is not None and corpus.tokenizer:
        used = corpus.tokenizer.eos_token_id
        if ending_with(corpus.tokenizer, models_token).eos_token_id != used:
            raise ValueError(
                f"the completions in {name} end in the token {used}, and the model stops at {models_token}; "
                "prepare the text again with `--tokenizer MODEL`"
            )


def run_tokenizer(corpus: Corpus, model: Any, run: Path) -> Tokenizer:
    """The one that a run saves with its model. A model that trains on conversations is made ready to chat."""
    made_with = tokenizer = corpus.tokenizer = corpus.tokenizer or load_tokenizer(run)
    own = getattr(model, "tokenizer", None)
    if isinstance(own, Tokenizer) and same_tokens(own, made_with):  # token files may lack the model's settings
        tokenizer = copy.copy(own)
    if corpus.gaps is not None:
        if not tokenizer.chat_template:
            tokenizer.chat_template = made_with.chat_template
        stop = ChatFormat(made_with).stop_token
        if isinstance(model, LanguageModel) and stop is not None and stop not in model.eos_token_ids:
            model.eos_token_id = [*model.eos_token_ids, stop]
    return tokenizer if tokenizer is made_with else ending_with(tokenizer, getattr(model, "eos_token_id", None))


def describe_examples(corpus: Corpus, context: int, cut: bool = False) -> str:
    """How many there are, and how many of them do not fit in a row."""
    assert corpus.examples is not None
    text = f"{len(corpus.examples):,} {'prompts with completions' if corpus.gaps is None else 'conversations'}"
    if too_long := int((corpus.examples[:, 2] - corpus.examples[:, 0] > context + 1).sum()):
        how = "cut to fit" if cut else "in several rows of"
        text += f", {too_long:,} of them {how} {context} tokens (the longest needs {corpus.longest_example:,})"
    if long_prompts := int((corpus.examples[:, 1] - corpus.examples[:, 0] > context).sum()):
        text += f"; for {long_prompts:,}, a row has room only for the end of the prompt"
    return text


def same_tokens(first: Tokenizer, second: Tokenizer) -> bool:
    return first.description == second.description or first.vocabulary() == second.vocabulary()


def fingerprints(sources: Sequence[str]) -> list[dict[str, str]]:
    """The hash of each file. A pipe cannot be read again, and has none."""
    found = []
    for source in sources:
        for path in [] if is_stream(source) else token_paths(source) if holds_tokens(source) else list_files(source):
            with path.open("rb") as file:
                found.append({"path": str(path), "sha256": hashlib.file_digest(file, "sha256").hexdigest()})
    return found


def check_unchanged(before: list[dict[str, str]], sources: Sequence[str]) -> None:
    """Only contents count, so data may move."""
    now = fingerprints(sources)
    names = {Path(file["path"]).name for file in now}  # a run may have begun with a file that is now passed over
    before = [file for file in before if (path := Path(file["path"])).name in names or not why_passed_over(path)]
    if [file["sha256"] for file in before] == [file["sha256"] for file in now]:
        return
    old, new = ({file["path"]: file["sha256"] for file in listed} for listed in (before, now))
    changes = [f"{path} has changed" for path in old if new.get(path, old[path]) != old[path]]
    changes += [f"{path} is new" for path in new if path not in old]
    changes += [f"{path} is missing" for path in old if path not in new]
    raise ValueError(
        f"the data is not what the run began with: {'; '.join(changes[:4]) or 'the order of the files has changed'}. "
        "Put it back as it was, or start a new run with --init from this one's weights, and name its text"
    )
