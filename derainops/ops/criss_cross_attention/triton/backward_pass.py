"""The backward pass. No two programs add to one element, so gradients are deterministic."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from derainops.ops.criss_cross_attention.triton.aggregation import (
    aggregate,
    criss_cross_aggregate_kernel,
    get_logit_arguments,
)
from derainops.ops.criss_cross_attention.triton.lines import (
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
    get_attention_mask,
    recompute_softmax,
)
from derainops.ops.triton_utils import (
    ceil_divide,
    dot,
    get_block_size,
    get_dot_precision,
)

# By the size of an element.
_CONFIGS = {
    4: {"BLOCK_M": 64, "BLOCK_N": 32, "BLOCK_C": 32, "num_warps": 4, "num_stages": 2},
    2: {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_C": 64, "num_warps": 4, "num_stages": 2},
}
# A line's queries are shared among up to `_MAX_SPLITS` programs, to reach `_MIN_PROGRAMS`.
_MAX_SPLITS, _MIN_PROGRAMS = 4, 384


@triton.jit
def _criss_cross_delta_kernel(
    grad: tl.tuple, result: tl.tuple, delta: tl.tuple, line_count: int, length: int,
    CHANNEL_COUNT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """`grad · result`, which is the weighted mean of the gradients of a query's weights."""
    line, positions, _ = locate_block(line_count, length, 1, BLOCK_M, 1, INDEX)
    total = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    for start in range(0, CHANNEL_COUNT, BLOCK_C):
        channels = (start + tl.arange(0, BLOCK_C)).to(INDEX)
        grads = load_block(grad, line, positions, channels, CHANNEL_COUNT).to(tl.float32)
        total += grads * load_block(result, line, positions, channels, CHANNEL_COUNT).to(tl.float32)
    store_plane(delta, line, positions, 0, tl.sum(total, 1))


@triton.jit
def _add_to_plane(image: tl.tuple, line: tl.tuple, positions: tl.tensor, values: tl.tensor) -> None:
    values += load_plane(image, line, positions, 0)
    # Several threads hold each element: all must read it before one writes it, and vice versa.
    tl.debug_barrier()
    store_plane(image, line, positions, 0, values)
    tl.debug_barrier()


@triton.jit
def _add_product(
    target: tl.tuple, target_line: tl.tuple, d_logits: tl.tensor, source: tl.tuple, line: tl.tuple,
    positions: tl.tensor, others: tl.tensor, scale: float, FEATURE_COUNT: tl.constexpr,
    BLOCK_F: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """`target[positions] += scale * d_logits @ source[others]`, `BLOCK_F` channels at a time."""
    for start in tl.range(0, FEATURE_COUNT, BLOCK_F, num_stages=1):
        features = (start + tl.arange(0, BLOCK_F)).to(positions.dtype)
        block = load_block(source, line, others, features, FEATURE_COUNT)
        total = scale * dot(d_logits, block, None, OPERAND, PRECISION)
        total += load_block(target, target_line, positions, features, FEATURE_COUNT)
        store_block(target, target_line, positions, features, FEATURE_COUNT, total)


@triton.jit
def _criss_cross_logits_backward_kernel(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, depth: tl.tuple, statistics: tl.tuple, grad: tl.tuple,
    delta: tl.tuple, inner_delta: tl.tuple, d_q: tl.tuple, d_k: tl.tuple, d_depth: tl.tuple,
    line_count: int, length: int, split_count: int, scale: float, FEATURE_COUNT: tl.constexpr,
    CHANNEL_COUNT: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_F: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr, WIDE_OPERAND: tl.constexpr,
    WIDE_PRECISION: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Add one axis's terms to `d_q`, and to this split's own image of `d_k` and `d_depth`.

    With depth, a first launch without `d_q` sums `inner_delta`, the `delta` of the inner softmaxes.
    """
    program = tl.program_id(0).to(INDEX)
    split, rest = program % split_count, program // split_count
    line = rest // line_count, rest % line_count, length
    split_line = line[0] * split_count + split, line[1], length
    key_blocks = tl.cdiv(length, BLOCK_N)
    query_blocks = tl.cdiv(tl.cdiv(length, BLOCK_M) - split, split_count)
    # One flat loop, so that no block stays in registers across the product over the channels.
    for step in range(query_blocks * key_blocks):
        positions = (step // key_blocks * split_count + split) * BLOCK_M + tl.arange(0, BLOCK_M)
        others = step % key_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
        d_weights = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, CHANNEL_COUNT, BLOCK_C):
            channels = (start + tl.arange(0, BLOCK_C)).to(INDEX)
            grads = load_block(grad, line, positions, channels, CHANNEL_COUNT)
            values = load_block(v, line, others, channels, CHANNEL_COUNT)
            d_weights = dot(grads, values.T, d_weights, OPERAND, PRECISION)
        mask = get_attention_mask(line, positions, others, COLUMNS) & (positions < length)[:, None]
        queries = load_block(q, line, positions, tl.arange(0, BLOCK_D).to(INDEX), FEATURE_COUNT)
        logits = compute_logits(
            queries, q, k, line, positions, others, scale, FEATURE_COUNT, OPERAND, PRECISION
        )
        weights = recompute_softmax(
            logits, mask, statistics, line, positions, others, FEATURE_SOFTMAX, False
        )
        d_logits = weights * (d_weights - load_plane(delta, line, positions, 0)[:, None])
        if depth is not None:
            logits = compute_depth_logits(depth, line, positions, others)
            depth_weights = recompute_softmax(
                logits, mask, statistics, line, positions, others, DEPTH_SOFTMAX, False
            )
            divisor = line_count + length - 1 + load_plane(statistics, line, positions, EXCESS)
            d_logits *= depth_weights * tl.exp(weights * depth_weights) * (1 / divisor)[:, None]
            if d_q is None:
                _add_to_plane(inner_delta, line, positions, tl.sum(d_logits, 1))
            else:
                inner = load_plane(inner_delta, line, positions, 0)[:, None]
                d_depth_logits = d_logits - depth_weights * inner
                d_logits -= weights * inner
                key_depth = load_plane(depth, line, others, 0)[None, :]
                _add_to_plane(d_depth, split_line, positions, tl.sum(d_depth_logits * key_depth, 1))
                query_depth = load_plane(depth, line, positions, 0)[:, None]
                _add_to_plane(d_depth, split_line, others, tl.sum(d_depth_logits * query_depth, 0))
        if d_q is not None:
            _add_product(
                d_q, line, d_logits, k, line, positions, others, scale, FEATURE_COUNT, BLOCK_F,
                WIDE_OPERAND, WIDE_PRECISION,
            )  # fmt: skip
            _add_product(
                d_k, split_line, d_logits.T, q, line, others, positions, scale, FEATURE_COUNT,
                BLOCK_F, WIDE_OPERAND, WIDE_PRECISION,
            )  # fmt: skip
            # Other threads add to the same elements in the next step.
            tl.debug_barrier()


def _create_zeros(like: Tensor, batch: int, channel_count: int) -> Tensor:
    """A channels-last float32 accumulator."""
    shape = batch, *like.shape[2:], channel_count
    return like.new_zeros(shape, dtype=torch.float32).permute(0, 3, 1, 2)


def _compute_delta(grad: Tensor, result: Tensor) -> Tensor:
    delta = torch.empty_like(grad[:, :1], dtype=torch.float32)
    launch_on_lines(
        _criss_cross_delta_kernel,
        {"grad": grad, "result": result, "delta": delta},
        columns=False,
        CHANNEL_COUNT=grad.shape[1],
        BLOCK_M=32,
        BLOCK_C=get_block_size(grad.shape[1], 64),
    )
    return delta


def _compute_logit_gradients(
    q: Tensor, k: Tensor, v: Tensor, depth: Tensor | None, grad: Tensor, delta: Tensor,
    statistics: Tensor, gradients: Sequence[Tensor | None], scale: float,
) -> None:  # fmt: skip
    """Fill `gradients`, those of `q`, `k` and `depth`, from channels-last tensors."""
    (batch, feature_count, height, width), channel_count = q.shape, v.shape[1]
    split_count = min(_MAX_SPLITS, ceil_divide(_MIN_PROGRAMS, batch * min(height, width)))
    images = {"q": q, "k": k, "v": v, "depth": depth, "statistics": statistics, "grad": grad}
    images |= {"delta": delta, "inner_delta": None if depth is None else torch.zeros_like(delta)}
    totals = {
        "d_q": _create_zeros(q, batch, feature_count),
        "d_k": _create_zeros(q, batch * split_count, feature_count),
        "d_depth": None if depth is None else _create_zeros(q, batch * split_count, 1),
    }
    # Eq. 8 makes the logits' gradients too small for float16.
    operand, precision = get_dot_precision(v.dtype, wide_range=depth is not None)
    config = get_logit_arguments(q, scale) | _CONFIGS[v.itemsize]
    if depth is not None:
        config["BLOCK_N"] = 32  # The second softmax needs the registers.
    config["BLOCK_C"] = get_block_size(channel_count, config["BLOCK_C"])
    config["BLOCK_F"] = get_block_size(feature_count, 16 if operand == tl.float32 else 64)
    for outputs in [totals] if depth is None else [dict.fromkeys(totals), totals]:
        for columns in (True, False):
            launch_on_lines(
                _criss_cross_logits_backward_kernel,
                images | outputs,
                columns,
                programs_per_line=split_count,
                split_count=split_count,
                CHANNEL_COUNT=channel_count,
                COLUMNS=columns,
                WIDE_OPERAND=operand,
                WIDE_PRECISION=precision,
                **config,
            )
    for gradient, total in zip(gradients, totals.values(), strict=True):
        if gradient is not None and total is not None:
            gradient.copy_(total if len(total) == batch else total.unflatten(0, (batch, -1)).sum(1))


def backward(
    q: Tensor, k: Tensor, v: Tensor, depth: Tensor | None, grad: Tensor, result: Tensor,
    statistics: Tensor, d_q: Tensor | None, d_k: Tensor | None, d_v: Tensor | None,
    d_depth: Tensor | None, scale: float,
) -> None:  # fmt: skip
    q, k = to_channels_last(q), to_channels_last(k)
    if d_q is not None or d_k is not None or d_depth is not None:
        delta = _compute_delta(grad, result)
        grad = to_channels_last(grad)
        v = to_channels_last(v, scratch=d_v)
        _compute_logit_gradients(
            q, k, v, depth, grad, delta, statistics, (d_q, d_k, d_depth), scale
        )
    if d_v is not None:
        images = {"depth": depth, "statistics": statistics}
        images |= dict.fromkeys(("column_excess", "row_sums", "column_sums"))
        aggregate(criss_cross_aggregate_kernel, k, q, grad, d_v, scale, images, TRANSPOSED=True)
