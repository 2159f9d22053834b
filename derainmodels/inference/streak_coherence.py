"""Measures how parallel the lines are that a network removes.

Rain is parallel across a photo. Networks also remove fur, grass and gravel, but their direction
varies, or they are local.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from derainmodels.filters import gaussian_blur

_BORDER, _CELL_SIZE = 4, 40
_NOISE_POWER = (0.3 / 255) ** 2  # Weaker gradients have no meaningful direction.


def compute_coherence(residual: Tensor) -> float:
    """From 0 to 1: how parallel the lines of all the (N, H, W) patches are."""
    return compute_orientations(residual).mean(0).norm().item()


def compute_orientations(residual: Tensor) -> Tensor:
    """(N, 2): the mean resultant vector of the structure tensors of each (H, W) image's cells."""
    if min(residual.shape[1:]) < _CELL_SIZE + 2 * _BORDER:
        return residual.new_zeros(len(residual), 2)
    low_pass = F.interpolate(F.avg_pool2d(residual[None], 8), residual.shape[1:], mode="bilinear")
    detail = (residual - low_pass[0])[:, _BORDER:-_BORDER, _BORDER:-_BORDER]
    dy, dx = torch.gradient(gaussian_blur(detail, 0.7), dim=(1, 2))
    products = torch.stack([dx * dx - dy * dy, 2 * dx * dy, dx * dx + dy * dy], 1)
    cells = F.avg_pool2d(products, _CELL_SIZE)
    return (cells[:, :2] / (cells[:, 2:] + _NOISE_POWER)).mean((2, 3))
