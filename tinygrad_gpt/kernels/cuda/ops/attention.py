"""Attention through cuDNN. It takes bfloat16 and no mask."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from tinygrad_gpt.backend import Array, supports_bfloat16, to_device, widened
from tinygrad_gpt.backend.context import reference
from tinygrad_gpt.backend.profiling import KernelWarning
from tinygrad_gpt.kernels.cuda import flash
from tinygrad_gpt.kernels.cuda.arrays import all_real, dense, empty_like, extended
from tinygrad_gpt.kernels.cuda.launch import BFLOAT16, PACK_BYTES
from tinygrad_gpt.kernels.cuda.ops import first_use
from tinygrad_gpt.kernels.cuda.ops.first_use import Example, Numbers, checked_kernel
from tinygrad_gpt.kernels.generator.arrays import are_packed
from tinygrad_gpt.kernels.loading import Declined
from tinygrad_gpt.nn.functional import softmax
from tinygrad_gpt.nn.functional.attention import attend
from tinygrad_gpt.tensor import Tensor, where
from tinygrad_gpt.tensor.operation import VJP

# Each new shape costs a compilation, which texts of every length would pay again and again. So a causal pass is
# padded with tokens of zeros, which no real token sees.
TIME_MULTIPLE = 64


def why_not(dtype: np.dtype[Any], size: int) -> str | None:
    """What keeps attention of this dtype and head size from cuDNN, whatever its other sizes are."""
    if dtype != BFLOAT16:
        return f"cuDNN's attention takes bfloat16, and this is {dtype}"
    if size % 8 or size > 128:
        return f"cuDNN's attention takes a head size that is a multiple of 8 up to 128, and this one is {size}"
    if not supports_bfloat16("cuda"):
        return "cuDNN's attention needs a card from Ampere on"
    return None if flash.library() else "cuDNN did not load"


def _plan(q: Array, k: Array, v: Array, *others: Any, is_causal: bool, scale: float, p: float, window: Any) -> Any:
    mask, bias, documents, _, cache = others
    if cache is not None:
        return Declined()
    if not all_real(q, k, v):
        return False
    if not (q.ndim == k.ndim == 4 and k.shape == v.shape and k.shape[::3] == q.shape[::3]) or q.shape[1] % k.shape[1]:
        return Declined("cuDNN's attention takes (batch, heads, time, size), with one batch and size for all three")
    (batch, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    if reason := why_not(q.dtype, size):
        return Declined(reason)
    if not (mask is bias is documents is window is None):
        return Declined("it has a mask, a window or a bias, which is not passed to cuDNN")
    if queries != keys if is_causal else queries == 1 or keys % flash.keys_multiple():
        return Declined(f"cuDNN is not asked for {queries} queries on {keys} keys")
    if p and (p == 1 or not dropout_is_sound()):
        return Declined("cuDNN's dropout cannot be used")
    time = queries + -queries % max(TIME_MULTIPLE, flash.keys_multiple()) if is_causal else 0
    packed = are_packed(q, k, v) and time in (0, queries) and not any(x.data.ptr % PACK_BYTES for x in (q, k, v))
    sizes = batch, time or queries, time or keys, heads, key_heads, size
    return flash.plan_for(flash.Problem(*sizes, packed, bool(is_causal), float(scale), float(p)))


def _prepared(x: Array, plan: flash.Plan) -> Array:
    """(batch, heads, time, size) -> dense (batch, time, heads, size)"""
    return dense(extended(x.swapaxes(1, 2), 1, plan.problem.keys if plan.problem.is_causal else 1))


def _examples(numbers: Numbers) -> Iterator[Example]:
    options = {"scale": 0.1, "p": 0.0, "window": None}
    for is_causal, queries, keys in (
        (True, TIME_MULTIPLE - 3, TIME_MULTIPLE - 3),
        (False, 9, max(70, flash.keys_multiple())),
    ):
        qkv = (numbers(2, heads, time, 64) for heads, time in ((4, queries), (2, keys), (2, keys)))
        yield (*qkv, *[None] * 5), {"is_causal": is_causal, **options}
    yield (*_thirds(numbers(2, 128, 3, 2, 64)), *[None] * 5), {"is_causal": True, **options}


def _thirds(packed: Array) -> list[Array]:
    """(batch, time, 3, heads, size) -> three views (batch, heads, time, size)"""
    return [packed[:, :, part].swapaxes(1, 2) for part in range(3)]


@checked_kernel(attend, _plan, examples=_examples)
def cudnn_attend(q: Array, k: Array, v: Array, *others: Any, **options: Any) -> tuple[Array, VJP]:
    plan, lengths = _plan(q, k, v, *others, **options), [x.shape[2] for x in (q, k, v)]
    seed = others[3].astype(np.int64) if options["p"] else None
    inputs = [x.swapaxes(1, 2) if plan.problem.packed else _prepared(x, plan) for x in (q, k, v)]
    out, stats = plan.forward(*inputs, seed)

    def backward(grad: Array, *_: Any) -> list[Array]:
        if plan.problem.packed:
            grads = _thirds(cupy.empty((*out.shape[:2], 3, *out.shape[2:]), out.dtype))
        else:
            grads = [empty_like(x).swapaxes(1, 2) for x in inputs]
        plan.backward(*inputs, out, stats, _prepared(grad, plan), *grads, seed=seed)
        return [x[:, :, :length] for x, length in zip(grads, lengths, strict=True)]

    return out[:, : lengths[0]].swapaxes(1, 2), VJP(backward)


@functools.cache
@first_use.on_its_own()
def dropout_is_sound() -> bool:
    """cuDNN's mask is not the definition's. With the identity as the values, the output shows which it is."""
    size, p, numbers, tolerance = 64, 0.25, Numbers(BFLOAT16), first_use.TOLERANCE[2]
    arrays = [numbers(1, size, 2, size) for _ in range(4)]  # q, k, v and the output's gradient
    arrays[2][...] = np.eye(size)[:, None]
    plan = flash.plan_for(flash.Problem(1, size, size, 2, 2, size, False, True, 0.1, p))
    if isinstance(plan, Declined):
        return False
    query, key, value, grad = (to_device(x, "cuda") for x in arrays)
    inputs = query, key, value
    seed, grads = cupy.full(1, 7, np.int64), [empty_like(x) for x in inputs]
    out, stats = plan.forward(*inputs, seed)
    plan.backward(*inputs, out, stats, grad, *grads, seed=seed)
    kept, kept_again = (widened(x.get()).swapaxes(1, 2) != 0 for x in (out, plan.forward(*inputs, seed + 1)[0]))

    q, k, v = leaves = [Tensor(widened(x).swapaxes(1, 2), True) for x in arrays[:3]]
    causal = np.tri(size, dtype=bool)
    with reference():
        y = (softmax(where(causal, q @ k.swapaxes(2, 3) * 0.1, -np.inf)) * kept / (1 - p)) @ v
        y.backward(widened(arrays[3]).swapaxes(1, 2))
    try:
        shares = np.array([kept[..., causal].mean(), (kept & kept_again)[..., causal].mean()])
        first_use.check_close(shares, np.array([1 - p, (1 - p) ** 2]), 0.06)
        for got, expected in zip([out, *grads], [y.detach(), *(x.grad for x in leaves)], strict=True):
            first_use.check_close(got.swapaxes(1, 2), Tensor(expected).data, tolerance)
    except ValueError as error:
        warnings.warn(
            f"cuDNN's dropout failed its first-use check ({error}), {flash.SLOWER}", KernelWarning, stacklevel=2
        )
        return False
    return True
