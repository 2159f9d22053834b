"""Plausible depth for photos that have none. Maps are (1, H, W) in [0, 1], with 1 near."""

import torch
from numpy.random import Generator
from torch import Tensor

from derainmodels.filters import Size, gaussian_blur, resample, scale_size
from derainmodels.synthesis.noise import generate_smooth_noise

_ESTIMATE_SIDE = 96  # Pixels on the long side at which `estimate_depth` works.


def generate_depth_map(rng: Generator, size: Size) -> Tensor:
    """A ground plane that recedes towards the top, perturbed by smooth noise."""
    far, near = sorted(rng.random(2))
    ground = torch.linspace(far, near, size[0])[:, None]
    noise = generate_smooth_noise(rng, size, max(size) * rng.uniform(0.4, 1.5))
    return torch.lerp(ground, noise, rng.uniform(0.1, 0.5))[None]


def estimate_depth(image: Tensor, rng: Generator) -> Tensor:
    """A random depth map whose discontinuities follow the edges of (3, H, W) `image`.

    By the dark channel prior (He et al.), regions that are bright in every channel are far.
    """
    size = image.shape[1], image.shape[2]
    dark_channel = image.amin(0, keepdim=True)
    guide = resample(dark_channel, scale_size(size, min(0.5, _ESTIMATE_SIDE / max(size))))
    plane = generate_depth_map(rng, (guide.shape[1], guide.shape[2]))
    is_far = (gaussian_blur(guide, 2) - plane * 0.3 - rng.uniform(0.25, 0.6)).mul(20).sigmoid()
    depth = plane * (1 - rng.uniform(0.5, 1) * is_far)
    # The fast guided filter (He and Sun) aligns the map with the edges at full resolution.
    moments = torch.stack([guide, depth, guide * guide, guide * depth])
    guide_mean, depth_mean, guide_square, product = gaussian_blur(moments, 2.4)
    slope = (product - guide_mean * depth_mean) / (guide_square - guide_mean**2 + 3e-3)
    slope, offset = resample(
        torch.stack([slope, depth_mean - slope * guide_mean]), size, "bilinear"
    )
    return offset.addcmul(slope, dark_channel).clamp_(0, 1)
