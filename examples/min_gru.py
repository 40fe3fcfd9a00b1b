"""minGRU (Feng and others, 2024): a recurrent layer whose gate ignores the state, so that it is one linear scan."""

from tinygrad_gpt import Tensor, fused, manual_seed, nn, optim
from tinygrad_gpt.models import GPT2, GPT2Config
from tinygrad_gpt.nn import functional as F


@fused
def keep_and_add(gate: Tensor, candidate: Tensor) -> tuple[Tensor, Tensor]:
    positive = (candidate + 0.5).maximum(candidate.sigmoid())  # the paper's g
    return (-gate).sigmoid(), gate.sigmoid() * positive


class MinGRU(nn.Module):
    """h[t] = (1 - z[t]) * h[t-1] + z[t] * candidate[t]"""

    cache_safe = True

    def __init__(self, width: int) -> None:
        self.gate, self.candidate, self.out_proj = (nn.Linear(width, width) for _ in range(3))
        self.history = nn.History()  # while generating, this carries the state from one token to the next

    def forward(self, x: Tensor, **attention_options: object) -> Tensor:
        keep, add = keep_and_add(self.gate(x), self.candidate(x))
        h = F.linear_scan(keep, add, self.history.last(add))
        self.history.keep(h)
        return self.out_proj(h)


class MinGRUModel(GPT2):
    """GPT-2 with a recurrence in the place of attention. It needs no positions, and keeps no keys or values."""

    def __init__(self, config: GPT2Config) -> None:
        super().__init__(config.replace(positions="none"))
        old = [layer for layer in self.modules() if isinstance(layer, nn.MultiHeadAttention)]
        self.replace_modules({layer: MinGRU(config.embed_dim) for layer in old})

    def cache_shape(self) -> tuple[int, int, int]:
        return 0, 0, 0


def main() -> None:
    manual_seed(0)
    model = MinGRUModel.from_preset("mini", num_layers=2, embed_dim=64)
    optimizer = optim.AdamW(model.parameters(), lr=0.005)
    text = Tensor(list(b"the quick brown fox jumps over the lazy dog."))
    for step in range(61):
        loss = model.loss(text[:-1], text[1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            print(f"step {step}: loss {loss:.3f}")
    print(bytes(model.generate(list(b"the quick"), max_new_tokens=35, temperature=0)).decode(errors="replace"))


if __name__ == "__main__":
    main()
