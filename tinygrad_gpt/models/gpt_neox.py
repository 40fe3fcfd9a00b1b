"""GPT-NeoX, and so Pythia. Attention and the feed-forward layer run side by side, and only a part of each head turns.

ids -> token embedding -> [attention + feed-forward] x layers -> norm -> head -> logits
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from tinygrad_gpt import nn
from tinygrad_gpt.models.config import BelowOne, Config, Count, Rate
from tinygrad_gpt.models.formats import FamilyFormat
from tinygrad_gpt.models.language_model import LanguageModel
from tinygrad_gpt.models.registry import register_model
from tinygrad_gpt.models.weights import StoredWeights
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.tensor import Tensor, concatenate

Rotation = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class GPTNeoXConfig(Config):
    """The defaults are Pythia-70M."""

    vocab_size: Count = 50304
    embed_dim: Count = 512
    num_heads: Count = 8
    num_layers: Count = 6
    max_seq_len: Count = 2048
    ff_dim: Count | None = None  # 4 * embed_dim
    dropout: BelowOne = 0.0
    attention_dropout: BelowOne = 0.0
    attention_bias: bool = True
    activation: str = "gelu"
    layer_norm_eps: Rate = 1e-5
    parallel: bool = True  # False runs the feed-forward layer after attention, as GPT-2 does
    rope_base: Rate = 10000.0
    rope_share: Rate = 0.25  # of each head's features; the others know no position
    tie_embeddings: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.embed_dim % self.num_heads:
            raise ValueError(f"embed_dim {self.embed_dim} must be divisible by num_heads {self.num_heads}")
        if self.rope_size % 2 or not self.rope_size or self.rope_share > 1:
            raise ValueError(f"rope_share {self.rope_share} must come to whole pairs of a head's features")

    @property
    def rope_size(self) -> int:
        return int(self.embed_dim // self.num_heads * self.rope_share)


class GPTNeoXAttention(nn.MultiHeadAttention):
    def heads(self, x: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.in_proj(x).reshape(*x.shape[:2], self.num_heads, -1).split(3, axis=-1)  # a head's lie together
        if rotation:
            size = 2 * rotation[0].shape[-1]
            q, k = (concatenate([F.rotary(y[..., :size], *rotation), y[..., size:]], axis=-1) for y in (q, k))
        return q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2)


class GPTNeoXBlock(nn.Module):
    def __init__(self, config: GPTNeoXConfig) -> None:
        width, self.parallel = config.embed_dim, config.parallel
        self.attention_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.attention = GPTNeoXAttention(width, config.num_heads, config.attention_dropout, config.attention_bias)
        self.feed_forward_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.feed_forward = nn.FeedForward(width, config.ff_dim, config.activation)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, x: Tensor, rotation: Rotation, mask: Tensor | None = None, cache: nn.LayerCache | None = None
    ) -> Tensor:
        attended = self.attention(self.attention_norm(x), mask=mask, is_causal=True, cache=cache, rotation=rotation)
        y = x + self.dropout(attended)
        return y + self.dropout(self.feed_forward(self.feed_forward_norm(x if self.parallel else y)))


class GPTNeoX(LanguageModel):
    config: GPTNeoXConfig
    presets: ClassVar = {"neox-mini": GPTNeoXConfig(256, 128, 4, 4, max_seq_len=64), "pythia-70m": GPTNeoXConfig()}

    def __init__(self, config: GPTNeoXConfig | None = None) -> None:
        self.config = config = GPTNeoXConfig.or_default(config)
        with nn.init.skipped():
            self.token_embedding = nn.Embedding(config.vocab_size, config.embed_dim)
            self.dropout = nn.Dropout(config.dropout)
            self.rotary = nn.RotaryEmbedding(config.rope_size, config.rope_base)
            self.blocks = nn.ModuleList([GPTNeoXBlock(config) for _ in range(config.num_layers)])
            self.norm = nn.LayerNorm(config.embed_dim, config.layer_norm_eps)
            self.head = nn.Linear(config.embed_dim, config.vocab_size, bias=False)
        if config.tie_embeddings:
            self.head.weight = self.token_embedding.weight
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def features(self, ids: Tensor, positions: Tensor, mask: Tensor | None, cache: nn.KVCache | None) -> Tensor:
        x = self.dropout(self.token_embedding(ids))  # (batch, time, embed_dim)
        rotation = self.rotary(positions, "float64" if x.dtype == "float64" else "float32")
        for layer, block in enumerate(self.blocks):
            x = block(x, rotation, mask=mask, cache=cache and cache[layer])
        return self.norm(x)

    def cache_shape(self) -> tuple[int, int, int]:
        return len(self.blocks), self.config.num_heads, self.config.embed_dim // self.config.num_heads


class GPTNeoXFormat(FamilyFormat):
    architecture, block_prefix = "GPTNeoXForCausalLM", "gpt_neox.layers"
    keys: ClassVar = {
        "vocab_size": "vocab_size",
        "embed_dim": "hidden_size",
        "num_heads": "num_attention_heads",
        "num_layers": "num_hidden_layers",
        "max_seq_len": "max_position_embeddings",
        "ff_dim": "intermediate_size",
        "dropout": "hidden_dropout",
        "attention_dropout": "attention_dropout",
        "attention_bias": "attention_bias",
        "activation": "hidden_act",
        "layer_norm_eps": "layer_norm_eps",
        "parallel": "use_parallel_residual",
        "rope_base": "rotary_emb_base",
        "rope_share": "rotary_pct",
        "tie_embeddings": "tie_word_embeddings",
    }
    defaults: ClassVar = {
        **{"vocab_size": 50432, "hidden_size": 6144, "intermediate_size": 24576},
        **{"num_attention_heads": 64, "num_hidden_layers": 44},
    }
    fixed: ClassVar = {"rope_scaling": None}
    other_keys = ("rope_parameters", "rope_theta", "partial_rotary_factor")  # those two count only within the first
    harmless = ("attention_probs_dropout_prob", "hidden_dropout_prob")
    modules: ClassVar = {
        "token_embedding": "gpt_neox.embed_in",
        "norm": "gpt_neox.final_layer_norm",
        "head": "embed_out",
        "attention_norm": "input_layernorm",
        "attention.in_proj": "attention.query_key_value",
        "attention.out_proj": "attention.dense",
        "feed_forward_norm": "post_attention_layernorm",
        "feed_forward.up": "mlp.dense_h_to_4h",
        "feed_forward.down": "mlp.dense_4h_to_h",
    }
    constants = (".attention.bias", ".attention.masked_bias", "rotary_emb.inv_freq")

    def write_config(self, model_type: str, config: GPTNeoXConfig) -> dict[str, Any]:
        return super().write_config(model_type, config.replace(ff_dim=config.ff_dim or 4 * config.embed_dim))

    def read_config(self, settings: Mapping[str, Any], weights: StoredWeights | None) -> dict[str, Any]:
        older = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
        rope = {older.get(key, key): value for key, value in self.read_rope(settings, weights).items()}
        return super().read_config({**settings, **rope}, weights)


register_model("gpt_neox", GPTNeoXFormat)(GPTNeoX)
