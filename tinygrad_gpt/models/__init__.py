"""Language models, their configs and presets, model folders, and adapters."""

from tinygrad_gpt.models.adapters import load_adapter
from tinygrad_gpt.models.config import BelowOne, Config, Count, Rate, Windows
from tinygrad_gpt.models.folders import load_model, save_adapter
from tinygrad_gpt.models.formats import FamilyFormat
from tinygrad_gpt.models.gemma3 import Gemma3, Gemma3Config
from tinygrad_gpt.models.gguf_export import export_gguf
from tinygrad_gpt.models.gpt2 import GPT2, GPT2Config
from tinygrad_gpt.models.gpt_neox import GPTNeoX, GPTNeoXConfig
from tinygrad_gpt.models.language_model import LanguageModel
from tinygrad_gpt.models.llama import Llama, LlamaBlock, LlamaConfig
from tinygrad_gpt.models.llama_format import LlamaFormat
from tinygrad_gpt.models.mistral import Mistral, MistralConfig
from tinygrad_gpt.models.qwen import Qwen2, Qwen2Config, Qwen3, Qwen3Config
from tinygrad_gpt.models.registry import register_model
from tinygrad_gpt.models.weights import StoredWeights
from tinygrad_gpt.nn.patches import remember_code

remember_code()

# fmt: off
__all__ = [  # noqa: RUF022
    "BelowOne", "Config", "Count", "FamilyFormat", "GPT2", "GPT2Config", "GPTNeoX", "GPTNeoXConfig", "Gemma3",
    "Gemma3Config", "LanguageModel", "Llama", "LlamaBlock", "LlamaConfig", "LlamaFormat", "Mistral", "MistralConfig",
    "Qwen2", "Qwen2Config", "Qwen3", "Qwen3Config", "Rate", "StoredWeights", "Windows", "export_gguf", "load_adapter",
    "load_model", "register_model", "save_adapter",
]
