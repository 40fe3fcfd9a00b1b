"""Llama as transformers stores it, and as llama.cpp does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt.models import rope_scaling
from tinygrad_gpt.models.formats import FamilyFormat
from tinygrad_gpt.models.weights import StoredWeights
from tinygrad_gpt.nn.functional.positions import position_frequencies

if TYPE_CHECKING:
    from tinygrad_gpt.models.llama import LlamaConfig


class LlamaFormat(FamilyFormat):
    architecture = "LlamaForCausalLM"
    keys: ClassVar = {
        "vocab_size": "vocab_size",
        "embed_dim": "hidden_size",
        "num_heads": "num_attention_heads",
        "num_layers": "num_hidden_layers",
        "max_seq_len": "max_position_embeddings",
        "num_kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
        "ff_dim": "intermediate_size",
        "dropout": "attention_dropout",
        "rope_base": "rope_theta",
        "rope_scaling": "rope_scaling",
        "norm_eps": "rms_norm_eps",
        "tie_embeddings": "tie_word_embeddings",
    }
    defaults: ClassVar = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_hidden_layers": 32,
        "max_position_embeddings": 2048,
        "intermediate_size": 11008,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    fixed: ClassVar = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "rope_interleaved": False}
    other_keys: ClassVar[tuple[str, ...]] = ("rope_parameters", "partial_rotary_factor")
    other_fields: ClassVar[tuple[str, ...]] = ("zero_init", "embedding_std")
    harmless: ClassVar[tuple[str, ...]] = ("pretraining_tp", "is_llama_config", "max_sequence_length")
    modules: ClassVar = {
        "token_embedding": "model.embed_tokens",
        "norm": "model.norm",
        "head": "lm_head",
        "attention_norm": "input_layernorm",
        "attention.q_proj": "self_attn.q_proj",
        "attention.k_proj": "self_attn.k_proj",
        "attention.v_proj": "self_attn.v_proj",
        "attention.out_proj": "self_attn.o_proj",
        "attention.q_norm": "self_attn.q_norm",
        "attention.k_norm": "self_attn.k_norm",
        "feed_forward_norm": "post_attention_layernorm",
        "feed_forward.gate": "mlp.gate_proj",
        "feed_forward.up": "mlp.up_proj",
        "feed_forward.down": "mlp.down_proj",
    }
    block_prefix = "model.layers"
    constants = ("rotary_emb.inv_freq",)
    gguf_architecture = "llama"

    def write_config(self, model_type: str, config: LlamaConfig) -> dict[str, Any]:
        sizes = {"num_kv_heads": config.kv_heads, "head_dim": config.head_size, "ff_dim": config.ff_size}
        settings = super().write_config(model_type, config.replace(**sizes))
        if scaling := settings.pop("rope_scaling"):
            settings["rope_scaling"] = {"rope_type": rope_scaling.type_of(scaling), **scaling}
        return settings | {key: value for key, value in self.fixed.items() if key.startswith("hidden_act")}

    def read_config(self, settings: Mapping[str, Any], weights: StoredWeights | None) -> dict[str, Any]:
        settings = {**settings, **self.read_rope(settings, weights)}
        self.require(settings if weights else {}, partial_rotary_factor=1.0)
        return super().read_config(settings, weights)

    def describe_gguf(self, writer: Any, config: LlamaConfig) -> None:
        if config.qkv_bias and config.num_heads * config.head_size != config.embed_dim:
            raise ValueError(
                f"llama.cpp takes biases only with a head of embed_dim / num_heads; got head_dim={config.head_dim}"
            )
        writer.add_head_count_kv(config.kv_heads)
        writer.add_key_length(config.head_size)
        writer.add_value_length(config.head_size)
        writer.add_layer_norm_rms_eps(config.norm_eps)
        writer.add_rope_dimension_count(config.head_size)
        writer.add_rope_freq_base(config.rope_base)

    def gguf_tensors(self, name: str, array: NDArray[Any], config: LlamaConfig) -> Iterator[tuple[str, NDArray[Any]]]:
        if self.gguf_architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # In that one alone its rotary pairs are neighbours, where ours are half a head apart.
            array = array.reshape(-1, 2, config.head_size // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        yield name, array
        if name == "token_embedding.weight" and config.rope_scaling:  # it divides the usual frequencies by these
            usual = np.array(position_frequencies(config.head_size, config.rope_base))
            yield "rope_freqs.weight", (usual / np.array(config.rope_frequencies)).astype(np.float32)
