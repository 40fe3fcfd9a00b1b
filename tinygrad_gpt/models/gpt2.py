"""GPT-2. gpt2_format.py says how it is stored.

ids -> token embedding + position embedding -> [attention, feed-forward] x layers -> norm -> head -> logits
"""

import itertools
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal

from tinygrad_gpt import nn
from tinygrad_gpt.models.config import BelowOne, Config, Count, Rate, Windows, unknown_name
from tinygrad_gpt.models.gpt2_format import GPT2Format
from tinygrad_gpt.models.language_model import LanguageModel
from tinygrad_gpt.models.registry import register_model
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.nn.transformer import ACTIVATIONS
from tinygrad_gpt.tensor import Tensor


@dataclass(frozen=True)
class GPT2Config(Config):
    """The defaults are GPT-2 Small."""

    vocab_size: Count = 50257
    embed_dim: Count = 768
    num_heads: Count = 12
    num_layers: Count = 12
    max_seq_len: Count = 1024
    ff_dim: Count | None = None  # 4 * embed_dim
    dropout: BelowOne = 0.0
    bias: bool = True
    activation: str = "gelu_tanh"
    layer_norm_eps: Rate = 1e-5
    norm_first: bool = True  # False is the original Transformer's post-norm
    positions: Literal["learned", "sinusoidal", "none"] = "learned"
    _: KW_ONLY
    attention_dropout: BelowOne | None = None  # dropout
    embedding_dropout: BelowOne | None = None  # dropout
    attention_windows: Windows | None = None  # a sliding window for each layer in turn; 0 is none

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.embed_dim % self.num_heads:
            raise ValueError(f"embed_dim {self.embed_dim} must be divisible by num_heads {self.num_heads}")
        if self.activation not in ACTIVATIONS:
            raise unknown_name("activation", self.activation, ACTIVATIONS)

    @property
    def ff_size(self) -> int:
        return self.ff_dim or 4 * self.embed_dim

    def dropout_or(self, rate: float | None) -> float:
        return self.dropout if rate is None else rate


@register_model("gpt2", GPT2Format)
class GPT2(LanguageModel):
    config: GPT2Config
    presets: ClassVar = {
        "mini": GPT2Config(vocab_size=256, embed_dim=128, num_heads=4, num_layers=4, max_seq_len=64),
        "small": GPT2Config(),
        "medium": GPT2Config(embed_dim=1024, num_heads=16, num_layers=24),
        "large": GPT2Config(embed_dim=1280, num_heads=20, num_layers=36),
        "xl": GPT2Config(embed_dim=1600, num_heads=25, num_layers=48),
        "transformer-base": GPT2Config(
            embed_dim=512,
            num_heads=8,
            num_layers=6,
            ff_dim=2048,
            activation="relu",
            norm_first=False,
            positions="sinusoidal",
        ),
    }

    def __init__(self, config: GPT2Config | None = None) -> None:
        self.config = config = GPT2Config.or_default(config)
        with nn.init.skipped():
            self.token_embedding = nn.Embedding(config.vocab_size, config.embed_dim)
            if config.positions == "learned":
                self.position_embedding = nn.Embedding(config.max_seq_len, config.embed_dim)
            self.dropout = nn.Dropout(config.dropout_or(config.embedding_dropout))
            blocks = [
                nn.TransformerBlock(
                    config.embed_dim,
                    config.num_heads,
                    config.ff_dim,
                    config.dropout,
                    config.activation,
                    bias=config.bias,
                    layer_norm_eps=config.layer_norm_eps,
                    norm_first=config.norm_first,
                )
                for _ in range(config.num_layers)
            ]
            self.blocks = nn.ModuleList(blocks)
            for block, window in zip(blocks, itertools.cycle(config.attention_windows or [0])):
                block.attention.dropout = config.dropout_or(config.attention_dropout)
                block.attention.set_window(window or None)
            if config.norm_first:  # a post-norm block ends in a norm of its own
                self.norm = nn.LayerNorm(config.embed_dim, config.layer_norm_eps, bias=config.bias)
            self.head = nn.Linear(config.embed_dim, config.vocab_size, bias=False)
        self.head.weight = self.token_embedding.weight  # tied: a token's logit is its likeness to the features

        # Each block adds to the residual stream twice. Smaller outputs keep its variance from growing with depth.
        residual_std = 0.02 / (2 * config.num_layers) ** 0.5
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                is_output = name.endswith(("out_proj.weight", "down.weight"))
                nn.init.normal_(parameter, std=residual_std if is_output else 0.02)

    def features(self, ids: Tensor, positions: Tensor, mask: Tensor | None, cache: nn.KVCache | None) -> Tensor:
        x = self.token_embedding(ids)  # (batch, time, embed_dim)
        if self.config.positions == "learned":
            x = x + self.position_embedding(positions)
        elif self.config.positions == "sinusoidal":  # scaled, or the waves would drown the tokens
            x = x * self.config.embed_dim**0.5 + F.sinusoidal_positions(positions, self.config.embed_dim, dtype=x.dtype)
        x = self.dropout(x)
        for layer, block in enumerate(self.blocks):
            x = block(x, mask=mask, cache=cache and cache[layer])
        return self.norm(x) if self.config.norm_first else x  # self.head turns this into (batch, time, vocab_size)

    def cache_shape(self) -> tuple[int, int, int]:
        return len(self.blocks), self.config.num_heads, self.config.embed_dim // self.config.num_heads
