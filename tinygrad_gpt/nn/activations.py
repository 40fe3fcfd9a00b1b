"""The activations of `functional`, as Modules. `inplace` is taken and has no effect: use the result."""

from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.nn.module import Module
from tinygrad_gpt.tensor import Tensor
from tinygrad_gpt.tensor.spellings import takes_dim


class _Activation(Module):
    def __init__(self, inplace: bool = False) -> None:
        pass


class ReLU(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x)


class ReLU6(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return F.relu6(x)


class SquaredReLU(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return F.squared_relu(x)


class SiLU(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return F.silu(x)


class Mish(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return F.mish(x)


class SELU(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return F.selu(x)


class Tanh(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return x.tanh()


class Sigmoid(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return x.sigmoid()


class LogSigmoid(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return F.logsigmoid(x)


class Hardsigmoid(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return F.hardsigmoid(x)


class Hardswish(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return F.hardswish(x)


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x, self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"


class LeakyReLU(Module):
    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(x, self.negative_slope)

    def extra_repr(self) -> str:
        return str(self.negative_slope)


class ELU(Module):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return F.elu(x, self.alpha)

    def extra_repr(self) -> str:
        return str(self.alpha)


class Softplus(Module):
    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: Tensor) -> Tensor:
        return F.softplus(x, self.beta, self.threshold)

    def extra_repr(self) -> str:
        return f"beta={self.beta}"


class Hardtanh(Module):
    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val = min_val, max_val

    def forward(self, x: Tensor) -> Tensor:
        return F.hardtanh(x, self.min_val, self.max_val)

    def extra_repr(self) -> str:
        return f"{self.min_val}, {self.max_val}"


class _AlongAxis(Module):
    @takes_dim
    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def extra_repr(self) -> str:
        return f"axis={self.axis}"


class Softmax(_AlongAxis):
    def forward(self, x: Tensor) -> Tensor:
        return F.softmax(x, self.axis)


class LogSoftmax(_AlongAxis):
    def forward(self, x: Tensor) -> Tensor:
        return F.log_softmax(x, self.axis)
