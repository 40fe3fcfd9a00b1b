"""Muon: momentum, made orthogonal, so that every direction of a weight matrix learns at the same pace."""

from tinygrad_gpt.backend import Array, wide_dtype
from tinygrad_gpt.optim.elementwise import Elementwise
from tinygrad_gpt.optim.optimizer import Group, Parameters
from tinygrad_gpt.tensor import Tensor, fused, stack


@fused
def orthogonalize(x: Tensor, *, coefficients: tuple[float, float, float], steps: int, eps: float) -> Tensor:
    """(..., rows, columns), with all singular values pushed toward 1 by Newton-Schulz iteration."""
    if x.shape[-2] > x.shape[-1]:  # so that the square below is the smaller one
        return orthogonalize(x.swapaxes(-1, -2), coefficients=coefficients, steps=steps, eps=eps).swapaxes(-1, -2)
    a, b, c = coefficients
    x = x / (x * x).sum((-2, -1), keepdims=True).sqrt().clip(min=eps)  # now none is above 1
    for _ in range(steps):
        square = x @ x.swapaxes(-1, -2)
        x = a * x + (b * square + c * (square @ square)) @ x
    return x


def momentum_update(
    weight: Array, grad: Array, average: Array, direction: Array, *, momentum: float, nesterov: bool
) -> tuple[None, Array, Array]:
    """Move the average toward the gradient, and give the direction in which to go."""
    average = average + (1 - momentum) * (grad - average)
    return None, average, grad + momentum * (average - grad) if nesterov else average


def descend(weight: Array, grad: Array, step: Array, *, rate: float, decay: float) -> tuple[Array]:
    return (weight * (1 - decay) - rate * step,)


class Muon(Elementwise):
    """For hidden matrices only. Give embeddings, the head, gains and biases to AdamW.

    `adjust_lr_fn` "original" scales the rate by the root of max(1, rows / columns), and "match_rms_adamw" so that
    AdamW's rates carry over.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        options = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov, "eps": eps}
        super().__init__(
            params, options | {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        )

    def check(self, group: Group) -> None:
        super().check(group)
        for parameter in group["params"]:
            if parameter.ndim != 2:
                raise ValueError(f"Muon updates matrices only, and got shape {parameter.shape}; give that one to AdamW")
        if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw"):
            raise ValueError(f"adjust_lr_fn must be 'original' or 'match_rms_adamw'; got {group['adjust_lr_fn']!r}")

    def update(self, parameters: list[Tensor], group: Group, skip: Tensor | None = None) -> None:
        for shape in dict.fromkeys(parameter.shape for parameter in parameters):
            self._update_alike([parameter for parameter in parameters if parameter.shape == shape], group, skip)

    def _update_alike(self, parameters: list[Tensor], group: Group, skip: Tensor | None) -> None:
        """Matrices of one shape are done as one batch."""
        (rows, columns), averages = parameters[0].shape, self._averages(parameters, "momentum_buffer")
        directions = stack([parameter.grad for parameter in parameters]).to(wide_dtype(parameters[0].dtype))
        settings = {"momentum": group["momentum"], "nesterov": bool(group["nesterov"])}
        self._apply(momentum_update, parameters, averages, list(directions), skip=skip, **settings)
        options = {"coefficients": tuple(group["ns_coefficients"]), "steps": group["ns_steps"], "eps": group["eps"]}
        steps = list(orthogonalize(directions, **options))
        matched = group["adjust_lr_fn"] == "match_rms_adamw"
        rate = group["lr"] * (0.2 * max(rows, columns) ** 0.5 if matched else max(1, rows / columns) ** 0.5)
        self._apply(descend, parameters, steps, skip=skip, rate=rate, decay=group["lr"] * group["weight_decay"])
