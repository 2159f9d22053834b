"""Access to one row or column, a "line", of an image.

A kernel takes an image as (pointer, strides), with the axes (batch, channel, line, position). Its
`line` is the tuple (image index, line index, length).
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from derainops.ops.triton_utils import ceil_divide, get_block_size, launch, split_program


@triton.jit
def locate_block(
    line_count: int, length: int, channel_count: int, POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr, INDEX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This program's line, positions and channels."""
    channels, rest = split_program(tl.program_id(0).to(INDEX), channel_count, CHANNELS)
    positions, rest = split_program(rest, length, POSITIONS)
    return (rest // line_count, rest % line_count, length), positions, channels


@triton.jit
def get_pointers(
    image: tl.tuple, line: tl.tuple, positions: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    strides = image[1]
    origin = image[0] + (line[0] * strides[0] + line[1] * strides[2])
    return origin + (positions * strides[3] + channels * strides[1])


@triton.jit
def load_plane(image: tl.tuple, line: tl.tuple, positions: tl.tensor, channel: int) -> tl.tensor:
    """One channel in float32. Past the line's end it is 1, which is safe to divide by."""
    pointers = get_pointers(image, line, positions, channel)
    return tl.load(pointers, positions < line[2], other=1.0).to(tl.float32)


@triton.jit
def store_plane(
    image: tl.tuple, line: tl.tuple, positions: tl.tensor, channel: int, values: tl.tensor
) -> None:
    tl.store(get_pointers(image, line, positions, channel), values, positions < line[2])


@triton.jit
def load_block(
    image: tl.tuple, line: tl.tuple, positions: tl.tensor, channels: tl.tensor, channel_count: int
) -> tl.tensor:
    """(positions, channels) in the image's dtype, and 0 outside the image."""
    mask = (positions < line[2])[:, None] & (channels < channel_count)[None, :]
    return tl.load(get_pointers(image, line, positions[:, None], channels[None, :]), mask, 0.0)


@triton.jit
def store_block(
    image: tl.tuple, line: tl.tuple, positions: tl.tensor, channels: tl.tensor, channel_count: int,
    values: tl.tensor,
) -> None:  # fmt: skip
    mask = (positions < line[2])[:, None] & (channels < channel_count)[None, :]
    tl.store(get_pointers(image, line, positions[:, None], channels[None, :]), values, mask)


@triton.jit
def _criss_cross_copy_kernel(
    source: tl.tuple, target: tl.tuple, line_count: int, length: int, CHANNEL_COUNT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    line, positions, channels = locate_block(
        line_count, length, CHANNEL_COUNT, BLOCK_M, BLOCK_C, INDEX
    )
    values = load_block(source, line, positions, channels, CHANNEL_COUNT)
    store_block(target, line, positions, channels, CHANNEL_COUNT, values)


def launch_on_lines(
    kernel: Any,
    images: dict[str, Tensor | None],
    columns: bool,
    programs_per_block: int = 1,
    programs_per_line: int | None = None,
    **arguments: Any,
) -> None:
    """Run `kernel` on each row or column, by default for each `BLOCK_M` of its positions."""
    first = next(iter(images.values()))
    assert first is not None
    batch, _, height, width = first.shape
    line_count, length = (width, height) if columns else (height, width)
    if programs_per_line is None:
        programs_per_line = programs_per_block * ceil_divide(length, arguments["BLOCK_M"])
    for name, x in images.items():
        if x is None:
            arguments[name] = None
        else:
            n, c, h, w = x.stride()
            arguments[name] = x, ((n, c, w, h) if columns else (n, c, h, w))
    grid = batch * line_count * programs_per_line
    launch(kernel, grid, line_count=line_count, length=length, **arguments)


def copy_image(source: Tensor, target: Tensor) -> Tensor:
    """`target.copy_(source)`, coalesced on both sides when the layouts differ."""
    batch, channel_count, height, width = source.shape
    images: dict[str, Tensor | None] = {"source": source, "target": target}
    if source.stride(2) == width * source.stride(3):
        # One long row leaves no partial block at the end of each short one.
        shape = batch, channel_count, 1, height * width
        images = {"source": source.view(shape), "target": target.view(shape)}
    block = get_block_size(channel_count, 64)
    launch_on_lines(
        _criss_cross_copy_kernel,
        images,
        columns=False,
        programs_per_block=ceil_divide(channel_count, block),
        CHANNEL_COUNT=channel_count,
        BLOCK_M=64,
        BLOCK_C=block,
    )
    return target


def is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 or x.shape[1] == 1


def empty_channels_last(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.channels_last)


def to_channels_last(x: Tensor, scratch: Tensor | None = None) -> Tensor:
    """`x`, or a copy of it whose columns can be read with coalesced loads.

    The copy takes the memory of `scratch`, a dense tensor like `x` that is written only later.
    """
    if is_channels_last(x):
        return x
    if scratch is None:
        return copy_image(x, empty_channels_last(x))
    _, channel_count, height, width = x.shape
    strides = height * width * channel_count, 1, width * channel_count, channel_count
    return copy_image(x, scratch.as_strided(x.shape, strides))
