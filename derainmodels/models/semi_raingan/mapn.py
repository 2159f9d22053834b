"""The multiscale attention prediction network (Semi-RainGAN, section 3.1.1)."""

import torch
from torch import Tensor, nn

from derainmodels.config import Config, PositiveInt
from derainmodels.models.blocks import add_batch_norm, center_image, create_conv
from derainmodels.models.resampling import pad_to_multiple, pool_by, pool_to_grid, resize
from derainops import IRNN, Conv2d


class MAPNConfig(Config, frozen=True):
    """The defaults are the paper's size."""

    width: PositiveInt = 32
    #: The map has one value for each `stride` × `stride` pixels.
    stride: PositiveInt = 1
    #: One SAM for each factor, on the features pooled by it.
    pooling: tuple[PositiveInt, ...] = (16, 32, 64, 128)
    #: The longest side of the grid that those factors pool; None for no limit.
    grid_cap: PositiveInt | None = None

    @property
    def receptive_radius(self) -> int:
        """The receptive radius of the convolutions outside the pyramid, in pixels."""
        return 10 * self.stride


class Bottleneck(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.enter = create_conv(channels, channels, 1)
        self.spread = create_conv(channels, channels, dilation=2)
        self.leave = create_conv(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.leave(self.spread(self.enter(x, relu=True), relu=True), residual=x, relu=True)


class SAM(nn.Sequential):
    """The spatial attention module: two rounds of scans give a global receptive field."""

    def __init__(self, channels: int) -> None:
        super().__init__(
            create_conv(channels, channels),
            IRNN(channels, clamp_weights=True),
            create_conv(4 * channels, channels),
            IRNN(channels, clamp_weights=True),
            create_conv(4 * channels, channels),
            nn.ReLU(inplace=True),
            create_conv(channels, 1, 1),
            nn.Sigmoid(),
        )


class MSAM(nn.Module):
    """The multiscale spatial attention module: a pyramid of SAMs beside one local branch."""

    def __init__(self, config: MAPNConfig) -> None:
        super().__init__()
        self.pooling, self.grid_cap = config.pooling, config.grid_cap
        width = config.width
        self.pyramid = nn.ModuleList(
            nn.Sequential(add_batch_norm(create_conv(width, 8, 1, bias=False)), SAM(8))
            for _ in self.pooling
        )
        self.local = nn.ModuleList([create_conv(width, 16), create_conv(16, 16)])
        self.local_maps = create_conv(16, 4, 1)
        self.merge = create_conv(len(self.pooling) + 4, 1, 1)

    def forward(self, features: Tensor) -> Tensor:
        return self.merge_maps(
            pool_to_grid(features, 1, self.grid_cap), self.compute_local_maps(features)
        )

    def compute_local_maps(self, features: Tensor) -> Tensor:
        for layer in self.local:
            features = layer(features, relu=True)
        return self.local_maps(features)

    def merge_maps(self, grid: Tensor, local_maps: Tensor) -> Tensor:
        maps = [
            resize(level(pool_by(grid, factor)), local_maps.shape[2:])
            for factor, level in zip(self.pooling, self.pyramid, strict=True)
        ]
        return self.merge(torch.cat([*maps, local_maps], 1)).sigmoid()


class MAPN(nn.Module):
    """Predicts where the rain is: (N, 3, H, W) to (N, 1, H / stride, W / stride) in [0, 1]."""

    def __init__(self, config: MAPNConfig = MAPNConfig()) -> None:
        super().__init__()
        self.stride = config.stride
        self.stem = Conv2d(3, config.width, config.stride + 2, config.stride, padding=1)
        self.blocks = nn.Sequential(*(Bottleneck(config.width) for _ in range(3)))
        self.msam = MSAM(config)

    def forward(self, image: Tensor) -> Tensor:
        return self.msam(self.encode(image))

    def encode(self, image: Tensor) -> Tensor:
        centered = center_image(pad_to_multiple(image, self.stride), self.stem)
        return self.blocks(self.stem(centered, relu=True))
