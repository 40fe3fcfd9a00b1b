"""Running a row, and comparing what it gives."""

import importlib
import itertools
import pkgutil

import numpy as np

import tinygrad_gpt as tg
from tinygrad_gpt import Tensor
from tinygrad_gpt.backend import is_float
from tinygrad_gpt.tensor.operation import routine


def as_tensors(inputs, requires_grad=False, device="cpu"):
    """On the CPU they wrap the very arrays, so that odd layouts reach the op."""
    tensors = [Tensor.wrap(x).to(device) if isinstance(x, np.ndarray) else x for x in inputs]
    for tensor in tensors:
        if isinstance(tensor, Tensor) and is_float(tensor.dtype):
            tensor.requires_grad = requires_grad
    return tensors


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def value_and_gradients(row, inputs, options, device="cpu"):
    """Host arrays: the outputs, then each float input's gradient under a random upstream gradient."""
    tensors = as_tensors(inputs, row.differentiable, device)
    outputs = as_tuple(row.call(*tensors, **options))
    results = [output.numpy() for output in outputs]
    if row.differentiable:
        rng = np.random.default_rng(0)
        sum(
            (output * np.asarray(rng.standard_normal(output.shape), output.dtype)).sum() for output in outputs
        ).backward()
        wanted = [tensor for tensor in tensors if isinstance(tensor, Tensor) and tensor.requires_grad]
        results += [
            np.zeros(tensor.shape, tensor.dtype) if tensor.grad is None else tensor.grad.numpy() for tensor in wanted
        ]
    return results


def assert_close(actual, expected, tolerance):
    """Relative to the largest expected value, since sums lose precision on that scale."""
    assert np.shape(actual) == np.shape(expected)
    expected = np.asarray(expected, np.float64)
    actual, largest = np.asarray(actual, np.float64), np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max(1.0, largest))
    if largest > max(tolerance / 10, 1e-4):  # small values must be there too, unless they are what a cancellation left
        np.testing.assert_allclose(actual, expected, rtol=0, atol=min(0.75, 1000 * tolerance) * largest)


def all_ops():
    packages = [importlib.import_module(f"tinygrad_gpt.{x}") for x in ("tensor", "nn", "optim", "models", "training")]
    names = [module.name for each in packages for module in pkgutil.walk_packages(each.__path__, f"{each.__name__}.")]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    ops = [value for value in values if isinstance(value, tg.op) and not isinstance(value, routine)]
    return {value.name: value for value in ops if not value.name.startswith("_")}


def check_higher_derivatives(row, draw):
    """`grad` must give what `backward` gives, and its own derivatives must match central differences along a line."""
    inputs, options = row.draw(draw)
    floats = [at for at, x in enumerate(inputs) if isinstance(x, np.ndarray) and is_float(x.dtype)]
    directions = [np.asarray(draw.rng.standard_normal(inputs[at].shape)) for at in floats]

    def f(*tensors):
        rng = np.random.default_rng(0)  # the square gives a linear op a second derivative too
        outputs = as_tuple(row.call(*tensors, **options))
        return sum(((y + y * y / 4) * np.asarray(rng.standard_normal(y.shape))).sum() for y in outputs)

    def slope(*tensors):
        return sum((x * step).sum() for x, step in zip(tg.grad(f, floats)(*tensors), directions, strict=True))

    def by_backward(function, distance=0.0):
        moved = dict(enumerate(inputs)) | {
            at: np.asarray(inputs[at] + distance * step) for at, step in zip(floats, directions, strict=True)
        }
        tensors = as_tensors(moved.values(), requires_grad=True)
        if (y := function(*tensors)).requires_grad:
            y.backward()
        return [np.zeros(tensors[at].shape) if tensors[at].grad is None else tensors[at].grad.numpy() for at in floats]

    for actual, expected in zip(tg.grad(f, floats)(*as_tensors(inputs)), by_backward(f), strict=True):
        assert_close(actual.numpy(), expected, 1e-10)
    differences = [(a - b) / 2e-6 for a, b in zip(by_backward(f, 1e-6), by_backward(f, -1e-6), strict=True)]
    nested = tg.grad(slope, floats)(*as_tensors(inputs))
    for by_grad, through_graph, expected in zip(nested, by_backward(slope), differences, strict=True):
        assert_close(by_grad.numpy(), expected, 1e-5)
        assert_close(through_graph, expected, 1e-5)


def check_retained_graph(row, draw, device="cpu"):
    """A second backward pass must bring what the first did."""
    inputs, options = row.draw(draw)
    tensors = as_tensors(inputs, True, device)
    total, passes = sum((y * y).sum() for y in as_tuple(row.call(*tensors, **options))), []
    leaves = [x for x in tensors if isinstance(x, Tensor) and x.requires_grad]
    for retain_graph in (True, False):
        total.backward(retain_graph=retain_graph)
        passes.append([None if x.grad is None else x.grad.numpy() for x in leaves])
        for x in leaves:
            x.grad = None
    np.testing.assert_equal(*passes)


def check_replay(row, draw, device="cpu"):
    """A replay on new values must give the bits of a plain call. True if there was one."""
    inputs, options = row.draw(draw)
    floats = [at for at, x in enumerate(inputs) if isinstance(x, np.ndarray) and is_float(x.dtype)]
    tensors = as_tensors(
        [np.array(x) if at in floats else x for at, x in enumerate(inputs)], row.differentiable, device
    )
    leaves = [tensors[at] for at in floats if row.differentiable]

    def step():
        outputs = as_tuple(row.call(*tensors, **options))
        if row.differentiable:
            sum((y * y).sum() for y in outputs).backward()
        results = [y.detach() for y in outputs], [x.grad for x in leaves]
        for x in leaves:
            x.grad = None
        return results

    captured = tg.capture(step)
    for _ in range(3):
        for at in floats:
            tensors[at].assign(tensors[at].numpy() * 0.75)
        results = captured()
    for actual, expected in zip(itertools.chain(*results), itertools.chain(*step()), strict=True):
        np.testing.assert_equal(*(None if x is None else x.numpy() for x in (actual, expected)))
    return captured.replays > 0
