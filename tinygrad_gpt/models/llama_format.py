"""Llama and the Qwens as transformers stores them, and as llama.cpp does."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt.models import llama3
from tinygrad_gpt.models.formats import FamilyFormat, require
from tinygrad_gpt.models.llama import LlamaConfig
from tinygrad_gpt.models.weights import StoredWeights
from tinygrad_gpt.nn.functional.positions import position_frequencies


class LlamaFormat(FamilyFormat):
    architecture = "LlamaForCausalLM"
    only_values: ClassVar = {"feed_forward": "swiglu", "qk_norm": False, "norm_gain": True, "attention_windows": None}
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
    other_keys: ClassVar[tuple[str, ...]] = ("rope_scaling", "rope_parameters", "partial_rotary_factor")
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
        "feed_forward_norm": "post_attention_layernorm",
        "feed_forward.gate": "mlp.gate_proj",
        "feed_forward.up": "mlp.up_proj",
        "feed_forward.down": "mlp.down_proj",
    }
    block_prefix = "model.layers"
    constants = ("rotary_emb.inv_freq",)
    gguf_architecture = "llama"
    gguf_only_values = only_values

    def write_config(self, model_type: str, config: LlamaConfig) -> dict[str, Any]:
        sizes = {"num_kv_heads": config.kv_heads, "head_dim": config.head_size, "ff_dim": config.ff_size}
        scaling = {"rope_scaling": {"rope_type": "llama3", **config.rope_scaling}} if config.rope_scaling else {}
        return super().write_config(model_type, config.replace(**sizes)) | {"hidden_act": "silu"} | scaling

    def read_config(self, settings: Mapping[str, Any], weights: StoredWeights | None) -> dict[str, Any]:
        # In transformers the older key replaces the newer one whole, and both outrank the keys beside them.
        rope = dict(settings.get("rope_scaling") or settings.get("rope_parameters") or {})
        kind = rope.pop("rope_type", rope.pop("type", "default"))
        is_scaled = kind == "llama3" and (weights or rope.keys() >= set(llama3.SCALING_KEYS))
        scaling = {key: rope.pop(key, None) for key in llama3.SCALING_KEYS} if is_scaled else None
        if weights:  # these change the outputs, but no size
            if scaling:
                llama3.check_scaling(scaling)
            if kind not in ("default", "llama3"):
                raise ValueError(f"it sets rope_type to {kind!r}, and only 'default' and 'llama3' are implemented")
            if unknown := rope.keys() - {"rope_theta", "partial_rotary_factor"}:
                raise ValueError(f"its rope settings hold {', '.join(sorted(unknown))}, which is not implemented")
            require({**settings, **rope}, partial_rotary_factor=1.0)
        fields = super().read_config({**settings, **rope}, weights) | {"rope_scaling": scaling}
        return fields | {"tie_embeddings": fields["tie_embeddings"] and not (weights and self.has_own_head(weights))}

    def describe_gguf(self, writer: Any, config: LlamaConfig) -> None:
        writer.add_head_count_kv(config.kv_heads)
        writer.add_key_length(config.head_size)
        writer.add_value_length(config.head_size)
        writer.add_layer_norm_rms_eps(config.norm_eps)
        writer.add_rope_dimension_count(config.head_size)
        writer.add_rope_freq_base(config.rope_base)

    def gguf_tensors(self, name: str, array: NDArray[Any], config: LlamaConfig) -> Iterator[tuple[str, NDArray[Any]]]:
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # its rotary pairs are neighbours, ours half a head apart
            array = array.reshape(-1, 2, config.head_size // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        yield name, array
        if name == "token_embedding.weight" and config.rope_scaling:  # it divides the usual frequencies by these
            usual = np.array(position_frequencies(config.head_size, config.rope_base))
            yield "rope_freqs.weight", (usual / np.array(config.rope_frequencies)).astype(np.float32)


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
    gguf_only_values: ClassVar = {**LlamaFormat.only_values, "rope_scaling": None}

    def read_config(self, settings: Mapping[str, Any], weights: StoredWeights | None) -> dict[str, Any]:
        if other := set(settings.get("layer_types") or ()) - {"full_attention"}:
            raise ValueError(f"its layer_types hold {other.pop()!r}, and only 'full_attention' is implemented")
        return super().read_config(settings, weights)

    def describe_gguf(self, writer: Any, config: LlamaConfig) -> None:
        if config.qkv_bias and config.num_heads * config.head_size != config.embed_dim:
            raise ValueError(
                f"llama.cpp cannot run a Qwen2 with head_dim={config.head_dim}, only embed_dim / num_heads"
            )
        super().describe_gguf(writer, config)

    def gguf_tensors(self, name: str, array: NDArray[Any], config: LlamaConfig) -> Iterator[tuple[str, NDArray[Any]]]:
        yield name, array  # for this family, llama.cpp pairs the rotary features as we do


class Qwen3Format(Qwen2Format):
    architecture, gguf_architecture = "Qwen3ForCausalLM", "qwen3"
    only_values: ClassVar = {**Qwen2Format.only_values, "qk_norm": True}
    defaults: ClassVar = {**Qwen2Format.defaults, "head_dim": 128}
    fixed: ClassVar = {**Qwen2Format.fixed, "attention_bias": False}
    modules: ClassVar = {
        **Qwen2Format.modules,
        "attention.q_norm": "self_attn.q_norm",
        "attention.k_norm": "self_attn.k_norm",
    }
    gguf_only_values: ClassVar = {**only_values, "rope_scaling": None}
