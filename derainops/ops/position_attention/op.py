import torch.nn.functional as F
from torch import Tensor

from derainops.backends.dispatch import runs_eagerly_on_cpu
from derainops.ops.position_attention import reference
from derainops.registration import FusedOp, trace_as_leaf
from derainops.tensors import allocate_like, get_accumulator_dtype


def _allocate_outputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    # Saved per pixel: the maximum and the sum of its softmax.
    saved = v.new_empty((v.shape[0], 2, *v.shape[2:]), dtype=get_accumulator_dtype(v.dtype))
    return allocate_like(v), saved


fused_position_attention = FusedOp(
    "position_attention",
    tensors=("q", "k", "v"),
    reference=reference.position_attention,
    allocate=_allocate_outputs,
    needs_result=lambda backend: True,
    layout_index=2,
)


@trace_as_leaf
def position_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Let each pixel attend to all pixels with weights `softmax(q.k)`, in linear memory.

    `q` and `k` are (N, Cq, H, W); `v` and the result are (N, C, H, W).
    """
    if runs_eagerly_on_cpu(v):
        return fused_position_attention(q, k, v)
    image_size = v.shape[2:]
    q, k, v = (x.flatten(2).mT[:, None].contiguous() for x in (q, k, v))
    if v.is_cpu:
        # torch's CPU kernel materialises the weights unless q and k have as many channels as v.
        padding = (0, v.shape[-1] - q.shape[-1])
        q, k = F.pad(q, padding), F.pad(k, padding)
    return F.scaled_dot_product_attention(q, k, v, scale=1.0)[:, 0].mT.unflatten(2, image_size)
