"""The wording of the engine's errors and warnings."""

from typing import Any

from tinygrad_gpt.backend import Shape

LEAVES_THE_GRAPH = "Tensor(x) leaves x's graph; write x.copy() to stay in it, or x.detach() to leave it"
NUMPY_DROPS_THE_GRADIENT = (
    "numpy would drop this Tensor's gradient. To keep it, join Tensors with stack([a, b]) or concatenate([a, b]); "
    "to compare, plot or save the values, write x.numpy() or x.detach()"
)


def graph_was_freed(op: str) -> Exception:
    return RuntimeError(
        f"the graph was freed by an earlier backward(), at '{op}'. Compute the value again, "
        "add the losses and call backward() once, or call the first with retain_graph=True"
    )


def input_was_changed(op: str) -> Exception:
    return RuntimeError(
        f"an input of '{op}' was changed after the forward pass, as by an optimizer step or a weight "
        "load. Call backward() before changing it, or run the forward pass again"
    )


def cannot_run_on_tensors(op: str, error: Exception) -> Exception:
    return NotImplementedError(
        f"grad cannot go through '{op}', which does not run with Tensors in the place of its arrays "
        f"({type(error).__name__}: {error}). Write it with operators and numpy's functions, give it a rule with "
        f"@{op}.on_tensors, or use backward() for a first derivative"
    )


def too_few_rules(op: str, inputs: int, rules: int) -> Exception:
    return TypeError(
        f"'{op}' took {inputs} inputs but returned {rules} backward functions; return one, or None, for each"
    )


def bad_gradient(op: str, grad: Any, shape: Shape) -> Exception:
    if not hasattr(grad, "strides"):
        return TypeError(f"the backward of '{op}' returned {grad!r}; it must return an array")
    return ValueError(f"the backward of '{op}' gave shape {grad.shape} for an input of shape {shape}")
