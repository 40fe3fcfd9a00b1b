"""Language models, their configs and presets, model folders, and adapters."""

from tinygrad_gpt.models.adapters import load_adapter
from tinygrad_gpt.models.folders import load_model, save_adapter
from tinygrad_gpt.models.gguf_export import export_gguf
from tinygrad_gpt.models.gpt2 import GPT2, GPT2Config
from tinygrad_gpt.models.gpt2_format import GPT2Format
from tinygrad_gpt.models.language_model import LanguageModel
from tinygrad_gpt.models.llama import Llama, LlamaConfig
from tinygrad_gpt.models.llama_format import LlamaFormat, Qwen2Format, Qwen3Format
from tinygrad_gpt.models.patches import remember_code
from tinygrad_gpt.models.qwen import Qwen2, Qwen2Config, Qwen3, Qwen3Config
from tinygrad_gpt.models.registry import register_family, register_model

register_family("gpt2", GPT2, GPT2Format())
register_family("llama", Llama, LlamaFormat())
register_family("qwen2", Qwen2, Qwen2Format())
register_family("qwen3", Qwen3, Qwen3Format())
remember_code()

__all__ = [
    "GPT2",
    "GPT2Config",
    "LanguageModel",
    "Llama",
    "LlamaConfig",
    "Qwen2",
    "Qwen2Config",
    "Qwen3",
    "Qwen3Config",
    "export_gguf",
    "load_adapter",
    "load_model",
    "register_model",
    "save_adapter",
]
