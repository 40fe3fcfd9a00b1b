"""Adam and AdamW: each weight moves by its mean gradient, measured against the gradient's usual size."""

import numpy as np

from tinygrad_gpt.backend import Array, array_module, device_module, is_array
from tinygrad_gpt.backend.gpu import lasting
from tinygrad_gpt.optim.elementwise import Elementwise, count_step
from tinygrad_gpt.optim.optimizer import Group, Parameters
from tinygrad_gpt.tensor import Tensor


def adam_update(
    weight: Array,
    grad: Array,
    mean: Array,
    square: Array,
    step: int,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
) -> tuple[Array, Array, Array]:
    if decoupled:
        weight = weight * (1 - lr * weight_decay)
    else:
        grad = grad + weight_decay * weight
    mean = mean + (1 - beta1) * (grad - mean)
    square = beta2 * square + (1 - beta2) * grad * grad
    # Both averages start at zero, which makes them too small at first. The powers of the betas undo that.
    size = array_module(square).sqrt(square) * (1 - beta2**step) ** -0.5
    return weight - lr / (1 - beta1**step) * mean / (size + eps), mean, square


class Adam(Elementwise):
    """Weight decay is added to the gradient."""

    decoupled = False

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def check(self, group: Group) -> None:
        super().check(group)
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"betas must be two numbers from 0 up to, but not including, 1; got {group['betas']}")

    def update(self, parameters: list[Tensor], group: Group, skip: Tensor | None = None) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for state in states:
            if not is_array(state.get("step")):  # the first step, or the first since a load
                with lasting(xp := device_module(parameters[0].device)):
                    state["step"] = xp.asarray(state.get("step", 0), np.int64)
        count_step(steps := [state["step"] for state in states], skip)
        means, squares = self._averages(parameters, "exp_avg"), self._averages(parameters, "exp_avg_sq")
        settings = {name: group[name] for name in ("lr", "eps", "weight_decay")}
        settings |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "decoupled": self.decoupled}
        self._apply(adam_update, parameters, means, squares, steps, skip=skip, **settings)


class AdamW(Adam):
    """Weight decay shrinks the weights directly, so that Adam does not rescale it."""

    decoupled = True

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)
