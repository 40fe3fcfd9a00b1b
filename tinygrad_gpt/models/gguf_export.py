"""Writing a model as GGUF, the file that llama.cpp runs."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from tinygrad_gpt.models import rebuilding
from tinygrad_gpt.models.config import config_class_of, unknown_name
from tinygrad_gpt.models.formats import FamilyFormat
from tinygrad_gpt.models.language_model import LanguageModel
from tinygrad_gpt.models.metadata import special_tokens, write_metadata
from tinygrad_gpt.models.registry import families
from tinygrad_gpt.text import Tokenizer
from tinygrad_gpt.text.chat import END_OF_ANSWER
from tinygrad_gpt.text.sources import Source
from tinygrad_gpt.text.writing import check_ours, replacing, signature

DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0"}
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPLITTERS = {  # the steps that cut a text into words, which llama.cpp knows by name
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (WORDS.replace("DIGITS", r"\p{N}"), "ByteLevel"): "qwen2",
    (WORDS.replace("DIGITS", r"\p{N}{1,3}"), "ByteLevel"): "llama-bpe",
}
END_ROLES = ("eos", "eot", "eom")  # llama.cpp stops at each
IDLE_MERGE = "\u4e00 \u4e01"  # llama.cpp wants at least one merge, and no byte is spelled like these


def export_gguf(model: LanguageModel, path: Source, dtype: str = "float32") -> None:
    """Write a model, with its tokenizer. `dtype` is that of the matrices: float32, float16, bfloat16 or q8_0."""
    try:
        import gguf
    except ImportError:
        raise ImportError("exporting needs the gguf package; install it with `pip install gguf`") from None
    if dtype not in DTYPES:
        raise unknown_name("dtype", dtype, DTYPES)
    check_ours(path := Path(path).expanduser())
    format, config, tokenizer = _check_expressible(model)
    writer = gguf.GGUFWriter(None, format.gguf_architecture)
    writer.add_description(signature(path))
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "float32" else f"MOSTLY_{DTYPES[dtype]}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(config.max_seq_len)
    writer.add_embedding_length(config.embed_dim)
    writer.add_block_count(config.num_layers)
    writer.add_head_count(config.num_heads)
    writer.add_feed_forward_length(config.ff_size)
    format.describe_gguf(writer, config)
    _describe_tokenizer(writer, tokenizer, model)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[format.gguf_architecture.upper()], config.num_layers)
    for own_name, values in rebuilding.merged_weights(model).items():
        for name, array in format.gguf_tensors(own_name, values.astype(np.float32, copy=False), config):
            stays_float = array.ndim < 2 or name.startswith("position_") or (dtype == "q8_0" and array.shape[1] % 32)
            kind = gguf.GGMLQuantizationType["F32" if stays_float else DTYPES[dtype]]
            known_as = names.get_name(format.locate(name).name, try_suffixes=(".weight", ".bias"))
            writer.add_tensor(known_as, gguf.quantize(array, kind), raw_dtype=kind)
    with replacing(path.parent) as aside:
        writer.write_header_to_file(aside / path.name)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _check_expressible(model: LanguageModel) -> tuple[FamilyFormat, Any, Tokenizer]:
    formats = {x.model_class: x.format for x in families.values() if "gguf_architecture" in vars(type(x.format))}
    if not isinstance(format := formats.get(type(model)), FamilyFormat):
        known = ", ".join(kind.__name__ for kind in formats)
        raise ValueError(f"GGUF export is not implemented for {type(model).__name__}, only for {known}")
    if model.quantized:
        raise ValueError("a quantized model cannot be exported; export the float model with dtype q8_0 or bfloat16")
    _, config = rebuilding.checked(model)
    varied = [name for name, value in format.gguf_only_values.items() if getattr(config, name) != value]
    for name in varied + format.beyond(config, config_class_of(type(model))):
        raise ValueError(f"llama.cpp cannot run a {type(model).__name__} with {name}={getattr(config, name)!r}")
    if model.tokenizer is None:
        raise ValueError("a GGUF file holds the tokenizer, and this model has none; set model.tokenizer")
    if model.tokenizer.vocab_size > model.config.vocab_size:
        raise ValueError(
            f"the tokenizer has {model.tokenizer.vocab_size:,} tokens and the model only {model.config.vocab_size:,}; "
            "give the one that it was trained with"
        )
    return format, config, model.tokenizer


def _describe_tokenizer(writer: Any, tokenizer: Tokenizer, model: LanguageModel) -> None:
    import gguf

    description = json.loads(tokenizer.description)
    splitter = description.get("pre_tokenizer") or {}
    steps = splitter.get("pretokenizers", [splitter])
    merges = description["model"].get("merges")
    name = SPLITTERS.get(tuple(step.get("pattern", {}).get("Regex", step.get("type")) for step in steps))
    splits_again = name in ("gpt-2", "smollm")  # in the ByteLevel step
    unusual = any(
        step.get("add_prefix_space")
        or not step.get("individual_digits", True)
        or (merges and step.get("use_regex", splits_again) != splits_again)
        for step in steps
    )
    # Qwen's tokenizer composes accents first. llama.cpp does not, which matters only for text that is not composed.
    normalizes = description.get("normalizer") not in (None, {}, {"type": "NFC"} if name == "qwen2" else None)
    if name is None or unusual or normalizes or description["model"].get("type", "BPE") != "BPE":
        raise ValueError(
            "only tokenizers that work on bytes, as those of GPT-2, SmolLM, Qwen and Llama 3 do, can be written "
            "for llama.cpp; train with --tokenizer byte or bpe"
        )
    spellings = {token: text for text, token in tokenizer.vocabulary().items()}
    kinds, vocab_size = gguf.TokenType, model.config.vocab_size
    kind_of = dict.fromkeys(spellings, kinds.NORMAL)
    for end in special_tokens(model, tokenizer)["eos"]:
        if end in spellings and tokenizer.decode([end]) == END_OF_ANSWER:  # or llama.cpp would print this byte
            kind_of[end] = kinds.UNUSED
    for added in description.get("added_tokens", []):  # llama.cpp prints no control token
        kind_of[added["id"]] = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list([spellings.get(token, f"[unused {token}]") for token in range(vocab_size)])
    writer.add_token_types([kind_of.get(token, kinds.UNUSED) for token in range(vocab_size)])
    _special_vocabulary(tokenizer, model).add_to_gguf(writer, quiet=True)


def _special_vocabulary(tokenizer: Tokenizer, model: LanguageModel) -> Any:
    """The merges, the special tokens and the chat template, which the gguf package reads from a model folder."""
    import gguf

    with tempfile.TemporaryDirectory() as folder:
        write_metadata(model, Path(folder), {}, tokenizer)
        special = gguf.SpecialVocab(folder, load_merges=True, n_vocab=model.config.vocab_size)
    special.merges = special.merges or [IDLE_MERGE]
    # It reads no list of ids and no generation_config.json, so the start and the ends are set as we use them.
    tokens = special_tokens(model, tokenizer)
    if len(tokenizer.start_ids) > 1 or len(tokens["eos"]) > len(END_ROLES):
        raise ValueError(
            f"GGUF has room for one start token and {len(END_ROLES)} end tokens, and this model has "
            f"{tokenizer.start_ids} and {tokens['eos']}; name fewer ends in its eos_token_id"
        )
    special.special_token_ids.update(zip(["bos"], tokenizer.start_ids or tokens["bos"], strict=False))
    special.special_token_ids.update(zip(END_ROLES, tokens["eos"], strict=False))
    special.add_special_token["bos"] = bool(tokenizer.start_ids)
    return special
