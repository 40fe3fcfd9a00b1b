"""Devices, dtypes and random streams. It tells numpy from CuPy, so that ops and models need not. Internal."""

# isort: skip_file
from tinygrad_gpt.backend.arrays import (
    Array as Array,
    DType as DType,
    Shape as Shape,
    array_module as array_module,
    as_dtype as as_dtype,
    choose_device as choose_device,
    device_module as device_module,
    device_of as device_of,
    erf as erf,
    from_dlpack as from_dlpack,
    is_array as is_array,
    is_float as is_float,
    owner as owner,
    product as product,
    scatter_add as scatter_add,
    sum_to_shape as sum_to_shape,
    to_device as to_device,
    to_numpy as to_numpy,
    wide_dtype as wide_dtype,
    widened as widened,
)
from tinygrad_gpt.backend.gpu import (
    DeviceError as DeviceError,
    free_memory as free_memory,
    peak_memory as peak_memory,
    supports_bfloat16 as supports_bfloat16,
    synchronize as synchronize,
    tf32 as tf32,
    use_gpu as use_gpu,
)
