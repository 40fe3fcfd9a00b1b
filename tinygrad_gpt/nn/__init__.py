"""Layers, and the functions that they compute."""

# isort: skip_file
from tinygrad_gpt.nn import functional as functional, init as init
from tinygrad_gpt.nn.activations import (
    ELU as ELU,
    GELU as GELU,
    SELU as SELU,
    Hardsigmoid as Hardsigmoid,
    Hardswish as Hardswish,
    Hardtanh as Hardtanh,
    LeakyReLU as LeakyReLU,
    LogSigmoid as LogSigmoid,
    LogSoftmax as LogSoftmax,
    Mish as Mish,
    ReLU as ReLU,
    ReLU6 as ReLU6,
    Sigmoid as Sigmoid,
    SiLU as SiLU,
    Softmax as Softmax,
    Softplus as Softplus,
    SquaredReLU as SquaredReLU,
    Tanh as Tanh,
)
from tinygrad_gpt.nn.attention import (
    GroupedQueryAttention as GroupedQueryAttention,
    MultiHeadAttention as MultiHeadAttention,
)
from tinygrad_gpt.nn.auxiliary import add_loss as add_loss, collect as collect, log_value as log_value
from tinygrad_gpt.nn.cache import KVCache as KVCache, LayerCache as LayerCache
from tinygrad_gpt.nn.channel_norms import BatchNorm1d as BatchNorm1d, BatchNorm2d as BatchNorm2d, GroupNorm as GroupNorm
from tinygrad_gpt.nn.containers import (
    ModuleDict as ModuleDict,
    ModuleList as ModuleList,
    ParameterDict as ParameterDict,
    ParameterList as ParameterList,
    Sequential as Sequential,
)
from tinygrad_gpt.nn.convolution import (
    AdaptiveAvgPool1d as AdaptiveAvgPool1d,
    AdaptiveAvgPool2d as AdaptiveAvgPool2d,
    AvgPool1d as AvgPool1d,
    AvgPool2d as AvgPool2d,
    Conv1d as Conv1d,
    Conv2d as Conv2d,
    MaxPool1d as MaxPool1d,
    MaxPool2d as MaxPool2d,
)
from tinygrad_gpt.nn.functional.attention import Documents as Documents
from tinygrad_gpt.nn.history import History as History, RecurrentState as RecurrentState
from tinygrad_gpt.nn.layers import (
    Dropout as Dropout,
    Embedding as Embedding,
    Flatten as Flatten,
    Identity as Identity,
    LayerNorm as LayerNorm,
    Linear as Linear,
    RMSNorm as RMSNorm,
    RotaryEmbedding as RotaryEmbedding,
)
from tinygrad_gpt.nn.lora import (
    LoRALinear as LoRALinear,
    add_lora as add_lora,
    lora_disabled as lora_disabled,
    merged_lora as merged_lora,
)
from tinygrad_gpt.nn.losses import (
    BCELoss as BCELoss,
    BCEWithLogitsLoss as BCEWithLogitsLoss,
    CrossEntropyLoss as CrossEntropyLoss,
    HuberLoss as HuberLoss,
    KLDivLoss as KLDivLoss,
    L1Loss as L1Loss,
    MSELoss as MSELoss,
    NLLLoss as NLLLoss,
    SmoothL1Loss as SmoothL1Loss,
)
from tinygrad_gpt.nn.module import Module as Module, evaluating as evaluating
from tinygrad_gpt.nn.parameter import Buffer as Buffer, Parameter as Parameter
from tinygrad_gpt.nn.recomputation import recompute as recompute
from tinygrad_gpt.nn.transformer import (
    FeedForward as FeedForward,
    GeGLU as GeGLU,
    SwiGLU as SwiGLU,
    TransformerBlock as TransformerBlock,
)

# The imports above are the list. Type checkers read those, and would be misled by an `__all__` that they cannot read.
globals()["__all__"] = ["functional", "init", *(name for name in dir() if callable(globals()[name]))]
