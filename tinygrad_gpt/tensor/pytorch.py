"""PyTorch's names for methods and functions. One that can mean only one thing works, and any other names ours."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_gpt.backend import is_float
from tinygrad_gpt.backend.context import enable_grad
from tinygrad_gpt.tensor.ops.constructors import rand_like, randn_like
from tinygrad_gpt.tensor.spellings import as_shape, takes_dim
from tinygrad_gpt.tensor.tensor import Tensor
from tinygrad_gpt.tensor.writing import in_place, setitem


def _view(x: Tensor, *shape: Any) -> Tensor:
    if len(shape) == 1 and isinstance(shape[0], str | type | np.dtype):
        raise TypeError("view takes a shape, as reshape does; astype changes the dtype")
    return x.reshape(*shape)


def _expand(x: Tensor, *shape: Any) -> Tensor:
    sizes = as_shape(shape)
    return x.broadcast_to([x.shape[at] if size == -1 else size for at, size in enumerate(sizes, -len(sizes))])


def _is_contiguous(x: Tensor) -> bool:
    strides = getattr(x._data, "strides", ())  # a formula's value has none
    steps = zip(strides, x.shape, range(1, x.ndim + 1), strict=False)
    return all(size == 1 or stride == x.itemsize * math.prod(x.shape[after:]) for stride, size, after in steps)


def _copy_(x: Tensor, src: Any) -> Tensor:
    setitem(x, ..., src)
    return x


def _not_on_a_snapshot(write: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """In PyTorch such a write would reach the model."""

    def method(x: Tensor, *others: Any, **options: Any) -> Tensor:
        if x.version.is_snapshot:
            raise RuntimeError(
                "state_dict() gives copies, so this write would not reach the model. Write to "
                "model.named_state()[name] under no_grad(), or set state[name] = ... and call load_state_dict(state)"
            )
        return write(x, *others, **options)

    return method


def _requires_grad_(x: Tensor, requires_grad: bool = True) -> Tensor:
    x.requires_grad = requires_grad
    return x


def _new(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *inputs, **options: make(*inputs, **{"dtype": x.dtype, "device": x.device} | options)


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *inputs: function(*inputs)  # only a function written in Python is bound to its Tensor


def _calling(name: str) -> Callable[..., Any]:
    return lambda x, *inputs, **options: getattr(x, name)(*inputs, **options)


DTYPES = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16"}
DTYPES |= {"long": "int64", "int": "int32", "bool": "bool"}
SYNONYMS = {"clamp": "clip", "swapdims": "swapaxes", "movedim": "moveaxis", "ravel": "flatten"}
SYNONYMS |= {f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
OPERATORS = ("mul", "neg", "pow", "matmul", "eq", "ne", "lt", "le", "gt", "ge")
METHODS: dict[str, Callable[..., Any]] = {
    **{name: _as_method(getattr(operator, name)) for name in OPERATORS},
    **{name: _as_method(getattr(np, name)) for name in ("dot", "logical_and", "logical_or", "logical_not")},
    **dict.fromkeys(("mm", "bmm"), _as_method(operator.matmul)),
    **{theirs: _calling(ours) for theirs, ours in SYNONYMS.items()},
    **{theirs: lambda x, dtype=ours: x.to(dtype) for theirs, ours in DTYPES.items()},
    "view": _view,
    "expand": _expand,
    "requires_grad_": _requires_grad_,
    "div": _as_method(operator.truediv),
    **dict.fromkeys(("view_as", "reshape_as"), lambda x, other: x.reshape(other.shape)),
    "expand_as": lambda x, other: x.broadcast_to(other.shape),
    "type_as": lambda x, other: x.to(other.dtype),
    "permute": lambda x, *dims: x.transpose(as_shape(dims)),
    "t": lambda x: x.swapaxes(0, -1) if x.ndim == 2 else x.transpose(range(x.ndim)[:1]),
    "unbind": lambda x, dim=0: tuple(x.moveaxis(dim, 0)),
    "amax": takes_dim(lambda x, axis=None, keepdims=False: x.max(axis=axis, keepdims=keepdims)),
    "amin": takes_dim(lambda x, axis=None, keepdims=False: x.min(axis=axis, keepdims=keepdims)),
    "clamp_min": lambda x, min: x.clip(min, None),
    "clamp_max": lambda x, max: x.clip(None, max),
    "contiguous": lambda x: x if _is_contiguous(x) else x.copy(),
    "clone": lambda x: x.copy(),
    "numel": lambda x: int(x.size),
    "dim": lambda x: x.ndim,
    "is_floating_point": lambda x: is_float(x.dtype),
    "cpu": lambda x: x.to("cpu"),
    "cuda": lambda x: x.to("cuda"),
}
IN_PLACE = """add sub mul div pow neg abs exp log sqrt tanh sigmoid relu lerp clamp clamp_min clamp_max masked_fill
    scatter scatter_add index_add tril triu addcmul addcdiv"""
METHODS |= {
    "add": lambda x, other, *, alpha=1: x + (other if alpha == 1 else alpha * other),
    "sub": lambda x, other, *, alpha=1: x - (other if alpha == 1 else alpha * other),
    "addcmul": lambda x, a, b, *, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, *, value=1: x + value * a / b,
}
WRITES: dict[str, Any] = {
    **{f"{name}_": in_place(_calling(name)) for name in IN_PLACE.split()},
    **dict.fromkeys(("copy_", "fill_"), _copy_),
    "zero_": lambda x: _copy_(x, 0),
    "normal_": lambda x, mean=0.0, std=1.0: _copy_(x, mean + std * randn_like(x)),
    "uniform_": lambda x, a=0.0, b=1.0: _copy_(x, a + (b - a) * rand_like(x)),
}
METHODS |= {name: _not_on_a_snapshot(write) for name, write in WRITES.items()}
REFUSED = {
    **{f"{name}_": f"write `x = x.{name}(...)`" for name in ("detach", "squeeze", "unsqueeze", "transpose")},
    "repeat": "PyTorch's is our tile, and numpy's is our repeat_interleave",
    "type": "use astype, or read dtype",
    "grad_fn": "print the Tensor to see the op that made it",
    "where": "use where(condition, x, other)",
    **dict.fromkeys(("narrow", "select"), "use an index, as in x[:, 2:5]"),
    **dict.fromkeys(("values", "indices"), "max, min and sort give both if you write dim="),
}


def _refusal(name: str) -> property:
    def refuse(_: Tensor) -> None:
        raise AttributeError(f"a Tensor has no {name}: {REFUSED[name]}")

    return property(refuse)


FUNCTIONS = {"cat": "concatenate", "concat": "concatenate", "inference_mode": "no_grad", "from_numpy": "from_dlpack"}
OTHERS = {"pi": math.pi, "inf": math.inf, "nan": math.nan, "allclose": np.allclose, "equal": np.array_equal}
OTHERS |= {"enable_grad": enable_grad, "is_tensor": lambda x: isinstance(x, Tensor)}
ELSEWHERE = {
    "autograd": "use grad(f) for a derivative, and @op for an op with its own backward",
    "compile": "use @fused on a formula, and capture on a step",
    "cuda": "a device is the string 'cpu' or 'cuda'",
    "device": "a device is the string 'cpu' or 'cuda'",
    "empty": "use zeros",
    "empty_like": "use zeros_like",
    "finfo": "use ml_dtypes.finfo(x.dtype), which has bfloat16 too",
    "linalg": "use norm(x, ord, axis), or np.linalg where no gradient is needed",
    "randperm": "use rand(n).argsort()",
    "bernoulli": "use rand_like(p) < p",
    **dict.fromkeys(("as_tensor", "FloatTensor", "LongTensor"), "use Tensor(data, dtype=...)"),
    **{name: f"np.{name} takes Tensors, and stays in the graph" for name in ("hstack", "vstack", "tensordot", "trace")},
    "save": "use a model's save_pretrained, or safetensors on its state_dict()",
    "load": "use load_model, or safetensors and load_state_dict",
}


def _package_attribute(package: Any, name: str) -> Any:
    """What `tinygrad_gpt.name` is, if `name` is none of ours."""
    if name in FUNCTIONS:
        return getattr(package, FUNCTIONS[name])
    if (dtype := DTYPES.get(name, name)) in (*DTYPES.values(), "int8", "int16", "uint8"):
        return dtype if dtype == "bfloat16" else np.dtype(dtype)
    if name in METHODS or name in OTHERS:
        return (METHODS | OTHERS)[name]
    advice = f": {ELSEWHERE[name]}" if name in ELSEWHERE else ""
    raise AttributeError(f"module 'tinygrad_gpt' has no attribute {name!r}{advice}")


def tensor(data: Any, **options: Any) -> Tensor:
    """PyTorch's name for `Tensor(data)`."""
    return Tensor(data, **options)


def add_spellings(package: Any) -> None:
    """Give all of the above to Tensor and to `tinygrad_gpt`, which calls this once it has its own names."""
    METHODS.update({name: getattr(package.nn.functional, name) for name in ("softmax", "log_softmax", "relu")})
    METHODS.update({f"new_{x.lower()}": _new(getattr(package, x)) for x in ("zeros", "ones", "full", "Tensor")})
    for name, member in (METHODS | {name: _refusal(name) for name in REFUSED}).items():
        setattr(Tensor, name, member)  # a __getattr__ would slow every other attribute down
    package.__getattr__ = functools.partial(_package_attribute, package)
    # `tensor` is also this package, so the function that takes its name carries what an import looks for there.
    vars(tensor).update({name: value for name, value in vars(package.tensor).items() if not name.startswith("__")})
    package.tensor = tensor
