"""A Module as a tree: text for the terminal, and HTML for a notebook."""

import html
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from tinygrad_gpt.tensor import Tensor


def arguments_of(layer: Any) -> str:
    """Those of one of the library's layers, as in a call that builds it. What is at its default is left out."""
    kind, shown = next(base for base in type(layer).__mro__ if base.__module__.startswith("tinygrad_gpt.")), []
    for name, argument in inspect.signature(kind).parameters.items():
        value = getattr(layer, name, argument.default)
        value = False if name == "bias" and value is None else value
        sizes = value if isinstance(value, tuple) else (value,)  # one for each axis. A longer tuple is data
        if isinstance(value, int | float | str | tuple) and set(sizes) != {argument.default} and len(sizes) < 5:
            label = "" if argument.default is argument.empty else f"{name}="
            shown.append(label + repr(sizes[0] if len(sizes) == 1 else value))
    return ", ".join(shown)


def _children(module: Any, above: tuple[Any, ...]) -> Iterator[tuple[str, Any, str, int]]:
    """A name, a child, its text, and how many times it comes: a run of equal list items is shown once."""
    runs: list[tuple[list[str], Any, str]] = []
    for name, member in module._members():
        if not isinstance(member, Tensor) and member not in (module, *above):
            text = as_text(member, (module, *above))
            if runs and name.isdigit() and runs[-1][2] == text and _shapes(runs[-1][1]) == _shapes(member):
                runs[-1][0].append(name)
            else:
                runs.append(([name], member, text))
    return ((names[0] + f"-{names[-1]}" * (len(names) > 1), child, text, len(names)) for names, child, text in runs)


def _shapes(module: Any) -> list[tuple[int, ...]]:
    return [parameter.shape for parameter in module.parameters()]


def as_text(module: Any, above: tuple[Any, ...] = ()) -> str:
    rows = (textwrap.indent(f"({name}): {text}", "  ") for name, _, text, _ in _children(module, above))
    body = "".join(f"\n{row}" for row in rows)
    return f"{type(module).__name__}({module.extra_repr()}{body}{chr(10) if body else ''})"


def as_html(module: Any, name: str = "", count: int = 1, above: tuple[Any, ...] = ()) -> str:
    """Each module opens to show its Tensors and its children."""
    title = html.escape(f"{name}{': ' * bool(name)}{type(module).__name__}({module.extra_repr()})")
    size = f"{module.num_parameters():,} parameters{' each' * (count > 1)}" if module.parameters() else ""
    rows = [f"<div>{html.escape(_describe(key, x))}</div>" for key, x in module._members() if isinstance(x, Tensor)]
    rows += [as_html(child, key, times, (module, *above)) for key, child, _, times in _children(module, above)]
    summary = f'<code>{title}</code> <span style="opacity:0.6">{size}</span>'
    if not rows:
        return f"<div>{summary}</div>"
    body = f'<div style="margin-left:1.5em">{"".join(rows)}</div>'
    state = " open" if len(above) < 2 else ""
    return f'<details{state}><summary style="display:list-item">{summary}</summary>{body}</details>'


def _describe(name: str, tensor: Tensor) -> str:
    training = "" if tensor.requires_grad else ", not trained"
    return f"{name}: {type(tensor).__name__} of shape {tensor.shape}, {tensor.dtype}, on {tensor.device}{training}"
