"""Stochastic gradient descent."""

from tinygrad_gpt.backend import Array
from tinygrad_gpt.optim.elementwise import Elementwise
from tinygrad_gpt.optim.optimizer import Group, Parameters
from tinygrad_gpt.tensor import Tensor


def sgd_update(
    weight: Array,
    grad: Array,
    buffer: Array | None,  # None where there is no momentum
    *,
    lr: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
) -> tuple[Array, Array | None]:
    step = grad + weight_decay * weight
    if buffer is not None:
        buffer = momentum * buffer + (1 - dampening) * step
        step = step + momentum * buffer if nesterov else buffer
    return weight - lr * step, buffer


class SGD(Elementwise):
    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        options = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(params, {"lr": lr, **options})

    def update(self, parameters: list[Tensor], group: Group, skip: Tensor | None = None) -> None:
        is_dampened = group["momentum"] and group["dampening"]
        new = dict.fromkeys(p for p in parameters if is_dampened and "momentum_buffer" not in self.state[p])
        if old := [parameter for parameter in parameters if parameter not in new]:
            self._descend(old, group, skip)
        if new and not (skip is not None and skip):  # a buffer starts as the whole gradient, with no dampening
            self._descend(list(new), {**group, "dampening": 0.0}, None)

    def _descend(self, parameters: list[Tensor], group: Group, skip: Tensor | None) -> None:
        buffers = self._averages(parameters, "momentum_buffer") if group["momentum"] else [None] * len(parameters)
        settings = {name: group[name] for name in ("lr", "momentum", "dampening", "weight_decay")}
        self._apply(sgd_update, parameters, buffers, skip=skip, nesterov=bool(group["nesterov"]), **settings)
