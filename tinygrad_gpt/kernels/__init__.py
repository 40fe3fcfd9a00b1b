"""The fast half: generated and hand-written kernels, and `capture`'s recordings. It attaches to the engine here."""

from tinygrad_gpt.kernels import dispatch
from tinygrad_gpt.tensor import operation

operation.fast_half = dispatch.run
