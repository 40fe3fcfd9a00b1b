"""Writes tinygrad_gpt/kernels/tested.json: `python -m tests.ties`.

Run it after changing a definition, once the kernels that stand in for it agree with it again.
"""

import ast
import importlib
import inspect
import json
import pkgutil
import textwrap
import types

import tinygrad_gpt
from tinygrad_gpt import nn
from tinygrad_gpt.backend import arrays
from tinygrad_gpt.kernels import dispatch, norms, ties, untouched
from tinygrad_gpt.tensor.operation import fused, is_ours, op, shortcut

# Every kernel runs through the engine, so an edit there reaches it anyway.
ENGINE = ("tensor.operation", "tensor.tensor", "tensor.pending", "tensor.spellings", "tensor.mistakes", "backend")
OPERATORS = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Pow: "pow", ast.MatMult: "matmul"},
    **{ast.USub: "neg", ast.Invert: "invert", ast.BitAnd: "and", ast.BitOr: "or", ast.Subscript: "getitem"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}
# What a definition calls on its arguments, which its text does not show.
ALSO_READS = {
    "attend": ["nn.cache:Slots.extend"],
    "next_token_loss": ["models.language_model:LanguageModel.forward", "nn.layers:Linear.forward"],
}


def short(module):
    return module.removeprefix("tinygrad_gpt.")


def value_of(name):
    namespace, key = ties.place_of(name)
    return namespace[key]


def mentions(function, on_tensors):
    """The names of the functions, ops and constants of the library that this function's text refers to."""
    home, scope = short(function.__globals__["__name__"]), function.__globals__
    if function.__name__ == "<lambda>" or "<locals>" in function.__qualname__:  # an op as a method, or the like
        ops = [cell.cell_contents for cell in function.__closure__ or () if isinstance(cell.cell_contents, op)]
        return [f"{short(x.__module__)}:{x.name}" for x in ops]
    (tree,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    found = []
    for node in (node for statement in tree.body for node in ast.walk(statement)):
        method = node.attr if isinstance(node, ast.Attribute) else f"__{OPERATORS.get(type(node))}__"
        if isinstance(node, ast.Name) and node.id in scope:
            found.append(f"{home}:{node.id}")
        elif isinstance(node, ast.Attribute) and isinstance(
            module := scope.get(getattr(node.value, "id", "")), types.ModuleType
        ):
            found += [f"{short(module.__name__)}:{method}"] * module.__name__.startswith("tinygrad_gpt.")
        elif on_tensors and method in vars(tinygrad_gpt.Tensor):
            found.append(f"tensor.tensor:Tensor.{method}")
    return found


def function_in(value):
    """None unless it is a function or an op of the library, outside the engine."""
    value = value.definition if isinstance(value, op) else getattr(value, "fget", value)
    value = inspect.unwrap(value) if isinstance(value, types.FunctionType) else value
    is_shadowed = value is arrays.product or getattr(value, "__qualname__", "").startswith("op.")
    return (
        value
        if is_ours(value) and (is_shadowed or not short(value.__globals__["__name__"]).startswith(ENGINE))
        else None
    )


def reads(operation):
    """At any depth. A helper works on Tensors if whoever calls it does."""
    start = [f"{short(operation.__module__)}:{operation.name}", *ALSO_READS.get(operation.name, ())]
    found, waiting = set(), [(name, isinstance(operation, fused | shortcut)) for name in start]
    while waiting:
        name, on_tensors = waiting.pop()
        value = value_of(name)
        if name not in found and (function := function_in(value)):
            found.add(name)
            on_tensors = isinstance(value, fused | shortcut) if isinstance(value, op) else on_tensors
            waiting += [(other, on_tensors) for other in mentions(function, on_tensors)]
        elif type(value) in (int, float):
            found.add(name)
    return sorted(found)


def runs_on_symbols(operation):
    """Are kernels generated from it?"""
    is_simple = (
        operation.__module__.endswith(("arithmetic", "functions", "reductions", "norms")) or operation.name == "random_bits"
    )
    return is_simple and type(operation) is op and operation.name not in (*dispatch.MODULES, "transfer")


def current():
    plain = [x.name for x in pkgutil.walk_packages(tinygrad_gpt.__path__, "tinygrad_gpt.") if ".kernels." not in x.name]
    modules = [importlib.import_module(name) for name in plain if not name.endswith("__main__")]
    ops = {x.name: x for module in (*modules, norms) for x in vars(module).values() if isinstance(x, op)}
    read = {name: reads(ops[name]) for name in sorted([*dispatch.MODULES, "next_token_loss"]) if name != "sample_next"}
    layers = [
        x
        for x in modules
        if any(
            isinstance(y, type) and issubclass(y, nn.Module) and y.__module__ == x.__name__ for y in vars(x).values()
        )
    ]
    files = {path.relative_to(untouched.PACKAGE).as_posix(): path for path in sorted(untouched.PACKAGE.rglob("*.py"))}
    own = {short(x.__name__).replace(".", "/") + ".py" for x in layers}
    return {
        "primitives": {name: ties.digest(ops[name]) for name in sorted(ops) if runs_on_symbols(ops[name])},
        "reads": read,
        "digests": {
            name: ties.digest(value_of(name)) for name in sorted({x for names in read.values() for x in names})
        },
        "files": {
            name: ties.digest_of_text(path.read_text(encoding="utf-8"))
            for name, path in files.items()
            if name.startswith(untouched.IN_A_PASS) or name in own
        },
    }


if __name__ == "__main__":
    ties.TESTED.write_text(json.dumps(current(), indent=1) + "\n", encoding="utf-8")
