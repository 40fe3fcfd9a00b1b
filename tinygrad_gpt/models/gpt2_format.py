"""GPT-2 as transformers stores it, and as llama.cpp does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt.models.formats import FamilyFormat, Stored
from tinygrad_gpt.models.weights import StoredWeights
from tinygrad_gpt.nn import Module

if TYPE_CHECKING:
    from tinygrad_gpt.models.gpt2 import GPT2Config


class GPT2Format(FamilyFormat):
    architecture = "GPT2LMHeadModel"
    keys: ClassVar = {
        "vocab_size": "vocab_size",
        "embed_dim": "n_embd",
        "num_heads": "n_head",
        "num_layers": "n_layer",
        "max_seq_len": "n_positions",
        "ff_dim": "n_inner",
        "dropout": "resid_pdrop",
        "layer_norm_eps": "layer_norm_epsilon",
        "bias": "bias",
        "activation": "activation_function",
    }
    defaults: ClassVar = {"resid_pdrop": 0.1}
    fixed: ClassVar = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
    }
    aliases: ClassVar = {  # the names that all of transformers shares, which outrank GPT-2's own
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
        "max_position_embeddings": "n_positions",
    }
    dropouts: ClassVar = {"attention_dropout": "attn_pdrop", "embedding_dropout": "embd_pdrop"}
    other_keys, other_fields = (*aliases, *dropouts.values()), (*dropouts,)
    harmless = ("summary_*", "n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn")
    modules: ClassVar = {
        "token_embedding": "transformer.wte",
        "position_embedding": "transformer.wpe",
        "norm": "transformer.ln_f",
        "head": "lm_head",
        "attention_norm": "ln_1",
        "attention.in_proj": "attn.c_attn",
        "attention.out_proj": "attn.c_proj",
        "feed_forward_norm": "ln_2",
        "feed_forward.up": "mlp.c_fc",
        "feed_forward.down": "mlp.c_proj",
    }
    block_prefix = "transformer.h"
    constants = (".attn.bias", ".attn.masked_bias")  # causal masks
    gguf_architecture = "gpt2"
    gguf_only_values: ClassVar = {"activation": "gelu_tanh"}

    def write_config(self, model_type: str, config: GPT2Config) -> dict[str, Any]:
        dropouts = {theirs: config.dropout_or(getattr(config, ours)) for ours, theirs in self.dropouts.items()}
        return super().write_config(model_type, config) | dropouts

    def read_config(self, settings: Mapping[str, Any], weights: StoredWeights | None) -> dict[str, Any]:
        settings = {**settings, **{own: settings[alias] for alias, own in self.aliases.items() if alias in settings}}
        fields = super().read_config(settings, weights)
        if not fields.get("bias", True) and weights:  # transformers ignores this key, and may have trained the zeros
            biases = [name for name in weights.shapes if name.endswith(".bias") and not name.endswith(self.constants)]
            fields["bias"] = any(weights.read(name).any() for name in biases)
        rates = {ours: settings.get(theirs, 0.1) for ours, theirs in self.dropouts.items()}
        return fields | {name: rate for name, rate in rates.items() if rate != fields["dropout"]}

    def overridden(self, fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
        """A new `dropout` is meant for all three places."""
        return {**fields, **dict.fromkeys(self.dropouts if "dropout" in overrides else ()), **overrides}

    def locate(self, name: str) -> Stored:
        is_linear = name.endswith(("_proj.weight", "up.weight", "down.weight"))
        return super().locate(name)._replace(transposed=is_linear)  # their Conv1D holds (in, out), a Linear (out, in)

    def to_read(self, weights: StoredWeights, model: Module) -> dict[str, str]:
        names, has_bias = super().to_read(weights, model), vars(model)["config"].bias
        return {name: stored for name, stored in names.items() if has_bias or not name.endswith(".bias")}

    def with_fillers(self, name: str, array: NDArray[Any], config: GPT2Config) -> Iterator[tuple[str, NDArray[Any]]]:
        yield name, array
        if not config.bias and not name.endswith("embedding.weight"):
            yield name.removesuffix("weight") + "bias", np.zeros(len(array), np.float32)

    def describe_gguf(self, writer: Any, config: GPT2Config) -> None:
        writer.add_layer_norm_eps(config.layer_norm_eps)
