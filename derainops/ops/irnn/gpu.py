"""The buffers and reductions that the Triton and the CUDA kernels share."""

from collections.abc import Callable

import torch
from torch import Tensor

from derainops.tensors import allocate_like


def forward(
    launch_scan: Callable[..., None], x: Tensor, weight: Tensor, bias: Tensor | None,
    result: Tensor, saved: Tensor,
) -> None:  # fmt: skip
    bias = None if bias is None else bias.float().contiguous()
    launch_scan(x, weight.float().contiguous(), bias, result)


def backward(
    launch_scan_backward: Callable[..., None], x: Tensor, weight: Tensor, bias: Tensor | None,
    grad: Tensor, result: Tensor, saved: Tensor, d_x: Tensor | None, d_weight: Tensor | None,
    d_bias: Tensor | None,
) -> None:  # fmt: skip
    batch, channel_count, height, width = x.shape
    d_x = allocate_like(x) if d_x is None else d_x
    accumulator = d_x if d_x.dtype == torch.float32 else torch.empty_like(d_x, dtype=torch.float32)
    # Each line has its own element: without atomics, the gradients are deterministic.
    parameter_sums = accumulator.new_zeros(2, 4, channel_count, batch * max(height, width))
    weight = weight.float().contiguous()
    launch_scan_backward(grad, result, weight, accumulator, d_x, parameter_sums)
    for gradient, total in zip((d_weight, d_bias), parameter_sums.sum(3), strict=True):
        if gradient is not None:
            gradient.copy_(total)
