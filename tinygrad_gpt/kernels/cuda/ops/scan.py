"""The linear scan."""

from collections.abc import Iterator
from typing import Any

from tinygrad_gpt.backend import Array
from tinygrad_gpt.kernels.cuda.arrays import all_real, dense, empty_like
from tinygrad_gpt.kernels.cuda.launch import Launcher, blocks_for
from tinygrad_gpt.kernels.cuda.ops.first_use import Example, Numbers, checked_kernel
from tinygrad_gpt.nn.functional.scan import scan
from tinygrad_gpt.tensor.operation import VJP

THREADS = 64  # there is only a thread for each column, and small blocks spread those over more multiprocessors
_scan, _scan_backward = Launcher("scan.cu", "scan"), Launcher("scan.cu", "scan_backward")


def _examples(numbers: Numbers) -> Iterator[Example]:
    for shape in ((2, 11, 35), (3, 1, 2)):
        yield (numbers(*shape), numbers(*shape)), {}


@checked_kernel(scan, lambda a, b: all_real(a, b) and a.ndim == 3 and a.shape == b.shape, examples=_examples)
def scan_kernel(a: Array, b: Array) -> tuple[Array, VJP]:
    a, h, (sequences, time, width) = dense(a), empty_like(b), b.shape

    def launch(kernel: Launcher, *arrays: Array) -> None:
        kernel(blocks_for(sequences * width, THREADS), THREADS, *arrays, sequences * width, time, width, real=a.dtype)

    def backward(grad: Array, *_: Any) -> list[Array]:
        grads = [empty_like(h), empty_like(h)]
        launch(_scan_backward, a, h, dense(grad), *grads)
        return grads

    launch(_scan, a, dense(b), h)
    return h, VJP(backward)
