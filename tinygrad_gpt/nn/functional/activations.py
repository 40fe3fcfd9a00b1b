"""Activations, and softmax."""

import math

from tinygrad_gpt.tensor import Tensor, fused, split, where
from tinygrad_gpt.tensor.ops.arithmetic import float_dtype


@fused
def relu(x: Tensor) -> Tensor:
    return where(x <= 0, 0, x)


def sigmoid(x: Tensor) -> Tensor:
    return x.sigmoid()


def tanh(x: Tensor) -> Tensor:
    return x.tanh()


@fused
def silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


@fused
def swiglu(gate: Tensor, x: Tensor) -> Tensor:
    """One projection decides how much of another comes through."""
    return silu(gate) * x


@fused
def squared_relu(x: Tensor) -> Tensor:
    positive = relu(x)
    return positive * positive


@fused
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """x times the chance that a standard normal is below x. GPT-2 uses the "tanh" approximation."""
    if approximate == "none":
        return 0.5 * x * (1 + (x / math.sqrt(2)).erf())
    if approximate != "tanh":
        raise ValueError(f"approximate must be 'none' or 'tanh'; got {approximate!r}")
    z = x.clip(-10, 10)  # tanh is flat out there, and the cube could overflow
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (z + 0.044715 * z * z * z)).tanh())


@fused
def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    return where(x > 0, x, x * negative_slope)


@fused
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    positive = x > 0
    return where(positive, x, alpha * where(positive, 0, x).expm1())  # the side not taken must not overflow either


@fused
def selu(x: Tensor) -> Tensor:
    """An ELU, scaled so that it keeps a mean of 0 and a variance of 1."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


@fused
def softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta: a smooth ReLU. It is x itself where beta * x passes `threshold`."""
    z = x * beta
    return where(z > threshold, x, (0 - logsigmoid(-z)) / beta)


@fused
def logsigmoid(x: Tensor) -> Tensor:
    negative = x < 0  # with abs() and minimum(), whose slopes at 0 are conventions, the derivatives there would be off
    return where(negative, x, 0) - where(negative, x, -x).exp().log1p()


@fused
def mish(x: Tensor) -> Tensor:
    return x * softplus(x).tanh()


@fused
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@fused
def hardtanh(x: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """`clip`, except that a value on a bound gets no gradient."""
    if min_val > max_val:
        raise ValueError(f"min_val must not be above max_val; got {min_val} and {max_val}")
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def relu6(x: Tensor) -> Tensor:
    return hardtanh(x, 0, 6)


@fused
def hardsigmoid(x: Tensor) -> Tensor:
    return (hardtanh(x, -3, 3) + 3) / 6


@fused
def hardswish(x: Tensor) -> Tensor:
    return x * hardsigmoid(x)


@fused
def hardshrink(x: Tensor, lambd: float = 0.5) -> Tensor:
    return where(abs(x) <= lambd, 0, x)


@fused
def glu(x: Tensor, axis: int = -1) -> Tensor:
    """The first half along `axis`, times the sigmoid of the second."""
    value, gate = split(x, 2, axis=axis)
    return value * gate.sigmoid()


@fused
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    powers = _shifted(x, axis).exp()
    return (powers / powers.sum(axis, keepdims=True)).to(float_dtype(x))


@fused
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    shifted = _shifted(x, axis)
    return (shifted - shifted.exp().sum(axis, keepdims=True).log()).to(float_dtype(x))


def _shifted(x: Tensor, axis: int) -> Tensor:
    """The shift changes no softmax, and stops overflow. A long sum would still overflow in float16."""
    x = x.to("float32") if x.dtype == "float16" else x
    return x - x.detach().max(axis=axis, keepdims=True)
