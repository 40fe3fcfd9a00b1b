"""Feed-forward layers and the transformer block. All take and give (batch, time, embed_dim)."""

from collections.abc import Callable

from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.nn.activations import GELU, ReLU, SiLU, SquaredReLU
from tinygrad_gpt.nn.attention import Mask, MultiHeadAttention
from tinygrad_gpt.nn.cache import LayerCache
from tinygrad_gpt.nn.layers import Dropout, LayerNorm, Linear
from tinygrad_gpt.nn.module import Module
from tinygrad_gpt.tensor import Tensor

ACTIVATIONS: dict[str, Callable[[], Module]] = {
    "gelu_tanh": lambda: GELU("tanh"),
    "gelu": GELU,
    "relu": ReLU,
    "squared_relu": SquaredReLU,
    "silu": SiLU,
}


class FeedForward(Module):
    """Widen each token to `ff_dim` (4 times `embed_dim` by default), apply the activation, and narrow it again."""

    def __init__(
        self, embed_dim: int, ff_dim: int | None = None, activation: str = "gelu_tanh", bias: bool = True
    ) -> None:
        if activation not in ACTIVATIONS:
            raise ValueError(f"unknown activation {activation!r}; use one of {', '.join(ACTIVATIONS)}")
        ff_dim = 4 * embed_dim if ff_dim is None else ff_dim
        self.up = Linear(embed_dim, ff_dim, bias)
        self.activation = ACTIVATIONS[activation]()
        self.down = Linear(ff_dim, embed_dim, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class SwiGLU(Module):
    """A feed-forward layer with a gate in place of a plain activation."""

    def __init__(self, embed_dim: int, ff_dim: int, bias: bool = False) -> None:
        self.gate = Linear(embed_dim, ff_dim, bias)
        self.up = Linear(embed_dim, ff_dim, bias)
        self.down = Linear(ff_dim, embed_dim, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.swiglu(self.gate(x), self.up(x)))


class GeGLU(SwiGLU):
    """The same, with GELU on the gate."""

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.gate(x), "tanh") * self.up(x))


class TransformerBlock(Module):
    """Tokens exchange information in attention, then each is worked on alone.

    GPT-2 normalises what goes into each half. With `norm_first=False`, as in the original Transformer, the sum that
    comes out of each half is normalised.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        ff_dim: int | None = None,
        dropout: float = 0.0,
        activation: str = "gelu_tanh",
        *,
        bias: bool = True,
        layer_norm_eps: float = 1e-5,
        norm_first: bool = True,
        is_causal: bool = True,
    ) -> None:
        self.norm_first, self.is_causal = norm_first, is_causal
        self.attention_norm = LayerNorm(embed_dim, layer_norm_eps, bias=bias)
        self.attention = MultiHeadAttention(embed_dim, num_heads, dropout, bias)
        self.feed_forward_norm = LayerNorm(embed_dim, layer_norm_eps, bias=bias)
        self.feed_forward = FeedForward(embed_dim, ff_dim, activation, bias)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, mask: Mask = None, cache: LayerCache | None = None) -> Tensor:
        if self.norm_first:
            x = x + self._attend(self.attention_norm(x), mask, cache)
            return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))
        x = self.attention_norm(x + self._attend(x, mask, cache))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))

    def _attend(self, x: Tensor, mask: Mask, cache: LayerCache | None) -> Tensor:
        if cache is not None and not self.is_causal:
            raise ValueError("a block that sees the future cannot use a cache; leave it out, or pass is_causal=True")
        return self.dropout(self.attention(x, mask=mask, is_causal=self.is_causal, cache=cache))
