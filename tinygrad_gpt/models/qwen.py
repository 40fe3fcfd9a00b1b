"""Qwen2 is Llama with a bias on the queries, keys and values. Qwen3 has an RMS norm on queries and keys instead."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from tinygrad_gpt.models.config import Rate
from tinygrad_gpt.models.llama import Llama, LlamaConfig
from tinygrad_gpt.models.llama_format import LlamaFormat
from tinygrad_gpt.models.registry import register_model
from tinygrad_gpt.models.weights import StoredWeights


@dataclass(frozen=True)
class Qwen2Config(LlamaConfig):
    qkv_bias: ClassVar[bool] = True
    norm_eps: Rate = 1e-6


class Qwen2(Llama):
    config: Qwen2Config
    config_class = Qwen2Config
    presets: ClassVar = {
        "qwen2-mini": Qwen2Config(256, 128, num_heads=4, num_layers=4, max_seq_len=64, num_kv_heads=2),
        "qwen2.5-0.5b": Qwen2Config(
            151936, 896, num_heads=14, num_layers=24, max_seq_len=32768, num_kv_heads=2, ff_dim=4864, rope_base=1e6
        ),
    }


@dataclass(frozen=True)
class Qwen3Config(LlamaConfig):
    qk_norm: bool = True
    norm_eps: Rate = 1e-6


class Qwen3(Llama):
    config: Qwen3Config
    config_class = Qwen3Config
    presets: ClassVar = {
        "qwen3-mini": Qwen3Config(256, 128, num_heads=4, num_layers=4, max_seq_len=64, num_kv_heads=2),
        "qwen3-0.6b": Qwen3Config(
            151936, 1024, 16, 28, max_seq_len=40960, num_kv_heads=8, head_dim=128, ff_dim=3072, rope_base=1e6
        ),
    }


class Qwen2Format(LlamaFormat):
    architecture, gguf_architecture = "Qwen2ForCausalLM", "qwen2"
    defaults: ClassVar = {
        **LlamaFormat.defaults,
        "vocab_size": 151936,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "intermediate_size": 22016,
    }
    fixed: ClassVar = {"hidden_act": "silu", "use_sliding_window": False, "use_mrope": False}
    other_keys = (*LlamaFormat.other_keys, "layer_types")
    harmless = ("sliding_window", "max_window_layers")  # while use_sliding_window is false
    gguf_only_values: ClassVar = {"rope_scaling": None}

    def read_config(self, settings: Mapping[str, Any], weights: StoredWeights | None) -> dict[str, Any]:
        if other := set(settings.get("layer_types") or ()) - {"full_attention"}:
            raise ValueError(f"its layer_types hold {other.pop()!r}, and only 'full_attention' is implemented")
        return super().read_config(settings, weights)


class Qwen3Format(Qwen2Format):
    architecture, gguf_architecture = "Qwen3ForCausalLM", "qwen3"
    defaults: ClassVar = {**Qwen2Format.defaults, "head_dim": 128}
    fixed: ClassVar = {**Qwen2Format.fixed, "attention_bias": False}


register_model("qwen2", Qwen2Format)(Qwen2)
register_model("qwen3", Qwen3Format)(Qwen3)
