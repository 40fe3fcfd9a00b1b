"""Llama. llama_format.py says how it is stored.

ids -> token embedding -> [attention with rotary positions, gated feed-forward] x layers -> RMS norm -> head -> logits
"""

import itertools
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal

from tinygrad_gpt import nn
from tinygrad_gpt.models.config import BelowOne, Config, Count, Rate, Windows
from tinygrad_gpt.models.language_model import LanguageModel
from tinygrad_gpt.models.llama_format import LlamaFormat
from tinygrad_gpt.models.registry import register_model
from tinygrad_gpt.models.rope_scaling import scaled_frequencies, type_of
from tinygrad_gpt.nn.functional.positions import Rotation
from tinygrad_gpt.tensor import Tensor


@dataclass(frozen=True)
class LlamaConfig(Config):
    """The default sizes are SmolLM2-135M's, apart from its shared heads."""

    vocab_size: Count = 49152
    embed_dim: Count = 576
    num_heads: Count = 9
    num_layers: Count = 30
    max_seq_len: Count = 8192
    num_kv_heads: Count | None = None  # num_heads
    head_dim: Count | None = None  # embed_dim / num_heads
    ff_dim: Count | None = None  # as many weights as an ungated layer of 4 * embed_dim
    feed_forward: Literal["swiglu", "geglu", "squared_relu"] = "swiglu"  # squared_relu has no gate
    dropout: BelowOne = 0.0  # of the attention weights
    rope_base: Rate = 10000.0
    norm_eps: Rate = 1e-5
    norm_gain: bool = True
    qk_norm: bool = False
    tie_embeddings: bool = True
    zero_init: bool = False  # start each block's output projections, and an untied head, at zero
    embedding_std: Rate = 0.02
    rope_scaling: dict[str, float] | None = None  # see rope_scaling.py
    _: KW_ONLY
    attention_windows: Windows | None = None  # a sliding window for each layer in turn; 0 is none
    qkv_bias: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_dim is None and self.embed_dim % self.num_heads:
            raise ValueError(f"embed_dim {self.embed_dim} must be divisible by num_heads {self.num_heads}")
        if self.num_heads % self.kv_heads:
            raise ValueError(f"num_heads {self.num_heads} must be divisible by num_kv_heads {self.kv_heads}")
        if self.head_size % 2:
            raise ValueError(f"rotary positions turn pairs, so the head size must be even; got {self.head_size}")
        if self.rope_scaling is not None:
            type_of(self.rope_scaling)

    @property
    def rope_frequencies(self) -> list[float] | None:
        """None stands for the usual ones, which follow from `rope_base`."""
        scaling = self.rope_scaling
        return scaled_frequencies(self.head_size, self.rope_base, scaling).tolist() if scaling else None

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.embed_dim // self.num_heads

    @property
    def ff_size(self) -> int:
        gated = -(-self.embed_dim // 12) * 32  # 8 / 3 of the width, up to a multiple of 32
        return self.ff_dim or (4 * self.embed_dim if self.feed_forward == "squared_relu" else gated)


class LlamaBlock(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        self.attention_norm = nn.RMSNorm(config.embed_dim, config.norm_eps, config.norm_gain)
        self.attention = nn.GroupedQueryAttention(
            config.embed_dim,
            config.num_heads,
            config.kv_heads,
            config.dropout,
            head_dim=config.head_size,
            qk_norm=config.qk_norm,
            qkv_bias=config.qkv_bias,
            norm_eps=config.norm_eps,
            norm_gain=config.norm_gain,
        )
        self.feed_forward_norm = nn.RMSNorm(config.embed_dim, config.norm_eps, config.norm_gain)
        gated = {"swiglu": nn.SwiGLU, "geglu": nn.GeGLU}.get(config.feed_forward)
        sizes = config.embed_dim, config.ff_size
        self.feed_forward = gated(*sizes) if gated else nn.FeedForward(*sizes, "squared_relu", bias=False)

    def forward(
        self, x: Tensor, rotation: Rotation, mask: Tensor | None = None, cache: nn.LayerCache | None = None
    ) -> Tensor:
        x = x + self.attention(self.attention_norm(x), mask=mask, is_causal=True, cache=cache, rotation=rotation)
        return x + self.feed_forward(self.feed_forward_norm(x))


@register_model("llama", LlamaFormat)
class Llama(LanguageModel):
    config: LlamaConfig
    config_class: ClassVar[type[LlamaConfig]] = LlamaConfig
    block_class: ClassVar[type[LlamaBlock]] = LlamaBlock
    presets: ClassVar = {
        "llama-mini": LlamaConfig(
            vocab_size=256, embed_dim=128, num_heads=4, num_kv_heads=2, num_layers=4, max_seq_len=64
        ),
        "smollm2-135m": LlamaConfig(num_kv_heads=3, rope_base=100000.0),
    }

    def __init__(self, config: LlamaConfig | None = None) -> None:
        self.config = config = self.config_class.or_default(config)
        with nn.init.skipped():
            self.token_embedding = nn.Embedding(config.vocab_size, config.embed_dim)
            self.rotary = nn.RotaryEmbedding(config.head_size, config.rope_base, frequencies=config.rope_frequencies)
            self.blocks = nn.ModuleList(blocks := [self.block_class(config) for _ in range(config.num_layers)])
            self.norm = nn.RMSNorm(config.embed_dim, config.norm_eps, config.norm_gain)
            self.head = nn.Linear(config.embed_dim, config.vocab_size, bias=False)
        for block, window in zip(blocks, itertools.cycle(config.attention_windows or ())):
            block.attention.set_window(window or None)
        if config.tie_embeddings:
            self.head.weight = self.token_embedding.weight

        for name, parameter in self.named_parameters():
            if name == "token_embedding.weight":
                nn.init.normal_(parameter, std=config.embedding_std)
            elif parameter.ndim == 2 and not config.zero_init:
                nn.init.normal_(parameter, std=0.02)
            elif parameter.ndim == 2 and not name.endswith(("out_proj.weight", "down.weight", "head.weight")):
                nn.init.normal_(parameter, std=(3 * parameter.shape[1]) ** -0.5)  # behind a zero, they can start larger

    def features(self, ids: Tensor, positions: Tensor, mask: Tensor | None, cache: nn.KVCache | None) -> Tensor:
        x = self.token_embedding(ids)  # (batch, time, embed_dim)
        rotation = self.rotary(positions, "float64" if x.dtype == "float64" else "float32")
        for layer, block in enumerate(self.blocks):
            x = block(x, rotation, mask=mask, cache=cache and cache[layer])
        return self.norm(x)  # self.head turns this into (batch, time, vocab_size)

    def cache_shape(self) -> tuple[int, int, int]:
        return len(self.blocks), self.config.kv_heads, self.config.head_size
