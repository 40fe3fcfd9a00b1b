"""One row of the table."""

from collections.abc import Callable
from dataclasses import dataclass

from tinygrad_gpt import Tensor


@dataclass(frozen=True)
class Row:
    op: str  # the name of the op that `call` must run
    call: Callable
    numpy: Callable
    draw: Callable
    differentiable: bool = True
    variant: str = ""
    replays: bool = True  # False if `capture` has nothing in it to put off
    twice: bool = True  # False if `grad` must refuse it by name
    has_kernel: bool = True  # False if this call runs as defined, although the op has a kernel or is a formula

    def __str__(self):
        return f"{self.op}-{self.variant}" if self.variant else self.op


def same(op, call, draw, **options):
    """A row whose call works on arrays just as on Tensors."""
    return Row(op, call, call, draw, **options)


def method(name, numpy, draw, op=None):
    return Row(op or name, lambda x, **options: getattr(x, name)(**options), numpy, draw, variant=name if op else "")


def seeded(function):
    """Dropout takes its seed as a Tensor."""

    def call(x, *others, seed, **options):
        return function(x, *others, Tensor(seed, dtype="uint32", device=x.device), **options)

    return call
