"""The IRNN in Triton.

A program loads a (line, channel, step) tile, which is coalesced whichever axis is contiguous, and
scans its steps in registers by halving it recursively. An image is (pointer, strides), with the
axes (batch, channel, step, line).
"""

from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from derainops.ops.irnn import gpu
from derainops.ops.triton_utils import autotune, ceil_divide, launch, load_float32, with_strides

_TUNING_KEY = ["CHANNELS", "is_large"]
# Each thread scans one lane, which is one line of one channel.
_CONFIGS = [
    {"LANES": 64, "STEPS": 16, "num_warps": 2, "STAGES": 3},
    {"LANES": 32, "STEPS": 16, "num_warps": 1, "STAGES": 3},
    {"LANES": 32, "STEPS": 32, "num_warps": 1, "STAGES": 2},
]
_BACKWARD_CONFIG = {"LANES": 32, "STEPS": 16, "num_warps": 1, "STAGES": 3}


@triton.jit
def _split_steps(tile: tl.tensor, REVERSED: tl.constexpr) -> tl.tuple:
    """The two halves of a tile's steps, in the order in which they are scanned."""
    pairs = tile.reshape(tile.shape[0], tile.shape[1], 2, tile.shape[2] // 2)
    first, second = pairs.permute(0, 1, 3, 2).split()
    if REVERSED:
        first, second = second, first
    return first, second


@triton.jit
def _join_steps(first: tl.tensor, second: tl.tensor, REVERSED: tl.constexpr) -> tl.tensor:
    if REVERSED:
        first, second = second, first
    pairs = tl.join(first, second).permute(0, 1, 3, 2)
    return pairs.reshape(first.shape[0], first.shape[1], 2 * first.shape[2])


@triton.jit
def _scan_tile(
    tile: tl.tensor, state: tl.tensor, weight: tl.tensor, REVERSED: tl.constexpr
) -> tl.tuple:
    """The tile's states, and the last of them."""
    if tile.shape[2] == 1:
        state = tl.maximum(weight * state + tile, 0.0, tl.PropagateNan.ALL)
        states = state
    else:
        first, second = _split_steps(tile, REVERSED)
        first, state = _scan_tile(first, state, weight, REVERSED)
        second, state = _scan_tile(second, state, weight, REVERSED)
        states = _join_steps(first, second, REVERSED)
    return states, state


@triton.jit
def _scan_tile_backward(
    grads: tl.tensor, states: tl.tensor, carried: tl.tuple, weight: tl.tensor,
    REVERSED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The gradients of the tile's inputs. `carried` holds the last, and the parameters' sums."""
    if grads.shape[2] == 1:
        following, d_weight, d_bias = carried
        d_inputs = tl.where(states <= 0, 0.0, grads + weight * following)
        following = tl.where(states < 0, 0.0, following)
        carried = d_inputs, d_weight + states * following, d_bias + following
    else:
        first, second = _split_steps(grads, REVERSED)
        first_states, second_states = _split_steps(states, REVERSED)
        first, carried = _scan_tile_backward(first, first_states, carried, weight, REVERSED)
        second, carried = _scan_tile_backward(second, second_states, carried, weight, REVERSED)
        d_inputs = _join_steps(first, second, REVERSED)
    return d_inputs, carried


@triton.jit
def _locate_lanes(
    group: tl.tensor, line_block: tl.tensor, channel_count: int, line_count: int,
    LANES: tl.constexpr, CHANNELS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A program's image index, (1, C, 1) channels, (L, 1, 1) lines, and the mask of both."""
    channel_blocks = tl.cdiv(channel_count, CHANNELS)
    channels = (group % channel_blocks * CHANNELS + tl.arange(0, CHANNELS))[None, :, None]
    lines = (line_block * (LANES // CHANNELS) + tl.arange(0, LANES // CHANNELS))[:, None, None]
    mask = (channels < channel_count) & (lines < line_count)
    return group // channel_blocks, channels, lines, mask


@triton.jit
def _get_pointers(
    image: tl.tuple, lanes: tl.tuple, channel_offset: int, steps: tl.tensor
) -> tl.tensor:
    index, channels, lines, _ = lanes
    strides = image[1]
    origin = image[0] + index * strides[0] + (channel_offset + channels) * strides[1]
    return origin + lines * strides[3] + steps * strides[2]


@triton.jit
def _get_steps(
    tile_index: tl.tensor, length: int, REVERSED: tl.constexpr, STEPS: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    first = (tl.cdiv(length, STEPS) - 1 - tile_index if REVERSED else tile_index) * STEPS
    return (first + tl.arange(0, STEPS)).to(INDEX)[None, None, :]


@triton.jit
def _get_direction(HORIZONTAL: tl.constexpr, REVERSED: tl.constexpr) -> int:
    """The index among up, right, down and left."""
    return 1 + 2 * REVERSED if HORIZONTAL else 2 - 2 * REVERSED


@triton.jit
def _scan_lines(
    x: tl.tuple, result: tl.tuple, weights: tl.tensor, biases: tl.tensor, lanes: tl.tuple,
    channel_count: int, length: int, is_reversed: tl.tensor, HORIZONTAL: tl.constexpr,
    STEPS: tl.constexpr, STAGES: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    _, channels, _lines, lane_mask = lanes
    for REVERSED in tl.static_range(2):
        if is_reversed == REVERSED:
            offset = _get_direction(HORIZONTAL, REVERSED) * channel_count
            weight = load_float32(weights + offset + channels, channels < channel_count)
            if biases is not None:
                bias = load_float32(biases + offset + channels, channels < channel_count)
            state = tl.zeros(lane_mask.shape, tl.float32)
            for tile_index in tl.range(tl.cdiv(length, STEPS), num_stages=STAGES):
                steps = _get_steps(tile_index, length, REVERSED, STEPS, INDEX)
                mask = lane_mask & (steps < length)
                inputs = load_float32(_get_pointers(x, lanes, 0, steps), mask)
                if biases is not None:
                    # A line's first element has no bias; nor has padding, so the state stays 0.
                    inputs += tl.where(steps < length - 1 if REVERSED else steps > 0, bias, 0.0)
                states, state = _scan_tile(inputs, state, weight, REVERSED)
                pointers = _get_pointers(result, lanes, offset, steps)
                tl.store(pointers, states, mask, eviction_policy="evict_first")


@autotune(_CONFIGS, _TUNING_KEY)
@triton.jit
def _irnn_forward_kernel(
    x: tl.tuple, result: tl.tuple, x_transposed: tl.tuple, result_transposed: tl.tuple,
    weights: tl.tensor, biases: tl.tensor, channel_count: int, height: int, width: int,
    is_large: int, CHANNELS: tl.constexpr, LANES: tl.constexpr, STEPS: tl.constexpr,
    STAGES: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """All four directions. Those that read the same channels are adjacent, and share them in L2."""
    program = tl.program_id(0).to(INDEX)
    row_blocks = tl.cdiv(height, LANES // CHANNELS)
    block_count = row_blocks + tl.cdiv(width, LANES // CHANNELS)
    group, block = program // 2 // block_count, program // 2 % block_count
    if block < row_blocks:
        rows = _locate_lanes(group, block, channel_count, height, LANES, CHANNELS)
        _scan_lines(
            x_transposed, result_transposed, weights, biases, rows, channel_count, width,
            program % 2, True, STEPS, STAGES, INDEX,
        )  # fmt: skip
    else:
        columns = _locate_lanes(group, block - row_blocks, channel_count, width, LANES, CHANNELS)
        _scan_lines(
            x, result, weights, biases, columns, channel_count, height, program % 2, False, STEPS,
            STAGES, INDEX,
        )  # fmt: skip


# Not autotuned: the horizontal launch updates `accumulator` in place.
@triton.jit
def _irnn_backward_kernel(
    grad: tl.tuple, result: tl.tuple, accumulator: tl.tuple, d_x: tl.tuple,
    parameter_sums: tl.tuple, weights: tl.tensor, channel_count: int, length: int, line_count: int,
    HORIZONTAL: tl.constexpr, CHANNELS: tl.constexpr, LANES: tl.constexpr, STEPS: tl.constexpr,
    STAGES: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Both directions of one axis. The last of the four writes the total to `d_x`."""
    program, block_count = tl.program_id(0).to(INDEX), tl.cdiv(line_count, LANES // CHANNELS)
    lanes = _locate_lanes(
        program // block_count, program % block_count, channel_count, line_count, LANES, CHANNELS
    )
    index, channels, lines, lane_mask = lanes
    for REVERSED in tl.static_range(2):
        offset = _get_direction(HORIZONTAL, REVERSED) * channel_count
        weight = load_float32(weights + offset + channels, channels < channel_count)
        zeros = tl.zeros(lane_mask.shape, tl.float32)
        carried = zeros, zeros, zeros
        for tile_index in tl.range(tl.cdiv(length, STEPS), num_stages=STAGES):
            steps = _get_steps(tile_index, length, 1 - REVERSED, STEPS, INDEX)
            mask = lane_mask & (steps < length)
            grads = load_float32(_get_pointers(grad, lanes, offset, steps), mask)
            # Padding gets a negative state, which distinguishes it from an inactive ReLU.
            states = tl.where(
                mask, load_float32(_get_pointers(result, lanes, offset, steps), mask), -1.0
            )
            total, carried = _scan_tile_backward(grads, states, carried, weight, 1 - REVERSED)
            if HORIZONTAL or REVERSED:
                total += load_float32(_get_pointers(accumulator, lanes, 0, steps), mask)
            if HORIZONTAL and REVERSED:
                tl.store(_get_pointers(d_x, lanes, 0, steps), total, mask)
            else:
                tl.store(_get_pointers(accumulator, lanes, 0, steps), total, mask)
        sums, strides = parameter_sums[0], parameter_sums[1]
        sums += (offset + channels) * strides[2] + index * line_count + lines
        tl.store(sums, carried[1], lane_mask)
        tl.store(sums + strides[0], carried[2], lane_mask)
        # The second direction adds to what other threads have just stored.
        tl.debug_barrier()


def _get_channel_block(result: Tensor) -> int:
    if result.stride(1) != 1:
        return 1
    return 8 if result.shape[1] <= 4 * 16 else 32


def _launch_scan(x: Tensor, weight: Tensor, bias: Tensor | None, result: Tensor) -> None:
    batch, channel_count, height, width = x.shape
    channel_block = _get_channel_block(result)

    def count_programs(config: dict[str, Any]) -> int:
        lines = config["LANES"] // channel_block
        block_count = ceil_divide(height, lines) + ceil_divide(width, lines)
        return 2 * batch * ceil_divide(channel_count, channel_block) * block_count

    launch(
        _irnn_forward_kernel,
        count_programs,
        x=with_strides(x),
        result=with_strides(result),
        x_transposed=with_strides(x.mT),
        result_transposed=with_strides(result.mT),
        weights=weight,
        biases=bias,
        channel_count=channel_count,
        height=height,
        width=width,
        is_large=int(x.numel() > 2**20),
        CHANNELS=channel_block,
    )


def _launch_scan_backward(
    grad: Tensor, result: Tensor, weight: Tensor, accumulator: Tensor, d_x: Tensor,
    parameter_sums: Tensor,
) -> None:  # fmt: skip
    batch, channel_count, height, width = d_x.shape
    channel_block = _get_channel_block(result)
    images = {"grad": grad, "result": result, "accumulator": accumulator, "d_x": d_x}
    for horizontal, length, line_count in ((False, height, width), (True, width, height)):
        line_blocks = ceil_divide(line_count, _BACKWARD_CONFIG["LANES"] // channel_block)
        launch(
            _irnn_backward_kernel,
            batch * ceil_divide(channel_count, channel_block) * line_blocks,
            **{name: with_strides(x.mT if horizontal else x) for name, x in images.items()},
            parameter_sums=with_strides(parameter_sums),
            weights=weight,
            channel_count=channel_count,
            length=length,
            line_count=line_count,
            HORIZONTAL=horizontal,
            CHANNELS=channel_block,
            **_BACKWARD_CONFIG,
        )


forward = partial(gpu.forward, _launch_scan)
backward = partial(gpu.backward, _launch_scan_backward)
