"""Convolution and pooling. An input is (batch, channels, *shape), or the same without the batch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_gpt.backend import DType, is_float, wide_dtype
from tinygrad_gpt.nn.functional.windows import Sizes, Window, for_each_axis, windows
from tinygrad_gpt.tensor import Tensor, arange, full, fused, ones, stack, where
from tinygrad_gpt.tensor.ops.arithmetic import float_dtype


@fused
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *, window: Window, groups: int) -> Tensor:
    """A convolution is one linear layer, applied to what the window sees at each place."""
    batch, outputs, places = len(x), len(weight), window.places(x.shape[2:])
    seen = windows(x, window=window).reshape(batch, groups, weight.size // outputs, math.prod(places))
    y = (weight.reshape(groups, outputs // groups, -1) @ seen).reshape(batch, outputs, math.prod(places))
    return (y if bias is None else y + bias.reshape(outputs, 1)).reshape(batch, outputs, *places)


@fused
def window_max(x: Tensor, *, window: Window) -> Tensor:
    """Of equal maxima, the first gets the whole gradient, as in PyTorch. Padding never does."""
    lowest = -math.inf if is_float(x.dtype) else 0 if x.dtype == bool else np.iinfo(x.dtype).min
    seen = windows(x, window=window, padding=lowest)
    is_real = windows(ones(1, 1, *x.shape[2:], dtype="int8", device=x.device), window=window)
    all_lowest = (seen == lowest).all(2, keepdims=True)
    winners = where(all_lowest, is_real.argmax(2, keepdims=True), seen.argmax(2, keepdims=True))
    taps = arange(seen.shape[2], device=x.device).reshape(-1, *[1] * len(window.size))
    return where(taps == winners, seen, 0).sum(2).to(x.dtype)


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """x (batch, in, length), weight (out, in / groups, kernel_size), bias (out,) -> (batch, out, places)

    `padding` is a number, "valid" for none, "same" to keep the length, or "causal" to keep it and never look ahead.
    """
    return _conv(1, x, weight, bias, groups, stride, padding, dilation)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """x (batch, in, height, width), weight (out, in / groups, *kernel_size), bias (out,) -> (batch, out, *places)"""
    return _conv(2, x, weight, bias, groups, stride, padding, dilation)


def _conv(rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, *sliding: Any) -> Tensor:
    if weight.ndim != rank + 2 or not weight.size or groups < 1 or len(weight) % groups:
        raise ValueError(
            f"conv{rank}d needs a weight of {rank + 2} axes, whose first {groups} groups can share; got {weight.shape}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"a weight of shape {weight.shape} needs a bias of shape {weight.shape[:1]}; got {bias.shape}")
    window = Window.of(rank, weight.shape[2:], *sliding)

    def run(batch: Tensor) -> Tensor:
        if batch.shape[1] != groups * weight.shape[1]:
            raise ValueError(
                f"conv{rank}d expects {groups * weight.shape[1]} channels, and got an input of shape {x.shape}; "
                f"channels come before the {'length' if rank == 1 else 'height and the width'}"
            )
        return convolve(batch, weight, bias, window=window, groups=groups)

    return _batched(run, x, rank)


def max_pool1d(
    x: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1
) -> Tensor:
    """The largest value in each window. The stride is the window's size by default."""
    window = pooling_window(1, kernel_size, stride, padding, dilation)
    return _batched(lambda batch: window_max(batch, window=window), x, 1, x.dtype)


def max_pool2d(
    x: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1
) -> Tensor:
    """The largest value in each window. The stride is the window's size by default."""
    window = pooling_window(2, kernel_size, stride, padding, dilation)
    return _batched(lambda batch: window_max(batch, window=window), x, 2, x.dtype)


def avg_pool1d(
    x: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, *, count_include_pad: bool = True
) -> Tensor:
    """The mean of each window. Padding counts as zeros, unless `count_include_pad` is False."""
    window = pooling_window(1, kernel_size, stride, padding)
    return _batched(lambda batch: _window_mean(batch, window, count_include_pad), x, 1)


def avg_pool2d(
    x: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, *, count_include_pad: bool = True
) -> Tensor:
    """The mean of each window. Padding counts as zeros, unless `count_include_pad` is False."""
    window = pooling_window(2, kernel_size, stride, padding)
    return _batched(lambda batch: _window_mean(batch, window, count_include_pad), x, 2)


def adaptive_avg_pool1d(x: Tensor, output_size: Sizes) -> Tensor:
    """The means of `output_size` windows, which overlap if that does not divide the length."""
    (count,) = for_each_axis(output_size, 1, "output_size")
    return _batched(lambda batch: _spread_means(batch, count), x, 1)


def adaptive_avg_pool2d(x: Tensor, output_size: Sizes) -> Tensor:
    """`adaptive_avg_pool1d` along the height and the width."""
    rows, columns = for_each_axis(output_size, 2, "output_size")

    def run(batch: Tensor) -> Tensor:
        if rows == columns == 1:
            return batch.reshape(*batch.shape[:2], math.prod(batch.shape[2:])).mean(-1)[..., None, None]
        return _spread_means(_spread_means(batch, columns).swapaxes(2, 3), rows).swapaxes(2, 3)

    return _batched(run, x, 2)


def _spread_means(x: Tensor, count: int) -> Tensor:
    length = x.shape[-1]
    if length % count == 0:
        return x.reshape(*x.shape[:-1], count, length // count).mean(-1)
    return stack([x[..., at * length // count : -(-(at + 1) * length // count)].mean(-1) for at in range(count)], -1)


def _window_mean(x: Tensor, window: Window, count_include_pad: bool) -> Tensor:
    """Each channel alone is convolved with equal weights."""
    shape, dtype = x.shape[2:], wide_dtype(x.dtype)
    weight = full((1, 1, *window.size), 1 / math.prod(window.size), dtype=dtype, device=x.device)
    y = convolve(x.to(dtype).reshape(math.prod(x.shape[:2]), 1, *shape), weight, None, window=window, groups=1)
    if not count_include_pad:
        y = y / convolve(ones(1, 1, *shape, dtype=dtype, device=x.device), weight, None, window=window, groups=1)
    return y.reshape(*x.shape[:2], *y.shape[2:]).to(x.dtype)


def pooling_window(rank: int, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes = 1) -> Window:
    window = Window.of(rank, size, size if stride is None else stride, padding, dilation)
    if any(2 * amount > length for amount, length in zip(window.after, window.size, strict=True)):
        raise ValueError(f"pooling's padding may be at most half of its kernel_size; got {padding} and {size}")
    return window


def _batched(run: Callable[[Tensor], Tensor], x: Tensor, rank: int, dtype: DType | None = None) -> Tensor:
    if x.ndim not in (rank + 1, rank + 2):
        axes = "length" if rank == 1 else "height, width"
        raise ValueError(f"the input must be (batch, channels, {axes}) or (channels, {axes}); got shape {x.shape}")
    x = x.to(float_dtype(x) if dtype is None else dtype)
    return run(x) if x.ndim == rank + 2 else run(x.reshape(1, *x.shape)).squeeze(0)
