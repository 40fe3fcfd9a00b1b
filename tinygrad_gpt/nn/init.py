"""Initial values for parameters."""

import math
from collections.abc import Callable

import numpy as np

from tinygrad_gpt.backend import DType, random
from tinygrad_gpt.backend.context import Switch, context, switched
from tinygrad_gpt.nn.module import Module
from tinygrad_gpt.nn.parameter import Parameter
from tinygrad_gpt.tensor import Tensor


def skipped() -> Switch:
    """Layers built in the block draw no random values, so their memory stays untouched until it is loaded."""
    return switched(initializing=False)


def limited(most_values: float, most_tensors: int, refusal: Callable[[int, int], Exception]) -> Switch:
    """Stops a build that grows past either limit, before it allocates more, with `refusal(values, tensors)`."""
    values = tensors = 0

    def count(shape: tuple[int, ...]) -> None:
        nonlocal values, tensors
        values, tensors = values + math.prod(shape), tensors + 1
        if values > most_values or tensors > most_tensors:
            raise refusal(values, tensors)

    return switched(on_new_parameter=count)


def new_parameter(*shape: int) -> Parameter:
    """Of zeros, whose memory is not touched yet."""
    if not all(isinstance(size, int | np.integer) and size > 0 for size in shape):
        raise ValueError(f"a layer's sizes must be whole numbers above 0; got {shape}")
    stand_in = watcher(shape) if (watcher := context().on_new_parameter) else None
    parameter = Parameter.wrap(np.zeros(shape, np.float32) if stand_in is None else stand_in)
    parameter.requires_grad = True
    return parameter


def place(layer: Module, device: str | None, dtype: DType | None) -> None:
    """What a layer's `device=` and `dtype=` ask for."""
    if device is not None or dtype is not None:
        layer.to(device, dtype)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    if context().initializing:
        tensor.assign(random.generator().standard_normal(tensor.shape, np.float32) * std + mean)
    return tensor


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    if context().initializing:
        tensor.assign(random.generator().random(tensor.shape, np.float32) * (b - a) + a)
    return tensor


def constant_(tensor: Tensor, val: float) -> Tensor:
    if context().initializing or all(getattr(tensor._data, "strides", ())):  # else it stands in for a weight
        tensor.assign(np.full(tensor.shape, val))
    return tensor


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


def trunc_normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Tensor:
    """Normal values that lie between `a` and `b`."""
    if not (a < b and std > 0):
        raise ValueError(f"trunc_normal_ needs a < b and a std above 0; got a={a}, b={b} and std={std}")
    if context().initializing:
        import statistics  # slow to import

        normal, side = statistics.NormalDist(), -1 if a > mean else 1  # its distribution is accurate below the mean
        low, high = sorted(0.5 * math.erfc(-side * (x - mean) / std / math.sqrt(2)) for x in (a, b))
        values = (generator := random.generator()).normal(mean, std, tensor.shape)
        outside = (values < a) | (values > b)  # these are drawn again, from within the bounds
        chances = generator.uniform(low, high, outside.sum()).clip(1e-300, 1 - 2**-53)
        values[outside] = mean + side * std * np.fromiter(map(normal.inv_cdf, chances.data), float)
        tensor.assign(values.clip(a, b))
    return tensor


def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Orthonormal rows, or columns if those are fewer, times `gain`. The axes after the first count as one."""
    rows, columns = len(tensor), _fans(tensor)["fan_in"]
    if context().initializing:
        q, r = np.linalg.qr(random.generator().standard_normal((max(rows, columns), min(rows, columns))))
        q *= np.sign(r.diagonal()) * gain  # the signs make every rotation as likely as any other
        tensor.assign((q.T if rows < columns else q).reshape(tensor.shape))
    return tensor


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    return normal_(tensor, 0, gain * math.sqrt(2 / sum(_fans(tensor).values())))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    bound = gain * math.sqrt(6 / sum(_fans(tensor).values()))
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(tensor: Tensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity))


def kaiming_uniform_(tensor: Tensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that makes up for what this function does to a variance. `param` is a leaky ReLU's slope."""
    gains = dict.fromkeys(["linear", "conv1d", "conv2d", "sigmoid"], 1.0) | {"tanh": 5 / 3, "selu": 3 / 4}
    gains |= {"relu": math.sqrt(2), "leaky_relu": math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))}
    if nonlinearity not in gains:
        raise ValueError(f"nonlinearity must be one of {', '.join(gains)}; got {nonlinearity!r}")
    return gains[nonlinearity]


def _kaiming_std(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out'; got {mode!r}")
    return calculate_gain(nonlinearity, slope) / math.sqrt(_fans(tensor)[mode])


def _fans(tensor: Tensor) -> dict[str, int]:
    """How many inputs each output of a weight (out, in, ...) has, and how many outputs each input."""
    if tensor.ndim < 2:
        raise ValueError(f"this initialiser needs a weight of two axes or more; got shape {tensor.shape}")
    return {"fan_in": math.prod(tensor.shape[1:]), "fan_out": len(tensor) * math.prod(tensor.shape[2:])}
