"""How a model is written in a model folder: in our own layout, or in the one that transformers has for its family."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt.models import rope_scaling
from tinygrad_gpt.models.weights import StoredWeights
from tinygrad_gpt.nn import Module

FORMAT_VERSION = 1
VARIANT_PREFIX = "tinygrad_gpt_"
# Keys of config.json that leave the logits alone, in any family. First those that are untrue once we have saved it.
PROVENANCE = ("_*", "*_version", "*name_or_path", "model_type", "architectures", "auto_map", "dtype", "torch_dtype")
HARMLESS = (
    *("*_token_id", "tokenizer_class", "prefix", "task_specific_params", "finetuning_task", "initializer_range"),
    *("id2label", "label2id", "num_labels", "problem_type", "classifier_dropout", "is_decoder", "tie_encoder_decoder"),
    # How to run it
    *("use_cache", "output_attentions", "output_hidden_states", "output_scores", "output_past", "return_dict*"),
    *("attn_implementation", "chunk_size_feed_forward", "unsloth_fixed"),
    *("gradient_checkpointing", "torchscript", "use_bfloat16", "tf_legacy_loss", "transformers.js_config"),
    # How to generate, from before there was a generation_config.json
    *("do_sample", "temperature", "top_k", "top_p", "typical_p", "*_penalty", "max_length", "min_length"),
    *("max_new_tokens", "num_beam*", "num_return_sequences", "early_stopping", "*no_repeat_ngram_size"),
    *("bad_words_ids", "*suppress_tokens", "remove_invalid_values"),
)
FIXED = {"is_causal": True, "is_encoder_decoder": False, "add_cross_attention": False, "pruned_heads": {}}
ACTIVATIONS = {  # theirs to ours, since they have several names for one
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh"),
    **{"gelu": "gelu", "relu": "relu", "relu2": "squared_relu", "silu": "silu", "swish": "silu"},
}


class Stored(NamedTuple):
    name: str
    transposed: bool = False


def _matches(key: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


class Format:
    """Our own layout, for any model: its config's fields, and its tensors under their own names."""

    keys: ClassVar[Mapping[str, str]] = {}  # the key in config.json of each field that has another name there
    harmless: ClassVar[tuple[str, ...]] = ()  # as HARMLESS, for this family

    def beyond(self, config: Any, kind: type) -> list[str]:
        """The fields that it cannot express, of a config for a model that takes this kind."""
        return []

    def write_config(self, model_type: str, config: Any) -> dict[str, Any]:
        fields = None if config is None else dataclasses.asdict(config)
        return {"model_type": model_type, "tinygrad_gpt_format": FORMAT_VERSION, "config": fields}

    def read_config(self, settings: Mapping[str, Any], weights: StoredWeights | None) -> dict[str, Any] | None:
        """The fields of the model's config."""
        if settings.get("tinygrad_gpt_format") != FORMAT_VERSION:
            raise ValueError(
                f"it has format {settings.get('tinygrad_gpt_format')}, and this version reads {FORMAT_VERSION}; "
                "upgrade tinygrad_gpt"
            )
        fields: dict[str, Any] | None = settings["config"]
        return fields

    def unused(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """What config.json says besides, which is to be saved again."""
        return {key: value for key, value in settings.items() if _matches(key, HARMLESS + self.harmless)}

    def overridden(self, fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
        return {**fields, **overrides}

    def locate(self, name: str) -> Stored:
        """Where the model's tensor of this name is stored."""
        return Stored(name)

    def to_read(self, weights: StoredWeights, model: Module) -> dict[str, str]:
        """The stored tensors that the model must take, each by the name that `locate` gives it."""
        return {name: name for name in weights.shapes}

    def with_fillers(self, name: str, array: NDArray[Any], config: Any) -> Iterator[tuple[str, NDArray[Any]]]:
        """This tensor, and any beside it that the model lacks and other readers need."""
        yield name, array


class FamilyFormat(Format):
    """How transformers stores a family. A subclass fills in these tables, from our names to theirs.

    `keys` has the key in config.json for each field of the config. A key that no table names is refused. The model
    keeps its embedding as `token_embedding`, its layers as `blocks`, and its `head`.
    """

    architecture: ClassVar[str]  # transformers' class
    modules: ClassVar[Mapping[str, str]]  # the name of each layer that has weights; within a block, from there
    block_prefix: ClassVar[str]  # what comes before the number of a block
    defaults: ClassVar[Mapping[str, Any]] = {}  # what a missing key means, where our default differs
    fixed: ClassVar[Mapping[str, Any]] = {}  # the keys of which the model implements one value
    other_keys: ClassVar[tuple[str, ...]] = ()  # those that the family's own read_config honours
    other_fields: ClassVar[tuple[str, ...]] = ()  # those that its write_config stores, or that leave the logits alone
    constants: ClassVar[tuple[str, ...]] = ()  # how the names end of stored tensors that nothing reads

    gguf_architecture: ClassVar[str]  # it counts only in the very class that states it
    gguf_only_values: ClassVar[Mapping[str, Any]] = {}  # the fields that llama.cpp cannot vary, though transformers can

    def beyond(self, config: Any, kind: type) -> list[str]:
        """A field that is not stored would load as its default."""
        loaded = kind(**{name: getattr(config, name) for name in (*self.keys, *self.other_fields)})
        return [name for name, value in vars(loaded).items() if getattr(config, name) != value]

    def write_config(self, model_type: str, config: Any) -> dict[str, Any]:
        """The contents of config.json."""
        values = {theirs: getattr(config, ours) for ours, theirs in self.keys.items()}
        if key := self.keys.get("activation"):
            values[key] = next(theirs for theirs, ours in ACTIVATIONS.items() if ours == config.activation)
        return {"model_type": model_type, "architectures": [self.architecture], **values}

    def read_config(self, settings: Mapping[str, Any], weights: StoredWeights | None) -> dict[str, Any]:
        """The config's fields, from the contents of config.json. With no `weights`, only the sizes are wanted."""
        self.require(settings, **FIXED, **self.fixed)
        known = [*PROVENANCE, *HARMLESS, *FIXED, *self.keys.values(), *self.fixed, *self.other_keys, *self.harmless]
        unknown = [key for key, value in settings.items() if value is not None and not _matches(key, known)]
        if unknown and weights:
            raise ValueError(
                f"its config.json sets {', '.join(unknown)}, which is not implemented and may change the logits. "
                "If you know that it does not, take it out of a copy of the model's folder"
            )
        settings = {**self.defaults, **settings}
        fields = {ours: settings[theirs] for ours, theirs in self.keys.items() if theirs in settings}
        if "activation" in fields:
            if (name := fields["activation"]) not in ACTIVATIONS:
                raise ValueError(f"its {self.keys['activation']} {name!r} is not one of {', '.join(ACTIVATIONS)}")
            fields["activation"] = ACTIVATIONS[name]
        if fields.get("tie_embeddings") and weights and self._has_own_head(weights):
            fields["tie_embeddings"] = False
        return fields

    @staticmethod
    def require(settings: Mapping[str, Any], **only_values: Any) -> None:
        """Raises if one of these keys has another value."""
        for name, value in only_values.items():
            if settings.get(name, value) != value:
                raise ValueError(f"it sets {name} to {settings[name]!r}, and only {value!r} is implemented")

    @staticmethod
    def read_rope(settings: Mapping[str, Any], weights: StoredWeights | None) -> dict[str, Any]:
        """Our `rope_scaling`, and any `rope_theta` and `partial_rotary_factor`, from the table that holds them."""
        rope = dict(settings.get("rope_scaling") or settings.get("rope_parameters") or {})  # the older key outranks
        kind = rope.pop("rope_type", rope.pop("type", "default"))
        scaling = {key: rope.pop(key, None) for key in rope_scaling.KEYS.get(kind, ())}
        if weights and kind not in (known := ("default", *rope_scaling.KEYS)):
            raise ValueError(f"it sets rope_type to {kind!r}, and only {', '.join(known)} are implemented")
        if weights and scaling:
            rope_scaling.type_of(scaling)
        if weights and (unknown := rope.keys() - {"rope_theta", "partial_rotary_factor"}):
            raise ValueError(f"its rope settings hold {', '.join(sorted(unknown))}, which is not implemented")
        return rope | {"rope_scaling": scaling if scaling and (weights or all(scaling.values())) else None}

    def locate(self, name: str) -> Stored:
        module, dot, kind = name.rpartition(".")
        if not module.startswith("blocks."):
            return Stored(f"{self.modules.get(module, module)}{dot}{kind}")
        _, layer, *inner = module.split(".", 2)
        return Stored(".".join([self.block_prefix, layer, *(self.modules.get(each, each) for each in inner), kind]))

    def to_read(self, weights: StoredWeights, model: Module) -> dict[str, str]:
        names, head = self._spelled_out(weights), self.locate("head.weight").name
        if head in names and "head.weight" not in model.named_state():  # a file may hold either name, or both
            if "tie_embeddings" not in self.keys and self._has_own_head(weights):
                raise ValueError(f"its {head} differs from its embedding, and only a tied head is implemented")
            names.setdefault(self.locate("token_embedding.weight").name, names.pop(head))
        return names

    def _has_own_head(self, weights: StoredWeights) -> bool:
        """transformers does not tie a stored head that differs from the embedding, whatever config.json says."""
        names = self._spelled_out(weights)
        head, embedding = (names.get(self.locate(f"{layer}.weight").name) for layer in ("head", "token_embedding"))
        return bool(head and embedding and not np.array_equal(weights.read(head), weights.read(embedding)))

    def _spelled_out(self, weights: StoredWeights) -> dict[str, str]:
        """A file that was saved without the head lacks the first part of each name. Any head may be `lm_head`."""
        base, head, names = self.block_prefix.partition(".")[0] + ".", self.modules["head"], {}
        for name in (name for name in weights.shapes if not name.endswith(self.constants)):
            layer, _, kind = name.rpartition(".")
            names[f"{head}.{kind}" if layer in (head, "lm_head") else base + name.removeprefix(base)] = name
        return names

    def describe_gguf(self, writer: Any, config: Any) -> None:
        """Give a GGUFWriter the sizes that are particular to the family."""
        raise NotImplementedError

    def gguf_tensors(self, name: str, array: NDArray[Any], config: Any) -> Iterator[tuple[str, NDArray[Any]]]:
        """What llama.cpp wants in place of one of our tensors, still under our names."""
        return self.with_fillers(name, array, config)
