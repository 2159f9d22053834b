"""Channel fusion in Triton: a split reduction over the pixels, then one product with the residual.

The kernels take an image as (pointer, strides), with the axes (batch, channel, pixel).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from derainops.ops.triton_utils import (
    autotune,
    ceil_divide,
    dot,
    get_block_size,
    get_dot_precision,
    launch,
    split_program,
    with_strides,
)

# The reduction is split among about this many programs: four for each multiprocessor of an H100.
_REDUCTION_PROGRAMS = 528


@triton.jit
def _get_tile(
    image: tl.tuple, index: int, channels: tl.tensor, channel_count: int, pixels: tl.tensor,
    pixel_count: int,
) -> tl.tuple:  # fmt: skip
    """The pointers and mask of a tile, shaped as `channels` and `pixels` broadcast."""
    strides = image[1]
    pointers = image[0] + index * strides[0] + (channels * strides[1] + pixels * strides[2])
    return pointers, (channels < channel_count) & (pixels < pixel_count)


@triton.jit
def _load_tile(
    image: tl.tuple, index: int, channels: tl.tensor, channel_count: int, pixels: tl.tensor,
    pixel_count: int,
) -> tl.tensor:  # fmt: skip
    pointers, mask = _get_tile(image, index, channels, channel_count, pixels, pixel_count)
    return tl.load(pointers, mask, 0.0)


@autotune(
    [{"num_warps": 8, "num_stages": 2}, {"num_warps": 8, "num_stages": 3}],
    key=["A_CHANNELS", "B_CHANNELS", "OPERAND", "PRECISION"],
)
@triton.jit
def _channel_fusion_products_kernel(
    a: tl.tuple, b: tl.tuple, partial_sums: tl.tensor, pixel_count: int, split_count: int,
    split_size: int, A_CHANNELS: tl.constexpr, B_CHANNELS: tl.constexpr, BLOCK_A: tl.constexpr,
    BLOCK_B: tl.constexpr, BLOCK_PIXELS: tl.constexpr, OPERAND: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """One split's part of `a @ b.mT`. `b` is the left operand, because `a` may be narrow."""
    a_channels, rest = split_program(tl.program_id(0).to(INDEX), A_CHANNELS, BLOCK_A)
    b_channels, split = split_program(rest, B_CHANNELS, BLOCK_B)
    index, first_pixel = split // split_count, split % split_count * split_size
    total = tl.zeros((BLOCK_B, BLOCK_A), tl.float32)
    for start in range(0, split_size, BLOCK_PIXELS):
        pixels = first_pixel + start + tl.arange(0, BLOCK_PIXELS)
        left = _load_tile(b, index, b_channels[:, None], B_CHANNELS, pixels[None, :], pixel_count)
        right = _load_tile(a, index, a_channels[None, :], A_CHANNELS, pixels[:, None], pixel_count)
        total = dot(left, right, total, OPERAND, PRECISION)
    offsets = (split * A_CHANNELS + a_channels[None, :]) * B_CHANNELS + b_channels[:, None]
    mask = (a_channels < A_CHANNELS)[None, :] & (b_channels < B_CHANNELS)[:, None]
    tl.store(partial_sums + offsets, total, mask)


@triton.jit
def _add_product(
    total: tl.tensor, matrix: tl.tensor, source: tl.tuple, index: int, channels: tl.tensor,
    pixels: tl.tensor, pixel_count: int, CHANNELS: tl.constexpr, SOURCE_CHANNELS: tl.constexpr,
    BLOCK_K: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`total + (matrix @ source).T`, for a dense (batch, CHANNELS, SOURCE_CHANNELS) `matrix`."""
    rows = matrix + (index * CHANNELS + channels) * SOURCE_CHANNELS
    for start in range(0, SOURCE_CHANNELS, BLOCK_K):
        inner = (start + tl.arange(0, BLOCK_K)).to(pixels.dtype)
        left = _load_tile(
            source, index, inner[None, :], SOURCE_CHANNELS, pixels[:, None], pixel_count
        )
        mask = (inner < SOURCE_CHANNELS)[:, None] & (channels < CHANNELS)[None, :]
        right = tl.load(rows[None, :] + inner[:, None], mask, 0.0)
        total = dot(left, right, total, OPERAND, PRECISION)
    return total


@autotune(
    [
        {"BLOCK_PIXELS": 64, "num_warps": 8, "num_stages": 2},
        {"BLOCK_PIXELS": 64, "num_warps": 4, "num_stages": 3},
        {"BLOCK_PIXELS": 128, "num_warps": 8, "num_stages": 3},
    ],
    key=["CHANNELS", "EXTRA_CHANNELS", "OPERAND", "PRECISION", "is_large"],
)
@triton.jit
def _channel_fusion_mix_kernel(
    matrix: tl.tensor, source: tl.tuple, beta: tl.tensor, extra_matrix: tl.tensor,
    extra_source: tl.tuple, result: tl.tuple, pixel_count: int, is_large: int,
    CHANNELS: tl.constexpr, EXTRA_CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_PIXELS: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr, WIDE_OPERAND: tl.constexpr,
    WIDE_PRECISION: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """`source + beta * matrix @ source + extra_matrix @ extra_source`; either part is optional."""
    channels, rest = split_program(tl.program_id(0).to(INDEX), CHANNELS, BLOCK_CHANNELS)
    pixels, index = split_program(rest, pixel_count, BLOCK_PIXELS)
    total = tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), tl.float32)
    if source is not None:
        total = _add_product(
            total, matrix, source, index, channels, pixels, pixel_count, CHANNELS, CHANNELS,
            BLOCK_K, OPERAND, PRECISION,
        )  # fmt: skip
        total *= tl.load(beta).to(tl.float32)
    if extra_source is not None:
        total = _add_product(
            total, extra_matrix, extra_source, index, channels, pixels, pixel_count, CHANNELS,
            EXTRA_CHANNELS, 16 if EXTRA_CHANNELS <= 16 else 32, WIDE_OPERAND, WIDE_PRECISION,
        )  # fmt: skip
    if source is not None:
        residual = _load_tile(
            source, index, channels[None, :], CHANNELS, pixels[:, None], pixel_count
        )
        total += residual.to(tl.float32)
    pointers, mask = _get_tile(
        result, index, channels[None, :], CHANNELS, pixels[:, None], pixel_count
    )
    tl.store(pointers, total, mask)


def _flatten(x: Tensor | None) -> tuple[Tensor, tuple[int, ...]] | None:
    return with_strides(None if x is None else x.flatten(2))


def _compute_channel_products(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """`a @ b.mT` over the pixels, in float32."""
    (batch, a_channels, height, width), b_channels = a.shape, b.shape[1]
    dtype = torch.promote_types(a.dtype, b.dtype)
    block_a, block_b = get_block_size(a_channels, 64), get_block_size(b_channels, 128)
    tile_count = batch * ceil_divide(a_channels, block_a) * ceil_divide(b_channels, block_b)
    split_size = 256 * ceil_divide(
        height * width, 256 * ceil_divide(_REDUCTION_PROGRAMS, tile_count)
    )
    split_count = ceil_divide(height * width, split_size)
    partial_sums = a.new_empty((batch, split_count, a_channels, b_channels), dtype=torch.float32)
    operand, precision = get_dot_precision(dtype)
    launch(
        _channel_fusion_products_kernel,
        tile_count * split_count,
        a=_flatten(a),
        b=_flatten(b),
        partial_sums=partial_sums,
        pixel_count=height * width,
        split_count=split_count,
        split_size=split_size,
        A_CHANNELS=a_channels,
        B_CHANNELS=b_channels,
        BLOCK_A=block_a,
        BLOCK_B=block_b,
        BLOCK_PIXELS=128 // dtype.itemsize,
        OPERAND=operand,
        PRECISION=precision,
    )
    return torch.sum(partial_sums, 1, out=out)


def _mix_channels(
    result: Tensor,
    gated: tuple[Tensor, Tensor, Tensor] | None,
    extra: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Run the mix kernel on `gated`, (matrix, source, beta), and `extra`, (matrix, source)."""
    batch, channel_count, height, width = result.shape
    matrix, source, beta = gated or (None, None, None)
    extra_matrix, extra_source = extra or (None, None)
    operand, precision = get_dot_precision(result.dtype)
    wide_operand, wide_precision = get_dot_precision(result.dtype, wide_range=True)
    block = get_block_size(channel_count, 128)
    tile_count = batch * ceil_divide(channel_count, block)
    launch(
        _channel_fusion_mix_kernel,
        lambda config: tile_count * ceil_divide(height * width, config["BLOCK_PIXELS"]),
        matrix=None if matrix is None else matrix.to(result.dtype).contiguous(),
        source=_flatten(source),
        beta=beta,
        extra_matrix=None if extra_matrix is None else extra_matrix.contiguous(),
        extra_source=_flatten(extra_source),
        result=_flatten(result),
        pixel_count=height * width,
        is_large=int(batch * height * width > 2**15),
        CHANNELS=channel_count,
        EXTRA_CHANNELS=0 if extra_source is None else extra_source.shape[1],
        BLOCK_CHANNELS=block,
        BLOCK_K=get_block_size(channel_count, 128 // result.itemsize),
        OPERAND=operand,
        PRECISION=precision,
        WIDE_OPERAND=wide_operand,
        WIDE_PRECISION=wide_precision,
    )


def _multiply(left: Tensor | None, right: Tensor) -> Tensor:
    """`left @ right` in float32; `left` is the identity if None."""
    if left is None:
        return right
    # `matmul` selects its algorithm, and so its rounding, by whether `left` requires a gradient.
    with torch.autocast(right.device.type, enabled=False):
        return torch.bmm(left.float().expand(len(right), -1, -1), right)


def _compute_weights(projection: Tensor | None, products: Tensor, scale: float) -> Tensor:
    logits = _multiply(projection, products)
    return (logits if scale == 1 else scale * logits).softmax(-1)


def forward(
    features: Tensor, guide: Tensor, beta: Tensor, projection: Tensor | None, result: Tensor,
    products: Tensor, scale: float,
) -> None:  # fmt: skip
    _compute_channel_products(guide, features, out=products)
    _mix_channels(result, (_compute_weights(projection, products, scale), features, beta))


def backward(
    features: Tensor, guide: Tensor, beta: Tensor, projection: Tensor | None, grad: Tensor,
    result: None, products: Tensor, d_features: Tensor | None, d_guide: Tensor | None,
    d_beta: Tensor | None, d_projection: Tensor | None, scale: float,
) -> None:  # fmt: skip
    # The C × C matrices are small enough to leave to torch.
    weights = _compute_weights(projection, products, scale)
    weighted = weights * _compute_channel_products(grad, features)
    gain = scale * beta.float().reshape(())
    d_logits = gain * (weighted - weights * weighted.sum(-1, keepdim=True))
    d_products = _multiply(None if projection is None else projection.T, d_logits)
    if d_features is not None:
        _mix_channels(d_features, (weights.mT, grad, beta), (d_products.mT, guide))
    if d_guide is not None:
        _mix_channels(d_guide, None, (d_products, features))
    if d_beta is not None:
        d_beta.copy_(weighted.sum())
    if d_projection is not None:
        d_projection.copy_(_multiply(d_logits, products.mT).sum(0))
