"""The operations of a neural network, each written as its textbook formula. Kernels attach to the `@fused` ones."""

# isort: skip_file
from tinygrad_gpt.nn.functional.activations import (
    elu as elu,
    gelu as gelu,
    glu as glu,
    hardshrink as hardshrink,
    hardsigmoid as hardsigmoid,
    hardswish as hardswish,
    hardtanh as hardtanh,
    leaky_relu as leaky_relu,
    log_softmax as log_softmax,
    logsigmoid as logsigmoid,
    mish as mish,
    relu as relu,
    relu6 as relu6,
    selu as selu,
    sigmoid as sigmoid,
    silu as silu,
    softmax as softmax,
    softplus as softplus,
    softsign as softsign,
    squared_relu as squared_relu,
    swiglu as swiglu,
    tanh as tanh,
)
from tinygrad_gpt.nn.functional.attention import scaled_dot_product_attention as scaled_dot_product_attention
from tinygrad_gpt.nn.functional.channel_norms import batch_norm as batch_norm, group_norm as group_norm
from tinygrad_gpt.nn.functional.convolution import (
    adaptive_avg_pool1d as adaptive_avg_pool1d,
    adaptive_avg_pool2d as adaptive_avg_pool2d,
    avg_pool1d as avg_pool1d,
    avg_pool2d as avg_pool2d,
    conv1d as conv1d,
    conv2d as conv2d,
    max_pool1d as max_pool1d,
    max_pool2d as max_pool2d,
)
from tinygrad_gpt.nn.functional.layers import (
    dropout as dropout,
    embedding as embedding,
    grouped_linear as grouped_linear,
    linear as linear,
)
from tinygrad_gpt.nn.functional.losses import (
    cross_entropy as cross_entropy,
    linear_cross_entropy as linear_cross_entropy,
    nll_loss as nll_loss,
)
from tinygrad_gpt.nn.functional.norms import layer_norm as layer_norm, rms_norm as rms_norm
from tinygrad_gpt.nn.functional.padding import pad as pad
from tinygrad_gpt.nn.functional.pointwise_losses import (
    binary_cross_entropy as binary_cross_entropy,
    binary_cross_entropy_with_logits as binary_cross_entropy_with_logits,
    huber_loss as huber_loss,
    kl_div as kl_div,
    l1_loss as l1_loss,
    mse_loss as mse_loss,
    smooth_l1_loss as smooth_l1_loss,
)
from tinygrad_gpt.nn.functional.positions import rotary as rotary, sinusoidal_positions as sinusoidal_positions
from tinygrad_gpt.nn.functional.scan import linear_scan as linear_scan
from tinygrad_gpt.tensor import normalize as normalize, one_hot as one_hot

globals()["__all__"] = [name for name in dir() if callable(globals()[name])]  # as in nn/__init__.py
