"""The generator: from numpy code, run on symbols, to one kernel over the rows of an array. Start at symbols.py."""

from tinygrad_gpt.kernels.generator import functions  # noqa: F401 (it teaches symbols more of numpy)
