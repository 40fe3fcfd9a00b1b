"""Tiny models of every kind, with weights large enough for a mistake to show."""

import numpy as np

from tinygrad_gpt.models import GPT2, Gemma3, GPTNeoX, Llama, Mistral, Qwen2, Qwen3
from tinygrad_gpt.text import ByteTokenizer

SMALL = {"vocab_size": 50, "embed_dim": 16, "num_layers": 2, "max_seq_len": 8}
SCALING = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
KINDS = {
    "gpt2": (GPT2, "mini", {}),
    "gpt2-no-bias": (GPT2, "mini", {"bias": False, "activation": "gelu", "ff_dim": 16}),
    "post-norm": (GPT2, "transformer-base", {"num_heads": 2, "ff_dim": 24}),
    "no-positions": (GPT2, "mini", {"positions": "none"}),
    "llama": (Llama, "llama-mini", {}),
    "llama-untied": (Llama, "llama-mini", {"tie_embeddings": False, "head_dim": 6, "num_kv_heads": 1}),
    "llama-variant": (Llama, "llama-mini", {"qk_norm": True, "feed_forward": "squared_relu", "norm_gain": False}),
    "llama3": (Llama, "llama-mini", {"head_dim": 16, "rope_base": 50.0, "rope_scaling": SCALING}),
    "qwen2": (Qwen2, "qwen2-mini", {}),
    "qwen3": (Qwen3, "qwen3-mini", {"head_dim": 6}),
    "mistral": (Mistral, "mistral-mini", {"attention_windows": 3}),
    "gemma3": (Gemma3, "gemma3-mini", {"attention_windows": (3, 0), "score_divisor": 9, "rope_scaling": {"factor": 4}}),
    "neox": (GPTNeoX, "neox-mini", {"num_heads": 2, "rope_share": 0.5}),
}
KNOWN_TO_TRANSFORMERS = [
    "gpt2",
    "gpt2-no-bias",
    "llama",
    "llama-untied",
    "llama3",
    "qwen2",
    "qwen3",
    "mistral",
    "gemma3",
    "neox",
]


def tiny(kind="gpt2", **overrides):
    family, preset, options = KINDS[kind]
    model, rng = family.from_preset(preset, **SMALL | options | overrides), np.random.default_rng(0)
    for parameter in model.parameters():
        parameter.assign(rng.standard_normal(parameter.shape) * 0.4)
    return model.eval()


def byte_model(kind="gpt2", **overrides):
    model = tiny(kind, **{"vocab_size": 256, "max_seq_len": 64, **overrides})
    model.tokenizer = ByteTokenizer()
    return model


def some_ids(*shape, vocab_size=50):
    return np.random.default_rng(1).integers(0, vocab_size, shape)
