"""Conversions between memory formats on the CPU kernel, which is faster than torch's copy."""

from typing import Any

import torch
from torch import Tensor

from derainops import torch_internals
from derainops.backends import cpu
from derainops.tensors import get_memory_format


def copy_image(x: Tensor, out: Tensor) -> Tensor:
    """`out.copy_(x)` for CPU images of the same shape and dtype, outside autograd."""
    is_supported = x.dtype in (torch.float32, torch.float64) and x.numel() > 0
    if not is_supported or torch_internals.is_tracing() or not torch_internals.is_plain_tensor(x):
        return out.copy_(x)
    cpu.launch("copy_image", (x,), (out,), ())
    return out


def to_memory_format(x: Tensor, memory_format: torch.memory_format) -> Tensor:
    """`x.contiguous(memory_format)` for a CPU image. Its gradient returns to the format of `x`."""
    if x.is_contiguous(memory_format=memory_format):
        return x
    return _ToMemoryFormat.apply(x, memory_format)


class _ToMemoryFormat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, memory_format: torch.memory_format) -> Tensor:
        ctx.input_format = get_memory_format(x)
        return copy_image(x, torch.empty_like(x, memory_format=memory_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if not torch_internals.is_plain_tensor(grad):
            return grad, None
        return to_memory_format(grad, ctx.input_format), None
