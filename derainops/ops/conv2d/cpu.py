"""The convolutions that the CPU kernel supports, and those on which it is faster than torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from derainops.ops.conv2d.reference import Pair
from derainops.tensors import get_memory_format, is_autocast_active


def is_supported_on_cpu(weight: Tensor, padding: Pair) -> bool:
    kernel_size = weight.shape[2:]
    if kernel_size == (1, 1):
        return padding == (0, 0)
    return kernel_size in ((3, 3), (5, 5)) and min(padding) >= 0


def is_small_on_cpu(x: Tensor, out_channels: int, kernel_size: Sequence[int]) -> bool:
    """A quick test for inputs too small for `prefers_cpu_kernel`, or for the time that it takes."""
    if type(x) is not Tensor or torch.compiler.is_compiling() or not x.is_cpu:
        return False
    element_count, tap_count = x.numel(), kernel_size[0] * kernel_size[1]
    cost = element_count * max(out_channels, 8) * tap_count
    return cost < (1 << 19 if tap_count > 1 and element_count >= 1 << 12 else 1 << 22)


def prefers_cpu_kernel(
    x: Tensor, weight: Tensor, result_shape: Sequence[int], dilation: Pair, has_epilogue: bool
) -> bool:
    out_channels, in_channels, kernel_size, _ = weight.shape
    if x.itemsize < 4 or is_autocast_active(x):
        return False
    if torch.compiler.is_exporting():
        # A condition on the image size would specialise the graph.
        return kernel_size > 1 and in_channels >= 16
    batch_size, _, height, width = result_shape
    pixel_count = batch_size * height * width
    element_count = pixel_count * out_channels
    is_channels_last = get_memory_format(x) == torch.channels_last
    # In these two cases the arithmetic is no faster than torch's. The gain is in memory passes
    # and page faults, and in 1×1 convolutions to very few channels, which torch handles badly.
    if kernel_size == 1:
        is_large = element_count >= (1 << 18 if has_epilogue else 1 << 21)
        is_narrow = out_channels <= 8 and pixel_count >= 1 << 15
        return is_channels_last and in_channels >= 16 and (is_large or is_narrow)
    if in_channels < 8:
        return is_channels_last and out_channels >= 16 and element_count >= 1 << 22
    # The work has to amortise the call, the filter transform and partly filled tiles.
    cost = pixel_count * in_channels * max(out_channels, 8) * kernel_size**2
    return (
        cost >= (1 << 19 if pixel_count >= 512 else 8_000_000)
        and pixel_count >= max(256, min(in_channels, out_channels))
        and height >= 3 * dilation[0]
        and width >= 3 * dilation[1]
    )
