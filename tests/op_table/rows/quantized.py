"""The ops that round a layer's input to int8."""

import numpy as np

from tests.op_table.inputs import quantized
from tests.op_table.references import np_linear
from tests.op_table.row import Row
from tinygrad_gpt.models.quantized import INT8_GROUP, round_to_int8, rounded_int8_linear


def np_rounded(x, columns):
    scaled = x.astype("f4") * columns.astype("f4")
    for start in range(0, x.shape[-1], INT8_GROUP):
        group = scaled[..., start : start + INT8_GROUP]
        step = np.abs(group).max(-1, keepdims=True) / 127
        group[...] = np.rint(group / step) * step
    return scaled / columns


def with_its_scales(d):
    (x, _, _, columns, _, _), _ = quantized(d)
    return [x, columns], {}


def in_whole_words(d):
    """Mostly the widths that the integer tile takes."""
    inputs, options = quantized(d)
    width = inputs[0].shape[-1]
    if width > 4 and d.choice(True, True, False):
        for at in (0, 1, 3, 4):
            inputs[at] = inputs[at][..., : width - width % 4].copy()
    return inputs, options


ROWS = [
    Row("round_to_int8", round_to_int8, np_rounded, with_its_scales, differentiable=False),
    Row(
        "rounded_int8_linear",
        rounded_int8_linear,
        lambda x, v, rows, columns, mean, b: np_linear(np_rounded(x, columns), v * np.outer(rows, columns) + mean, b),
        in_whole_words,
        differentiable=False,
    ),
]
