"""The forward pass: two launches, and with depth two more for the inner softmaxes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from derainops.ops.criss_cross_attention.triton.aggregation import (
    aggregate,
    criss_cross_aggregate_kernel,
    criss_cross_forward_kernel,
    get_logit_arguments,
)
from derainops.ops.criss_cross_attention.triton.lines import (
    launch_on_lines,
    load_block,
    locate_block,
    to_channels_last,
)
from derainops.ops.criss_cross_attention.triton.softmax import (
    DEPTH_SOFTMAX,
    FEATURE_SOFTMAX,
    compute_depth_logits,
    compute_logits,
    get_attention_mask,
    start_online_softmax,
    store_online_softmax,
    update_online_softmax,
)


@triton.jit
def _criss_cross_statistics_kernel(
    q: tl.tuple, k: tl.tuple, depth: tl.tuple, column_statistics: tl.tuple, statistics: tl.tuple,
    line_count: int, length: int, scale: float, FEATURE_COUNT: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, OPERAND: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    line, positions, _ = locate_block(line_count, length, 1, BLOCK_M, 1, INDEX)
    queries = load_block(q, line, positions, tl.arange(0, BLOCK_D).to(INDEX), FEATURE_COUNT)
    feature_state = start_online_softmax(
        column_statistics, line, positions, FEATURE_SOFTMAX, COLUMNS
    )
    depth_state = start_online_softmax(column_statistics, line, positions, DEPTH_SOFTMAX, COLUMNS)
    for start in range(0, length, BLOCK_N):
        others = (start + tl.arange(0, BLOCK_N)).to(INDEX)
        mask = get_attention_mask(line, positions, others, COLUMNS)
        logits = compute_logits(
            queries, q, k, line, positions, others, scale, FEATURE_COUNT, OPERAND, PRECISION
        )
        feature_state = update_online_softmax(feature_state, logits, mask)[0]
        logits = compute_depth_logits(depth, line, positions, others)
        depth_state = update_online_softmax(depth_state, logits, mask)[0]
    store_online_softmax(statistics, line, positions, FEATURE_SOFTMAX, feature_state)
    store_online_softmax(statistics, line, positions, DEPTH_SOFTMAX, depth_state)


def _sum_lines(v: Tensor, axis: int) -> Tensor:
    """The sums along `axis` in a wider dtype than `v`'s, broadcast to its shape."""
    # torch copies all of `v` to sum it in float64, and the rounding matters only on small images.
    is_small = v.dtype == torch.float32 and v.shape[2] * v.shape[3] <= 64 * 64
    sums = v.sum(axis, keepdim=True, dtype=torch.float64 if is_small else torch.float32)
    return sums.contiguous(memory_format=torch.channels_last).expand_as(v)


def forward(
    q: Tensor, k: Tensor, v: Tensor, depth: Tensor | None, result: Tensor, statistics: Tensor,
    scale: float,
) -> None:  # fmt: skip
    q, k = to_channels_last(q), to_channels_last(k)
    column_statistics = torch.empty_like(statistics)
    images: dict[str, Tensor | None]
    if depth is None:
        images = {"column_statistics": column_statistics, "statistics": statistics}
        aggregate(criss_cross_forward_kernel, q, k, v, result, scale, images)
        return
    for columns, target in ((True, column_statistics), (False, statistics)):
        images = {"column_statistics": column_statistics, "statistics": target}
        launch_on_lines(
            _criss_cross_statistics_kernel,
            {"q": q, "k": k, "depth": depth} | images,
            columns,
            COLUMNS=columns,
            BLOCK_M=64,
            BLOCK_N=32,
            num_stages=2,
            **get_logit_arguments(q, scale),
        )
    images = {
        "depth": depth,
        "statistics": statistics,
        "column_excess": column_statistics,
        "row_sums": _sum_lines(v, 3),
        "column_sums": _sum_lines(v, 2),
    }
    aggregate(criss_cross_aggregate_kernel, q, k, v, result, scale, images, TRANSPOSED=False)
