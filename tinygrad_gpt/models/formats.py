"""How a model is written in a model folder: in our own layout, or in the one that transformers has for its family."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygrad_gpt.models.weights import StoredWeights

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
HEAD = "lm_head.weight"


class Stored(NamedTuple):
    name: str
    transposed: bool = False


def _matches(key: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def require(settings: Mapping[str, Any], **only_values: Any) -> None:
    for name, value in only_values.items():
        if settings.get(name, value) != value:
            raise ValueError(f"it sets {name} to {settings[name]!r}, and only {value!r} is implemented")


class Format:
    """Our own layout, for any model: its config's fields, and its tensors under their own names."""

    harmless: ClassVar[tuple[str, ...]] = ()  # as HARMLESS, for this family

    def can_express(self, config: Any) -> bool:
        """If not, the model is saved in our own layout, under a `model_type` that other readers refuse."""
        return True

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

    def to_read(self, stored_names: Collection[str], config: Any) -> dict[str, str]:
        """The stored tensors that the model must take, each by the name that `locate` gives it."""
        return {name: name for name in stored_names}

    def with_fillers(self, name: str, array: NDArray[Any], config: Any) -> Iterator[tuple[str, NDArray[Any]]]:
        """This tensor, and any beside it that the model lacks and other readers need."""
        yield name, array


class FamilyFormat(Format):
    """A family that transformers and llama.cpp know too. Its file fills in these tables, from our names to theirs."""

    architecture: ClassVar[str]  # transformers' class
    only_values: ClassVar[Mapping[str, Any]]  # the fields of our config that it cannot vary
    keys: ClassVar[Mapping[str, str]]  # the key in config.json for each other field
    defaults: ClassVar[Mapping[str, Any]] = {}  # what a missing key means, where our default differs
    fixed: ClassVar[Mapping[str, Any]]  # the keys of which we implement one value
    other_keys: ClassVar[tuple[str, ...]]  # those that the family's own read_config honours
    modules: ClassVar[Mapping[str, str]]
    block_prefix: ClassVar[str]  # what comes before the number of a block
    constants: ClassVar[tuple[str, ...]]  # how the names end of tensors that older files hold, and that nothing reads

    gguf_architecture: ClassVar[str]
    gguf_only_values: ClassVar[Mapping[str, Any]]

    def can_express(self, config: Any) -> bool:
        return all(getattr(config, name) == value for name, value in self.only_values.items())

    def write_config(self, model_type: str, config: Any) -> dict[str, Any]:
        values = {theirs: getattr(config, ours) for ours, theirs in self.keys.items()}
        return {"model_type": model_type, "architectures": [self.architecture], **values}

    def read_config(self, settings: Mapping[str, Any], weights: StoredWeights | None) -> dict[str, Any]:
        require(settings, **FIXED, **self.fixed)
        known = [*PROVENANCE, *HARMLESS, *FIXED, *self.keys.values(), *self.fixed, *self.other_keys, *self.harmless]
        unknown = [key for key, value in settings.items() if value is not None and not _matches(key, known)]
        if unknown and weights:  # with no weights, only the sizes are wanted
            raise ValueError(
                f"its config.json sets {', '.join(unknown)}, which is not implemented and may change the logits. "
                "If you know that it does not, take it out of a copy of the model's folder"
            )
        settings = {**self.defaults, **settings}
        return {ours: settings[theirs] for ours, theirs in self.keys.items() if theirs in settings}

    def locate(self, name: str) -> Stored:
        module, kind = name.rsplit(".", 1)
        if not module.startswith("blocks."):
            return Stored(f"{self.modules.get(module, module)}.{kind}")
        _, layer, module = module.split(".", 2)
        return Stored(f"{self.block_prefix}.{layer}.{self.modules.get(module, module)}.{kind}")

    def to_read(self, stored_names: Collection[str], config: Any) -> dict[str, str]:
        names = self._spelled_out(stored_names)
        if getattr(config, "tie_embeddings", True) and HEAD in names:  # a file may hold either name, or both
            names.setdefault(self.locate("token_embedding.weight").name, names.pop(HEAD))
        return names

    def has_own_head(self, weights: StoredWeights) -> bool:
        """transformers does not tie a stored head that differs from the embedding, whatever config.json says."""
        embedding = self._spelled_out(weights.shapes).get(self.locate("token_embedding.weight").name)
        if embedding is None or HEAD not in weights.shapes:
            return False
        return not np.array_equal(weights.read(HEAD), weights.read(embedding))

    def _spelled_out(self, stored_names: Collection[str]) -> dict[str, str]:
        """A file that was saved without the head lacks the first part of each name."""
        base = self.block_prefix.partition(".")[0] + "."
        weights = (name for name in stored_names if not name.endswith(self.constants))
        return {name if name == HEAD else base + name.removeprefix(base): name for name in weights}

    def describe_gguf(self, writer: Any, config: Any) -> None:
        """Give a GGUFWriter the sizes that are particular to the family."""
        raise NotImplementedError

    def gguf_tensors(self, name: str, array: NDArray[Any], config: Any) -> Iterator[tuple[str, NDArray[Any]]]:
        """What llama.cpp wants in place of one of our tensors, still under our names."""
        return self.with_fillers(name, array, config)
