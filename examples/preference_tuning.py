"""Direct preference optimization (Rafailov and others, 2023): learn to prefer one answer of each pair to the other.

The policy is a model with LoRA adapters. Its reference is the same model without them, so there is no second copy.
"""

import numpy as np

from tinygrad_gpt import Tensor, manual_seed, nn, no_grad, optim
from tinygrad_gpt.models import LanguageModel, Llama
from tinygrad_gpt.nn import functional as F

Pair = tuple[bytes, bytes, bytes]  # a prompt, the answer that was chosen, and the one that was rejected
PAIRS = [
    (b"Can you help? ", b"Gladly.", b"Go away."),
    (b"What time is it? ", b"It is noon.", b"Buy a watch."),
    (b"I made a mistake. ", b"We all do.", b"Of course you did."),
]


def as_batch(prompts_and_answers: list[tuple[bytes, bytes]]) -> tuple[Tensor, Tensor]:
    """Ids and targets. Only the answers are targets, and the padding lies on the right, where no token looks."""
    shape = len(prompts_and_answers), max(len(prompt + answer) for prompt, answer in prompts_and_answers)
    ids, targets = np.zeros(shape, int), np.full(shape, -100)
    for row, (prompt, answer) in enumerate(prompts_and_answers):
        ids[row, : len(prompt + answer)] = list(prompt + answer)
        targets[row, len(prompt) : len(prompt + answer)] = list(answer)
    return Tensor(ids[:, :-1]), Tensor(targets[:, 1:])


def dpo_loss(model: LanguageModel, pairs: list[Pair], beta: float = 0.1) -> Tensor:
    """`beta` says how closely the policy is held to the reference."""
    batch = as_batch([(prompt, answer) for prompt, *answers in pairs for answer in answers])
    policy = -model.loss(*batch, reduction="none").sum(axis=1)  # the log-probability of each answer
    with no_grad(), nn.lora_disabled():
        reference = -model.loss(*batch, reduction="none").sum(axis=1)
    rewards = beta * (policy - reference).reshape(-1, 2)
    return -F.logsigmoid(rewards[:, 0] - rewards[:, 1]).mean()


def main() -> None:
    manual_seed(0)
    model = nn.add_lora(Llama.from_preset("llama-mini", num_layers=2), rank=4)  # or a model from load_model
    optimizer = optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=0.002)
    for step in range(31):
        loss = dpo_loss(model, PAIRS)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
