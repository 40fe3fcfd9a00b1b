"""A figure from a slow path would mislead, and a kernel that accepts nothing, or a lost replay, gives no warning."""

from collections.abc import Callable
from unittest import mock

from tinygrad_gpt import profile
from tinygrad_gpt.kernels.capture.recording import Recording

# Views, and the few small ops that turn positions into angles or add them to one row.
MAY_RUN_AS_DEFINED = {
    "reshape",
    "swapaxes",
    "index",
    "take",
    "split_at",
    "maximum",
    "add",
    "multiply",
    "cast",
    "sin",
    "cos",
}
BY_HAND = {
    "linear",
    "rounded_int8_linear",
    "attend",
    "rotary",
    "softmax_cross_entropy",
    "fused_linear_cross_entropy",
}
ONLY_ON_A_GPU = {"attend", "concat", "compare", "transfer"}  # without cuDNN, attention is a formula


def require_kernels(work: Callable[[], object], device: str) -> None:
    with profile() as ran:
        work()
    slow_rows = [
        x
        for x in ran.rows
        if x.implementation == "definition" or (x.name in BY_HAND and "generated" in x.implementation)
    ]
    defined = {row.name.removesuffix(" backward") for row in slow_rows}
    if slow := defined - MAY_RUN_AS_DEFINED - (set() if device == "cpu" else ONLY_ON_A_GPU):
        raise RuntimeError(f"no kernel ran for {', '.join(sorted(slow))}")


def require_replay(work: Callable[[], object], least: int) -> None:
    with mock.patch.object(Recording, "run", autospec=True, side_effect=Recording.run) as replay:
        work()
    if replay.call_count < least:
        raise RuntimeError(f"{replay.call_count} steps were replayed, where {least} should have been")
