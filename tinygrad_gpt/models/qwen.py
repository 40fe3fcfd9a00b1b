"""Qwen2 is Llama with a bias on the queries, keys and values. Qwen3 has an RMS norm on queries and keys instead."""

from dataclasses import dataclass
from typing import ClassVar

from tinygrad_gpt.models.config import Rate
from tinygrad_gpt.models.llama import Llama, LlamaConfig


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
