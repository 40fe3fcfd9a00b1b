"""JAX: a whole training step of GPT-2, with clipping and AdamW, as one jitted function. `pip install jax`"""

import functools
import itertools
from typing import Any

import jax
from jax import numpy as jnp

from bench.harness.cases import Case
from bench.harness.runner import Work
from bench.sides import ADAMW, random_ids
from tinygrad_gpt.models import GPT2, GPT2Config

Weights = dict[str, Any]


def loss_of(weights: Weights, ids: Any, config: GPT2Config, dtype: Any) -> Any:
    def linear(name: str, x: Any) -> Any:
        y = x.astype(dtype) @ weights[f"{name}.weight"].astype(dtype).T
        return y + weights[f"{name}.bias"].astype(dtype) if config.bias else y

    def norm(name: str, x: Any) -> Any:
        y = jax.nn.standardize(x, epsilon=config.layer_norm_eps) * weights[f"{name}.weight"]
        return y + weights[f"{name}.bias"] if config.bias else y

    tokens, (batch, time) = weights["token_embedding.weight"], ids[:, 1:].shape
    x = tokens[ids[:, :-1]] + weights["position_embedding.weight"][:time]
    for block in map("blocks.{}".format, range(config.num_layers)):
        qkv = linear(f"{block}.attention.in_proj", norm(f"{block}.attention_norm", x))
        q, k, v = jnp.split(qkv.reshape(batch, time, 3 * config.num_heads, -1), 3, axis=2)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        x += linear(f"{block}.attention.out_proj", mixed)
        wide = linear(f"{block}.feed_forward.up", norm(f"{block}.feed_forward_norm", x))
        x += linear(f"{block}.feed_forward.down", jax.nn.gelu(wide, config.activation == "gelu_tanh"))
    logits = (norm("norm", x).astype(dtype) @ tokens.astype(dtype).T).astype(jnp.float32)
    return (jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, ids[:, 1:, None], -1)[..., 0]).mean()


def prepare(case: Case, side: str, device: str) -> Work:
    model, dtype = GPT2.from_preset(case.model), jnp.dtype(case.precision)
    config, weights = model.config, {name: jnp.asarray(x.numpy()) for name, x in model.named_parameters()}
    state, steps = (weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2))), itertools.count(1)

    @functools.partial(jax.jit, donate_argnums=0)
    def learn(state: tuple[Weights, ...], ids: Any, step: int) -> tuple[Weights, ...]:
        weights, means, squares = state
        grads = jax.grad(loss_of)(weights, ids, config, dtype)
        shrink = jnp.minimum(1, jax.lax.rsqrt(sum(jnp.vdot(grad, grad) for grad in grads.values())))
        for name, grad in grads.items():
            means[name] += 0.1 * (shrink * grad - means[name])
            squares[name] += 0.001 * ((shrink * grad) ** 2 - squares[name])
            change = means[name] / (1 - 0.9**step) / (jnp.sqrt(squares[name] / (1 - 0.999**step)) + 1e-8)
            weights[name] -= ADAMW["lr"] * (change + ADAMW["weight_decay"] * weights[name])
        return weights, means, squares

    def step() -> None:
        nonlocal state
        number = next(steps)
        state = jax.block_until_ready(
            learn(state, random_ids(case, case.length + 1, config.vocab_size, number), number)
        )

    return step
