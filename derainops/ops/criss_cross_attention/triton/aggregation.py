"""The weighted sum of values along the columns and rows: the result, and the gradient of `v`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from derainops.ops.criss_cross_attention.triton.lines import (
    copy_image,
    empty_channels_last,
    is_channels_last,
    launch_on_lines,
    load_block,
    load_plane,
    locate_block,
    store_block,
    store_plane,
    to_channels_last,
)
from derainops.ops.criss_cross_attention.triton.softmax import (
    DEPTH_SOFTMAX,
    EXCESS,
    FEATURE_SOFTMAX,
    compute_depth_logits,
    compute_logits,
    expm1,
    get_attention_mask,
    load_per_query,
    recompute_softmax,
    start_online_softmax,
    store_online_softmax,
    update_online_softmax,
)
from derainops.ops.triton_utils import ceil_divide, dot, get_block_size, get_dot_precision

# By the size of an element. Three TF32 products take several times the registers of one in half.
_CONFIGS = {
    4: {"BLOCK_M": 64, "BLOCK_N": 32, "BLOCK_C": 64, "num_warps": 4, "num_stages": 2},
    2: {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_C": 128, "num_warps": 4, "num_stages": 2},
}


@triton.jit
def criss_cross_forward_kernel(
    q: tl.tuple, k: tl.tuple, values: tl.tuple, partial: tl.tuple, result: tl.tuple,
    column_statistics: tl.tuple, statistics: tl.tuple, line_count: int, length: int, scale: float,
    FEATURE_COUNT: tl.constexpr, CHANNEL_COUNT: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_C: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """One online softmax over both passes: the rows continue from the columns' `partial` result."""
    line, positions, channels = locate_block(
        line_count, length, CHANNEL_COUNT, BLOCK_M, BLOCK_C, INDEX
    )
    queries = load_block(q, line, positions, tl.arange(0, BLOCK_D).to(INDEX), FEATURE_COUNT)
    state = start_online_softmax(column_statistics, line, positions, FEATURE_SOFTMAX, COLUMNS)
    total = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    column_state = state
    for start in range(0, length, BLOCK_N):
        others = (start + tl.arange(0, BLOCK_N)).to(INDEX)
        logits = compute_logits(
            queries, q, k, line, positions, others, scale, FEATURE_COUNT, OPERAND, PRECISION
        )
        mask = get_attention_mask(line, positions, others, COLUMNS)
        state, weights, decay = update_online_softmax(state, logits, mask)
        block = load_block(values, line, others, channels, CHANNEL_COUNT)
        total = dot(weights, block, total * decay[:, None], OPERAND, PRECISION)
    # The sum is 0 for a column of one pixel.
    reciprocal = 1 / tl.where(state[1] == 0, 1.0, state[1])
    total *= reciprocal[:, None]
    if COLUMNS:
        store_block(partial, line, positions, channels, CHANNEL_COUNT, total)
        store_online_softmax(column_statistics, line, positions, FEATURE_SOFTMAX, state)
    else:
        column_share = column_state[1] * tl.exp2(column_state[0] - state[0]) * reciprocal
        column_result = load_block(partial, line, positions, channels, CHANNEL_COUNT)
        total += column_share[:, None] * column_result.to(tl.float32)
        store_block(result, line, positions, channels, CHANNEL_COUNT, total)
        store_online_softmax(statistics, line, positions, FEATURE_SOFTMAX, state)


@triton.jit
def criss_cross_aggregate_kernel(
    q: tl.tuple, k: tl.tuple, values: tl.tuple, partial: tl.tuple, result: tl.tuple,
    depth: tl.tuple, statistics: tl.tuple, column_excess: tl.tuple, row_sums: tl.tuple,
    column_sums: tl.tuple, line_count: int, length: int, scale: float, FEATURE_COUNT: tl.constexpr,
    CHANNEL_COUNT: tl.constexpr, COLUMNS: tl.constexpr, TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_C: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """The weighted sum from known `statistics`. If `TRANSPOSED`, `q` and `k` are swapped.

    The result's weights with depth are `1 + e` over their sum, with `e` tiny. Only `e` goes through
    the products; the ones arrive as `row_sums` and `column_sums`, in a wider dtype.
    """
    line, positions, channels = locate_block(
        line_count, length, CHANNEL_COUNT, BLOCK_M, BLOCK_C, INDEX
    )
    queries = load_block(q, line, positions, tl.arange(0, BLOCK_D).to(INDEX), FEATURE_COUNT)
    key_count = line_count + length - 1
    total, excess = tl.zeros((BLOCK_M, BLOCK_C), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for start in range(0, length, BLOCK_N):
        others = (start + tl.arange(0, BLOCK_N)).to(INDEX)
        mask = get_attention_mask(line, positions, others, COLUMNS)
        logits = compute_logits(
            queries, q, k, line, positions, others, scale, FEATURE_COUNT, OPERAND, PRECISION
        )
        weights = recompute_softmax(
            logits, mask, statistics, line, positions, others, FEATURE_SOFTMAX, TRANSPOSED
        )
        if depth is not None:
            logits = compute_depth_logits(depth, line, positions, others)
            weights *= recompute_softmax(
                logits, mask, statistics, line, positions, others, DEPTH_SOFTMAX, TRANSPOSED
            )
            if TRANSPOSED:
                divisor = key_count + load_per_query(
                    statistics, line, positions, others, EXCESS, True
                )
                weights = tl.where(mask, tl.exp(weights) * (1 / divisor), 0.0)
            else:
                weights = expm1(weights)
                excess += tl.sum(weights, 1)
        block = load_block(values, line, others, channels, CHANNEL_COUNT)
        total = dot(weights, block, total, OPERAND, PRECISION)

    if COLUMNS:
        if row_sums is not None:
            store_plane(column_excess, line, positions, 0, excess)
            total /= 2  # The sum of e is up to 1.72, which could overflow float16.
        store_block(partial, line, positions, channels, CHANNEL_COUNT, total)
    else:
        column_result = load_block(partial, line, positions, channels, CHANNEL_COUNT).to(tl.float32)
        if row_sums is None:
            total += column_result
        else:
            excess += load_plane(column_excess, line, positions, 0)
            store_plane(statistics, line, positions, EXCESS, excess)
            total += 2 * column_result
            wide = load_block(column_sums, line, positions, channels, CHANNEL_COUNT)
            wide += load_block(row_sums, line, tl.arange(0, 1), channels, CHANNEL_COUNT)
            wide -= load_block(values, line, positions, channels, CHANNEL_COUNT).to(tl.float32)
            reciprocal = 1 / (key_count + excess.to(wide.dtype))
            total = ((wide + total) * reciprocal[:, None]).to(tl.float32)
        store_block(result, line, positions, channels, CHANNEL_COUNT, total)


def get_logit_arguments(q: Tensor, scale: float) -> dict[str, Any]:
    """What every kernel that calls `compute_logits` takes."""
    operand, precision = get_dot_precision(q.dtype)
    return {
        "scale": scale,
        "FEATURE_COUNT": q.shape[1],
        "BLOCK_D": get_block_size(q.shape[1], 128 // q.itemsize),
        "OPERAND": operand,
        "PRECISION": precision,
    }


def aggregate(
    kernel: Any,
    q: Tensor,
    k: Tensor,
    values: Tensor,
    result: Tensor,
    scale: float,
    images: dict[str, Tensor | None],
    **constants: Any,
) -> None:
    """Fill `result` by `kernel`'s column pass and row pass. `q` and `k` are channels-last."""
    channel_count = values.shape[1]
    config = get_logit_arguments(q, scale) | _CONFIGS[values.itemsize] | constants
    if images.get("depth") is not None:
        config["BLOCK_N"] = 32  # The second softmax needs the registers.
    if (sums := images.get("row_sums")) is not None and sums.dtype == torch.float64:
        config["BLOCK_C"] = 32
    config["BLOCK_C"] = get_block_size(channel_count, config["BLOCK_C"])
    partial, column_values = result, values
    if not is_channels_last(result):
        partial, column_values = empty_channels_last(result), to_channels_last(values, result)
    # Planar rows allow 16-byte accesses only if they are aligned; other rows stay channels-last.
    row_values, target = (values, result) if values.shape[3] % 16 == 0 else (column_values, partial)
    for columns, source in ((True, column_values), (False, row_values)):
        launch_on_lines(
            kernel,
            {"q": q, "k": k, "values": source, "partial": partial, "result": target} | images,
            columns,
            programs_per_block=ceil_divide(channel_count, config["BLOCK_C"]),
            CHANNEL_COUNT=channel_count,
            COLUMNS=columns,
            **config,
        )
    if target is not result:
        copy_image(target, result)
