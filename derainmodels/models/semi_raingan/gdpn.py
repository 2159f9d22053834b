"""The global depth prediction network (Semi-RainGAN, section 3.1.2)."""

from itertools import pairwise
from typing import Annotated

from msgspec import Meta
from torch import Tensor, nn

from derainmodels.config import Config, PositiveInt
from derainmodels.models.blocks import (
    add_batch_norm,
    center_image,
    create_conv,
    create_downsampling_conv,
)
from derainmodels.models.resampling import crop_like, pad_to_multiple, pool_to_grid
from derainops import PositionAttention


class GDPNConfig(Config, frozen=True):
    """The defaults are the paper's size."""

    #: The channels after each halving of the resolution.
    widths: Annotated[tuple[PositiveInt, ...], Meta(min_length=1)] = (32, 64, 128, 256)
    #: The input is the image pooled by `stride`, and further until no side exceeds `grid_cap`.
    stride: PositiveInt = 1
    grid_cap: PositiveInt | None = None
    pam: bool = True


def _create_upsampling_block(in_channels: int, out_channels: int) -> nn.Sequential:
    return add_batch_norm(
        nn.ConvTranspose2d(in_channels, out_channels, 4, stride=2, padding=1, bias=False)
    )


class GDPN(nn.Module):
    """Predicts depth: (N, 3, H, W) to one channel in [0, 1], 1 being near, on its grid."""

    def __init__(self, config: GDPNConfig = GDPNConfig()) -> None:
        super().__init__()
        self.stride, self.grid_cap = config.stride, config.grid_cap
        widths = config.widths

        def create_dilated_block(dilation: int) -> nn.Sequential:
            return add_batch_norm(
                create_conv(widths[-1], widths[-1], dilation=dilation, bias=False)
            )

        self.encoder = nn.ModuleList(
            add_batch_norm(create_downsampling_conv(*step, bias=False))
            for step in pairwise((3, *widths))
        )
        pam = PositionAttention(widths[-1]) if config.pam else nn.Identity()
        self.middle = nn.Sequential(
            create_dilated_block(2), pam, create_dilated_block(4), create_dilated_block(2)
        )
        self.decoder = nn.ModuleList(
            _create_upsampling_block(*step) for step in pairwise(widths[::-1])
        )
        self.enlarge = _create_upsampling_block(widths[0], widths[0])
        self.smooth = create_conv(widths[0], widths[0])
        self.head = create_conv(widths[0], 1, 1)

    def forward(self, image: Tensor) -> Tensor:
        return self.forward_grid(pool_to_grid(image, self.stride, self.grid_cap))

    def forward_grid(self, grid: Tensor) -> Tensor:
        x = center_image(pad_to_multiple(grid, 2 ** len(self.encoder)), self.head)
        skips = []
        for layer in self.encoder:
            x = layer(x)
            skips.append(x)
        x = self.middle(skips.pop())
        for layer in self.decoder:
            x = layer(x) + skips.pop()
        depth = self.head(self.smooth(self.enlarge(x), relu=True)).sigmoid()
        return crop_like(depth, grid)
