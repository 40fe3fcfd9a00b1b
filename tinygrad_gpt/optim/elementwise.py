"""How the library's optimizers run. Each is a formula on the elements of one weight, from which a kernel is generated.

A formula takes the weight, its gradient and its state, and gives the new weight and the new state.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array, array_module, device_module, to_numpy, wide_dtype, widened
from tinygrad_gpt.backend.gpu import lasting
from tinygrad_gpt.backend.profiling import watched
from tinygrad_gpt.optim.master import caught_up, master_of
from tinygrad_gpt.optim.optimizer import Group, Optimizer
from tinygrad_gpt.tensor import Tensor
from tinygrad_gpt.tensor.operation import is_ours, routine
from tinygrad_gpt.tensor.tensor import gradient

Formula = Callable[..., Sequence[Array]]


class Elementwise(Optimizer):
    """Its `update` also takes the flag that skips a step, and sees to the master weights itself."""

    def update(self, parameters: list[Tensor], group: Group, skip: Tensor | None = None) -> None:
        raise NotImplementedError

    def _update_group(self, parameters: list[Tensor], group: Group, skip: Tensor | None) -> None:
        if is_ours(getattr(self.update, "__func__", None)):
            self.update(parameters, group, skip)
        else:
            super()._update_group(parameters, group, skip)

    def _averages(self, parameters: list[Tensor], name: str) -> list[Array]:
        """Each parameter's state of this name, which starts at zero."""
        for parameter in parameters:
            if name not in self.state[parameter]:
                with lasting(xp := device_module(parameter.device)):
                    self.state[parameter][name] = xp.zeros(parameter.shape, wide_dtype(parameter.dtype))
        return [self.state[parameter][name] for parameter in parameters]

    def _apply(
        self, formula: Formula, parameters: list[Tensor], *state: Sequence[Any], skip: Tensor | None, **settings: Any
    ) -> None:
        """The numbers travel in an array, so that a new learning rate needs no new kernel."""
        flags = tuple((name, value) for name, value in settings.items() if isinstance(value, bool))
        numbers = {name: float(value) for name, value in settings.items() if not isinstance(value, bool)}
        masters = [master_of(parameter, self.state[parameter]) for parameter in parameters]
        rows = list(zip(parameters, masters, map(gradient, parameters), *state, strict=True))
        values = Tensor(np.array(list(numbers.values())), device=parameters[0].device)
        update_weights(rows, values, skip, formula=formula, names=tuple(numbers), flags=flags)


@routine
def update_weights(
    rows: list[tuple[Array, ...]], values: Array, skip: Array | None, *, formula: Formula, names: Any, flags: Any
) -> None:
    if skip is None or not skip:
        settings = dict(zip(names, to_numpy(values).tolist(), strict=True)) | dict(flags)
        for row in rows:
            counted = [int(x) if x is not None and x.dtype.kind == "i" else x for x in row]
            for array, new in watched(getattr(formula, "__name__", "update"), "definition", changes)(
                formula, *counted, **settings
            ):
                array[...] = new


update_weights.waits = True


def changes(
    formula: Formula, weight: Array, master: Array, grad: Array, /, *state: Array, **settings: Any
) -> list[Any]:
    """Each array that is to be written, with its new values. A formula gives None for what it leaves alone."""
    exact = weight if master is None else caught_up(master, weight)
    new_weight, *new_state = formula(exact, widened(grad), *state, **settings)
    pairs = [(weight, new_weight), (master, new_weight), *zip(state, new_state, strict=False)]
    return [(array, new) for array, new in pairs if array is not None and new is not None]


@routine
def count_step(counters: list[Array], skip: Array | None) -> None:
    """They are on the device, since only the device knows whether a step was skipped."""
    taken = 1 if skip is None else array_module(skip).where(skip, 0, 1)
    for counter in counters:
        counter += taken
