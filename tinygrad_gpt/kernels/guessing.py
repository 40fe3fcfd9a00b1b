"""Guessing the next tokens from the text so far: what followed the last few tokens before may follow them again.

Decoding is bound by reading the weights, so a pass that checks several guesses costs little more than a plain one.
"""

import itertools
import operator
from collections.abc import Sequence

FIRST_CHANCES = (0.0, 0.1, 0.25, 0.4, 0.5, 0.6, 0.75)  # that a guess is right, by how many tokens matched before it
LONGEST = len(FIRST_CHANCES) - 1
MEMORY = 8  # about how many of the latest guesses a chance is the mean of


class Guesser:
    """It guesses at every token, and so learns what its guesses are worth even while nobody checks them."""

    def __init__(self) -> None:
        self.text = ""  # a character for each token, which makes searching fast
        self.chances = list(FIRST_CHANCES)
        self.matched = self.source = 0  # how many of the last tokens stood earlier too, and where what followed begins

    def read(self, tokens: Sequence[int]) -> None:
        """`tokens` is the whole text, of which it has read a part."""
        known = len(self.text)
        if self.matched:
            self.chances[self.matched] += ((tokens[self.source] == tokens[known]) - self.chances[self.matched]) / MEMORY
        text = self.text = self.text + "".join([chr(token % 0x110000) for token in tokens[known:]])
        places = ((count, text.rfind(text[-count:], 0, -1)) for count in range(min(LONGEST, len(text)), 0, -1))
        self.matched, start = next(((count, start) for count, start in places if start >= 0), (0, 0))
        self.source = start + self.matched

    def guess(self, count: int) -> tuple[list[int], float]:
        """The next `count` tokens, and how many of them it expects to be right in a row."""
        if not self.matched:
            return [], 0.0
        chances = [self.chances[min(self.matched + ahead, LONGEST)] for ahead in range(count)]
        following = itertools.islice(itertools.cycle(self.text[self.source : self.source + count]), count)
        return list(map(ord, following)), sum(itertools.accumulate(chances, operator.mul))
