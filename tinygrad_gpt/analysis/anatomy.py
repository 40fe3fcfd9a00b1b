"""The size of a model, and of what training adds to it. `analyze` and the trainer's check of its memory share this."""

import contextlib
from collections import Counter
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tinygrad_gpt import nn
from tinygrad_gpt.backend.context import switched
from tinygrad_gpt.models.config import replaced
from tinygrad_gpt.nn.attention import SelfAttention
from tinygrad_gpt.nn.cache import SPARE

COMPONENTS = ("token_embedding", "position_embedding", "attention", "feed_forward", "norms", "head", "other")
MOST_LAYERS = 120  # a deeper model is taken to go on as these do. Most patterns of layers divide it


class Matrix(NamedTuple):
    weights: int


class Blueprint(NamedTuple):
    """A model that has not been built."""

    model_class: type
    config: Any

    def replace(self, /, **changes: Any) -> "Blueprint":
        return Blueprint(self.model_class, replaced(self.config, changes))

    def without_weights(self) -> Any:
        """Every weight is a view of one zero. If the constructor writes to one, they are zeros that stay untouched."""
        weightless = switched(on_new_parameter=lambda shape: np.broadcast_to(np.float32(0), shape))
        with nn.init.skipped():
            with contextlib.suppress(ValueError), weightless:
                return self.model_class(self.config)
            return self.model_class(self.config)


class Anatomy:
    """A model's parts, counted on one whose weights take no memory, so that it may have any size."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.config = config = blueprint.config
        layers = min(config.num_layers, MOST_LAYERS)
        model = blueprint.replace(num_layers=layers).without_weights()
        self.depth = Fraction(config.num_layers, layers)  # how many blocks each built one stands for
        cached, self.kv_heads, self.head_dim = model.cache_shape()
        if not self.head_dim:
            raise NotImplementedError("its cache_shape() gives no size of a head")
        windows = [layer.window for layer in model.modules() if isinstance(layer, SelfAttention)]
        self.windows = windows + [None] * (cached - len(windows))

        sizes = Counter[str]()
        for name, parameter in model.named_parameters():
            sizes[_component_of(name)] += parameter.size * (config.num_layers if name.startswith("blocks.") else layers)
        self.components = {name: sizes[name] // layers for name in COMPONENTS}
        self.parameters, self.tied = sum(self.components.values()), "head.weight" not in model.named_state()
        self.head = Matrix(config.embed_dim * config.vocab_size)
        self.block_weights = int(self.depth * sum(layer.weight.size for layer in _linears(model.blocks)))
        self.ff_size = _linears(model.blocks)[-1].in_features
        self._kept = [values_kept(part) for part in (model, *model.blocks)]

    def kv_values(self, context: int) -> int:
        """In the cache of one row."""
        slots = sum(min(context, window + SPARE) if window else context for window in self.windows)
        return int(2 * self.depth * slots * self.kv_heads * self.head_dim)

    def flops(self, keys: float) -> float:
        """For a token after `keys` tokens, without the head. A multiplication and its addition count as two."""
        seen = self.depth * sum(min(keys, window or keys) for window in self.windows)
        return float(2 * (self.block_weights + 2 * self.config.num_heads * self.head_dim * seen))

    def activations(self, recompute: bool) -> int:
        """Values held for each token."""
        whole, *blocks = self._kept
        inputs = self.config.num_layers * self.config.embed_dim
        in_blocks = inputs + max(blocks) if recompute else self.depth * sum(blocks)
        return int(whole - sum(blocks) + in_blocks + max(blocks))  # and the gradients within one block


def _component_of(name: str) -> str:
    part = "norms" if "norm" in name else name.split(".")[2 if name.startswith("blocks.") else 0]
    return part if part in COMPONENTS else "other"


def _linears(module: nn.Module) -> list[nn.Linear | nn.LoRALinear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.LoRALinear)]


def values_kept(module: nn.Module) -> int:
    """For each token. Backward needs about what goes into and comes out of each Linear."""
    return sum(sum(layer.weight.shape) for layer in _linears(module))


def optimizer_bytes(value_bytes: int) -> int:
    """For each trained value: AdamW's two moments, and a float32 master copy of a 16-bit weight."""
    return 2 * value_bytes if value_bytes >= 4 else 12
