"""On a card that we never saw, a kernel must agree with its definition on small inputs before it is given real ones."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tinygrad_gpt.backend import Array, is_array, is_float, owner, to_device, widened
from tinygrad_gpt.backend.context import Context, reference, switched
from tinygrad_gpt.backend.memory import address, view_at
from tinygrad_gpt.backend.profiling import KernelWarning
from tinygrad_gpt.backend.trees import leaves, tree_map
from tinygrad_gpt.kernels.loading import SLOWER, Declined
from tinygrad_gpt.kernels.state import working
from tinygrad_gpt.kernels.work import first_array
from tinygrad_gpt.tensor import Tensor
from tinygrad_gpt.tensor.operation import Function, Kernel, op, routine
from tinygrad_gpt.tensor.pending import computed

Example = tuple[Sequence[Any], dict[str, Any]]  # arguments and options, on the host
TOLERANCE = {2: 3e-2, 4: 1e-4, 8: 1e-4}  # by the bytes of an element; as a share of the largest expected value
CHECKS: dict[Callable[..., Any], Callable[[np.dtype[Any]], bool]] = {}  # for each kernel: does it pass in this dtype?


class Numbers:
    """What a kernel's examples are made of. Called with a shape, it gives normal values in the dtype on trial."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype, self.generator = dtype, np.random.default_rng(0)

    def __call__(self, *shape: int) -> Array:
        return np.asarray(self.generator.standard_normal(shape)).astype(self.dtype)

    def ids(self, limit: int, *shape: int) -> Array:
        return self.generator.integers(0, limit, shape)


def checked_kernel(
    checked: op,
    accepts: Callable[..., Any],
    *,
    examples: Callable[[Numbers], Iterable[Example]],
    forward_only: bool = False,
) -> Callable[[Function], Function]:
    """Attach a kernel that accepts an input only after it has passed its examples in that input's dtype."""

    def attach(run: Function) -> Function:
        @functools.cache
        def passes(dtype: np.dtype[Any]) -> bool:
            return _passes(checked, Kernel(run, accepts, forward_only, True), examples(Numbers(dtype)), dtype)

        def accepts_once_checked(*arguments: Any, **options: Any) -> Any:
            return accepts(*arguments, **options) and (
                passes(first_array(arguments).dtype) or Declined("its kernel failed the check on first use")
            )

        CHECKS[run] = passes
        return checked.kernel("cuda", accepts=accepts_once_checked, forward_only=forward_only)(run)

    return attach


def _trial(tried: op, arguments: Sequence[Any], options: dict[str, Any], backward: bool) -> Any:
    """All that a call gives or changes, gradients included."""
    if isinstance(tried, routine):
        return tried(*arguments, **options), arguments
    inputs = [x._replace(positions=Tensor.wrap(x.positions)) if hasattr(x, "positions") else x for x in arguments]
    inputs = [Tensor.wrap(x) if is_array(x) else x for x in inputs]
    for x in inputs:
        if isinstance(x, Tensor):
            x.requires_grad = backward and is_float(x.dtype)
    y = tried(*inputs, **options)
    if backward:  # uneven weights, since a plain sum hides errors that cancel
        (y.to("float32") * np.asarray(np.random.default_rng(1).integers(2, 10, y.shape) / 8, "f4")).sum().backward()
    return y, [x.grad if isinstance(x, Tensor) else x for x in inputs]


@contextlib.contextmanager
def on_its_own() -> Iterator[None]:
    """A check is no part of whatever is being watched, collected or recorded."""
    with switched(**Context()._asdict()), working():
        yield


@on_its_own()
def _passes(checked: op, kernel: Kernel, examples: Iterable[Example], dtype: np.dtype[Any]) -> bool:
    """A failure of any kind becomes a warning, since the definition can still run."""
    alone = copy.copy(checked)
    alone.kernels, alone.plan = {"cpu": [], "cuda": [kernel]}, None
    try:
        for example in examples:
            there = _copied(example, lambda array: to_device(array, "cuda"))
            if kernel.accepts and not kernel.accepts(*there[0], **there[1]):
                raise ValueError("it does not accept its own example")
            got = _trial(alone, *there, not kernel.forward_only)
            with reference():
                expected = _trial(checked, *_copied(example, widened), not kernel.forward_only)
            for pair in zip(_arrays_in(got), _arrays_in(expected), strict=True):
                check_close(*pair, TOLERANCE[dtype.itemsize])
    except MemoryError:
        raise  # no fault of the kernel's
    except Exception as error:
        warnings.warn(
            f"the cuda kernel {kernel.run.__name__} failed its first-use check in {dtype} "
            f"({type(error).__name__}: {error}), so '{checked.name}' runs without it: {SLOWER}",
            KernelWarning,
            stacklevel=2,
        )
        return False
    return bool(alone.kernels["cuda"])  # one that does not compile is dropped, with a warning


def check_close(got: Array, expected: Array, tolerance: float) -> None:
    got, expected = (np.asarray(x.get() if hasattr(x, "get") else x) for x in (got, expected))
    if got.shape != expected.shape:
        raise ValueError(f"it gave shape {got.shape}, not {expected.shape}")
    tolerance = tolerance if is_float(expected.dtype) else 0
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    allowed = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    differing = got != expected  # equal infinities, as among logits, agree
    error = np.abs(got[differing] - expected[differing]).max(initial=0)
    if not error <= allowed:
        raise ValueError(f"an array of shape {got.shape} is off by {error:.3g}, where {allowed:.3g} is allowed")


def _copied(example: Example, change: Callable[[Array], Array]) -> Example:
    """Views of one array stay views of one, since a kernel may be chosen by that."""
    copies = {id(owner(x)): change(owner(x).copy()) for x in leaves(example) if is_array(x)}

    def view(x: Any) -> Any:
        if not is_array(x):
            return x
        old, new = owner(x), copies[id(owner(x))]
        offset, *strides = (step // x.itemsize * new.itemsize for step in (address(x) - address(old), *x.strides))
        return new if x is old else view_at(new, offset, x.shape, new.dtype, tuple(strides))

    result: Example = tree_map(view, example)
    return result


def _arrays_in(value: Any) -> list[Array]:
    found = [computed(x._data if isinstance(x, Tensor) else x) for x in leaves(value)]
    return [x for x in found if is_array(x) or isinstance(x, np.generic)]
