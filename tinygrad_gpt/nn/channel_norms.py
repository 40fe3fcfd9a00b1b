"""Batch norm and group norm, of an input that is (batch, channels, ...)."""

from tinygrad_gpt.backend import DType, wide_dtype
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.nn import init
from tinygrad_gpt.nn.module import Module
from tinygrad_gpt.nn.parameter import Buffer
from tinygrad_gpt.tensor import Tensor, ones, zeros
from tinygrad_gpt.tensor.ops.arithmetic import float_dtype


class _ChannelNorm(Module):
    _fixed = ("num_features", "num_channels")

    def __init__(self, channels: int, eps: float, affine: bool) -> None:
        self.eps, self._channels = eps, channels
        self.weight = init.new_parameter(channels) if affine else None
        self.bias = init.new_parameter(channels) if affine else None
        if self.weight is not None:
            init.ones_(self.weight)

    def _check(self, x: Tensor) -> None:
        if x.shape[1:2] != (self._channels,):
            raise ValueError(f"{self!r} needs its {self._channels} channels on axis 1; got an input of shape {x.shape}")


class _BatchNorm(_ChannelNorm):
    _layouts: tuple[str, ...]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        """With a `momentum` of None, the running statistics are the plain mean over all batches."""
        if momentum is not None and not 0 <= momentum <= 1:
            raise ValueError(f"momentum must be between 0 and 1, or None; got {momentum}")
        super().__init__(num_features, eps, affine)
        self.num_features, self.momentum = num_features, momentum
        self.running_mean = Buffer(zeros(num_features)) if track_running_stats else None
        self.running_var = Buffer(ones(num_features)) if track_running_stats else None
        self.num_batches_tracked = Buffer(0, dtype="int64") if track_running_stats else None
        init.place(self, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        if all(x.ndim != layout.count(",") + 1 for layout in self._layouts):
            raise ValueError(f"{type(self).__name__} takes {' or '.join(self._layouts)}; got shape {x.shape}")
        self._check(x)
        batches, by_batch = self.num_batches_tracked, self.training or self.running_mean is None
        momentum: float | Tensor = self.momentum or 0.0
        if self.training and batches is not None and self.momentum is None:
            momentum = 1 / (batches + 1).to(wide_dtype(float_dtype(x)))
        y = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, by_batch, momentum, self.eps)
        if self.training and batches is not None:
            batches += 1  # type: ignore[misc]
        return y


class BatchNorm1d(_BatchNorm):
    _layouts = ("(batch, channels)", "(batch, channels, length)")


class BatchNorm2d(_BatchNorm):
    _layouts = ("(batch, channels, height, width)",)


class GroupNorm(_ChannelNorm):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"num_groups={num_groups} must divide num_channels={num_channels}")
        super().__init__(num_channels, eps, affine)
        self.num_groups, self.num_channels = num_groups, num_channels
        init.place(self, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        return F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
