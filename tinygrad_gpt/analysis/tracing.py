"""`trace`: every activation and attention map of one forward pass."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from tinygrad_gpt import nn
from tinygrad_gpt.backend.context import reference
from tinygrad_gpt.backend.profiling import Watcher, watching
from tinygrad_gpt.nn.functional.attention import attend
from tinygrad_gpt.nn.parameter import running
from tinygrad_gpt.tensor import Tensor, no_grad
from tinygrad_gpt.tensor.operation import is_ours
from tinygrad_gpt.tensor.ops.reductions import matmul


@dataclass
class Trace:
    """Both dicts are keyed by a module's name, in the order of computing. Its second call gets "name#2"."""

    output: Any = None
    activations: dict[str, Tensor] = field(default_factory=dict)  # what each module gave
    attention: dict[str, Tensor] = field(default_factory=dict)  # (batch, heads, queries, keys)

    def __repr__(self) -> str:
        rows = [(name, x.shape) for name, x in self.activations.items()]
        rows += [(f"map of {name}", x.shape) for name, x in self.attention.items()]
        width = max((len(name) for name, _ in rows), default=0)
        return "\n".join(f"{name:<{width}}  {shape}" for name, shape in rows)


def trace(model: nn.Module, /, *inputs: Any, **options: Any) -> Trace:
    """Call any Module once, in eval mode and with no graph, and keep what happens inside.

    It runs the definitions, since an attention kernel never builds the map.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"trace takes an nn.Module and its inputs; got {type(model).__name__}")
    recorder = _Recorder(model)
    with nn.evaluating(), no_grad(), reference(), watching(recorder), ExitStack() as hooks:
        for module in model.modules()[1:]:
            hooks.callback(module.register_forward_hook(recorder.keep_output).remove)
        recorder.trace.output = model(*inputs, **options)
    return recorder.trace


class _Recorder(Watcher):
    def __init__(self, model: nn.Module) -> None:
        self.trace, self.thread = Trace(), threading.get_ident()
        self.names = {id(module): name for name, module in model.named_modules()}

    def keep_output(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if threading.get_ident() == self.thread:  # another thread may be using the model too
            _keep(self.trace.activations, self.names[id(module)], output)

    def watch(self, name: str, implementation: str, run: Callable[..., Any]) -> Callable[..., Any]:
        def attend_and_keep_map(*arguments: Any, **options: Any) -> Any:
            result = run(*arguments, **options)
            owner = next(self.names[id(module)] for module in reversed(running.modules) if id(module) in self.names)
            _keep(self.trace.attention, owner, Tensor.wrap(self.last_left))  # its last product is weights @ values
            return result

        def multiply_and_keep_left(left: Any, right: Any) -> Any:
            self.last_left = left
            return run(left, right)

        wrappers = {attend.name: attend_and_keep_map, matmul.name: multiply_and_keep_left}
        return wrappers.get(name, run) if is_ours(run) else run  # a user's op may share a name


def _keep(found: dict[str, Tensor], name: str, value: Any) -> None:
    if isinstance(value, Tensor):
        key, calls = name, 1
        while key in found:
            calls += 1
            key = f"{name}#{calls}"
        found[key] = value.detach()
    elif isinstance(value, tuple | list | dict):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            _keep(found, f"{name}[{part}]", item)
