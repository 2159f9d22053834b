"""Convolution as an implicit matrix product, with the bias, residual and ReLU in its epilogue.

Images are dense and channels-last, and `weight` is stored as (output, row, column, input).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.grad import conv2d_weight

from derainops.ops.triton_utils import (
    ceil_divide,
    dot,
    get_block_size,
    get_dot_precision,
    launch,
    load_float32,
    split_program,
)

# By the size of an element.
_CONFIGS = {
    4: {"BLOCK_PIXELS": 64, "BLOCK_K": 16, "num_warps": 8, "num_stages": 2},
    2: {"BLOCK_PIXELS": 128, "BLOCK_K": 32, "num_warps": 4, "num_stages": 4},
}


@triton.jit
def _conv2d_forward_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, result: tl.tensor,
    pixel_count: int, height: int, width: int, result_height: int, result_width: int,
    padding_y: int, padding_x: int, dilation_y: int, dilation_x: int, INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr, TAPS: tl.constexpr, RELU: tl.constexpr, BLOCK_PIXELS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr, BLOCK_K: tl.constexpr, OPERAND: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    K: tl.constexpr = TAPS * TAPS * INPUTS
    outputs, rest = split_program(tl.program_id(0).to(INDEX), OUTPUTS, BLOCK_OUTPUTS)
    pixels = rest * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    # Pixels past the end repeat the last, so that the loop needs no mask for them.
    clamped = tl.minimum(pixels, pixel_count - 1)
    rows = (clamped // result_width % result_height - padding_y)[:, None]
    columns = (clamped % result_width - padding_x)[:, None]
    images = (clamped // result_width // result_height)[:, None]
    origins = x + ((images * height + rows) * width + columns) * INPUTS
    filters = weight + tl.minimum(outputs, OUTPUTS - 1)[None, :] * K
    total = tl.zeros((BLOCK_PIXELS, BLOCK_OUTPUTS), tl.float32)
    for start in range(0, K, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        if INPUTS % BLOCK_K == 0:
            tap, inputs = start // INPUTS, start % INPUTS + tl.arange(0, BLOCK_K)[None, :]
            inputs = tl.multiple_of(inputs, (1, BLOCK_K))
        else:
            tap, inputs = (inner // INPUTS)[None, :], (inner % INPUTS)[None, :]
        dy, dx = tap // TAPS * dilation_y, tap % TAPS * dilation_x
        mask = (
            (rows + dy >= 0) & (rows + dy < height) & (columns + dx >= 0) & (columns + dx < width)
        )
        if K % BLOCK_K == 0:
            right = tl.load(filters + inner[:, None])
        else:
            mask = mask & (inner < K)[None, :]
            right = tl.load(filters + inner[:, None], (inner < K)[:, None], 0.0)
        left = tl.load(origins + ((dy * width + dx) * INPUTS + inputs), mask, 0.0)
        total = dot(left, right, total, OPERAND, PRECISION)
    offsets = pixels[:, None] * OUTPUTS + outputs[None, :]
    result_mask = (pixels < pixel_count)[:, None] & (outputs < OUTPUTS)[None, :]
    if bias is not None:
        total += load_float32(bias + outputs, outputs < OUTPUTS)[None, :]
    if residual is not None:
        total += load_float32(residual + offsets, result_mask)
    if RELU:
        total = tl.maximum(total, 0.0, tl.PropagateNan.ALL)
    tl.store(result + offsets, total, result_mask)


@triton.jit
def _conv2d_epilogue_backward_kernel(
    grad: tl.tensor, result: tl.tensor, masked_grad: tl.tensor, bias_sums: tl.tensor,
    pixel_count: int, OUTPUTS: tl.constexpr, BLOCK_PIXELS: tl.constexpr, STEPS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient before the ReLU, and this program's part of its sum over the pixels."""
    outputs, block = split_program(tl.program_id(0).to(INDEX), OUTPUTS, BLOCK_OUTPUTS)
    total = tl.zeros((BLOCK_PIXELS, BLOCK_OUTPUTS), tl.float32)
    for step in tl.static_range(STEPS):
        pixels = (block * STEPS + step) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
        offsets = pixels[:, None] * OUTPUTS + outputs[None, :]
        mask = (pixels < pixel_count)[:, None] & (outputs < OUTPUTS)[None, :]
        values = load_float32(grad + offsets, mask)
        if result is not None:
            values = tl.where(load_float32(result + offsets, mask) <= 0, 0.0, values)
        if masked_grad is not None:
            tl.store(masked_grad + offsets, values, mask)
        total += values
    tl.store(bias_sums + block * OUTPUTS + outputs, tl.sum(total, 0), outputs < OUTPUTS)


def _to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _get_dense_buffer(x: Tensor) -> Tensor:
    """`x` if a kernel can write to it, or else a channels-last tensor to copy to it from."""
    is_dense = x.is_contiguous(memory_format=torch.channels_last)
    return x if is_dense else torch.empty_like(x, memory_format=torch.channels_last)


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, result: Tensor,
    saved: Tensor, padding_y: int, padding_x: int, dilation_y: int, dilation_x: int, relu: bool,
) -> None:  # fmt: skip
    batch, output_count, result_height, result_width = result.shape
    pixel_count = batch * result_height * result_width
    target = _get_dense_buffer(result)
    config, block_outputs = _CONFIGS[x.itemsize], get_block_size(output_count, 128)
    operand, precision = get_dot_precision(x.dtype)
    launch(
        _conv2d_forward_kernel,
        ceil_divide(pixel_count, config["BLOCK_PIXELS"]) * ceil_divide(output_count, block_outputs),
        x=_to_channels_last(x),
        weight=_to_channels_last(weight),
        bias=None if bias is None else bias.contiguous(),
        residual=None if residual is None else _to_channels_last(residual),
        result=target,
        pixel_count=pixel_count,
        height=x.shape[2],
        width=x.shape[3],
        result_height=result_height,
        result_width=result_width,
        padding_y=padding_y,
        padding_x=padding_x,
        dilation_y=dilation_y,
        dilation_x=dilation_x,
        INPUTS=x.shape[1],
        OUTPUTS=output_count,
        TAPS=weight.shape[3],
        RELU=relu,
        BLOCK_OUTPUTS=block_outputs,
        OPERAND=operand,
        PRECISION=precision,
        **config,
    )
    if target is not result:
        result.copy_(target)


def backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, grad: Tensor,
    result: Tensor | None, saved: Tensor, d_x: Tensor | None, d_weight: Tensor | None,
    d_bias: Tensor | None, d_residual: Tensor | None, padding_y: int, padding_x: int,
    dilation_y: int, dilation_x: int, relu: bool,
) -> None:  # fmt: skip
    grad = _to_channels_last(grad)
    if relu or d_bias is not None or d_residual is not None:
        grad = _compute_epilogue_gradients(grad, result, d_bias, d_residual)
    if d_x is not None:
        span = weight.shape[3] - 1
        padding = span * dilation_y - padding_y, span * dilation_x - padding_x
        flipped = weight.transpose(0, 1).flip(2, 3)
        forward(grad, flipped, None, None, d_x, saved, *padding, dilation_y, dilation_x, False)
    if d_weight is not None:
        with torch.autocast(x.device.type, enabled=False):
            geometry = 1, (padding_y, padding_x), (dilation_y, dilation_x)
            d_weight.copy_(conv2d_weight(x, weight.shape, grad, *geometry))


def _compute_epilogue_gradients(
    grad: Tensor, result: Tensor | None, d_bias: Tensor | None, d_residual: Tensor | None
) -> Tensor:
    """Fill `d_bias` and `d_residual`, and return the gradient of the bare convolution."""
    output_count = grad.shape[1]
    pixel_count = grad.numel() // output_count
    masked_grad = None if d_residual is None else _get_dense_buffer(d_residual)
    if masked_grad is None and result is not None:
        masked_grad = torch.empty_like(grad)
    block_outputs = get_block_size(output_count, 128)
    block_pixels, steps = 2048 // block_outputs, 8
    block_count = ceil_divide(pixel_count, block_pixels * steps)
    bias_sums = grad.new_empty((block_count, output_count), dtype=torch.float32)
    launch(
        _conv2d_epilogue_backward_kernel,
        block_count * ceil_divide(output_count, block_outputs),
        grad=grad,
        result=None if result is None else _to_channels_last(result),
        masked_grad=masked_grad,
        bias_sums=bias_sums,
        pixel_count=pixel_count,
        OUTPUTS=output_count,
        BLOCK_PIXELS=block_pixels,
        STEPS=steps,
        BLOCK_OUTPUTS=block_outputs,
    )
    if d_bias is not None:
        d_bias.copy_(bias_sums.sum(0))
    if masked_grad is None:
        return grad
    if d_residual is not None and d_residual is not masked_grad:
        d_residual.copy_(masked_grad)
    return masked_grad
