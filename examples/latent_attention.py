"""Latent attention (DeepSeek-V2, 2024): the cache holds one short vector a token, from which all heads are made."""

from typing import Any

from tinygrad_gpt import Tensor, concatenate, manual_seed, nn, optim
from tinygrad_gpt.models import Llama, LlamaConfig
from tinygrad_gpt.nn import functional as F


class LatentAttention(nn.Module):
    """A key has two parts. One is made from the latent. The other tells the position, and all heads share it."""

    cache_safe = True

    def __init__(self, width: int, heads: int, size: int, latent_size: int) -> None:
        self.heads, self.size = heads, size
        self.q_proj = nn.Linear(width, heads * 2 * size, bias=False)
        self.to_latent = nn.Sequential(nn.Linear(width, latent_size, bias=False), nn.RMSNorm(latent_size))
        self.to_position = nn.Linear(width, size, bias=False)
        self.from_latent = nn.Linear(latent_size, heads * 2 * size, bias=False)
        self.out_proj = nn.Linear(heads * size, width, bias=False)

    def forward(self, x: Tensor, rotation: Any, mask: Any, is_causal: bool, cache: nn.LayerCache | None) -> Tensor:
        q, q_position = self.as_heads(self.q_proj(x))
        q = concatenate([q, F.rotary(q_position, *rotation)], axis=-1)
        latent = self.to_latent(x)  # (batch, time, latent size)
        position = F.rotary(self.to_position(x)[:, :, None], *rotation)[:, :, 0]
        if cache is not None:
            latent, position = cache.extend(latent, position)  # now of the earlier tokens too
        k, v = self.as_heads(self.from_latent(latent))
        k = concatenate([k, position[:, :, None].broadcast_to(k.shape)], axis=-1)
        q, k, v = (each.swapaxes(1, 2) for each in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, cache=cache)
        return self.out_proj(y.swapaxes(1, 2).flatten(2))

    def as_heads(self, x: Tensor) -> list[Tensor]:
        """Two of (batch, time, heads, size)."""
        return list(x.reshape(*x.shape[:2], self.heads, 2 * self.size).split(2, axis=-1))


class LatentLlama(Llama):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        sizes = config.embed_dim, config.num_heads, config.head_size, config.embed_dim // 4
        old = [layer for layer in self.modules() if isinstance(layer, nn.GroupedQueryAttention)]
        self.replace_modules({layer: LatentAttention(*sizes) for layer in old})

    def cache_shape(self) -> tuple[int, int, int]:
        return 0, 0, 0  # no keys or values: each layer gets room for what it stores


def main() -> None:
    manual_seed(0)
    model = LatentLlama.from_preset("llama-mini", num_layers=2, embed_dim=64, num_kv_heads=4)
    optimizer = optim.AdamW(model.parameters(), lr=0.005)
    text = list(b"the quick brown fox jumps over the lazy dog.")
    for _ in range(60):
        model.loss(text[:-1], text[1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    print(bytes(model.generate(text[:9], max_new_tokens=35, temperature=0)).decode(errors="replace"))
    model(text, cache=(cache := model.new_cache()))
    print(f"The cache takes {cache.nbytes:,} bytes, and Llama's {Llama(model.config).new_cache().nbytes:,}.")


if __name__ == "__main__":
    main()
