from torch import Tensor

from derainops.tensors import compute_in_full_precision


@compute_in_full_precision
def channel_fusion(features: Tensor, guide: Tensor, beta: Tensor, *, scale: float = 1.0) -> Tensor:
    """`derainops.channel_fusion` as two matrix products (Semi-RainGAN, Eq. 5-6)."""
    flat = features.flatten(2)
    weights = (scale * (guide.flatten(2) @ flat.mT)).softmax(-1)
    return features + beta.reshape(()) * (weights @ flat).view_as(features)
