"""The built-in architectures by name."""

from typing import cast

import torch
from torch import nn

from derainmodels.errors import DerainError
from derainmodels.models.dr_net import DRNet, DRNetConfig
from derainmodels.models.semi_raingan.cfrn import CFRNConfig
from derainmodels.models.semi_raingan.gdpn import GDPNConfig
from derainmodels.models.semi_raingan.generator import SemiRainGAN, SemiRainGANConfig
from derainmodels.models.semi_raingan.mapn import MAPNConfig

ModelConfig = SemiRainGANConfig | DRNetConfig

ARCHITECTURES: dict[str, ModelConfig] = {
    "semi-raingan": SemiRainGANConfig(),
    # Every grid reaches its cap at a side of 512 pixels. Past that, only local work grows.
    "semi-raingan-lite": SemiRainGANConfig(
        MAPNConfig(width=16, stride=4, pooling=(2, 4, 6, 8), grid_cap=128),
        GDPNConfig(widths=(16, 32, 48), stride=4, grid_cap=128),
        CFRNConfig(
            width=64,
            blocks=3,
            stride=4,
            outer_blocks=3,
            depth_mode="distance",
            grid_cap=64,
            gain=True,
        ),
    ),
    "dr-net": DRNetConfig(),
}


def create(name: str) -> nn.Module:
    """An untrained `"semi-raingan"`, `"semi-raingan-lite"` or `"dr-net"`."""
    if name not in ARCHITECTURES:
        raise DerainError(f"unknown architecture {name!r}; choose from {', '.join(ARCHITECTURES)}")
    return build_model(ARCHITECTURES[name])


def build_model(config: ModelConfig) -> nn.Module:
    model = DRNet(config) if isinstance(config, DRNetConfig) else SemiRainGAN(config)
    return model.to(memory_format=torch.channels_last)


def get_config(model: nn.Module) -> ModelConfig | None:
    """The configuration from which `build_model` rebuilds `model`, or None for other networks."""
    # A subclass may have another forward pass, which the configuration would not restore.
    is_built_in = type(model) in (SemiRainGAN, DRNet)
    return cast(ModelConfig, model.config) if is_built_in else None
