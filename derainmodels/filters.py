"""Linear filters over the last two axes of a tensor."""

import math

import torch.nn.functional as F
from torch import Tensor

type Size = tuple[int, int]


def gaussian_filter(x: Tensor, radius: int, sigma: float) -> Tensor:
    """Gaussian convolution without padding: each axis loses `radius` at both ends."""
    taps = [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(-radius, radius + 1)]
    tap_sum = sum(taps)
    first_tap, *other_taps = (tap / tap_sum for tap in taps)
    # Shifted sums: torch's convolution is far slower on one channel, and in float64.
    for axis in (-1, -2):
        length = x.shape[axis] - 2 * radius
        total = x.narrow(axis, 0, length) * first_tap
        for offset, tap in enumerate(other_taps, 1):
            total.add_(x.narrow(axis, offset, length), alpha=tap)
        x = total
    return x


def gaussian_blur(x: Tensor, sigma: float) -> Tensor:
    """Gaussian convolution with replicate padding, so that the shape is unchanged."""
    radius = max(1, round(2.6 * sigma))
    padded = F.pad(x.reshape(-1, *x.shape[-2:]), (radius,) * 4, mode="replicate")
    return gaussian_filter(padded, radius, sigma).reshape(x.shape)


def resample(x: Tensor, size: Size, mode: str = "bicubic") -> Tensor:
    """Antialiased interpolation to `size`. Bicubic results can overshoot the input's range."""
    if x.shape[-2:] == size:
        return x
    batch = x if x.ndim == 4 else x.reshape(1, -1, *x.shape[-2:])
    return F.interpolate(batch, size, mode=mode, antialias=True).reshape(*x.shape[:-2], *size)


def scale_size(size: tuple[int, ...], factor: float) -> Size:
    """(height, width) times `factor`, rounded to at least 1."""
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))
