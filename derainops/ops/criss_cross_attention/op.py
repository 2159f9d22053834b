import torch
from torch import Tensor

from derainops import validation
from derainops.ops.criss_cross_attention import reference
from derainops.registration import FusedOp, trace_as_leaf
from derainops.tensors import allocate_like, get_accumulator_dtype, is_autocast_active

# Saved per pixel: the maximum and the sum of R_F's softmax; with depth, R_D's too, and Eq. 8's sum.
_STATISTIC_COUNT, _STATISTIC_COUNT_WITH_DEPTH = 2, 5


def _allocate_outputs(
    q: Tensor, k: Tensor, v: Tensor, depth: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    batch_size, _, height, width = v.shape
    count = _STATISTIC_COUNT if depth is None else _STATISTIC_COUNT_WITH_DEPTH
    return allocate_like(v), v.new_empty(
        (batch_size, count, height, width), dtype=get_accumulator_dtype(v.dtype)
    )


def _run_reference(q: Tensor, k: Tensor, v: Tensor, depth: Tensor | None, scale: float) -> Tensor:
    return reference.criss_cross_attention(q, k, v, depth, scale=scale)


_OP = FusedOp(
    "criss_cross_attention",
    tensors=("q", "k", "v", "depth?"),
    options=("float scale",),
    reference=_run_reference,
    allocate=_allocate_outputs,
    needs_result=lambda scale, backend: True,
    layout_index=2,
    gpu_kernels={"triton": "derainops.ops.criss_cross_attention.triton"},
)


@trace_as_leaf
def criss_cross_attention(
    q: Tensor, k: Tensor, v: Tensor, depth: Tensor | None = None, *, scale: float = 1.0
) -> Tensor:
    """Let each pixel attend to the H + W - 1 pixels of its row and column.

    The weights are `R_F = softmax(scale * q.k)`. With `depth` they are `softmax(R_F * R_D)`,
    where `R_D = softmax(depth * depth)`. The kernels never store them.

    Args:
        q: (N, Cq, H, W).
        k: (N, Cq, H, W).
        v: (N, C, H, W).
        depth: (N, 1, H, W).

    Returns:
        (N, C, H, W) in the layout of `v`, with no residual. Autocast lowers its precision.
    """
    validation.check_image("q", q)
    validation.check_shape("k", k, q.shape)
    validation.check_image("v", v)
    validation.check_shape("v", v, (q.shape[0], v.shape[1], q.shape[2], q.shape[3]))
    if depth is not None:
        validation.check_pixel_map("depth", depth, q)
    validation.check_same_device_and_dtype(q=q, k=k, v=v, depth=depth)
    if is_autocast_active(v):
        dtype = torch.get_autocast_dtype(v.device.type)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    return _OP(q, k, v, depth, float(scale))
