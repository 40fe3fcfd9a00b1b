"""Gemma 3's text models. Five local layers, which see a window, are followed by a global one, which sees everything.

ids -> scaled token embedding -> [attention, feed-forward, each between two norms] x layers -> norm -> head -> logits
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

from tinygrad_gpt import nn
from tinygrad_gpt.models.config import Count, Rate, Windows
from tinygrad_gpt.models.llama import Llama, LlamaBlock, LlamaConfig
from tinygrad_gpt.models.llama_format import LlamaFormat
from tinygrad_gpt.models.registry import register_model
from tinygrad_gpt.models.weights import StoredWeights
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.tensor import Tensor

LOCAL, GLOBAL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Gemma3Config(LlamaConfig):
    feed_forward: Literal["swiglu", "geglu", "squared_relu"] = "geglu"
    rope_base: Rate = 1e6  # of the global layers, as `rope_scaling` is
    norm_eps: Rate = 1e-6
    qk_norm: bool = True
    _: KW_ONLY
    attention_windows: Windows | None = (512, 512, 512, 512, 512, 0)
    local_rope_base: Rate = 10000.0
    score_divisor: Count | None = None  # scores are divided by its square root; the head size by default


class Gemma3Norm(nn.RMSNorm):
    """Its gain is 1 + weight, so the weight starts at zero."""

    def __init__(self, norm: nn.RMSNorm) -> None:
        super().__init__(norm.normalized_shape, norm.eps, norm.weight is not None)
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, None if self.weight is None else 1 + self.weight, self.eps)


class Gemma3Block(LlamaBlock):
    def __init__(self, config: Gemma3Config) -> None:
        super().__init__(config)
        self.attention.score_scale = (config.score_divisor or config.head_size) ** -0.5
        self.attention_out_norm = nn.RMSNorm(config.embed_dim, config.norm_eps, config.norm_gain)
        self.feed_forward_out_norm = nn.RMSNorm(config.embed_dim, config.norm_eps, config.norm_gain)

    def forward(
        self, x: Tensor, rotation: tuple[Tensor, Tensor], mask: Tensor | None = None, cache: nn.LayerCache | None = None
    ) -> Tensor:
        attended = self.attention(self.attention_norm(x), mask=mask, is_causal=True, cache=cache, rotation=rotation)
        x = x + self.attention_out_norm(attended)
        return x + self.feed_forward_out_norm(self.feed_forward(self.feed_forward_norm(x)))


class Gemma3(Llama):
    config: Gemma3Config
    config_class, block_class = Gemma3Config, Gemma3Block
    presets: ClassVar = {
        "gemma3-mini": Gemma3Config(256, 128, 4, 4, max_seq_len=64, num_kv_heads=2, attention_windows=(16, 0)),
        "gemma3-270m": Gemma3Config(262144, 640, 4, 18, max_seq_len=32768, num_kv_heads=1, head_dim=256, ff_dim=2048),
    }

    def __init__(self, config: Gemma3Config | None = None) -> None:
        super().__init__(config)
        self.local_rotary = nn.RotaryEmbedding(self.config.head_size, self.config.local_rope_base)
        self.replace_modules({norm: Gemma3Norm(norm) for norm in self.modules() if isinstance(norm, nn.RMSNorm)})

    def features(self, ids: Tensor, positions: Tensor, mask: Tensor | None, cache: nn.KVCache | None) -> Tensor:
        x = self.token_embedding(ids) * self.config.embed_dim**0.5
        dtype = "float64" if x.dtype == "float64" else "float32"
        far, near = self.rotary(positions, dtype), self.local_rotary(positions, dtype)
        for layer, block in enumerate[Any](self.blocks):
            x = block(x, near if block.attention.window else far, mask=mask, cache=cache and cache[layer])
        return self.norm(x)


class Gemma3Format(LlamaFormat):
    architecture = "Gemma3ForCausalLM"
    keys: ClassVar = {
        **LlamaFormat.keys,
        "local_rope_base": "rope_local_base_freq",
        "score_divisor": "query_pre_attn_scalar",
    }
    defaults: ClassVar = {
        **{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26},
        **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256},
        **{"max_position_embeddings": 131072, "sliding_window": 4096, "sliding_window_pattern": 6},
    }
    fixed: ClassVar = {
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "use_bidirectional_attention": False,
    }
    other_keys = (*LlamaFormat.other_keys, "layer_types", "sliding_window", "sliding_window_pattern")
    other_fields = (*LlamaFormat.other_fields, "attention_windows")
    harmless = ("cache_implementation",)
    modules: ClassVar = {
        **LlamaFormat.modules,
        "attention_out_norm": "post_attention_layernorm",
        "feed_forward_norm": "pre_feedforward_layernorm",
        "feed_forward_out_norm": "post_feedforward_layernorm",
    }

    def beyond(self, config: Gemma3Config, kind: type) -> list[str]:
        sizes = set(config.attention_windows or ()) - {0}
        return super().beyond(config, kind) + ["attention_windows"] * (len(sizes) > 1)

    def write_config(self, model_type: str, config: Any) -> dict[str, Any]:
        windows = config.attention_windows or [0]
        return super().write_config(model_type, config) | {
            "query_pre_attn_scalar": config.score_divisor or config.head_size,
            "sliding_window": max(windows) or config.max_seq_len,
            "layer_types": [LOCAL if windows[layer % len(windows)] else GLOBAL for layer in range(config.num_layers)],
        }

    def read_config(self, settings: Mapping[str, Any], weights: StoredWeights | None) -> dict[str, Any]:
        settings = {**self.defaults, **settings}
        ropes = settings.pop("rope_parameters", None) or {GLOBAL: {"rope_type": "default"}}
        if other := ropes.keys() - {LOCAL, GLOBAL}:
            raise ValueError(f"its rope_parameters hold {other.pop()}, and not a table for each of its layer_types")
        local = self.read_rope({"rope_parameters": ropes.get(LOCAL)}, weights)
        self.require(local, rope_scaling=None, partial_rotary_factor=1.0)
        settings["rope_scaling"] = (ropes.get(GLOBAL) or {}) | (settings.get("rope_scaling") or {})
        settings |= {"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {}

        layers, window = settings["num_hidden_layers"], settings["sliding_window"]
        kinds = settings.get("layer_types") or [LOCAL] * min(settings["sliding_window_pattern"] - 1, layers) + [GLOBAL]
        if set(kinds) - {LOCAL, GLOBAL} or len(settings.get("layer_types") or range(layers)) != layers or not window:
            raise ValueError(
                f"it needs a sliding_window above 0, and layer_types of {LOCAL} or {GLOBAL} for each layer"
            )
        windows = [window if kind == LOCAL else 0 for kind in kinds]
        return super().read_config(settings, weights) | {"attention_windows": windows}


register_model("gemma3_text", Gemma3Format)(Gemma3)
