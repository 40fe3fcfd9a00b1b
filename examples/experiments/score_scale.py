"""Why scores are divided by the root of the head size: on random vectors, and in training."""

import numpy as np
from common import fit, new_figure, parser, save, split, tiny_gpt

from tinygrad_gpt import Tensor, manual_seed, randn
from tinygrad_gpt.nn import functional as F

SIZES, KEYS, HEAD_SIZE = (4, 16, 64, 256, 1024), 64, 128

arguments = parser(__doc__).parse_args()
figure, (peaks, curves) = new_figure(2)
manual_seed(0)

print(f"Random queries and {KEYS} keys. The gradient is the median size of what softmax lets back to a query's scores.")
largest = {}
for name in ("divided", "not divided"):
    print(f"{name:<12}head size   std of scores   largest weight   gradient")
    means = []
    for size in SIZES:
        products = randn(512, size) @ randn(size, KEYS)
        scores = Tensor(products / size**0.5 if name == "divided" else products, requires_grad=True)
        weights = F.softmax(scores)
        weights.backward(randn(512, KEYS))
        gradient = np.median(np.linalg.norm(np.asarray(scores.grad), axis=-1))
        means.append(weights.max(axis=-1).mean().item())
        print(f"{size:>21}{scores.std():>16.2f}{means[-1]:>17.2f}{gradient:>11.2g}")
    largest[name] = means[-1]
    peaks.plot(SIZES, means, "o-", label=name)

data, losses = split(arguments.text.encode()), {}
undo_the_division = Tensor([HEAD_SIZE**0.5] * HEAD_SIZE + [1.0] * 2 * HEAD_SIZE)  # on queries, not keys or values
for name in ("divided", "not divided"):
    model = tiny_gpt(num_layers=2, embed_dim=HEAD_SIZE, num_heads=1)
    for block in model.blocks[:] if name == "not divided" else ():
        block.attention.in_proj.register_forward_hook(lambda module, inputs, qkv: qkv * undo_the_division)
    curve = fit(model, data, steps=2 if arguments.quick else 800)
    losses[name] = curve.held_out[-1]
    curves.plot(curve.steps[1:], curve.held_out[1:], label=name)

print(
    f"Finding: at head size {SIZES[-1]}, one key takes {largest['not divided']:.0%} of the attention without the "
    f"division, and {largest['divided']:.0%} with it. At head size {HEAD_SIZE}, training reaches a held-out loss of "
    f"{losses['not divided']:.3f} without, and {losses['divided']:.3f} with."
)
peaks.set(title="Random vectors", xlabel="head size", ylabel="largest attention weight", xscale="log", ylim=(0, 1))
peaks.set_xticks(SIZES, map(str, SIZES))
peaks.minorticks_off()
curves.set(title=f"Training, at head size {HEAD_SIZE}", xlabel="step", ylabel="held-out loss")
save(figure, arguments.out / "score_scale.png")
