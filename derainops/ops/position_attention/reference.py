from torch import Tensor

from derainops.tensors import compute_in_full_precision


@compute_in_full_precision
def position_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`position_attention` with its weights materialised (DANet, Eq. 1)."""
    weights = (q.flatten(2).mT @ k.flatten(2)).softmax(-1)
    return (v.flatten(2) @ weights.mT).unflatten(2, v.shape[2:])
