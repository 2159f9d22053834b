"""The coarse-to-fine guided rain removal network (Semi-RainGAN, section 3.1.3)."""

from collections.abc import Iterable
from typing import Any, Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from derainmodels.config import Config, NonNegativeInt, PositiveInt
from derainmodels.models.blocks import (
    ResidualBlock,
    center_image,
    create_conv,
    create_downsampling_conv,
)
from derainmodels.models.resampling import (
    add_shuffled,
    apply_shuffled_change,
    pad_to_multiple,
    pool_to,
    pool_to_grid,
    resize,
)
from derainops import ChannelFusion, DepthGuidedCrissCross, conv2d


class CFRNConfig(Config, frozen=True):
    """The defaults are the paper's size."""

    #: The trunk: `blocks` DRCBs of `width` channels, at 1 / `stride` of the image's resolution.
    width: PositiveInt = 128
    blocks: PositiveInt = 5
    stride: Literal[2, 4] = 2
    #: Around it, at half resolution: `outer_blocks` residual blocks before, and as many after.
    outer_width: PositiveInt = 32
    outer_blocks: NonNegativeInt = 0
    #: How each map is fused with the features. The other choices are the paper's ablations.
    attention_fusion: Literal["agcm", "product", "none"] = "agcm"
    depth_fusion: Literal["dgcm", "product", "none"] = "dgcm"
    depth_mode: Literal["paper", "distance"] = "paper"
    #: The longest side of the grid on which all guidance works; None for no limit.
    grid_cap: PositiveInt | None = None
    #: Also predict a gain per pixel, since undoing Eq. 1 takes a product as well as a sum.
    gain: bool = False

    @property
    def receptive_radius(self) -> int:
        """The receptive radius of the convolutions, in pixels."""
        return self.stride * (10 * self.blocks + 3) + 8 * self.outer_blocks + 4


class DRCB(nn.Module):
    """The dilated residual concatenation block."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(ResidualBlock(channels, dilation) for dilation in (1, 3, 5))
        self.merge = create_conv(3 * channels, channels, 1)
        with torch.no_grad():
            # Initialised to the branches' mean, so that activations keep their scale with depth.
            self.merge.weight.copy_(torch.eye(channels).repeat(1, 3)[..., None, None] / 3)

    def forward(self, x: Tensor) -> Tensor:
        """`merge(cat(branch(x) for each branch))`, with the merge folded into each branch.

        That leaves no concatenation, and one pass less over three times the channels.
        """
        first_layers = [branch.first for branch in self.branches]
        return self.apply_folded(x, first_layers, *self.fold_weights())

    def fold_weights(self) -> list[Tensor]:
        """The weight and bias of the merged skip connections, then each branch's second weight."""
        layers = [cast(ResidualBlock, branch).second for branch in self.branches]
        merge = self.merge.weight.flatten(1)
        chunks = merge.chunk(3, 1)
        biases = torch.cat([cast(Tensor, layer.bias) for layer in layers])
        weights = [
            torch.einsum("om,myxi->oyxi", chunk, layer.weight.permute(0, 2, 3, 1))
            for layer, chunk in zip(layers, chunks, strict=True)
        ]
        return [
            torch.stack(chunks).sum(0)[..., None, None],
            F.linear(biases, merge, self.merge.bias),
            *(weight.permute(0, 3, 1, 2) for weight in weights),
        ]

    @staticmethod
    def apply_folded(
        x: Tensor, first_layers: Iterable[Any], skip_weight: Tensor, bias: Tensor, *weights: Tensor
    ) -> Tensor:
        result = conv2d(x, skip_weight, bias)
        for layer, weight in zip(first_layers, weights, strict=True):
            hidden, dilation = layer(x, relu=True), layer.dilation[0]
            result = conv2d(hidden, weight, padding=dilation, dilation=dilation, residual=result)
        return result


class Guidance(nn.Module):
    """Coarse guidance by attention, then fine guidance by depth at half the trunk's resolution."""

    def __init__(self, config: CFRNConfig) -> None:
        super().__init__()
        self.grid_cap = config.grid_cap
        self.attention_fusion, self.depth_fusion = config.attention_fusion, config.depth_fusion
        if self.attention_fusion == "agcm":
            self.agcm = ChannelFusion(config.width)
        if self.depth_fusion == "dgcm":
            self.dgcms = nn.ModuleList(
                DepthGuidedCrissCross(config.width, config.depth_mode) for _ in range(2)
            )

    def forward(self, features: Tensor, attention: Tensor | None, depth: Tensor | None) -> Tensor:
        if self.grid_cap is not None:
            grid = pool_to_grid(features, 2, self.grid_cap)
            return resize(self.compute_context(grid, attention, depth), features.shape[2:]).add_(
                features
            )
        features = self._fuse_attention(features, attention)
        if self.depth_fusion != "dgcm":
            return self._fuse_depth(features, depth)
        grid = pool_to_grid(features, 2, None)
        return resize(self._fuse_depth(grid, depth) - grid, features.shape[2:]).add_(features)

    def compute_context(
        self, grid: Tensor, attention: Tensor | None, depth: Tensor | None
    ) -> Tensor:
        """The residual of both guidance stages, for features pooled to the capped grid."""
        return self._fuse_depth(self._fuse_attention(grid, attention), depth) - grid

    def _fuse_attention(self, features: Tensor, attention: Tensor | None) -> Tensor:
        if attention is None or self.attention_fusion == "none":
            return features
        attention = pool_to(attention, features.shape[2:])
        if self.attention_fusion == "product":
            return features + features * attention
        return self.agcm(features, attention)

    def _fuse_depth(self, features: Tensor, depth: Tensor | None) -> Tensor:
        if depth is None or self.depth_fusion == "none":
            return features
        depth = pool_to(depth, features.shape[2:])
        if self.depth_fusion == "product":
            return features * depth
        for dgcm in self.dgcms:
            features = dgcm(features, depth)
        return features


class CFRN(nn.Module):
    """Removes the rain from (N, 3, H, W), guided by attention and depth maps of any size."""

    def __init__(self, config: CFRNConfig = CFRNConfig()) -> None:
        super().__init__()
        self.stride, self.gain = config.stride, config.gain
        outer, width = config.outer_width, config.width

        def create_outer_blocks() -> nn.Sequential:
            return nn.Sequential(*(ResidualBlock(outer) for _ in range(config.outer_blocks)))

        self.stem = create_downsampling_conv(3, outer)
        self.before = create_outer_blocks()
        self.widen = (
            create_conv(outer, width)
            if self.stride == 2
            else create_downsampling_conv(outer, width)
        )
        self.trunk = nn.Sequential(*(DRCB(width) for _ in range(config.blocks)))
        self.guidance = Guidance(config)
        self.narrow = (
            create_conv(width, outer) if self.stride == 2 else create_conv(width, 4 * outer, 1)
        )
        self.after = create_outer_blocks()
        self.head = create_conv(outer, 4 * (3 + self.gain))
        with torch.no_grad():
            # An untrained network is close to the identity.
            for parameter in self.head.parameters():
                parameter.mul_(0.05)

    def forward(self, image: Tensor, attention: Tensor | None, depth: Tensor | None) -> Tensor:
        detail, features = self.encode(image)
        return self.decode(image, detail, self.guidance(features, attention, depth))

    def encode(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """The features at half resolution, and the trunk's."""
        detail = self.before(
            self.stem(center_image(pad_to_multiple(image, self.stride), self.stem))
        )
        return detail, self.trunk(self.widen(detail))

    def decode(self, image: Tensor, detail: Tensor, features: Tensor) -> Tensor:
        if self.stride == 2:
            features = self.narrow(features, residual=detail, relu=True)
        else:
            features = add_shuffled(detail, self.narrow(features))
        return apply_shuffled_change(image, self.head(self.after(features)), self.gain)
