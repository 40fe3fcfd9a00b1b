"""The basic layers. Names, defaults and weight layouts are PyTorch's."""

from collections.abc import Sequence
from typing import Any

from tinygrad_gpt.backend import DType
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.nn import init
from tinygrad_gpt.nn.functional.layers import as_ids, check_probability
from tinygrad_gpt.nn.functional.norms import RMS_EPS
from tinygrad_gpt.nn.functional.positions import Rotation, position_angles
from tinygrad_gpt.nn.module import Module
from tinygrad_gpt.nn.options import derived
from tinygrad_gpt.tensor import Operand, Tensor, where
from tinygrad_gpt.tensor.spellings import as_shape
from tinygrad_gpt.tensor.writing import in_place


class Linear(Module):
    in_features = derived(lambda self: int(self.weight.shape[1]))
    out_features = derived(lambda self: len(self.weight))

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.weight = init.new_parameter(out_features, in_features)
        self.bias = init.new_parameter(out_features) if bias else None
        for parameter in self.parameters():
            init.uniform_(parameter, -(in_features**-0.5), in_features**-0.5)
        init.place(self, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Embedding(Module):
    padding_idx: int | None = None
    num_embeddings = derived(lambda self: len(self.weight))
    embedding_dim = derived(lambda self: int(self.weight.shape[1]))

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        """The row `padding_idx` starts as zeros, and gets no gradient."""
        self.padding_idx = padding_idx
        self.weight = init.new_parameter(num_embeddings, embedding_dim)
        init.normal_(self.weight)
        if padding_idx is not None:
            self.padding_idx = padding_idx = self._row(padding_idx)
            self.weight.detach()[padding_idx] = 0
        init.place(self, device, dtype)

    def forward(self, ids: Operand) -> Tensor:
        y = F.embedding(ids, self.weight)
        if self.padding_idx is None:
            return y
        is_padding = as_ids(ids, self.num_embeddings, y.device) == self._row(self.padding_idx)
        return where(is_padding[..., None], y.detach(), y)

    def _row(self, index: int) -> int:
        if not -self.num_embeddings <= index < self.num_embeddings:
            raise ValueError(f"padding_idx must be one of the {self.num_embeddings} rows; got {index}")
        return index % self.num_embeddings


class _Norm(Module):
    """As in PyTorch, neither norm is an instance of the other."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        shape = as_shape([normalized_shape])
        self.normalized_shape, self.eps = shape, eps
        self.weight = init.new_parameter(*shape) if elementwise_affine else None
        self.bias = init.new_parameter(*shape) if elementwise_affine and bias else None
        if self.weight is not None:
            init.ones_(self.weight)
        init.place(self, device, dtype)


class LayerNorm(_Norm):
    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    """Layer norm without the centring and the bias."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        eps = RMS_EPS if eps is None else eps
        super().__init__(normalized_shape, eps, elementwise_affine, bias=False, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class RotaryEmbedding(Module):
    """(batch, time) positions -> the cosines and sines that `F.rotary` turns queries and keys by."""

    def __init__(self, head_dim: int, base: float = 10000.0, *, frequencies: Sequence[float] | None = None) -> None:
        """`frequencies`, in radians a position for each pair of features, replace those that `base` gives."""
        if head_dim % 2 or base <= 0:
            raise ValueError(f"rotary positions need an even head size and a base above 0; got {head_dim} and {base}")
        self.head_dim, self.base = head_dim, base
        self.frequencies: Any = frequencies

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "frequencies" and value is not None:
            if len(value) != (pairs := self.head_dim // 2):
                raise ValueError(f"a head size of {self.head_dim} needs {pairs} frequencies; got {len(value)}")
            value = tuple(map(float, value))  # to() would round a Tensor
        elif name in ("head_dim", "base") and vars(self).get("frequencies"):
            raise AttributeError(f"this layer's frequencies do not follow from {name}; assign them, or None first")
        super().__setattr__(name, value)

    def forward(self, positions: Tensor, dtype: DType = "float32") -> Rotation:
        angles = position_angles(positions, self.head_dim, self.base, self.frequencies)
        return angles.cos().to(dtype), angles.sin().to(dtype)


class Dropout(Module):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = check_probability(p), inplace

    def forward(self, x: Tensor) -> Tensor:
        if not (self.p and self.training):
            return x
        return (in_place(F.dropout) if self.inplace else F.dropout)(x, self.p, True)


class Identity(Module):
    def __init__(self, *_: object, **__: object) -> None:
        """It takes any arguments, so that it can stand in for another layer."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class Flatten(Module):
    """Joins a range of axes into one: by default, all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(self.start_dim, self.end_dim)
