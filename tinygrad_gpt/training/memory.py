"""How much memory a run will take, so that one that cannot fit is refused before it starts."""

import contextlib
import importlib
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tinygrad_gpt import nn
from tinygrad_gpt.analysis.anatomy import optimizer_bytes, values_kept
from tinygrad_gpt.backend import as_dtype, device_module, free_memory, host, peak_memory
from tinygrad_gpt.models.config import setting
from tinygrad_gpt.nn.recomputation import blocks_of
from tinygrad_gpt.training.packing import PACKED_TOKENS
from tinygrad_gpt.training.parallel import World
from tinygrad_gpt.training.recipe import Recipe
from tinygrad_gpt.training.recipe.building import trainable
from tinygrad_gpt.training.recipe.optimizers import parameter_roles

OVERHEAD = 300e6  # Python, the compiled kernels and their workspaces
GPU_OVERHEAD = 800e6  # a guess at what is outside CuPy's pools: the context, the libraries' code and their workspaces
MOST_TENSORS = 50_000
MOST_ROWS, BYTES_A_ROW = 1 << 20, 200  # a step lists its rows before it takes the first


class Estimate(NamedTuple):
    """Bytes, for one rank."""

    fixed: float  # weights, gradients and the optimizer's state
    per_row: float  # activations
    overhead: float

    def total(self, rows: int) -> float:
        return self.overhead + self.fixed + rows * self.per_row


def estimate(model: nn.Module, recipe: Recipe, value_bytes: int, recompute: bool, device: str = "cpu") -> Estimate:
    """On a GPU it follows what the kernels take from CuPy's pools."""
    context, on_gpu = recipe.train.context or 1, device != "cpu"
    kept, *blocks = (_kept(part, context, value_bytes, on_gpu) for part in (model, *blocks_of(model)))
    block = max(blocks, default=0)
    if recompute:  # just each block's input, and one whole block
        kept += block - sum(blocks) + len(blocks) * (setting(model, "embed_dim") or 0) * value_bytes
    trained = sum(parameter.size for parameter in trainable(model))
    fixed = (model.num_parameters() + trained) * value_bytes + trained * optimizer_bytes(value_bytes)
    if not on_gpu:  # a checkpoint copies the optimizer's state, and backward holds one block's gradients
        return Estimate(fixed + trained * optimizer_bytes(value_bytes), (kept + block) * context, OVERHEAD)
    if recipe.optimizer.name == "muon":  # one moment, and the matrices of one shape several times over
        shapes = Counter(parameter.shape for parameter in parameter_roles(model)["hidden"])
        sizes = [count * math.prod(shape) for shape, count in shapes.items()]
        fixed += 4 * (4 * max(sizes, default=0) - sum(sizes))
    if isinstance(head := getattr(model, "head", None), nn.Linear):  # its padded copy
        fixed += head.weight.size * value_bytes
    if recipe.train.accumulate > 1:  # the first pass's gradients land in the logits' freed block, so another is taken
        kept += (setting(model, "vocab_size") or 0) * value_bytes
    # On Hopper, cuDNN's deterministic backward pass holds one layer's scores.
    is_hopper = device_module(device).cuda.Device().compute_capability == "90"
    scores = (setting(model, "num_heads") or 0) * context * value_bytes * (value_bytes == 2 and is_hopper)
    # Gradients mostly take the place of what backward has freed. This share of a block was fitted to the pool's size.
    return Estimate(fixed, (kept + max(0.4 * block, scores)) * context, GPU_OVERHEAD)


def _kept(module: nn.Module, context: int, value_bytes: int, on_gpu: bool) -> int:
    """Bytes for each token: the activations, and a GPU's scores unless cuDNN runs."""
    total = values_kept(module) * value_bytes
    for part in module.modules() if on_gpu else ():
        if (heads := getattr(part, "num_heads", 0)) and hasattr(part, "embed_dim"):
            size = getattr(part, "head_dim", None) or vars(part)["embed_dim"] // heads
            why_not_cudnn = importlib.import_module("tinygrad_gpt.kernels.cuda.ops.attention").why_not
            if value_bytes != 2 or why_not_cudnn(as_dtype("bfloat16"), size):
                total += heads * context * (4 + value_bytes)  # the float32 scores, and the weights made of them
    return total


def takes_whole_passes(device: str, accumulate: int, ranks: int) -> bool:
    """Or does each rank take a share of every pass? A GPU is fastest on large passes, so it does where they divide."""
    return device != "cpu" and not accumulate % ranks


def available(device: str, world: World) -> float:
    """What one rank can count on, including what it holds already."""
    if (on_gpu := free_memory(device)) is not None:
        return on_gpu + (peak_memory(device) or 0)
    import psutil

    free = psutil.virtual_memory().available / world.ranks_on_host + psutil.Process().memory_info().rss
    return float(min(free, host.memory_limit() / world.ranks_on_host))


def check_rows(recipe: Recipe) -> None:
    if (rows := recipe.train.batch_size * recipe.train.accumulate) > MOST_ROWS:
        raise MemoryError(
            f"a step may have {MOST_ROWS:,} rows, and even the list of these {rows:,} would take "
            f"{gigabytes(rows * BYTES_A_ROW)}; lower --batch-size or --accumulate"
        )


def check(
    model: nn.Module, recipe: Recipe, value_bytes: int, room: float, ranks: int, device: str, packs: bool
) -> float:
    """The estimate, if it fits in `room`."""
    settings = recipe.train
    need = estimate(model, recipe, value_bytes, settings.recompute, device)

    def rows_at_once(size: int, passes: int) -> int:
        rows = size if takes_whole_passes(device, passes, ranks) else math.ceil(size / ranks)
        return min(rows, math.ceil(PACKED_TOKENS / (settings.context or 1))) if packs else rows

    total = need.total(rows_at_once(settings.batch_size, settings.accumulate))
    if total <= room or not settings.check_memory:
        return total
    advice = "Even one row does not fit: use a smaller model, a shorter --context, or --lora with --init"
    for recompute in (True, settings.recompute):
        need = estimate(model, recipe, value_bytes, recompute, device)
        most = int((0.9 * room - need.total(0)) // max(1, need.per_row))
        if most > 0:
            rows = settings.batch_size * settings.accumulate
            sizes = (size for size in range(min(most * ranks, rows), 0, -1) if rows % size == 0)
            size = next(size for size in sizes if rows_at_once(size, rows // size) <= most)
            flag = " --recompute" * (recompute and not settings.recompute)
            advice = f"The same {rows} rows a step fit with --batch-size {size} --accumulate {rows // size}{flag}"
    raise MemoryError(
        f"this run needs about {gigabytes(total)} of memory, and {gigabytes(room)} is available. {advice}. "
        "To try anyway: --set train.check_memory=false"
    )


@contextlib.contextmanager
def with_advice(batch_size: int, accumulate: int) -> Iterator[None]:
    """For a step that runs out of memory although the estimate fitted, as when another program shares the GPU."""
    try:
        yield
    except MemoryError as error:
        size = next((size for size in range(batch_size // 2, 0, -1) if batch_size % size == 0), None)
        advice = "Try --recompute, a shorter --context, or a smaller model"
        if size:
            advice = f"Try --batch-size {size} --accumulate {accumulate * batch_size // size}: the same rows a step"
        raise MemoryError(f"a step ran out of memory ({error}). {advice}") from None


def within(room: float) -> contextlib.AbstractContextManager[None]:
    """Stops the build of a model that is too large even to be measured."""

    def refusal(values: int, tensors: int) -> MemoryError:
        return MemoryError(
            f"the model is too large: its first {tensors:,} tensors take {gigabytes(4 * values)}, and the limits "
            f"are {MOST_TENSORS:,} tensors and the {gigabytes(room)} available; make it narrower or shallower"
        )

    return nn.init.limited(room / 4, MOST_TENSORS, refusal)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
