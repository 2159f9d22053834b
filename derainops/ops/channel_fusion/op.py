import torch
from torch import Tensor

from derainops import validation
from derainops.backends.dispatch import runs_eagerly_on_cpu
from derainops.ops.channel_fusion import reference
from derainops.registration import FusedOp, trace_as_leaf
from derainops.tensors import allocate_like, compute_in_full_precision, get_accumulator_dtype


def _allocate_outputs(
    features: Tensor, guide: Tensor | None, beta: Tensor, projection: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    batch_size, channels = features.shape[:2]
    # Saved: the inner products of guide and features, from which the softmax is recomputed.
    shape = (batch_size, channels if guide is None else guide.shape[1], channels)
    return allocate_like(features), features.new_empty(
        shape, dtype=get_accumulator_dtype(features.dtype)
    )


@compute_in_full_precision
def _run_reference(
    features: Tensor, guide: Tensor | None, beta: Tensor, projection: Tensor | None, scale: float
) -> Tensor:
    guide = features if guide is None else guide
    if projection is not None:
        guide = torch.einsum("cr,nrhw->nchw", projection, guide)
    return reference.channel_fusion(features, guide, beta, scale=scale)


#: `channel_fusion` with the guide `projection @ guide`, which the kernels never materialise.
#: `projection` is (C, R) and `guide` (N, R, H, W), so a small R saves one of the two products.
#: On the CPU kernel only, `guide=None` means `features`, which speeds up the backward pass.
projected_fusion = FusedOp(
    "channel_fusion",
    tensors=("features", "guide?", "beta", "projection?"),
    options=("float scale",),
    reference=_run_reference,
    allocate=_allocate_outputs,
    gpu_kernels={"triton": "derainops.ops.channel_fusion.triton"},
)


@trace_as_leaf
def channel_fusion(features: Tensor, guide: Tensor, beta: Tensor, *, scale: float = 1.0) -> Tensor:
    """Add to each channel a mix of all channels, weighted by their similarity to its guide.

    `out[i] = F[i] + beta * sum_j softmax_j(scale * <guide[i], F[j]>) * F[j]`

    Args:
        features: (N, C, H, W).
        guide: (N, C, H, W).
        beta: a tensor of one element.

    Returns:
        (N, C, H, W), in the dtype and layout of `features`.
    """
    validation.check_image("features", features)
    validation.check_shape("guide", guide, features.shape)
    validation.check_floating_point("beta", beta)
    if beta.numel() != 1:
        raise ValueError(f"beta must have one element, not shape {tuple(beta.shape)}")
    validation.check_same_device_and_dtype(features=features, guide=guide, beta=beta)
    is_self_guided = guide is features and runs_eagerly_on_cpu(features)
    return projected_fusion(features, None if is_self_guided else guide, beta, None, float(scale))
