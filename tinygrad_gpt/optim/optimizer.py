"""What all optimizers share: parameter groups, state, and saving it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from tinygrad_gpt.backend import DeviceError, array_module, bad_ids, device_of, is_array, to_device
from tinygrad_gpt.nn import Parameter
from tinygrad_gpt.optim.master import in_full_precision
from tinygrad_gpt.tensor import Tensor, no_grad, zeros_like
from tinygrad_gpt.tensor.pending import finish
from tinygrad_gpt.tensor.tensor import gradient, now

Group = dict[str, Any]  # "params", and a value for each option
Parameters = Iterable[Tensor] | Iterable[Group]


class Optimizer:
    """A subclass passes its options as `defaults`, and writes `update`.

    It keeps what it must remember in `self.state[parameter]`, as arrays and numbers, which `state_dict` then saves.
    Under bfloat16, `update` sees float32 master weights and gradients, and need not know.
    """

    def __init__(self, params: Parameters, defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise TypeError(
                f"an optimizer takes a list of Tensors, such as model.parameters(); got {type(params).__name__}"
            )
        items: list[Any] = list(params)
        if not items:
            raise ValueError("an optimizer got no parameters; a Module finds only attributes that are nn.Parameter")
        self.defaults = dict(defaults)
        self.param_groups: list[Group] = []
        self._last_device: dict[Tensor, str] = {}
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        for group in items if isinstance(items[0], dict) else [{"params": items}]:
            self.add_param_group(group)

    def add_param_group(self, group: Group) -> None:
        given = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        if not all(isinstance(tensor, Tensor) and not (tensor.node and tensor.node.op) for tensor in given):
            raise TypeError("an optimizer can only update leaf Tensors: Parameters, not the results of ops")
        parameters = list(dict.fromkeys(given))  # a tied weight is updated once
        if not set(self._parameters()).isdisjoint(parameters):
            raise ValueError("a parameter is in two groups; put each in one")
        group = {**self.defaults, **group, "params": parameters}
        self.check(group)
        self.param_groups.append(group)
        for parameter in parameters:
            if isinstance(parameter, Parameter):
                parameter.is_optimized = True

    def check(self, group: Group) -> None:
        for name in ("lr", "eps", "momentum", "weight_decay"):
            value = group.get(name, 0)
            if isinstance(value, str | None) or not 0 <= value < math.inf:
                raise ValueError(f"{name} must be 0 or more; got {value!r}")

    def update(self, parameters: list[Tensor], group: Group) -> None:
        """Change `.data` of these parameters, which all have a gradient, in place."""
        raise NotImplementedError(f"{type(self).__name__} needs an update() method")

    def step(self, *, unless: Tensor | None = None) -> None:
        """Update every parameter that has a gradient, or none if the flag `unless` is true.

        A flag on a GPU stays there. A bad token id that the GPU has noted counts as such a flag.
        """
        self._check_replacements()
        skip = unless.detach().reshape(()).to(bool) if isinstance(unless, Tensor) else None
        if skip is None and unless:
            return
        if (note := bad_ids.unread_note()) is not None:
            is_noted = Tensor.wrap(note)[0] != 0
            skip = is_noted if skip is None else is_noted | skip.to(is_noted.device)
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if gradient(parameter) is not None]:
                self._check_devices(parameters)
                with no_grad():
                    self._update_group(parameters, group, None if skip is None else skip.to(parameters[0].device))
                for parameter in parameters:
                    parameter.version.changed = parameter.version.replaced = now()
        finish()

    def _check_replacements(self) -> None:
        for parameter in self._parameters():
            new = getattr(parameter, "replacement", None)
            if new is not None and new.requires_grad and not new.is_optimized and new.is_held():
                raise RuntimeError(
                    f"a weight of shape {parameter.shape} was replaced after this optimizer was made, so the new one "
                    "would not be trained; change a weight with assign(values), or make the optimizer again"
                )

    def _check_devices(self, parameters: list[Tensor]) -> None:
        """A group is on one device. State follows a model that has been moved."""
        device = parameters[0].device
        for parameter in parameters:
            if parameter.device != device:
                raise DeviceError(f"an optimizer got parameters on both {device} and {parameter.device}; use .to()")
            if self._last_device.get(parameter) != device:
                self._last_device[parameter], state = device, self.state.get(parameter, {})
                if any(is_array(value) and device_of(value) != device for value in state.values()):
                    state.update(_copied(state, parameter))

    def _update_group(self, parameters: list[Tensor], group: Group, skip: Tensor | None) -> None:
        """Any `update` can be skipped without the host knowing: it runs, and the device puts the old values back."""
        undoable = (skip is not None and skip.device != "cpu") and all(
            parameter in self.state and all(map(is_array, self.state[parameter].values())) for parameter in parameters
        )
        if skip is not None and not undoable and skip:  # state that is new or on the host: this step has to wait
            return
        before = [(p.data.copy(), {k: v.copy() for k, v in self.state[p].items()}) for p in parameters if undoable]
        with ExitStack() as stack:
            for parameter in parameters:
                stack.enter_context(in_full_precision(parameter, self.state[parameter]))
            self.update(parameters, group)
        for parameter, (weight, state) in zip(parameters, before, strict=False):
            assert skip is not None
            for new, old in [(parameter.data, weight), *((self.state[parameter][k], v) for k, v in state.items())]:
                array_module(new).copyto(new, old, where=skip.data)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._parameters():
            parameter.grad = None if set_to_none or parameter.grad is None else zeros_like(parameter)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state and the options. Parameters are known by their place in the order given."""
        numbers = {parameter: number for number, parameter in enumerate(self._parameters())}
        return {
            "state": {numbers[parameter]: _copied(state, parameter) for parameter, state in self.state.items()},
            "param_groups": [{**group, "params": [numbers[p] for p in group["params"]]} for group in self.param_groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over a `state_dict`. If it was made for other parameters, raise and change nothing."""
        saved_groups, saved_state = state_dict["param_groups"], state_dict["state"]
        sizes, own_sizes = ([len(group["params"]) for group in groups] for groups in (saved_groups, self.param_groups))
        if sizes != own_sizes:
            raise ValueError(f"the saved optimizer has groups of {sizes} parameters, and this one has {own_sizes}")
        if missing := sorted({name for group in saved_groups for name in self.defaults if name not in group}):
            raise ValueError(f"the saved optimizer is no {type(self).__name__}: it lacks {', '.join(missing)}")
        parameters = self._parameters()
        state = {parameters[int(n)]: _copied(values, parameters[int(n)]) for n, values in saved_state.items()}
        for parameter, values in state.items():
            self.check_state(parameter, values)
        self.state, self._last_device = defaultdict(dict, state), {}
        for group, saved_group in zip(self.param_groups, saved_groups, strict=True):
            group.update({**saved_group, "params": group["params"]})

    def check_state(self, parameter: Tensor, state: dict[str, Any]) -> None:
        """By default an array of the state is a scalar or broadcasts to its parameter."""
        for name, value in state.items():
            sizes = zip(getattr(value, "shape", ())[::-1], parameter.shape[::-1], strict=False)
            if any(have not in (1, need) for have, need in sizes) or getattr(value, "ndim", 0) > parameter.ndim:
                raise ValueError(f"the saved {name} has shape {value.shape}, but its parameter has {parameter.shape}")


def _copied(state: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
    def copy(value: Any) -> Any:
        if isinstance(value, Tensor):
            return Tensor(value, device=parameter.device)
        if is_array(value) and not value.ndim and value.dtype.kind == "i":
            return int(value)  # a count
        return to_device(value, parameter.device).copy() if is_array(value) else value

    return {name: copy(value) for name, value in state.items()}
