"""Convolution and pooling layers. Names, defaults and weight layouts are PyTorch's."""

import math

from tinygrad_gpt.backend import DType
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.nn import init
from tinygrad_gpt.nn.functional.convolution import pooling_window
from tinygrad_gpt.nn.functional.windows import Sizes, Window, for_each_axis
from tinygrad_gpt.nn.module import Module
from tinygrad_gpt.nn.options import derived
from tinygrad_gpt.tensor import Tensor

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class _Conv(Module):
    _rank: int
    in_channels = derived(lambda self: int(self.weight.shape[1] * self.groups))
    out_channels = derived(lambda self: len(self.weight))
    kernel_size = derived(lambda self: tuple(self.weight.shape[2:]))

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        window = Window.of(self._rank, kernel_size, stride, padding, dilation)
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"groups={groups} must divide both {in_channels} and {out_channels}, the channels")
        if padding_mode not in PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {', '.join(PADDING_MODES)}; got {padding_mode!r}")
        self.stride, self.dilation = window.stride, window.dilation
        self.groups, self.padding_mode = groups, padding_mode
        self.padding = padding if isinstance(padding, str) else window.before
        self.weight = init.new_parameter(out_channels, in_channels // groups, *window.size)
        self.bias = init.new_parameter(out_channels) if bias else None
        bound = math.prod(self.weight.shape[1:]) ** -0.5
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)
        init.place(self, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        conv, padding = F.conv1d if self._rank == 1 else F.conv2d, self.padding
        if self.padding_mode != "zeros":  # the convolution itself adds only those
            window = Window.of(self._rank, self.kernel_size, self.stride, padding, self.dilation)
            pairs = zip(window.before[::-1], window.after[::-1], strict=True)
            x, padding = F.pad(x, [width for pair in pairs for width in pair], self.padding_mode), (0,)
        return conv(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Conv):
    """(batch, in_channels, length) -> (batch, out_channels, places). `padding="causal"` never looks ahead."""

    _rank = 1


class Conv2d(_Conv):
    """(batch, in_channels, height, width) -> (batch, out_channels, *places)"""

    _rank = 2


class _Pool(Module):
    _rank: int

    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1
    ) -> None:
        window = pooling_window(self._rank, kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.dilation, self.padding, _ = window


class MaxPool1d(_Pool):
    _rank = 1

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool1d(x, self.kernel_size, self.stride, self.padding, self.dilation)


class MaxPool2d(_Pool):
    _rank = 2

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, self.kernel_size, self.stride, self.padding, self.dilation)


class _AvgPool(_Pool):
    _fixed = ("dilation",)

    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, *, count_include_pad: bool = True
    ) -> None:
        super().__init__(kernel_size, stride, padding)
        self.count_include_pad = count_include_pad

    def forward(self, x: Tensor) -> Tensor:
        pool = F.avg_pool1d if self._rank == 1 else F.avg_pool2d
        return pool(x, self.kernel_size, self.stride, self.padding, count_include_pad=self.count_include_pad)


class AvgPool1d(_AvgPool):
    _rank = 1


class AvgPool2d(_AvgPool):
    _rank = 2


class _AdaptivePool(Module):
    _rank: int

    def __init__(self, output_size: Sizes) -> None:
        self.output_size = for_each_axis(output_size, self._rank, "output_size")

    def forward(self, x: Tensor) -> Tensor:
        return (F.adaptive_avg_pool1d if self._rank == 1 else F.adaptive_avg_pool2d)(x, self.output_size)


class AdaptiveAvgPool1d(_AdaptivePool):
    _rank = 1


class AdaptiveAvgPool2d(_AdaptivePool):
    _rank = 2
