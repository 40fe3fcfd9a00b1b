"""tinygrad_gpt, through its public surface."""

import itertools
import time
from functools import partial
from typing import Any

import numpy as np

from bench.harness.cases import FORMULAS, Case
from bench.harness.guards import require_kernels, require_replay
from bench.harness.runner import Work
from bench.sides import ADAMW, custom_block, formula_models, prompt_and_count, random_ids
from tinygrad_gpt import Tensor, backend, capture, fused, nn, optim, randn
from tinygrad_gpt.models import GPT2, Llama, load_model
from tinygrad_gpt.nn import functional as F


def prepare(case: Case, side: str, device: str) -> Work:
    if case.kind == "chain":
        x = Tensor(np.ones(4, np.float32), requires_grad=True, device=device)
        return lambda: custom_block.chain(x, case.length)
    if case.kind in ("gelu", "layer"):
        layer: Any = fused(formula_models.gelu) if side == "ours" else nn.GELU("tanh")
        if case.kind == "layer":
            gain, gated_norm = randn(case.length, device=device, requires_grad=True), fused(formula_models.gated_norm)
            layer = partial(lambda gain, x: gated_norm(x, gain), gain)
        inputs, upstream = (
            randn(case.batch, case.length, device=device, requires_grad=needed) for needed in (True, False)
        )
        return lambda: _forward_and_backward(layer, inputs, upstream)
    return _training(case, device) if case.kind == "train" else _generation(case, side, device)


def _forward_and_backward(layer: Any, x: Tensor, upstream: Tensor) -> None:
    layer(x).backward(upstream)
    x.grad = None
    backend.synchronize()


def peak_device_bytes() -> int:
    return int(backend.peak_memory("cuda") or 0)


def _dtype(case: Case, device: str) -> str:
    return "bfloat16" if case.precision == "bfloat16" or backend.supports_bfloat16(device) else "float32"


def _training(case: Case, device: str) -> Work:
    model: Any
    if case.model == "custom":
        causal_bias = np.triu(np.full((case.length, case.length), -np.inf, np.float32), 1)
        model, vocab_size = custom_block.build(nn, F.softmax, Tensor(causal_bias, device=device)), custom_block.VOCAB
        model.loss = lambda ids, targets: F.cross_entropy(model(ids), targets)
        model.to(device)
    elif case.model in FORMULAS:
        model = formula_models.build(case.model, nn, F.softmax, fused, partial(Tensor, device=device), case.length)
        model.loss, vocab_size = lambda ids, targets: F.cross_entropy(model(ids), targets), formula_models.VOCAB
        model.to(device)
    else:
        model = (GPT2 if case.model in GPT2.presets else Llama).from_preset(case.model).to(device, _dtype(case, device))
        vocab_size = model.config.vocab_size
    parameters, seeds = model.parameters(), itertools.count()
    optimizer = optim.AdamW(parameters, lr=ADAMW["lr"], weight_decay=ADAMW["weight_decay"])

    def learn(ids: Any) -> None:
        model.loss(ids[:, :-1], ids[:, 1:]).backward()
        optim.clip_grad_norm(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    run = capture(learn) if case.captured else learn

    def step() -> None:
        run(random_ids(case, case.length + 1, vocab_size, next(seeds)))
        backend.synchronize()

    if case.model != "custom":
        require_kernels(step, device)
    if isinstance(run, capture):
        for _ in range(3):  # it learns, records, and finds which inputs are new each time
            step()
        require_replay(step, 1)
    return step


def _generation(case: Case, side: str, device: str) -> Work:
    model = load_model(case.model) if "/" in case.model else GPT2.from_preset(case.model)
    model.to(device, _dtype(case, device)).eval()
    if case.precision in ("int8", "bfloat16 weights"):
        model.quantize(case.precision.split()[0])
    prompts, count = prompt_and_count(case)
    options: dict[str, Any] = {"temperature": 0, "stop_tokens": (), "use_cache": case.use_cache}
    options["speculate"] = bool(case.request) and side == "ours"

    def seconds(count: int) -> float:
        start = time.perf_counter()
        model.generate(prompts, count, **options)
        return time.perf_counter() - start

    require_kernels(lambda: model.generate([row[:20] for row in prompts], 2, **options), device)
    if case.kind == "decode" and case.use_cache:
        require_replay(lambda: model.generate([row[:1] for row in prompts], 10, **options | {"speculate": False}), 7)
    return lambda: seconds(count) - (seconds(1) if count > 1 else 0)  # the first token ends the prefill
