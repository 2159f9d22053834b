"""The ops in plain PyTorch, with the same signatures, on any device."""

from derainops.ops.channel_fusion.reference import channel_fusion
from derainops.ops.conv2d.reference import conv2d
from derainops.ops.criss_cross_attention.reference import criss_cross_attention
from derainops.ops.irnn.reference import irnn

__all__ = ["channel_fusion", "conv2d", "criss_cross_attention", "irnn"]
