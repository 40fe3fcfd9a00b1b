"""The far side of the seam: choose a hand-written kernel, a generated one or the definition, to run now or later."""

import functools
import importlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tinygrad_gpt.backend import device_of, is_float
from tinygrad_gpt.backend.context import context
from tinygrad_gpt.kernels import formulas
from tinygrad_gpt.kernels.capture.calls import perform
from tinygrad_gpt.kernels.generator.arrays import LARGE
from tinygrad_gpt.kernels.loading import load
from tinygrad_gpt.kernels.state import this_thread
from tinygrad_gpt.kernels.ties import Tie, digest, tested
from tinygrad_gpt.kernels.work import Work, first_array
from tinygrad_gpt.tensor.operands import bound
from tinygrad_gpt.tensor.operation import Kernel, fused, op, record, routine, shortcut
from tinygrad_gpt.tensor.ops.arithmetic import transfer
from tinygrad_gpt.tensor.pending import Pending
from tinygrad_gpt.tensor.tensor import Tensor

LIBRARIES = {"cpu": "numba", "cuda": "cupy"}  # what each device's hand-written kernels need
# The modules of cpu/ops and cuda/ops that attach kernels to an op, or else of this folder. They load on first use.
MODULES = {
    **dict.fromkeys(("matmul", "linear", "dot_products"), ("linear",)),
    **dict.fromkeys(("int8_linear", "rounded_int8_linear"), ("int8", "linear")),
    **dict.fromkeys(("softmax_cross_entropy", "fused_linear_cross_entropy"), ("loss",)),
    **dict.fromkeys(("embedding_lookup", "note_bad_ids"), ("embedding",)),
    **dict.fromkeys(("global_norm", "scale_all", "count_step"), ("optimizer",)),
    **dict.fromkeys(("convolve", "window_max"), ("convolution",)),
    **dict.fromkeys(("reshape", "index", "split_at", "concat"), ("movement",)),
    **dict.fromkeys(("add_gradients", "copy_gradient"), ("movement",)),
    "attend": ("attention", "decode"),
    "add_many": ("indexing",),
    "linear_by_group": ("grouped",),
    "orthogonalize": ("muon",),
    "update_weights": ("updates",),
    "sample_next": ("sampling",),
    "standardized": (),  # so that its shortcut is tied to it
    **{name: (name,) for name in ("rotary", "scan")},
}
# On the CPU, smaller inputs are left to numpy, so that a few lines of arithmetic never wait for a compiler.
LEAST_SIZES = {"matmul": 128, "add_many": LARGE} | {name: LARGE for name in MODULES if "movement" in MODULES[name]}
SHORTCUTS = {
    "call_captured": "capture.calls",
    "decode": "decoding",
    "next_token_loss": "head",
    "standardized": "norms",
    "bfloat16_is_faster": "cpu",
}


class Plan:
    """What is known of one op."""

    def __init__(self, operation: op) -> None:
        self.op, name, is_ours = operation, operation.name, operation.is_built_in
        self.definition = vars(operation)["__wrapped__"] if is_ours else None  # any other is simply called
        self.modules = MODULES.get(name, ()) if is_ours else ()
        self.tie = Tie(name) if is_ours and name in tested()["reads"] else None
        # A kernel is generated from one run on symbols, which would miss an edit that prints, counts or draws.
        self.is_fusible = (
            is_ours and name in tested()["primitives"] and digest(operation) == tested()["primitives"][name]
        )
        self.least_size = LEAST_SIZES.get(name, 0) if self.modules else LARGE if self.is_fusible else math.inf
        self.loaded: set[str] = set()
        if operation.on_arrays and not operation.has_users_kernel:
            operation.least_size = self.least_size
        kinds = {shortcut: _run_shortcut, routine: _run_routine, fused: _run_formula, op: _run_primitive}
        self.run: Any = next(run for kind, run in kinds.items() if isinstance(operation, kind))

    def kernels(self, device: str) -> list[Kernel]:
        if device not in self.loaded:
            for name in self.modules:
                if name in ("updates", "movement"):  # generated, and so the same on every device
                    load(f"{__package__}.{name}")
                elif (Path(__file__).parent / device / "ops" / f"{name}.py").exists():
                    load(f"{__package__}.{device}.ops.{name}", LIBRARIES[device])
            self.loaded.add(device)
        kernels = self.op.kernels[device]
        return kernels if not (kernels and self.tie) or self.tie.holds() else [x for x in kernels if not x.is_built_in]


def plan_of(operation: op) -> Plan:
    operation.plan = operation.plan or Plan(operation)
    plan: Plan = operation.plan
    return plan


def run(operation: Any, inputs: Sequence[Any], options: dict[str, Any], device: str | None) -> Any:
    plan = operation.plan or plan_of(operation)
    return plan.run(plan, inputs, options, device)


def _run_primitive(plan: Plan, inputs: Sequence[Any], options: dict[str, Any], device: str) -> Any:
    primitive, formula, call = plan.op, this_thread.formula, this_thread.call
    if primitive.has_users_kernel and (kernels := primitive.kernels[device]) and not kernels[0].is_built_in:
        return _run_op(plan, inputs, options, device, plan.kernels(device), False)
    is_fusible = plan.is_fusible and primitive.definition is plan.definition
    may_collect = formula and is_fusible and not formulas.must_run_now(primitive, inputs)
    if may_collect and (output := formula.add(primitive, inputs, options)) is not None:
        return output
    is_large = False
    for x in inputs:
        is_large = is_large or (isinstance(x, Tensor) and x._data.size >= plan.least_size)
    if not (is_large or call or device != "cpu"):
        return NotImplemented

    # In a replay, even a small launch is quicker than a return to Python.
    is_exact = call and primitive.name in formulas.EXACT and not context().grad_enabled
    if is_fusible and (is_large or is_exact) and (output := formulas.run_alone(primitive, inputs, options)) is not None:
        return output
    kernels = plan.kernels(device) if plan.modules and (is_large or device != "cpu") else []
    can_defer = bool(call) and primitive.definition is plan.definition and not primitive.waits
    if primitive is transfer and (device != "cpu" or (inputs[0].node and context().grad_enabled)):
        can_defer = False  # it, or its backward, reads from the GPU
    if device != "cpu" and primitive.name in ("matmul", "substitute"):
        can_defer = False  # no CUDA graph can hold CuPy's own products, which their definitions use
    return _run_op(plan, inputs, options, device, kernels, can_defer) if kernels or can_defer else NotImplemented


def _run_formula(plan: Plan, inputs: Sequence[Any], options: dict[str, Any], device: str) -> Any:
    kernels = plan.kernels(device) if plan.modules else plan.op.kernels[device]
    if kernels and (output := _run_op(plan, inputs, options, device, kernels, False)) is not NotImplemented:
        return output
    if this_thread.formula:  # it joins the formula that called it
        return plan.op.definition(*inputs, **options)
    return formulas.run(plan.op, inputs, options)


def _run_op(
    plan: Plan, inputs: Sequence[Any], options: dict[str, Any], device: str, kernels: list[Kernel], as_defined: bool
) -> Any:
    """By the first of these kernels that takes the inputs. If none does, by the definition if `as_defined`."""
    primitive, operands, needs_grad, writes = plan.op, inputs, False, False
    for x in inputs:
        needs_grad = needs_grad or (isinstance(x, Tensor) and x.node is not None)
        writes = writes or isinstance(x, tuple)  # a layer's cache
    numbers: tuple[int, ...] = ()
    if plan.is_fusible and primitive.name != "power":
        # A float is an argument of the work, so a new one needs no new recording.
        if has_floats := any([_is_float(x) for x in inputs[-2:]]):
            operands = [float(x) if type(x) is int and abs(x) < 2**53 else x for x in inputs]
        numbers = tuple([at for at, x in enumerate(operands) if type(x) is float and (has_floats or device == "cpu")])
    is_ours = not kernels or kernels[0].is_built_in
    work = Work(primitive, device, tuple(kernels), needs_grad and context().grad_enabled, as_defined, numbers)
    try:
        done = perform(work, operands, options, writes or not is_ours, floats_vary=bool(numbers), may_wait=is_ours)
    except TypeError:
        bound(primitive, inputs, options)  # wrong arguments are the op's to report, not some kernel's
        raise
    return done if done is NotImplemented else record(primitive, inputs, done[1], done[0])


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and is_float(x._data.dtype)


def _run_routine(plan: Plan, inputs: Sequence[Any], options: dict[str, Any], _: None) -> Any:
    call, first = this_thread.call, first_array(inputs) if inputs else None
    if first is None:  # it makes a constant, which the CPU may as well do at once
        device, call = options["device"], call if options["device"] != "cpu" else None
    else:
        device = first.device if isinstance(first, Tensor | Pending) else device_of(first)
        if this_thread.formula:  # the work may be in place, on what a pending op is yet to read
            this_thread.formula.run_pending()
    is_small = device == "cpu" and plan.least_size and getattr(inputs[-1] if inputs else 0, "size", 0) < plan.least_size
    kernels = [] if is_small else plan.kernels(device)
    can_defer = bool(call) and plan.op.definition is plan.definition and not plan.op.waits
    if not (kernels or can_defer):
        return NotImplemented
    done = perform(Work(plan.op, device, tuple(kernels), False, can_defer), inputs, options, True)
    return done if done is NotImplemented else done[1]


def _run_shortcut(plan: Plan, inputs: Sequence[Any], options: dict[str, Any], _: None) -> Any:
    if plan.op.definition is not plan.definition or (plan.tie and not plan.tie.holds()):
        return NotImplemented
    return _shortcut(plan.op.name)(*inputs, **options)


@functools.cache
def _shortcut(name: str) -> Any:
    return getattr(importlib.import_module(f"{__package__}.{SHORTCUTS[name]}"), name)
