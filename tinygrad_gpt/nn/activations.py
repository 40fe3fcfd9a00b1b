"""The activations of `functional`, as Modules. With `inplace`, one writes its result to its input."""

from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.nn.module import Module
from tinygrad_gpt.tensor import Tensor
from tinygrad_gpt.tensor.spellings import takes_dim
from tinygrad_gpt.tensor.writing import in_place


class _Activation(Module):
    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def _result(self, x: Tensor, y: Tensor) -> Tensor:
        return in_place(lambda _: y)(x) if self.inplace else y


class ReLU(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return self._result(x, F.relu(x))


class ReLU6(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return self._result(x, F.relu6(x))


class SquaredReLU(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return self._result(x, F.squared_relu(x))


class SiLU(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return self._result(x, F.silu(x))


class Mish(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return self._result(x, F.mish(x))


class SELU(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return self._result(x, F.selu(x))


class Tanh(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return self._result(x, x.tanh())


class Sigmoid(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return self._result(x, x.sigmoid())


class LogSigmoid(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return self._result(x, F.logsigmoid(x))


class Hardsigmoid(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return self._result(x, F.hardsigmoid(x))


class Hardswish(_Activation):
    def forward(self, x: Tensor) -> Tensor:
        return self._result(x, F.hardswish(x))


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x, self.approximate)


class LeakyReLU(_Activation):
    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, x: Tensor) -> Tensor:
        return self._result(x, F.leaky_relu(x, self.negative_slope))


class ELU(_Activation):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, x: Tensor) -> Tensor:
        return self._result(x, F.elu(x, self.alpha))


class Softplus(Module):
    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: Tensor) -> Tensor:
        return F.softplus(x, self.beta, self.threshold)


class Hardtanh(_Activation):
    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val, self.inplace = min_val, max_val, inplace

    def forward(self, x: Tensor) -> Tensor:
        return self._result(x, F.hardtanh(x, self.min_val, self.max_val))


class _AlongAxis(Module):
    @takes_dim
    def __init__(self, axis: int = -1) -> None:
        self.axis = axis


class Softmax(_AlongAxis):
    def forward(self, x: Tensor) -> Tensor:
        return F.softmax(x, self.axis)


class LogSoftmax(_AlongAxis):
    def forward(self, x: Tensor) -> Tensor:
        return F.log_softmax(x, self.axis)
