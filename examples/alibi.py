"""ALiBi (Press, Smith and Lewis, 2022): no position embedding, but a penalty on each score that grows with distance."""

from tinygrad_gpt import Tensor, arange, manual_seed, nn, optim
from tinygrad_gpt.models import GPT2, GPT2Config


class ALiBi(nn.Module):
    cache_safe = True

    def __init__(self, num_heads: int) -> None:
        self.slopes = 2.0 ** (-8 * arange(1.0, num_heads + 1) / num_heads)  # the first head is the most short-sighted

    def forward(self, distances: Tensor) -> Tensor:
        return -self.slopes[:, None] * distances  # (heads, distances)


class ALiBiGPT(GPT2):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__(config.replace(positions="none"))
        for layer in self.modules():
            if isinstance(layer, nn.MultiHeadAttention):
                layer.distance_bias = ALiBi(config.num_heads)


def main() -> None:
    manual_seed(0)
    model = ALiBiGPT.from_preset("mini", num_layers=2, embed_dim=64, max_seq_len=512)
    optimizer = optim.AdamW(model.parameters(), lr=0.005)
    text = Tensor(list(b"the quick brown fox jumps over the lazy dog. " * 12))
    for step in range(100):
        window = text[step % 45 :][:65]
        model.loss(window[:-1], window[1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    for length in (64, 512):  # it was trained on the first alone
        print(f"loss on {length} tokens: {model.loss(text[:length], text[1 : length + 1]):.3f}")
    print(bytes(model.generate(list(b"the quick"), max_new_tokens=35, temperature=0)).decode(errors="replace"))


if __name__ == "__main__":
    main()
