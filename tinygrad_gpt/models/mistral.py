"""Mistral is Llama with a sliding window in every layer. Its later models have none."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tinygrad_gpt.models.config import Windows
from tinygrad_gpt.models.llama import Llama, LlamaConfig
from tinygrad_gpt.models.llama_format import LlamaFormat
from tinygrad_gpt.models.registry import register_model
from tinygrad_gpt.models.weights import StoredWeights


@dataclass(frozen=True)
class MistralConfig(LlamaConfig):
    tie_embeddings: bool = False
    attention_windows: Windows | None = field(default=(4096,), kw_only=True)


class Mistral(Llama):
    config: MistralConfig
    config_class = MistralConfig
    presets: ClassVar = {
        "mistral-mini": MistralConfig(256, 128, 4, 4, max_seq_len=64, num_kv_heads=2, attention_windows=(16,)),
        "mistral-7b": MistralConfig(32000, 4096, 32, 32, max_seq_len=32768, num_kv_heads=8, ff_dim=14336),
    }


class MistralFormat(LlamaFormat):
    architecture, gguf_architecture = "MistralForCausalLM", "llama"
    keys: ClassVar = {**LlamaFormat.keys, "attention_windows": "sliding_window"}
    defaults: ClassVar = {
        **LlamaFormat.defaults,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "intermediate_size": 14336,
    }
    gguf_only_values: ClassVar = {"attention_windows": None}

    def beyond(self, config: MistralConfig, kind: type) -> list[str]:
        return super().beyond(config, kind) + ["attention_windows"] * (len(set(config.attention_windows or ())) > 1)

    def write_config(self, model_type: str, config: Any) -> dict[str, Any]:
        window = max(config.attention_windows or [0])
        return super().write_config(model_type, config) | {"sliding_window": window or None}

    def read_config(self, settings: Mapping[str, Any], weights: StoredWeights | None) -> dict[str, Any]:
        if settings.get("sliding_window") == 0:
            raise ValueError("its sliding_window is 0, in which a token would see nothing; for no window, make it null")
        return super().read_config(settings, weights)


register_model("mistral", MistralFormat)(Mistral)
