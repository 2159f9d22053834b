import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from derainops import validation
from derainops.layers.aliases import accept_keyword_aliases
from derainops.ops.channel_fusion.op import channel_fusion, projected_fusion
from derainops.registration import trace_as_leaf
from derainops.tensors import get_accumulator_dtype


class ChannelAttention(nn.Module):
    """DANet's CAM, `x + gamma * context`. Loads its state dict, and likewise ignores `channels`."""

    @accept_keyword_aliases(in_dim="channels", in_channels="channels")
    def __init__(
        self,
        channels: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.zeros(1, device=device, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        validation.check_image("x", x)
        return channel_fusion(x, x, self.gamma, scale=-1.0)


class ChannelFusion(nn.Module):
    """Semi-RainGAN's AGCM: `channel_fusion` guided by a 3×3 convolution of an attention map.

    The logits are averaged over the pixels, not summed, so crops and whole photos behave the same.
    """

    def __init__(
        self, channels: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.channels = channels
        self.guide_conv = nn.Conv2d(1, channels, 3, padding=1, device=device, dtype=dtype)
        self.beta = nn.Parameter(torch.zeros(1, device=device, dtype=dtype))

    def forward(self, features: Tensor, attention: Tensor) -> Tensor:
        """`features` is (N, C, H, W) and `attention` (N, 1, H, W)."""
        validation.check_image("features", features, self.channels)
        validation.check_pixel_map("attention", attention, features)
        validation.check_same_device_and_dtype(
            features=features, attention=attention, beta=self.beta
        )
        assert self.guide_conv.bias is not None
        return fuse_with_convolved_guide(
            features, attention, self.guide_conv.weight, self.guide_conv.bias, self.beta
        )


@trace_as_leaf
def fuse_with_convolved_guide(
    features: Tensor, attention: Tensor, weight: Tensor, bias: Tensor, beta: Tensor
) -> Tensor:
    """`channel_fusion` with the guide `conv2d(attention, weight, bias) / (H * W)`."""
    height, width = features.shape[2:]
    # Every channel of the guide is a linear combination of nine shifts of the map and a constant.
    identity = torch.eye(10, dtype=attention.dtype, device=attention.device)
    basis = F.conv2d(attention, identity[:9].T.reshape(10, 1, 3, 3), identity[9], padding=1)
    projection = torch.cat([weight.flatten(1), bias[:, None]], 1)
    # Scaling a tensor, not the `scale` option, keeps the image size dynamic in an exported graph.
    projection = projection.to(get_accumulator_dtype(projection.dtype)) / (height * width)
    return projected_fusion(features, basis, beta, projection, 1.0)
