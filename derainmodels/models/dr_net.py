"""DR-Net's generator (section 3.2 of its paper)."""

from typing import Annotated, Literal

import torch
from msgspec import Meta
from torch import Tensor, nn

from derainmodels.config import Config, PositiveInt
from derainmodels.models.blocks import center_image, create_conv
from derainmodels.models.spec import ModelSpec
from derainops import validation
from derainops.buffer_pool import reuse_buffers


class DRNetConfig(Config, frozen=True, tag="dr-net"):
    """The defaults are the paper's size."""

    width: Annotated[int, Meta(ge=2)] = 64
    #: One branch of `layers` convolutions for each kernel size.
    kernels: Annotated[tuple[Literal[1, 3, 5, 7], ...], Meta(min_length=1)] = (3, 5)
    layers: PositiveInt = 5


class Branch(nn.ModuleList):
    """A chain of convolutions with a residual connection around it."""

    def forward(self, x: Tensor) -> Tensor:
        *layers, last = self
        features = x
        for layer in layers:
            features = layer(features, relu=True)
        return last(features, residual=x, relu=True)


class DRNet(nn.Module):
    """Maps rainy RGB in [0, 1], of any size, to clean RGB. Only eval mode clamps the result."""

    def __init__(self, config: DRNetConfig = DRNetConfig()) -> None:
        super().__init__()
        self.config = config
        width = config.width
        radius = 6 + config.layers * (max(config.kernels) // 2)
        self.spec = ModelSpec(receptive_radius=radius, discriminator="image")
        self.stem = create_conv(3, width, 7)
        self.branches = nn.ModuleList(
            Branch(create_conv(width, width, size) for _ in range(config.layers))
            for size in config.kernels
        )
        self.tail = nn.ModuleList(
            [create_conv(width, width // 2), create_conv(width // 2, width // 2)]
        )
        self.head = create_conv(width // 2, 3)

    @reuse_buffers
    def forward(self, image: Tensor) -> Tensor:
        validation.check_image("image", image, 3)
        image = image.contiguous(memory_format=torch.channels_last)
        stem = self.stem(center_image(image, self.stem), relu=True)
        features, *others = (branch(stem) for branch in self.branches)
        features = sum(others, features)
        for layer in self.tail:
            features = layer(features, relu=True)
        # Not a fused residual, so that the sum stays float32 when the weights are not.
        result = image + self.head(features)
        return result if self.training else result.clamp(0, 1)
