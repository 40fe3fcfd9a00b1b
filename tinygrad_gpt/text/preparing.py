"""Streaming text into a folder of token files. docs/formats.md describes the folder."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tinygrad_gpt.text.bpe import train_bpe
from tinygrad_gpt.text.chat import ChatFormat
from tinygrad_gpt.text.conversations import PLAIN_CHARACTERS, Conversation, with_template
from tinygrad_gpt.text.decoding import BLOCK_BYTES
from tinygrad_gpt.text.listing import Report
from tinygrad_gpt.text.parsing import write_object
from tinygrad_gpt.text.pieces import MARGIN, Piece, cut, joins_cleanly
from tinygrad_gpt.text.reading import Document, Example, OnRead, Text
from tinygrad_gpt.text.token_files import CONVERSATIONS_FORMAT, EXAMPLES, FORMAT, GAPS, MANIFEST, TOKENS
from tinygrad_gpt.text.tokenizer import ByteTokenizer, CharTokenizer, Ids, Tokenizer

SAMPLE_PIECE = 2048  # characters
BATCH_LENGTH = 1 << 19  # characters that are encoded at once, on all cores
BATCH_PIECES = 2048
KINDS: dict[type, str] = {Example: "prompts and completions", Conversation: "conversations"}
LEAD_IN = 40  # the characters before a turn that are encoded with it


def characters_of(text: Text, on_read: OnRead = None) -> CharTokenizer:
    """Those of the held-out part too, which could otherwise not be written down. No count of them is kept."""
    characters = {"\n"}  # it parts documents, and starts an empty prompt
    for document in text.documents(on_read):
        characters.update(PLAIN_CHARACTERS if isinstance(document, Conversation) else "")
        for block in document:
            characters.update(block)
    return CharTokenizer(sorted(characters))


def learn_bpe(text: Text, vocab_size: int, share: float, sample: float, on_read: OnRead = None) -> Tokenizer:
    """From the first `share` of the examples, or of the bytes of running text, and of that from an even `sample`."""

    def pieces(on_read: OnRead) -> Iterator[tuple[str, int]]:
        """Each with what it counts towards the share."""
        for document in text.documents(on_read):
            if type(document) in KINDS:
                yield "", 1
            for piece in _in_blocks(document, SAMPLE_PIECE if sample < 1 else BLOCK_BYTES):
                yield piece, 0 if type(document) in KINDS else len(piece.encode())

    def chosen() -> Iterator[str]:
        left = int(share * sum(count for _, count in pieces(None))) if share < 1 else sys.maxsize
        seen = taken = 0
        for piece, count in pieces(on_read):
            if (left := left - count) < 0:
                yield piece.encode()[: left + count].decode(errors="ignore")
                return
            if taken <= sample * (seen := seen + len(piece)):
                taken += len(piece)
                yield piece

    return train_bpe(chosen(), vocab_size)


def _in_blocks(texts: Iterable[str], size: int = BLOCK_BYTES) -> Iterator[str]:
    """A record comes whole, and a tokenizer takes over a hundred bytes for each character that it is given."""
    return (text[start : start + size] for text in texts for start in range(0, len(text), size))


def write_tokens(
    text: Text, tokenizer: Tokenizer, folder: Path, on_read: OnRead = None, report: Report | None = None
) -> None:
    """Into an empty folder. The tokens are a copy of the text, so only their owner may read them."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    for name in (TOKENS, EXAMPLES, GAPS):
        (folder / name).touch(0o600)
    with ExitStack() as opened:
        files = [opened.enter_context((folder / name).open("wb")) for name in (TOKENS, EXAMPLES, GAPS)]
        writer = _Writer(tokenizer, text.special, report := report or Report(), *files)
        for document in text.documents(on_read, report):
            writer.add(document)
        writer.flush()
    if not writer.count or writer.blank:
        raise ValueError(". ".join(["the text is empty or blank; give files that hold some", *report.lines()]))
    for name, count in ((EXAMPLES, writer.examples), (GAPS, writer.gaps)):
        if not count:
            (folder / name).unlink()
    writer.tokenizer.save(folder)
    counts = {"tokens": writer.count, "documents": writer.documents, "examples": writer.examples}
    manifest = {"format": FORMAT, "dtype": writer.dtype.name, **counts, "text_bytes": writer.text_bytes}
    manifest["eos_token_id"] = writer.tokenizer.eos_token_id
    if writer.kind == KINDS[Conversation]:
        manifest |= {"format": CONVERSATIONS_FORMAT, "gaps": writer.gaps}
    write_object(folder / MANIFEST, manifest)


class _Writer:
    """Queues pieces of text, and writes their ids when there are enough to keep the cores busy."""

    def __init__(
        self, tokenizer: Tokenizer, special: bool, report: Report, tokens: BinaryIO, examples: BinaryIO, gaps: BinaryIO
    ) -> None:
        self.tokenizer, self.special, self.report, self.kind = tokenizer, special, report, ""
        self.tokens_file, self.examples_file, self.gaps_file = tokens, examples, gaps
        self.dtype = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")
        self.end_of_text = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.encode = partial(tokenizer.encode, special=special)
        self.by_character = isinstance(tokenizer, ByteTokenizer | CharTokenizer)
        self.count = self.documents = self.examples = self.gaps = self.text_bytes = 0
        self.blank, self.at_line_start = True, True
        self.queue: list[tuple[Piece, Callable[[Ids], None]]] = []  # a text, and what to do with its ids
        self.queued_length = 0

    def add(self, document: Document) -> None:
        before, self.kind = self.kind, KINDS.get(type(document), "plain text")
        if before and before != self.kind:
            raise ValueError(f"the input mixes {before} with {self.kind}; train on one kind at a time")
        if isinstance(document, Conversation):
            self.add_conversation(document)
        elif isinstance(document, Example):
            self.examples += 1
            # Apart, as they will be when the model is given a prompt.
            self.add_text([document.prompt], self.write_prompt)
            self.add_text(self.counted([document.completion]), self.write_completion, self.lead_in(document))
            self.enqueue(Piece(""), self.end_example)
        else:
            if self.documents:
                self.separate()
            self.add_text(self.counted(document), self.write_start)
        self.documents += 1

    @cached_property
    def chat(self) -> ChatFormat:
        self.tokenizer = with_template(self.tokenizer)
        return ChatFormat(self.tokenizer)

    def add_conversation(self, conversation: Conversation) -> None:
        """Each part is encoded after the end of the last, so it gets the ids that it has in the whole text."""
        chat, before, bounds = self.chat, "", [self.count]
        try:
            for part in (parts := conversation.parts(chat, self.special)):
                choices = (before[-LEAD_IN:], "\n") if before else ()
                lead_in = next((text for text in choices if joins_cleanly(text, part[:LEAD_IN], chat.encode)), "")
                for piece in cut(_in_blocks([part]), chat.encode, lead_in):
                    ids = chat.encode(piece.text)
                    self.write(ids[piece.skip : len(ids) - piece.drop])
                before = part
                bounds.append(self.count)
        except ValueError as error:
            raise ValueError(f"{conversation.where}: {error}") from None
        if not conversation.is_whole_in("".join(parts)):
            self.report.passed_over(conversation.where, "what the chat template cuts from answers, such as reasoning")
        self.examples_file.write(np.array([*bounds[:2], bounds[-1]], "<i8").tobytes())
        self.gaps_file.write(np.array(bounds[2:-1], "<i8").tobytes())
        self.examples, self.gaps, self.blank = self.examples + 1, self.gaps + len(conversation.answers) - 1, False
        self.text_bytes += sum(len(conversation.messages[index]["content"].encode()) for index in conversation.answers)

    def add_text(self, texts: Iterable[str], write_first: Callable[[Ids], None], lead_in: str = "") -> None:
        blocks = _in_blocks(texts)
        pieces = map(Piece, blocks) if self.by_character else cut(blocks, self.encode, lead_in)
        self.enqueue(next(pieces, Piece("")), write_first)
        for piece in pieces:
            self.enqueue(piece, self.write)

    @cached_property
    def adds_space(self) -> bool:
        decode = self.tokenizer.decode
        return not self.by_character and decode(self.encode("a") * 2) != decode(self.encode("aa"))

    def lead_in(self, example: Example) -> str:
        """A completion goes on from its prompt, so it must not get the space that some tokenizers put before a text."""
        choices = (example.prompt[-MARGIN:], "\n", "\x01") if self.adds_space else ()
        return next((text for text in choices if joins_cleanly(text, example.completion[:MARGIN], self.encode)), "")

    def separate(self) -> None:
        if self.end_of_text:
            self.enqueue(Piece(""), lambda _: self.write(self.end_of_text))
        elif not self.at_line_start:
            self.text_bytes += 1
            self.enqueue(Piece("\n"), self.write)

    def counted(self, blocks: Iterable[str]) -> Iterator[str]:
        for block in blocks:
            self.text_bytes += len(block.encode())
            self.blank &= not block or block.isspace()
            self.at_line_start = block.endswith("\n")
            yield block

    def enqueue(self, piece: Piece, then: Callable[[Ids], None]) -> None:
        self.queue.append((piece, then))
        self.queued_length += len(piece.text)
        if self.queued_length > BATCH_LENGTH or len(self.queue) > BATCH_PIECES:
            self.flush()

    def flush(self) -> None:
        encoded = self.tokenizer.encode_batch([piece.text for piece, _ in self.queue], special=self.special)
        for (piece, then), ids in zip(self.queue, encoded, strict=True):
            then(ids[piece.skip : len(ids) - piece.drop])
        self.queue, self.queued_length = [], 0

    def write(self, ids: Ids | list[int]) -> None:
        self.tokens_file.write(np.asarray(ids, self.dtype).tobytes())
        self.count += len(ids)

    def write_start(self, ids: Ids) -> None:
        self.write(self.tokenizer.with_start(ids.tolist()) if self.tokenizer.start_ids else ids)

    def write_prompt(self, ids: Ids) -> None:
        self.mark()
        if len(ids) or self.tokenizer.start_ids:
            self.write_start(ids)
        else:
            self.write(self.end_of_text or self.tokenizer.encode("\n"))

    def write_completion(self, ids: Ids) -> None:
        self.mark()
        self.write(ids)

    def end_example(self, _: Ids) -> None:
        self.write(self.end_of_text)  # so that the model learns to stop
        self.mark()

    def mark(self) -> None:
        self.examples_file.write(self.count.to_bytes(8, "little"))
