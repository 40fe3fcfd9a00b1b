"""Token ids and class labels, checked before any kernel uses them as addresses."""

from typing import Any

import numpy as np

from tinygrad_gpt.backend import is_array
from tinygrad_gpt.backend.bad_ids import Check
from tinygrad_gpt.tensor import Tensor
from tinygrad_gpt.tensor.ops.indexing import checked_ids

IGNORE_INDEX = -100


def as_ids(values: Any, limit: int, device: str, *, what: str = "token id", ignore: int | None = None) -> Tensor:
    """A list, array or Tensor of whole numbers in [0, limit), as an int64 Tensor on `device`."""
    if isinstance(values, str):
        raise TypeError(f"{what}s must be whole numbers, not text; pass tokenizer.encode(text)")
    if not (isinstance(values, Tensor) or is_array(values)):
        try:
            values = np.array(list(values) if isinstance(values, bytes) else values)
        except ValueError:
            raise ValueError(f"rows of {what}s differ in length; pad them to one length") from None
    if values.size and values.dtype.kind not in "iu":
        raise TypeError(f"{what}s must be whole numbers; got dtype {values.dtype}")
    ids = values.to("int64") if isinstance(values, Tensor) else Tensor(values, dtype="int64")
    return checked_ids(ids, Check(what, limit, ignore)).to(device)
