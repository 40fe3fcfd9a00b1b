"""The size of a model, and of what training adds to it. `analyze` and the trainer's check of its memory share this."""

from typing import NamedTuple

from tinygrad_gpt.models import GPT2Config, LlamaConfig


class Matrix(NamedTuple):
    """A Linear layer."""

    inputs: int
    outputs: int
    bias: bool = False

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs


class Anatomy:
    """A model's parts by formula, so that one of any size can be counted. A built model has `num_parameters`."""

    def __init__(self, config: GPT2Config | LlamaConfig) -> None:
        self.config, width, layers, ff_dim = config, config.embed_dim, config.num_layers, config.ff_size
        if isinstance(config, GPT2Config):
            self.kv_heads, self.head_dim, self.tied = config.num_heads, width // config.num_heads, True
            attention = [Matrix(width, outputs, config.bias) for outputs in (3 * width, width)]
            feed_forward = [Matrix(width, ff_dim, config.bias), Matrix(ff_dim, width, config.bias)]
            positions = config.max_seq_len * width if config.positions == "learned" else 0
            norms = (2 * layers + config.norm_first) * width * (1 + config.bias)  # only pre-norm needs one at the end
        else:
            self.kv_heads, self.head_dim, self.tied = config.kv_heads, config.head_size, config.tie_embeddings
            queries, keys = config.num_heads * self.head_dim, self.kv_heads * self.head_dim
            attention = [*(Matrix(width, n, config.qkv_bias) for n in (queries, keys, keys)), Matrix(queries, width)]
            feed_forward = [Matrix(width, ff_dim)] * (1 + (config.feed_forward == "swiglu")) + [Matrix(ff_dim, width)]
            positions = 0
            norms = config.norm_gain * (2 * layers * (width + config.qk_norm * self.head_dim) + width)
        self.block, self.head = attention + feed_forward, Matrix(width, config.vocab_size)
        self.block_weights = layers * sum(matrix.weights for matrix in self.block)  # of all blocks
        self.kv_values_per_token = 2 * layers * self.kv_heads * self.head_dim
        self.components = {
            "token_embedding": self.head.weights,
            "position_embedding": positions,
            "attention": layers * sum(each.weights + each.bias * each.outputs for each in attention),
            "feed_forward": layers * sum(each.weights + each.bias * each.outputs for each in feed_forward),
            "norms": norms,
            "head": 0 if self.tied else self.head.weights,
        }
        self.parameters = sum(self.components.values())

    def flops(self, keys: float) -> float:
        """For one token that sees `keys` tokens, without the head. A multiplication and its addition count as two."""
        scores_and_mixing = 2 * self.config.num_layers * self.config.num_heads * self.head_dim * keys
        return float(2 * (self.block_weights + scores_and_mixing))

    def activations(self, recompute: bool) -> int:
        """Values held for each token. Backward needs about what goes into and comes out of each Linear."""
        block, layers = sum(matrix.inputs + matrix.outputs for matrix in self.block), self.config.num_layers
        in_blocks = layers * self.config.embed_dim + block if recompute else layers * block  # inputs, and one block
        return in_blocks + self.head.inputs + self.head.outputs + block  # and the gradients within one block


def optimizer_bytes(value_bytes: int) -> int:
    """For each trained value: AdamW's two moments, and a float32 master copy of a 16-bit weight."""
    return 2 * value_bytes if value_bytes >= 4 else 12
