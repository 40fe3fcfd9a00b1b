"""Arguments that numpy and PyTorch spell in two ways. `axis=` gives numpy's result, and `dim=` gives PyTorch's."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from tinygrad_gpt.backend import DType, Shape

Function = TypeVar("Function", bound=Callable[..., Any])

KEYWORDS = {
    **{"dim": "axis", "dims": "axis", "start_dim": "start_axis", "end_dim": "end_axis", "dim1": "axis1"},
    **{"dim2": "axis2", "keepdim": "keepdims", "p": "ord", "diagonal": "k", "shifts": "shift", "stable": ""},
    **{"correction": "ddof", "unbiased": "ddof", "input": "x", "source": "src", "value": "src"},
    **{"fill_value": "value", "size": "shape", "steps": "num"},
}
ONLY_PYTORCH = {"dim", "keepdim", "unbiased", "descending", "split_size", "split_size_or_sections"}
ONLY_NUMPY = {"axis", "keepdims", "ddof", "indices_or_sections"}


def translated(function: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """The options under our names."""
    ours, result = _parameters(function), dict[str, Any]()
    for key, value in options.items():
        new = KEYWORDS[key] if key in KEYWORDS and key not in ours and KEYWORDS[key] in (*ours, "") else key
        if new in result:
            raise TypeError(f"{function.__name__} got {new}= twice, once in PyTorch's spelling")
        result |= {new: value} if new else {}
    return result


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def respelled_for(function: Callable[..., Any]) -> set[str]:
    """The keywords that `translated` may change."""
    return KEYWORDS.keys() - _parameters(function)


def takes_dim(function: Function) -> Function:
    """Let it take `dim=` for `axis=`, and the other keywords above."""
    theirs = frozenset(KEYWORDS)

    @functools.wraps(function)
    def call(*inputs: Any, **options: Any) -> Any:
        return function(*inputs, **(options if theirs.isdisjoint(options) else translated(function, options)))

    return cast(Function, call)


def two_meanings(
    pytorchs: Callable[..., Any], difference: str, differs: Callable[..., bool] = lambda *rest: bool(rest)
) -> Callable[[Function], Function]:
    """For a function of numpy's that PyTorch also has, with other results. A call must say which it means.

    `differs` gets the arguments after the first, of a call that does not say. `difference` shows both spellings.
    """

    def decorate(numpys: Function) -> Function:
        @functools.wraps(numpys)
        def call(*inputs: Any, **options: Any) -> Any:
            if "dim" in options or ("axis" not in options and not ONLY_PYTORCH.isdisjoint(options)):
                return pytorchs(*inputs, **translated(pytorchs, options))
            is_settled = "correction" in options or not ONLY_NUMPY.isdisjoint(options)
            if "keepdim" in options or (not is_settled and differs(*inputs[1:])):
                raise TypeError(f"{numpys.__name__} differs between numpy and PyTorch, so say which: {difference}")
            return numpys(*inputs, **translated(numpys, options))

        return cast(Function, call)

    return decorate


def as_shape(sizes: Sequence[Any]) -> Shape:
    """Lets a caller write f(2, 3) or f((2, 3))."""
    return tuple(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes)


def device_and_dtype(first: str | DType | None, dtype: DType | None) -> tuple[str | None, DType | None]:
    """Lets a caller write .to("cuda"), .to("float64") or .to("cuda", "bfloat16")."""
    if first is None or (isinstance(first, str) and not first.startswith(("float", "bfloat", "int", "uint", "bool"))):
        return first, dtype
    return None, first


class Size(int):
    """A Tensor's number of elements, as in numpy. Called, as in PyTorch, it gives the shape or the size of an axis."""

    shape_: Shape

    def __call__(self, dim: int | None = None) -> Any:
        return self.shape_ if dim is None else self.shape_[dim]

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """numpy would take a subclass of int for an int64, and make float32 into float64."""
        return getattr(ufunc, method)(*(int(x) if type(x) is Size else x for x in inputs), **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


@functools.lru_cache(1024)
def size_of(shape: Shape) -> Size:
    size = Size(math.prod(shape))
    size.shape_ = shape
    return size
