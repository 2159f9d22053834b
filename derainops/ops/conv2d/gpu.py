"""Chooses between cuDNN and the Triton kernel, and calls cuDNN's fused convolutions."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from derainops.ops.conv2d import reference
from derainops.ops.conv2d.reference import Pair
from derainops.tensors import get_memory_format, is_autocast_active

#: For each convolution that has been timed, whether the Triton kernel was the faster.
_kernel_is_faster: dict[Hashable, bool] = {}


def is_supported_on_gpu(weight: Tensor, padding: Pair) -> bool:
    return weight.shape[2] == weight.shape[3] and min(padding) >= 0


def get_compute_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if is_autocast_active(x) else x.dtype


def is_kernel_candidate(x: Tensor, residual: Tensor | None) -> bool:
    """Whether to time the kernel. The choice affects rounding, so it is opt-in, as cuDNN's is."""
    dtype = get_compute_dtype(x)
    return (
        torch.backends.cudnn.benchmark
        and dtype.itemsize == 2
        # Under autocast a float32 residual gives a float32 result.
        and (residual is None or residual.dtype == dtype)
        and get_memory_format(x) == torch.channels_last
    )


def is_kernel_faster(
    key: Hashable, run_kernel: Callable[[], Tensor], run_cudnn: Callable[[], Tensor]
) -> bool:
    """Time both forward passes on the first call with `key`. A graph capture cannot time them."""
    if key not in _kernel_is_faster and not torch.cuda.is_current_stream_capturing():
        with torch.no_grad():
            _kernel_is_faster[key] = _time_on_device(run_kernel) < _time_on_device(run_cudnn)
    return _kernel_is_faster.get(key, False)


def _time_on_device(run: Callable[[], Tensor]) -> float:
    from triton.testing import do_bench

    return do_bench(run, warmup=1, rep=2, return_mode="median")


def convolve_with_cudnn(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, padding: Pair,
    dilation: Pair, relu: bool,
) -> Tensor:  # fmt: skip
    """One fused cuDNN call where there is one, or else the reference's separate calls."""
    if not (relu and _can_fuse_in_cudnn(x, weight, bias, residual)):
        return reference.conv2d(
            x, weight, bias, padding=padding, dilation=dilation, residual=residual, relu=relu
        )
    arguments = None if bias is None else bias.contiguous(), (1, 1), padding, dilation, 1
    if residual is None:
        return torch.cudnn_convolution_relu(x, weight, *arguments)
    return torch.cudnn_convolution_add_relu(x, weight, residual, 1, *arguments)


def _can_fuse_in_cudnn(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
) -> bool:
    tensors = [tensor for tensor in (x, weight, bias, residual) if tensor is not None]
    return (
        torch.backends.cudnn.enabled
        and torch.version.hip is None
        and x.dtype != torch.float64
        # The fused calls have no derivative or autocast rule, and ignore the deterministic flags.
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        and not is_autocast_active(x)
        and not (torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled())
        # They can be slower on other channel counts, and can fail on an aliased residual.
        and weight.shape[0] % 8 == weight.shape[1] % 8 == 0
        and residual is not x
        and get_memory_format(x) == torch.channels_last
    )
