"""What a layer has to tell the training loop besides its output: auxiliary losses, and values to log."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tinygrad_gpt.backend.context import context, switched
from tinygrad_gpt.nn.parameter import running
from tinygrad_gpt.tensor import Tensor


@dataclass
class Collected:
    """What the layers gave within one `collect` block."""

    losses: list[Tensor] = field(default_factory=list)  # each times its weight
    logged: list[tuple[str, Tensor | float]] = field(default_factory=list)  # out of the graph, and without weights

    def added_to(self, loss: Tensor) -> Tensor:
        """`loss` plus every auxiliary loss: what to call `backward()` on."""
        return sum(self.losses, loss)


@contextmanager
def collect() -> Iterator[Collected]:
    """Gather what `add_loss` and `log_value` are given within the block. `train` does this around each pass."""
    collected = Collected()
    with switched(collector=collected):
        yield collected


def add_loss(name: str, loss: Tensor, weight: float = 1.0) -> None:
    """From inside a layer: train on `weight * loss` too, and log `loss` under this name."""
    if not isinstance(loss, Tensor):
        raise TypeError(f"add_loss takes a name and then a Tensor, to have its gradient; got {type(loss).__name__}")
    log_value(name, loss)
    if collected := context().collector:
        collected.losses.append(loss.reshape(()) * weight)
    elif loss.requires_grad and context().grad_enabled:
        if not running.modules:
            _refuse(name, loss)
        running.objection = functools.partial(_refuse, name)  # only to a backward pass, since looking is harmless


def _refuse(name: str, _: Tensor) -> None:
    raise RuntimeError(
        f"nothing collected the auxiliary loss {name!r}, so it would not be trained on. Run the model under "
        "`with nn.collect() as extras:` and call `extras.added_to(loss).backward()`"
    )


def log_value(name: str, value: Tensor | float) -> None:
    """From inside a layer: give the run's metrics a column of this name, with the mean of a step's values."""
    if not isinstance(name, str):
        raise TypeError(f"the name comes first, and is a string; got {type(name).__name__}")
    if isinstance(value, Tensor) and value.size != 1:
        raise ValueError(f"{name!r} must be one number, and has shape {value.shape}; take its mean() or its sum()")
    if collected := context().collector:
        collected.logged.append((name, value.detach() if isinstance(value, Tensor) else float(value)))
