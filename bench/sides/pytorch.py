"""PyTorch, eager or compiled, with fused attention and fused AdamW."""

import itertools
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from bench.harness.cases import FORMULAS, Case
from bench.harness.runner import Work
from bench.sides import ADAMW, custom_block, formula_models, random_ids, torch_models
from tinygrad_gpt.analysis.configs import find_config
from tinygrad_gpt.backend.host import thread_count


def peak_device_bytes() -> int:
    return int(torch.cuda.max_memory_allocated())


def has_bfloat16(device: str) -> bool:
    """Unless it is told otherwise, PyTorch also counts a T4's emulation, which would show it slower than it is."""
    return device == "cuda" and bool(torch.cuda.is_bf16_supported(including_emulation=False))


def _forward_and_backward(layer: Any, x: Any, upstream: Any) -> None:
    layer(x).backward(upstream)
    x.grad = None
    if x.is_cuda:
        torch.cuda.synchronize()


def prepare(case: Case, side: str, device: str) -> Work:
    torch.set_num_threads(thread_count())
    if case.kind == "chain":
        x = torch.ones(4, requires_grad=True, device=device)
        return lambda: custom_block.chain(x, case.length)
    if case.kind in ("gelu", "layer"):
        layer = formula_models.gelu if side == "torch.compile" else torch.nn.GELU("tanh")
        if case.kind == "layer":
            layer = partial(formula_models.gated_norm, gain=torch.randn(case.length, device=device, requires_grad=True))
        layer = torch.compile(layer) if side == "torch.compile" else layer
        x, upstream = (torch.randn(case.batch, case.length, device=device, requires_grad=g) for g in (True, False))
        return lambda: _forward_and_backward(layer, x, upstream)
    if case.model in FORMULAS:
        tensor, vocab_size = partial(torch.tensor, device=device), formula_models.VOCAB
        model = formula_models.build(case.model, torch.nn, torch.softmax, lambda f: f, tensor, case.length)
    elif case.model == "custom":
        causal_bias = torch.full((case.length, case.length), -torch.inf, device=device).triu(1)
        model, vocab_size = custom_block.build(torch.nn, torch.softmax, causal_bias), custom_block.VOCAB
    else:
        config = find_config(case.model)
        vocab_size = config.vocab_size
        padded = -(-vocab_size // 64) * 64 if device == "cuda" else vocab_size  # tensor cores want a multiple of 64
        model = torch_models.build(config.replace(vocab_size=padded))
    parameters, seeds = list(model.to(device).parameters()), itertools.count()
    optimizer = torch.optim.AdamW(parameters, fused=True, **ADAMW)
    in_bfloat16 = has_bfloat16(device) and case.model not in ("custom", *FORMULAS)
    in_bfloat16 |= case.precision == "bfloat16"

    def eager_loss(ids: Any, targets: Any) -> Any:
        return F.cross_entropy(model(ids).flatten(0, 1), targets.flatten())

    loss_of = torch.compile(eager_loss) if side == "torch.compile" else eager_loss

    def step() -> None:
        ids = torch.from_numpy(random_ids(case, case.length + 1, vocab_size, next(seeds))).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=in_bfloat16):
            loss = loss_of(ids[:, :-1].contiguous(), ids[:, 1:].contiguous())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()

    return step
