"""Every kernel, and the entry point through which it is compiled."""

from __future__ import annotations

from .launch import DTYPES, Kernel

RMS_NORM_FORWARD = Kernel("row_norms.cu", "rms_norm_forward", "RowNormForward", 2)
RMS_NORM_BACKWARD = Kernel("row_norms.cu", "rms_norm_backward", "RowNormBackward")
LAYER_NORM_FORWARD = Kernel("row_norms.cu", "layer_norm_forward", "RowNormForward", 2)
LAYER_NORM_BACKWARD = Kernel("row_norms.cu", "layer_norm_backward", "RowNormBackward")
MASK_ADD_FORWARD = Kernel("masks.cu", "mask_add_forward", "Masks")
MASK_ADD_BACKWARD = Kernel("masks.cu", "mask_add_backward", "Masks")
SOFTMAX_FORWARD = Kernel("masks.cu", "masked_softmax_forward", "Masks")
SOFTMAX_BACKWARD = Kernel("masks.cu", "masked_softmax_backward", "Masks")
SUM_PARTS = Kernel("sums.cu", "sum_parts", "SumParts", 2, is_per_dtype=False)
SUM_PLANES = Kernel("channel_sums.cu", "sum_planes", "ChannelSums")
SUM_COLUMNS = Kernel("channel_sums.cu", "sum_columns", "ChannelSums")
FINISH_CHANNEL_SUMS = Kernel("channel_sums.cu", "finish_channel_sums", "ChannelSums", 2, is_per_dtype=False)
NORMALISE = Kernel("channel_map.cu", "batch_norm_normalise", "ChannelMap")
INPUT_GRADIENT = Kernel("channel_map.cu", "batch_norm_input_gradient", "ChannelMap")

INSTANCES = [
    (kernel, dtype)
    for kernel in list(globals().values())
    if isinstance(kernel, Kernel)
    for dtype in (DTYPES if kernel.is_per_dtype else DTYPES[:1])
]


def entry_name(kernel: Kernel, dtype: str) -> str:
    return f"{kernel.function}_{dtype if kernel.is_per_dtype else 'any'}"


def entry_source(kernel: Kernel, dtype: str) -> str:
    """Return the source of the `__global__` function, which must follow an include of the kernel's source."""
    function = f"{kernel.function}<k{dtype.capitalize()}>" if kernel.is_per_dtype else kernel.function
    return (
        f'extern "C" __global__ void __launch_bounds__(kMostThreads, {kernel.blocks_per_multiprocessor})\n'
        f"{entry_name(kernel, dtype)}(const {kernel.parameters} p) {{ {function}(p); }}\n"
    )
