import torch
from torch import Tensor

from derainops.tensors import compute_in_full_precision


@compute_in_full_precision
def criss_cross_attention(
    q: Tensor, k: Tensor, v: Tensor, depth: Tensor | None = None, *, scale: float = 1.0
) -> Tensor:
    """`derainops.criss_cross_attention` with its weights stored (Semi-RainGAN, Eq. 7-9)."""
    height, width = v.shape[2:]
    # A pixel lies in both its column and its row; only the row counts it.
    key_positions = torch.arange(height + width, device=v.device)
    is_duplicate = key_positions == torch.arange(height, device=v.device)[:, None, None]

    def apply_softmax(logits: Tensor) -> Tensor:
        return logits.masked_fill(is_duplicate, -torch.inf).softmax(-1)

    weights = apply_softmax(_compute_affinity(q * scale, k))
    if depth is not None:
        weights = apply_softmax(weights * apply_softmax(_compute_affinity(depth, depth)))
    column, row = weights.split([height, width], -1)
    return torch.einsum("nhwi,nciw->nchw", column, v) + torch.einsum("nhwj,nchj->nchw", row, v)


def _compute_affinity(a: Tensor, b: Tensor) -> Tensor:
    """(N, H, W, H + W): each pixel of `a` against its column of `b`, then its row."""
    column = torch.einsum("nchw,nciw->nhwi", a, b)
    row = torch.einsum("nchw,nchj->nhwj", a, b)
    return torch.cat([column, row], -1)
