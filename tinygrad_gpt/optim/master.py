"""Master weights. bfloat16 has 8 bits of precision, so a small step would be rounded away; a float32 copy keeps it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tinygrad_gpt.backend import Array, array_module, device_module, is_float, widened
from tinygrad_gpt.backend.gpu import lasting
from tinygrad_gpt.tensor import Tensor
from tinygrad_gpt.tensor.pending import computed
from tinygrad_gpt.tensor.writing import rebind


def master_of(weight: Tensor, state: dict[str, Any]) -> Array | None:
    """The copy in the optimizer's state, made on first use. None for a weight that needs none."""
    if weight.itemsize != 2 or not is_float(weight.dtype):
        state.pop("master", None)  # from a run in bfloat16
        return None
    if "master" not in state:
        with lasting(device_module(weight.device)):
            state["master"] = widened(computed(weight._data))
    return state["master"]


def caught_up(master: Array, weight: Array) -> Array:
    """A weight that is no longer its master rounded has been changed from outside, as by a load, and that wins."""
    return array_module(master).where(master.astype(weight.dtype) == weight, master, widened(weight))


@contextmanager
def in_full_precision(parameter: Tensor, state: dict[str, Any]) -> Iterator[None]:
    """Within the block the parameter is its master, with a float32 gradient. Afterwards it is the master rounded."""
    if (master := master_of(parameter, state)) is None:
        yield
        return
    weight, node, version = computed(parameter._data, to_write=True), parameter.node, parameter.version
    grad, _ = parameter.grad, state.pop("master")
    rebind(parameter, caught_up(master, weight))
    try:
        parameter.grad = grad
        yield
    finally:
        weight[...] = master[...] = computed(parameter._data)
        state["master"], parameter._data, parameter.node, parameter.version = master, weight, node, version
