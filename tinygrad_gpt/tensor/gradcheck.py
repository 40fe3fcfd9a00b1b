"""Check a backward pass against finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_gpt.backend import is_array, is_float
from tinygrad_gpt.backend.context import enable_grad
from tinygrad_gpt.backend.random import seeded
from tinygrad_gpt.tensor.tensor import Tensor


def gradcheck(
    function: Callable[..., Any], *inputs: Any, eps: float = 1e-6, atol: float = 1e-6, rtol: float = 1e-4
) -> bool:
    """Return True, or raise an AssertionError that names the input and the element whose gradient is wrong.

    It works on float64 copies of the inputs. Those that require a gradient are checked, or every float one if none
    does. The outputs are weighted at random, since a plain sum hides errors that cancel.
    """
    values = [Tensor(x) if is_array(x) else x for x in inputs]
    floats = [i for i, x in enumerate(values) if isinstance(x, Tensor) and is_float(x.dtype)]
    checked = [i for i in floats if values[i].requires_grad] or floats
    if not checked:
        raise ValueError("gradcheck needs at least one float Tensor among the inputs")
    for i in floats:
        values[i] = Tensor(values[i], requires_grad=i in checked, dtype="float64")

    def weighted_output() -> Any:
        with enable_grad(), seeded(0):  # the same dropout every time
            result = function(*values)
            weights = np.random.default_rng(0)
            outputs = result if isinstance(result, tuple | list) else [result]
            return sum((y * np.asarray(weights.standard_normal(y.shape))).sum() for y in outputs)

    if (total := weighted_output()).requires_grad:
        total.backward()
    for i in checked:
        x = values[i]
        computed = np.zeros(x.shape) if x.grad is None else x.grad.numpy()
        for element in np.ndindex(x.shape):
            centre, sides = float(x.data[element]), []
            for moved in (centre + eps, centre - eps):
                x.data[element] = moved
                sides.append(weighted_output().item())
            x.data[element] = centre
            expected = (sides[0] - sides[1]) / (2 * eps)
            if not abs(computed[element] - expected) <= atol + rtol * abs(expected):
                raise AssertionError(
                    f"wrong gradient for input {i}, element {element}: backward gives {computed[element]:.8g}, "
                    f"finite differences give {expected:.8g}"
                )
    return True
