"""`einsum` and `outer`, as matrix products."""

import itertools
import math
import re
import string
from collections import Counter
from typing import NamedTuple

from tinygrad_gpt.tensor.ops.constructors import as_tensors
from tinygrad_gpt.tensor.tensor import Operand, Tensor

TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class Term(NamedTuple):
    tensor: Tensor
    letters: str  # one for each axis

    def ordered(self, letters: str) -> Tensor:
        return self.tensor if letters == self.letters else self.tensor.transpose([*map(self.letters.index, letters)])


def outer(a: Operand, b: Operand) -> Tensor:
    """Each element of `a` times each of `b`, as a matrix."""
    left, right = as_tensors(a, b)
    return left.flatten()[:, None] * right.flatten()


def einsum(subscripts: str, *operands: Operand) -> Tensor:
    """Multiply, and sum over the axes whose letters are not in the result: `einsum("bqd,bkd->bqk", q, k)`.

    The notation is numpy's. Of several operands, the pair with the smallest product goes first.
    """
    is_one_list = len(operands) == 1 and isinstance(operands[0], list | tuple) and "," in str(subscripts)
    tensors = as_tensors(*(operands[0] if is_one_list else operands))
    inputs, output = _parse(subscripts, tensors)
    sizes = _sizes(subscripts, inputs, tensors)
    terms = [_simplified(Term(*pair), sizes) for pair in zip(tensors, inputs, strict=True)]

    def kept(pair: tuple[int, ...]) -> set[str]:
        """The letters of these terms that the result or another term needs."""
        others = [term.letters for at, term in enumerate(terms) if at not in pair]
        return {letter for at in pair for letter in terms[at].letters} & set(output).union(*others)

    while len(terms) > 1:
        pair = min(
            itertools.combinations(range(len(terms)), 2), key=lambda pair: math.prod(map(sizes.__getitem__, kept(pair)))
        )
        product = _multiplied(terms[pair[0]], terms[pair[1]], kept(pair), sizes)
        terms = [product, *(term for at, term in enumerate(terms) if at not in pair)]
    return _summed(terms[0], set(output)).ordered(output)


def _parse(subscripts: str, tensors: list[Tensor]) -> tuple[list[str], str]:
    """The letters of each operand and of the result. The axes that "..." stands for get digits and other marks."""
    if not isinstance(subscripts, str) or not re.fullmatch(
        rf"{TERM}(,{TERM})*(->{TERM})?", text := subscripts.replace(" ", "")
    ):
        raise ValueError(f"einsum needs subscripts such as 'bij,bjk->bik', and then the operands; got {subscripts!r}")
    left, arrow, output = text.partition("->")
    terms = left.split(",")
    if len(terms) != len(tensors):
        raise ValueError(f"einsum {subscripts!r} is for {len(terms)} operands; got {len(tensors)}")
    unnamed = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, tensors, strict=True)]
    for term, x, count in zip(terms, tensors, unnamed, strict=True):
        if count < 0 or (count and "..." not in term):
            raise ValueError(f"einsum {subscripts!r} has {term!r} for an operand of shape {x.shape}")
    marks = (string.digits + string.punctuation)[: max(unnamed)]
    if not arrow:
        output = "..." + "".join(
            sorted(letter for letter, count in Counter(left).items() if count == 1 and letter.isalpha())
        )
    output = output.replace("...", marks)
    inputs = [term.replace("...", marks[len(marks) - count :]) for term, count in zip(terms, unnamed, strict=True)]
    if len(set(output)) < len(output) or set(output).difference(*inputs):
        raise ValueError(f"each letter of the result must stand there once, and in an operand; got {subscripts!r}")
    return inputs, output


def _sizes(subscripts: str, inputs: list[str], tensors: list[Tensor]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for letters, x in zip(inputs, tensors, strict=True):
        for letter, size in zip(letters, x.shape, strict=True):
            if (size != 1 and sizes.get(letter, 1) not in (1, size)) or size != x.shape[letters.index(letter)]:
                axis = repr(letter) if letter.isalpha() else "an axis of '...'"
                raise ValueError(f"einsum {subscripts!r} got two sizes for {axis} in {[x.shape for x in tensors]}")
            sizes[letter] = sizes.get(letter, 1) if size == 1 else size
    return sizes


def _simplified(term: Term, sizes: dict[str, int]) -> Term:
    """A letter that stands twice takes a diagonal, and an axis of size 1 that is broadcast goes."""
    x, letters = term
    for letter in letters:
        while letters.count(letter) > 1:
            first = letters.index(letter)
            x, letters = x.diagonal(0, first, letters.index(letter, first + 1)), letters.replace(letter, "", 2) + letter
    full = "".join(letter for letter, size in zip(letters, x.shape, strict=True) if size == sizes[letter])
    return Term(x if full == letters else x.reshape([sizes[letter] for letter in full]), full)


def _summed(term: Term, kept: set[str]) -> Term:
    axes = tuple(at for at, letter in enumerate(term.letters) if letter not in kept)
    return Term(term.tensor.sum(axes), "".join(filter(kept.__contains__, term.letters))) if axes else term


def _multiplied(a: Term, b: Term, kept: set[str], sizes: dict[str, int]) -> Term:
    """As (batch, rows, inner) @ (batch, inner, columns), where each of the four may be several axes."""
    a, b = _summed(a, kept.union(b.letters)), _summed(b, kept.union(a.letters))
    batch = "".join(letter for letter in a.letters if letter in b.letters and letter in kept)
    inner = "".join(letter for letter in a.letters if letter in b.letters and letter not in kept)
    rows = "".join(letter for letter in a.letters if letter not in b.letters)
    columns = "".join(letter for letter in b.letters if letter not in a.letters)

    def matrices(term: Term, *groups: str) -> Tensor:
        shape = [math.prod(sizes[letter] for letter in group) for group in (*batch, *groups)]
        return term.ordered(batch + "".join(groups)).reshape(shape)

    left, right, letters = matrices(a, rows, inner), matrices(b, inner, columns), batch + rows + columns
    return Term((left @ right if inner else left * right).reshape([sizes[letter] for letter in letters]), letters)
