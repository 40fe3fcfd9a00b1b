"""What is unusual about a config, and what follows from it."""

from collections.abc import Iterator

from tinygrad_gpt.analysis.anatomy import Anatomy


def remarks_on(anatomy: Anatomy) -> Iterator[str]:
    config, size = anatomy.config, anatomy.head_dim
    width, layers = config.embed_dim, config.num_layers
    if size < 32:
        yield f"Heads of size {size} are small (64 to 128 is usual); each can compare tokens in only few ways."
    elif size > 256:
        yield f"Heads of size {size} are large (64 to 128 is usual); more heads would cost no more parameters."
    if size % 8:
        yield f"A head size of {size} is no multiple of 8, which the fast attention kernels of GPUs need."
    if config.num_heads * size != width:
        yield f"The heads together are {config.num_heads * size:,} wide, and the model is {width:,}."
    if not 16 <= width / layers <= 256:
        shape = "deep and narrow" if width / layers < 16 else "wide and shallow"
        yield f"It is {shape}: the width is {width / layers:,.0f} times the depth, where 30 to 130 is usual."
    if not 2 <= (ratio := anatomy.ff_size / width) <= 8:
        yield f"The feed-forward layer is {ratio:.1f} times the width; 4 is usual, or 2.7 with a gate."
    vocabulary = anatomy.components["token_embedding"] + anatomy.components["head"]
    if vocabulary > 0.4 * anatomy.parameters:
        remedy = "a smaller one" if anatomy.tied else "a smaller one, or tying,"
        yield f"The vocabulary takes {vocabulary / anatomy.parameters:.0%} of the parameters; {remedy} would free some."
    if config.vocab_size > 1000 and config.vocab_size % 8:
        padded = -(-config.vocab_size // 64) * 64
        yield f"A vocabulary of {config.vocab_size:,} is no multiple of 8; tensor cores prefer one such as {padded:,}."
    if anatomy.flops(config.max_seq_len) > 2 * anatomy.flops(0):
        yield f"At the full context of {config.max_seq_len:,}, attention takes more FLOPs than the blocks' matrices."
    if (cache := anatomy.kv_values(config.max_seq_len)) > anatomy.parameters:
        yield f"The KV cache of one full sequence is {cache / anatomy.parameters:,.1f} times the size of the weights."
    if not getattr(config, "norm_first", True):
        yield "Post-norm stacks are harder to train as they get deeper, and may need a lower rate."
    if getattr(config, "positions", None) == "none":
        yield "It has no positions, so only the causal mask tells it anything about order."
