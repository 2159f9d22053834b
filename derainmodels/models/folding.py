"""Precomputes what the built-in networks would otherwise derive from their weights on each call."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from derainmodels.models.blocks import BatchNorm
from derainmodels.models.semi_raingan.cfrn import DRCB
from derainops import IRNN, Conv2d, irnn


class ConvReLU(nn.Module):
    """A convolution with its ReLU in the same kernel."""

    def __init__(self, conv: Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x, relu=True)


class FoldedDRCB(nn.Module):
    """A `DRCB` whose folded weights are constants."""

    def __init__(self, block: DRCB) -> None:
        super().__init__()
        self.first_layers = nn.ModuleList(
            cast(nn.Module, branch.first) for branch in block.branches
        )
        self.folded = nn.ParameterList(block.fold_weights())

    def forward(self, x: Tensor) -> Tensor:
        return DRCB.apply_folded(x, self.first_layers, *self.folded)


class FoldedIRNN(nn.Module):
    """An `IRNN` whose stacked and clamped parameters are constants."""

    def __init__(self, layer: IRNN) -> None:
        super().__init__()
        self.weight, self.bias = map(nn.Parameter, layer.get_scan_parameters())

    def forward(self, x: Tensor) -> Tensor:
        return irnn(x, self.weight, self.bias)


@torch.no_grad()
def fold_weights(module: nn.Module) -> nn.Module:
    """Rewrite a built-in network in eval mode, in place and for inference only."""
    match module:
        case DRCB():
            return FoldedDRCB(module)
        case IRNN():
            return FoldedIRNN(module)
        case nn.Sequential() if len(module) == 3 and isinstance(module[1], BatchNorm):
            conv, norm, relu = cast("tuple[nn.Conv2d, BatchNorm, nn.ReLU]", module)
            fused = fuse_conv_bn_eval(conv, norm, isinstance(conv, nn.ConvTranspose2d))
            return ConvReLU(fused) if isinstance(fused, Conv2d) else nn.Sequential(fused, relu)
    for name, child in module.named_children():
        setattr(module, name, fold_weights(child))
    return module
