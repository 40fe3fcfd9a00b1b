"""`python -m tests.cuda.no_device.checks NAME[,NAME ...] [ARGUMENT ...]`"""

import contextlib
import dataclasses
import functools
import gc
import itertools
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tinygrad_gpt as tg
from tests.cuda.no_device.driver import driver, install
from tests.cuda.real_libraries import ROOT
from tinygrad_gpt import KernelWarning, backend
from tinygrad_gpt.models import GPT2, Llama

DTYPES = ("float32", "bfloat16")
RECIPES = sorted(path.stem for path in (ROOT / "models").glob("*.toml"))
failures = []


def set_up(folder):
    """cuBLAS, cuDNN and Thrust's sort need a card, so stand-ins take the calls, and count as one launch each."""
    os.environ["CUPY_CACHE_DIR"] = str(Path(__file__).parent / "__pycache__" / "cupy")
    install()
    import cuda.pathfinder
    import cupy
    from cupy.cuda import compiler, thrust

    from tests.cuda.stand_in import card, cublaslt, cudnn
    from tinygrad_gpt.kernels.cuda import cublas, flash, writer
    from tinygrad_gpt.kernels.cuda.ops import first_use

    cuda.pathfinder.load_nvidia_dynamic_lib("nvrtc")
    compile_now = compiler._NVRTCProgram.compile

    def compile_quickly(program, options, log=None):
        """The code never runs. Ours is compiled without optimizing, and CuPy's own only as far as its types."""
        depth = "--Ofast-compile=max" if "KERNEL" in program.src or not program.src else "--fdevice-syntax-only"
        return compile_now(program, (*options, "--pch", f"--pch-dir={folder}", depth), log)

    def cupys_product(a, b, of_nothing=cupy.ndarray.__matmul__):
        """Of matrices. It counts as a wait, since no graph can hold it, and no step should have it."""
        if not (a.size and b.size):
            return of_nothing(a, b)
        assert not driver.wait(), "calling cuBLAS during stream capture is unsupported"
        return (a[..., None] * b[..., None, :, :]).sum(-2)

    compiler._NVRTCProgram.compile = compile_quickly
    thrust.sort = thrust.argsort = lambda *_: (driver.wait() or driver.launch("library")) and 1 / 0
    cupy.ndarray.__matmul__ = cupys_product
    card.enqueue = lambda _, stream: driver.launch("library", stream) and 1 / 0
    cublas.load_library, flash.library = (
        lambda: cublaslt.library,
        functools.cache(lambda: (cudnn, cudnn.create_handle())),
    )
    first_use.check_close, writer.is_sound = lambda *_: None, lambda: True  # there are no values to check
    warnings.simplefilter("error", KernelWarning)


@contextlib.contextmanager
def case(*name):
    """One that fails hides no other."""
    try:
        yield
    except Exception as error:
        failures.append(name)
        ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename]
        print("FAILED", *name, repr(error), "\n", *traceback.format_list([x for x in ours if x.line][-2:]))


def op_table(*names):
    from tests.op_table import TABLE, Draw, value_and_gradients

    for row, dtype in itertools.product(TABLE, map(backend.as_dtype, DTYPES)):

        @settings(max_examples=3, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
        @given(data=st.data())
        def run(row, dtype, data):
            inputs, options = row.draw(Draw(data))
            inputs = [x.astype(dtype) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x for x in inputs]
            with tg.reference(), np.errstate(all="ignore"):
                expected = value_and_gradients(row, inputs, options)
            for got, wanted in zip(value_and_gradients(row, inputs, options, "cuda"), expected, strict=True):
                assert got.dtype == wanted.dtype, f"{got.dtype} against {wanted.dtype} on the CPU"
                assert got.shape == wanted.shape or not (got.size and row.replays)  # a mask of zeros picks nothing

        if not names or row.op in names:
            with case(row, dtype):
                run(row, dtype)


def replays(*names):
    """CuPy lets a graph record every op, forward and backward. A fallback is an error here."""
    from tests.op_table import TABLE, Draw, check_replay

    for row in TABLE:

        @settings(max_examples=3, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
        @given(data=st.data())
        def run(row, data):
            check_replay(row, Draw(data), "cuda")

        if not names or row.op in names:
            with case(row):
                run(row)


def memory_of_arrays():
    """What the engine assumes of CuPy: whose memory an array is on, and how to make another array there."""
    from tinygrad_gpt.backend.memory import address, is_lent, moved, twin

    with case("views move with their Tensor"):
        x = tg.ones(4, 6, device="cuda").T.copy().T + 0
        for view in (x[1:, ::-2], x.T, x[2, 3], x[:0], x.reshape(-1), x[:1].broadcast_to(3, 6), x.chunk(2, 1)[1]):
            old = backend.owner(view._data)
            assert view.version is x.version and old is backend.owner(x._data)
            there = moved(view._data, old, new := twin(old))
            assert backend.owner(there[...]) is new and there.strides == view._data.strides
            assert address(there) - address(new) == address(view._data) - address(old)
    with case("a loan lasts as long as any view of it"):
        part = x.data[1:][0]
        assert is_lent(x._data)
        del part
        assert not is_lent(x._data)
    with case("another library may write to its array at any time"):
        shared = tg.from_dlpack(backend.device_module("cuda").ones(3))
        assert is_lent(shared._data)
    with case("an array that was given is the Tensor's once nobody else has it"):
        x.data = given = x.data * 2
        assert is_lent(x._data)
        del given
        assert not is_lent(x._data)


def scalars():
    """CuPy refuses a call in which no operand is on the GPU."""
    for dtype, (name, formula) in itertools.product(
        DTYPES,
        {
            "x ** 0.5": lambda x: x**0.5,
            "x ** 2.0": lambda x: x**2.0,
            "2 ** x": lambda x: 2.0**x,
            "where(True, ...)": lambda x: tg.where(True, x, 0.0),
            "where(x, 1, 2)": lambda x: tg.where(x > 0, 1.0, 2.0) * x,
            "where(True, 1, x)": lambda x: tg.where(True, 1.0, x),
            "logaddexp": lambda x: x.logaddexp(0.5),
            "clip": lambda x: x.clip(0.0, 0.5),
            "masked_fill": lambda x: x.masked_fill(True, 0.0),
            "2 % x": lambda x: 2.0 % x + 2.0 // x + 2.0 / x,
            "maximum": lambda x: x.maximum(0.5),
            "topk of many": lambda x: x.reshape(6, 1).broadcast_to(6, 50).reshape(300).topk(2).values,
            "a vector's product": lambda x: x @ x[0] + x[0] @ x[1] + x[1] @ x.swapaxes(0, 1),
            "index": lambda x: x[[0, 1]] + x[tg.Tensor([1, 0], device="cuda"), ...],
        }.items(),
    ):
        with case(name, dtype):
            formula(x := tg.ones(2, 3, dtype=dtype, device="cuda", requires_grad=True)).sum().backward()
            assert x.grad.dtype == dtype


def stepper_for(name, dtype, changes):
    from tinygrad_gpt.text.batches import Span
    from tinygrad_gpt.training import Recipe
    from tinygrad_gpt.training.loop.step import Stepper
    from tinygrad_gpt.training.parallel import World
    from tinygrad_gpt.training.recipe import building

    start_afresh()
    before = driver.peak
    recipe = Recipe.load(name).replace(changes)
    if recipe.model.pop("init", None):  # there is no download, and the shapes are those of a preset
        recipe = recipe.replace({"model.preset": "small", "train.context": building.FINE_TUNING_CONTEXT})
    kind, config = building.find_preset(recipe)
    with tg.nn.init.skipped():
        model = kind(building.replaced(config, {"max_seq_len": recipe.train.context or config.max_seq_len}))
    recipe = building.resolve(recipe.replace({"train.accumulate": min(2, recipe.train.accumulate)}), model, False)

    class Zeros:
        examples = None

        def training_spans(self, seed, first, rows):
            return [Span(0, 1, recipe.train.context + 1)] * rows

        def batch(self, spans):
            return np.zeros((2, len(spans), recipe.train.context), np.int64)

    if rank := recipe.model.get("lora"):
        tg.nn.add_lora(model, rank)
    for parameter in model.parameters():  # the weights' own bytes never leave the host
        parameter.data = backend.device_module("cuda").empty(parameter.shape, backend.as_dtype(dtype))
    stepper = Stepper(model.train(), Zeros(), recipe, World())
    stepper.taken_before = before
    return stepper


def start_afresh():
    gc.collect()
    for pool in backend.gpu.pools():
        pool.free_all_blocks()
    driver.reset()


def steps(*names):
    """A steady step is one upload and one graph, with no wait, and its memory is what the trainer expects."""
    variants = [(name, {"model.dropout": p}) for name in RECIPES for p in (0.0, 0.1)]
    variants += [("shakespeare-gpu", {"train.recompute": True}), ("gpt2-finetune", {"model.lora": 8})]
    variants += [("gpt2-mini", {"model.preset": "llama-mini", "train.accumulate": 2})]
    variants += [("gpt2-mini", {"train.context": 4096, "train.batch_size": 2})]  # cuDNN's workspace is most of it
    for (name, changes), dtype in itertools.product(variants, DTYPES):
        if not names or name in names:
            with case(name, dtype, changes):
                check_steps(stepper_for(name, dtype, changes), backend.as_dtype(dtype).itemsize, name, dtype, changes)


def check_steps(stepper, value_bytes, *name):
    from tinygrad_gpt.nn.recomputation import recomputing
    from tinygrad_gpt.training import memory

    settings = stepper.recipe.train
    with recomputing(stepper.model) if settings.recompute else contextlib.nullcontext():
        for step in (1, 2, 3):
            stepper(step)
        peak = driver.peak - stepper.taken_before
        driver.reset()
        outcomes = [stepper(step) for step in (4, 5)]
    need = memory.estimate(stepper.model, stepper.recipe, value_bytes, settings.recompute, "cuda")
    share = (need.total(settings.batch_size) - need.overhead) / peak
    print(*name, f"{driver.last_graph.total()} nodes, {peak / 1e6:,.0f} MB, estimated as {share:.0%}", flush=True)
    copies = {"copy": 2, "cupy_copy__float32_float32": 4}  # the inputs into the graph; the loss and the norm out of it
    assert driver.launched == {"upload": 2, "graph": 2} | copies, (driver.launched, stepper.new_notes())
    assert not driver.waits
    assert outcomes[0].loss.data.ptr != outcomes[1].loss.data.ptr
    assert abs(share - 1) <= 0.15
    assert bool(stepper.new_notes()) == (value_bytes == 4)  # that cuDNN does not take float32
    stepper.learn.reset()  # as before an evaluation, which needs the room
    assert not any(pool.total_bytes() for graphs, pool in backend.gpu.graph_pools)


@contextlib.contextmanager
def room_for(megabytes):
    """A card that has this much besides what is in use."""
    start_afresh()
    before, driver.memory = driver.memory, driver.peak + (megabytes << 20)
    try:
        yield
    finally:
        driver.memory = before


def short_of_memory():
    cupy = backend.device_module("cuda")

    def taken(megabytes):
        return cupy.empty(megabytes << 20, np.uint8)

    with case("an optimizer's state, beside the blocks that a pass has freed"), room_for(100):
        taken(80)
        with backend.gpu.lasting(cupy):
            taken(80)
    with case("a pass, beside the blocks of an optimizer that has gone"), room_for(100):
        with backend.gpu.lasting(cupy):
            taken(80)
        taken(80)

    def growing(x):
        """The second array does not fit into the block of the first, and the card has no room for both."""
        return x.broadcast_to(10 << 20).exp()[:1].copy().broadcast_to(20 << 20).exp()[:1].copy()

    with case("a step that fits only op by op"), room_for(100), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", KernelWarning)
        step = tg.capture(growing)
        for _ in range(3):
            step(tg.ones(1, device="cuda"))
        assert (driver.freed_in_capture, step.replays) == (0, 0)
        assert ["MemoryError" in str(each.message) for each in caught] == [True]


def decoding():
    for (kind, preset), dtype, int8 in itertools.product(((GPT2, "small"), (Llama, "llama-mini")), DTYPES, (0, 1)):
        with case(preset, dtype, "int8" * int8):
            with tg.nn.init.skipped():
                model = kind.from_preset(preset)
            for parameter in model.parameters():
                parameter.data = backend.device_module("cuda").empty(parameter.shape, backend.as_dtype(dtype))
            model = model.quantize() if int8 else model
            model.generate([1, 2, 3], 9, top_k=40, top_p=0.9)
            graphs, nodes = len(driver.graphs), driver.last_graph
            print(preset, dtype, "int8" * int8, nodes.total(), "nodes a token:", dict(nodes))
            assert nodes.total() <= {GPT2: 130, Llama: 73}[kind] + 6 * int8  # an int8 embedding has no kernel
            counts = []
            for tokens in (17, 33):
                driver.reset()
                model.generate([4, 5], tokens, temperature=0.5)
                counts.append(driver.launched)
            assert len(driver.graphs) == graphs, "a later call recorded the step again"
            assert (more := counts[1] - counts[0]).pop("graph") == 16 and more.total() < 16, more
            model.generate([[1], [2], [3]], 9, repetition_penalty=1.1)


def timed_parts():
    """What gpu_check times must not fail on a card for a reason that shows without one. The sizes are small here."""
    from bench.gpu_check import speed, targets
    from bench.sides import ours

    for each in (targets.MINI, dataclasses.replace(targets.DECODE, length=10)):
        with case(each.name), tg.nn.init.skipped():
            ours.prepare(each, "ours", "cuda")()
            assert ours.peak_device_bytes()
    targets.SMALL = dataclasses.replace(targets.SMALL, model="mini", batch=2, length=64)
    with case("profile"):
        assert speed.time_ops() == 0
    with case("the example in the docs"):
        exec((ROOT / "docs/gpu.md").read_text(encoding="utf-8").split("```python gpu")[1].split("```")[0], {})


def on_a_t4():
    """gpu_check's timed parts, at their real sizes. Each side runs here, and not in a process of its own."""
    from bench.gpu_check import speed, targets
    from bench.harness import card
    from bench.sides import ours

    driver.capability, driver.memory = 75, 15_360 << 20
    cases = card.fitted(targets.CASES)
    assert [each.batch for each in cases if each.length == 1024] == [4], cases
    with tg.nn.init.skipped():
        for each in (each for each in cases if each.length == 1024):
            with case(each.name):
                ours.prepare(each, "ours", "cuda")()
        with case("profile"):
            assert speed.time_ops() == 0


def turing():
    """A T4 has no bfloat16, so `auto` trains in float32. A process opens only the card that is its own."""
    from tests.training import tiny
    from tinygrad_gpt.training import train
    from tinygrad_gpt.training.loop import Loop

    driver.capability, Loop.weights_are_finite = 75, lambda _: True  # every flag reads as false here
    backend.use_gpu(11)
    with tempfile.TemporaryDirectory() as folder, case("sm_75"):
        Path(folder, "text.txt").write_text(tiny.TEXT[:2000], encoding="utf-8")
        result = train(None, f"{folder}/text.txt", tiny.recipe(steps=4), out=f"{folder}/run", device="auto", quiet=True)
        assert (result.model.device, result.model.dtype, driver.used_cards) == ("cuda", "float32", {3})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as headers:
        set_up(headers)
        for check in sys.argv[1].split(","):
            globals()[check](*sys.argv[2:])
    print(len(failures), "failed", flush=True)
    os._exit(bool(failures))  # CuPy would free its memory after the stub has gone
