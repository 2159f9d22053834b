"""Blocks of logits and attention weights, which each kernel recomputes instead of storing.

Logits are in base 2. A program's `positions` index the first axis of a block and the `others` that
they attend to, or are attended by, the second.
"""

import triton
import triton.language as tl

from derainops.ops.criss_cross_attention.triton.lines import load_block, load_plane, store_plane
from derainops.ops.triton_utils import dot

LOG2_E = tl.constexpr(1.4426950408889634)

# The channels of `statistics`. Each softmax has a maximum and then a sum. `EXCESS` is the sum of
# Eq. 8's exponentials, minus 1 for each.
FEATURE_SOFTMAX, DEPTH_SOFTMAX, EXCESS = tl.constexpr(0), tl.constexpr(2), tl.constexpr(4)


@triton.jit
def compute_logits(
    first_block: tl.tensor, image: tl.tuple, other_image: tl.tuple, line: tl.tuple,
    positions: tl.tensor, others: tl.tensor, scale: float, FEATURE_COUNT: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`scale * q.k`. The caller loads `first_block`, the first channels of `image`, only once."""
    BLOCK_D: tl.constexpr = first_block.shape[1]
    features = tl.arange(0, BLOCK_D).to(positions.dtype)
    keys = load_block(other_image, line, others, features, FEATURE_COUNT)
    total = dot(first_block, keys.T, None, OPERAND, PRECISION)
    for start in range(BLOCK_D, FEATURE_COUNT, BLOCK_D):
        queries = load_block(image, line, positions, start + features, FEATURE_COUNT)
        keys = load_block(other_image, line, others, start + features, FEATURE_COUNT)
        total = dot(queries, keys.T, total, OPERAND, PRECISION)
    return total * (scale * LOG2_E)


@triton.jit
def compute_depth_logits(
    depth: tl.tuple, line: tl.tuple, positions: tl.tensor, others: tl.tensor
) -> tl.tensor:
    # The same expression serves queries and keys, to within rounding.
    scaled = load_plane(depth, line, positions, 0) * LOG2_E
    return scaled[:, None] * load_plane(depth, line, others, 0)[None, :]


@triton.jit
def get_attention_mask(
    line: tl.tuple, positions: tl.tensor, others: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """A pixel attends to itself in its row, and so not in its column."""
    mask = (others < line[2])[None, :]
    if COLUMNS:
        mask = mask & (positions[:, None] != others[None, :])
    return mask


@triton.jit
def start_online_softmax(
    statistics: tl.tuple, line: tl.tuple, positions: tl.tensor, channel: int, COLUMNS: tl.constexpr
) -> tl.tuple:
    """The running maximum and sum. The row pass continues from the column pass's."""
    if COLUMNS:
        # Finite, so that a fully masked block leaves the sum at 0 instead of NaN.
        state = tl.full(positions.shape, -3e38, tl.float32), tl.zeros(positions.shape, tl.float32)
    else:
        maximum = load_plane(statistics, line, positions, channel)
        state = maximum, load_plane(statistics, line, positions, channel + 1)
    return state


@triton.jit
def update_online_softmax(state: tl.tuple, logits: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The new state, the block's unnormalised weights, and the factor for earlier weights."""
    logits = tl.where(mask, logits, float("-inf"))
    maximum = tl.maximum(state[0], tl.max(logits, 1))
    weights, decay = tl.exp2(logits - maximum[:, None]), tl.exp2(state[0] - maximum)
    return (maximum, state[1] * decay + tl.sum(weights, 1)), weights, decay


@triton.jit
def store_online_softmax(
    statistics: tl.tuple, line: tl.tuple, positions: tl.tensor, channel: int, state: tl.tuple
) -> None:
    store_plane(statistics, line, positions, channel, state[0])
    store_plane(statistics, line, positions, channel + 1, state[1])


@triton.jit
def load_per_query(
    image: tl.tuple, line: tl.tuple, positions: tl.tensor, others: tl.tensor, channel: int,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A value for each query, ready to broadcast. If `TRANSPOSED`, the queries are `others`."""
    if TRANSPOSED:
        values = load_plane(image, line, others, channel)[None, :]
    else:
        values = load_plane(image, line, positions, channel)[:, None]
    return values


@triton.jit
def recompute_softmax(
    logits: tl.tensor, mask: tl.tensor, statistics: tl.tuple, line: tl.tuple, positions: tl.tensor,
    others: tl.tensor, channel: int, TRANSPOSED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    maximum = load_per_query(statistics, line, positions, others, channel, TRANSPOSED)
    reciprocal = 1 / load_per_query(statistics, line, positions, others, channel + 1, TRANSPOSED)
    # Kernels round their products differently, which can raise a huge logit above its maximum.
    exponent = tl.minimum(logits - maximum, 0.0, tl.PropagateNan.ALL)
    return tl.where(mask, tl.exp2(exponent) * reciprocal, 0.0)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """For `x` in [0, 1]. `exp(x) - 1` would round Eq. 8's tiny arguments away."""
    series = 1 / 40320 + x * (1 / 362880)
    series = 1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * series))
    return x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * series))))
