from functools import partial
from typing import Literal

import torch
from torch import Tensor

from derainops import validation
from derainops.backends.dispatch import get_forced_backend
from derainops.buffer_pool import allocate_image
from derainops.ops.conv2d import gpu, reference
from derainops.ops.conv2d.cpu import is_supported_on_cpu, prefers_cpu_kernel
from derainops.ops.conv2d.reference import Pair
from derainops.registration import FusedOp, trace_as_leaf
from derainops.tensors import get_memory_format, is_autocast_active
from derainops.torch_internals import is_function_transform_active, is_tracing


def _get_result_shape(x: Tensor, weight: Tensor, padding: Pair, dilation: Pair) -> tuple[int, ...]:
    batch_size, _, height, width = x.shape
    out_channels, _, kernel_height, kernel_width = weight.shape
    return (
        batch_size,
        out_channels,
        height + 2 * padding[0] - dilation[0] * (kernel_height - 1),
        width + 2 * padding[1] - dilation[1] * (kernel_width - 1),
    )


def _allocate_outputs(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *options: int
) -> tuple[Tensor, Tensor]:
    pad_y, pad_x, dilation_y, dilation_x, _ = options
    shape = _get_result_shape(x, weight, (pad_y, pad_x), (dilation_y, dilation_x))
    # As in torch, channels-last weights also make the result channels-last.
    memory_format = get_memory_format(x)
    if memory_format == torch.contiguous_format:
        memory_format = get_memory_format(weight)
    return allocate_image(x, shape, memory_format), x.new_empty(0)


def _run_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *options: int
) -> Tensor:
    pad_y, pad_x, dilation_y, dilation_x, relu = options
    padding, dilation = (pad_y, pad_x), (dilation_y, dilation_x)
    return reference.conv2d(
        x, weight, bias, padding=padding, dilation=dilation, residual=residual, relu=bool(relu)
    )


_OP = FusedOp(
    "conv2d",
    tensors=("x", "weight", "bias?", "residual?"),
    # step_y and step_x are the dilation. Exported programs store these names.
    options=("int pad_y", "int pad_x", "int step_y", "int step_x", "bool relu"),
    reference=_run_reference,
    allocate=_allocate_outputs,
    # Without a ReLU the caller may modify the result in place, as with torch's convolution.
    needs_result=lambda pad_y, pad_x, dilation_y, dilation_x, relu, backend: relu,
    gpu_kernels={"triton": "derainops.ops.conv2d.triton"},
)


@trace_as_leaf
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding: int | Pair = 0,
    dilation: int | Pair = 1,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """`relu(conv(x, weight) + bias + residual)` at stride 1, in one pass where that is faster."""
    padding, dilation = _to_pair(padding), _to_pair(dilation)
    arguments = x, weight, bias, residual, padding, dilation, relu
    implementation = _select_implementation(*arguments)
    if implementation == "reference":
        return _run_reference(x, weight, bias, residual, *padding, *dilation, relu)
    validation.check_image("x", x, weight.shape[1])
    if bias is not None:
        validation.check_shape("bias", bias, weight.shape[:1])
    if residual is not None:
        result_shape = _get_result_shape(x, weight, padding, dilation)
        validation.check_shape("residual", residual, result_shape)
    validation.check_same_device_and_dtype(x=x, weight=weight, bias=bias, residual=residual)
    if implementation == "kernel":
        return _run_kernel(*arguments)
    run_kernel, run_cudnn = (partial(f, *arguments) for f in (_run_kernel, gpu.convolve_with_cudnn))
    if (
        gpu.is_kernel_candidate(x, residual)
        and _OP.select_backend("auto", x.device, x.dtype) == "triton"
    ):
        epilogue = bias is None, residual is None, relu, torch.is_grad_enabled()
        key = x.device, gpu.get_compute_dtype(x), x.shape, weight.shape, padding, dilation, epilogue
        if gpu.is_kernel_faster(key, run_kernel, run_cudnn):
            return run_kernel()
    return run_cudnn()


def _to_pair(value: int | Pair) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[1])


def _run_kernel(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, padding: Pair,
    dilation: Pair, relu: bool,
) -> Tensor:  # fmt: skip
    if x.is_cuda and is_autocast_active(x):
        dtype = gpu.get_compute_dtype(x)
        x, weight = x.to(dtype), weight.to(dtype)
    return _OP(x, weight, bias, residual, *padding, *dilation, relu)


def _select_implementation(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, padding: Pair,
    dilation: Pair, relu: bool,
) -> Literal["reference", "kernel", "fastest on the GPU"]:  # fmt: skip
    forced_backend = get_forced_backend()
    if x.dim() != 4 or weight.dim() != 4 or forced_backend == "reference":
        return "reference"
    on_gpu = forced_backend == "triton" or (x.is_cuda and forced_backend != "cpu")
    if not (gpu.is_supported_on_gpu if on_gpu else is_supported_on_cpu)(weight, padding):
        return "reference"
    result_shape = _get_result_shape(x, weight, padding, dilation)
    if result_shape[2] < 1 or result_shape[3] < 1:
        return "reference"  # torch raises the error.
    if forced_backend in ("cpu", "triton"):
        return "kernel"
    if on_gpu:
        # A compiler fuses the epilogue by itself, and a tracer has to see portable operators.
        is_eager = not (is_tracing() or is_function_transform_active())
        return "fastest on the GPU" if is_eager and len(x) else "reference"
    has_epilogue = relu or residual is not None
    is_faster = x.is_cpu and prefers_cpu_kernel(x, weight, result_shape, dilation, has_epilogue)
    return "kernel" if is_faster else "reference"
