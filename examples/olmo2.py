"""A family from outside the package: OLMo 2. It is Llama with its norms after each half of a block, not before.

tinygrad-gpt sample allenai/OLMo-2-0425-1B --import examples/olmo2.py
"""

import tempfile
from typing import ClassVar

from tinygrad_gpt import Tensor, manual_seed, nn
from tinygrad_gpt.models import Llama, LlamaBlock, LlamaConfig, LlamaFormat, load_model, register_model


class OLMo2Block(LlamaBlock):
    cache_safe = True  # it sees earlier tokens only through attention

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        self.attention.q_norm = NormOfAllHeads(config.num_heads * config.head_size, config.norm_eps)
        self.attention.k_norm = NormOfAllHeads(config.kv_heads * config.head_size, config.norm_eps)

    def forward(
        self, x: Tensor, rotation: tuple[Tensor, Tensor], mask: Tensor | None = None, cache: nn.LayerCache | None = None
    ) -> Tensor:
        x = x + self.attention_norm(self.attention(x, mask=mask, is_causal=True, cache=cache, rotation=rotation))
        return x + self.feed_forward_norm(self.feed_forward(x))


class NormOfAllHeads(nn.RMSNorm):
    cache_safe = True

    def forward(self, x: Tensor) -> Tensor:  # (batch, time, heads, head size)
        return super().forward(x.flatten(2)).reshape(x.shape)


class OLMo2Format(LlamaFormat):
    """Where its folders differ from Llama's. Each table leads from our name to that of transformers."""

    architecture = "Olmo2ForCausalLM"
    defaults: ClassVar = {**LlamaFormat.defaults, "vocab_size": 50304, "rms_norm_eps": 1e-5}
    modules: ClassVar = {
        **LlamaFormat.modules,
        "attention_norm": "post_attention_layernorm",
        "feed_forward_norm": "post_feedforward_layernorm",
    }


@register_model("olmo2", OLMo2Format)
class OLMo2(Llama):
    block_class = OLMo2Block
    presets: ClassVar = {"olmo2-mini": LlamaConfig(256, 128, num_heads=4, num_layers=4, max_seq_len=64)}


def main() -> None:
    manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        OLMo2.from_preset("olmo2-mini").save_pretrained(folder)  # transformers opens this folder too
        model = load_model(folder)
    print(type(model).__name__, model.generate([1, 2, 3], max_new_tokens=5))


if __name__ == "__main__":
    main()
