"""Each paper's discriminator, with the adversarial loss that it is trained by."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from derainmodels.models.blocks import create_conv


class PatchDiscriminator(nn.Sequential):
    """Semi-RainGAN's (section 3.2): one least-squares score for each 70×70 patch."""

    minimum_size = 24

    def __init__(self) -> None:
        layers: list[nn.Module] = [nn.Conv2d(3, 64, 4, 2, 1), nn.PReLU(init=0.2)]
        for in_channels, out_channels, stride in ((64, 128, 2), (128, 256, 2), (256, 512, 1)):
            layers.append(nn.Conv2d(in_channels, out_channels, 4, stride, 1, bias=False))
            layers += [nn.InstanceNorm2d(out_channels), nn.PReLU(init=0.2)]
        super().__init__(*layers, nn.Conv2d(512, 1, 4, 1, 1))

    @staticmethod
    def compute_loss(scores: Tensor, real: bool) -> Tensor:
        """One term of Eq. 12-15."""
        return (scores.float() - float(real)).square().mean()


class ImageDiscriminator(nn.Sequential):
    """DR-Net's (section 3.3): one logit for each image, its sigmoid being left to the loss."""

    minimum_size = 33

    def __init__(self) -> None:
        layers: list[nn.Module] = []
        for in_channels, out_channels in pairwise((3, 24, 48, 96, 192, 384)):
            layers.append(nn.Conv2d(in_channels, out_channels, 3, 2, 1, bias=False))
            layers += [nn.BatchNorm2d(out_channels, track_running_stats=False), nn.PReLU()]
        super().__init__(*layers, create_conv(384, 1, 1), nn.AdaptiveAvgPool2d(1))

    @staticmethod
    def compute_loss(scores: Tensor, real: bool) -> Tensor:
        scores = scores.float()
        return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, float(real)))


Discriminator = PatchDiscriminator | ImageDiscriminator

#: Keyed by `ModelSpec.discriminator`.
DISCRIMINATORS: dict[str, type[Discriminator]] = {
    "patch": PatchDiscriminator,
    "image": ImageDiscriminator,
}
