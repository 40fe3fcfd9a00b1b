"""Self-attention layers: (batch, time, embed_dim) in and out.

A mask broadcasts to (batch, heads, time, time), and True in it means attend. With a cache, attention is always
causal and drops nothing, and padding is told to the cache, not given as a mask. `Documents` work with a cache.
"""

from tinygrad_gpt.backend.context import context
from tinygrad_gpt.nn import functional as F
from tinygrad_gpt.nn.cache import LayerCache
from tinygrad_gpt.nn.functional.attention import DistanceBias, Documents, check_window
from tinygrad_gpt.nn.functional.layers import check_probability
from tinygrad_gpt.nn.functional.positions import Rotation
from tinygrad_gpt.nn.layers import Linear, RMSNorm
from tinygrad_gpt.nn.module import Module
from tinygrad_gpt.tensor import Operand, Tensor

Mask = Operand | Documents | None


class SelfAttention(Module):
    """A subclass says in `heads` how it makes the queries, keys and values.

    `window`, `distance_bias` and `score_scale` go to `F.scaled_dot_product_attention`. All may be assigned later.
    """

    embed_dim: int
    num_heads: int
    dropout: float
    out_proj: Linear
    distance_bias: DistanceBias | None = None
    window: int | None = None
    score_scale: float | None = None

    def set_window(self, window: int | None) -> None:
        self.window = check_window(window)

    def forward(
        self,
        x: Tensor,
        mask: Mask = None,
        is_causal: bool = False,
        cache: LayerCache | None = None,
        rotation: Rotation | None = None,
    ) -> Tensor:
        self._check_call(x, is_causal, cache)
        q, k, v = self.heads(x, rotation)
        p, scale = self.dropout if self.training else 0.0, self.score_scale
        y = F.scaled_dot_product_attention(
            q, k, v, mask, p, is_causal, scale, True, distance_bias=self.distance_bias, window=self.window, cache=cache
        )
        return self.out_proj(y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1))

    def heads(self, x: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values: (batch, heads, time, head size)."""
        raise NotImplementedError

    def _check_call(self, x: Tensor, is_causal: object, cache: LayerCache | None) -> None:
        if isinstance(is_causal, Tensor):
            raise TypeError(
                "this is self-attention: call layer(x), or F.scaled_dot_product_attention(query, key, value)"
            )
        if len(x.shape) != 3 or x.shape[2] != self.embed_dim:
            raise ValueError(f"attention needs an input of shape (batch, time, {self.embed_dim}); got {x.shape}")
        if cache is None and (current := context().history) and not vars(self).get("cache_safe"):
            current.cache.missed_by.add(type(self).__name__)  # it sees no earlier pass, and `generate` must know


class MultiHeadAttention(SelfAttention):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        window: int | None = None,
        distance_bias: DistanceBias | None = None,
    ) -> None:
        if num_heads < 1 or embed_dim % num_heads:
            raise ValueError(f"embed_dim {embed_dim} must be divisible by num_heads {num_heads}")
        self.embed_dim, self.num_heads, self.dropout = embed_dim, num_heads, check_probability(dropout)
        self.in_proj = Linear(embed_dim, 3 * embed_dim, bias)  # queries, keys and values, in one product
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        self.window, self.distance_bias = check_window(window), distance_bias

    def heads(self, x: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.in_proj(x).reshape(*x.shape[:2], 3 * self.num_heads, -1).swapaxes(1, 2).split(3, axis=1)
        if rotation:
            q, k = (F.rotary(each.swapaxes(1, 2), *rotation).swapaxes(1, 2) for each in (q, k))
        return q, k, v


class GroupedQueryAttention(SelfAttention):
    """Groups of query heads share a head of keys and values, which makes the cache smaller.

    `qk_norm` normalises each head's queries and keys, which keeps the scores in bounds at high learning rates.
    `qkv_bias` gives the queries, keys and values a bias. The output never has one.
    """

    _fixed = ("num_heads", "num_kv_heads", "head_dim")

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        dropout: float = 0.0,
        *,
        head_dim: int | None = None,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        norm_eps: float = 1e-5,
        norm_gain: bool = True,
        window: int | None = None,
        distance_bias: DistanceBias | None = None,
    ) -> None:
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        if num_heads < 1 or (head_dim is None and embed_dim % num_heads):
            raise ValueError(f"embed_dim {embed_dim} must be divisible by num_heads {num_heads}")
        if num_kv_heads < 1 or num_heads % num_kv_heads:
            raise ValueError(f"num_heads {num_heads} must be divisible by num_kv_heads {num_kv_heads}")
        self.embed_dim, self.num_heads, self.num_kv_heads = embed_dim, num_heads, num_kv_heads
        self.head_dim, self.dropout = head_dim or embed_dim // num_heads, check_probability(dropout)
        self.q_proj = Linear(embed_dim, num_heads * self.head_dim, qkv_bias)
        self.k_proj = Linear(embed_dim, num_kv_heads * self.head_dim, qkv_bias)
        self.v_proj = Linear(embed_dim, num_kv_heads * self.head_dim, qkv_bias)
        self.q_norm, self.k_norm = (RMSNorm(self.head_dim, norm_eps, norm_gain) if qk_norm else None for _ in range(2))
        self.out_proj = Linear(num_heads * self.head_dim, embed_dim, bias=False)
        self.window, self.distance_bias = check_window(window), distance_bias

    def heads(self, x: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        shape = (*x.shape[:2], -1, self.head_dim)
        q, k, v = self.q_proj(x).reshape(shape), self.k_proj(x).reshape(shape), self.v_proj(x).reshape(shape)
        q = q if self.q_norm is None else self.q_norm(q)
        k = k if self.k_norm is None else self.k_norm(k)
        if rotation:
            q, k = F.rotary(q, *rotation), F.rotary(k, *rotation)
        return q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2)
