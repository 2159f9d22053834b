"""Composites backgrounds that rain-free photo collections lack. Images are (3, H, W)."""

import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from derainmodels.filters import gaussian_blur
from derainmodels.synthesis.depth import generate_depth_map
from derainmodels.synthesis.noise import generate_smooth_noise, sample_log_uniform

_LAMP_COLORS = torch.tensor(
    [[1, 0.7, 0.3], [1, 0.9, 0.7], [1, 1, 1], [0.75, 0.9, 1], [1, 0.2, 0.1], [0.3, 1, 0.7]]
)


def composite_foreground(near: Tensor, far: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
    """Random regions of `near` in front of `far`, and the (1, H, W) depth of the result.

    A model that has seen only smooth depth infers from one black object that there is no haze.
    """
    size = far.shape[1], far.shape[2]
    # The brightness term makes the mask's outline follow the edges of `near`.
    field = generate_smooth_noise(rng, size, rng.uniform(40, 110)) - 0.4 * gaussian_blur(near[1], 1)
    threshold = field[::8, ::8].quantile(rng.uniform(0.5, 0.9))
    mask = gaussian_blur((field > threshold).float(), rng.uniform(0.3, 0.9))[None]
    if rng.random() < 0.4:
        far = gaussian_blur(far, rng.uniform(0.5, 2.5))  # Depth of field.
    far_depth = 0.6 * generate_depth_map(rng, size)
    depth = far_depth + mask * (rng.uniform(0.8, 1) - far_depth)
    return torch.lerp(far, near, mask).clamp_(0, 1), depth


def composite_wet_ground(image: Tensor, rng: Generator) -> Tensor:
    """Below a random horizon, add a rippled reflection and specular highlights."""
    height, width = image.shape[1:]
    horizon = int(height * rng.uniform(0.15, 0.7))
    size = height - horizon, width

    def generate_ripples() -> Tensor:
        return generate_smooth_noise(rng, size, rng.uniform(1.2, 4), rng.uniform(1.5, 7)) - 0.5

    rows = torch.arange(horizon, horizon - size[0], -1)[:, None] + generate_ripples() * 16
    columns = torch.arange(width) + generate_ripples() * rng.uniform(1, 8)
    grid = torch.stack([columns / width, rows / height], -1) * 2 - 1
    reflection = F.grid_sample(image[None], grid[None], "bilinear", "reflection", False)[0]
    ground = image[:, horizon:].lerp(reflection, rng.uniform(0.3, 0.9))
    highlights = (generate_ripples() * generate_ripples() * 4).clamp_(min=-0.15)
    ground += highlights * sample_log_uniform(rng, 0.15, 0.9) * (reflection + 0.3)
    return torch.cat([image[:, :horizon], ground.clamp_(0, 1)], 1)


def composite_lamps(image: Tensor, rng: Generator) -> Tensor:
    """Darken `image` to a night scene, lit by up to four lamps in or near the frame."""
    height, width = image.shape[1:]
    light, glare = torch.full_like(image, rng.uniform(0.1, 0.45)), torch.zeros_like(image)
    for _ in range(rng.integers(1, 5)):
        rows = torch.arange(height) - height * rng.uniform(-0.1, 0.9)
        columns = torch.arange(width) - width * rng.uniform(-0.1, 1.1)
        distance_squared = (rows[:, None] ** 2 + columns**2) / sample_log_uniform(rng, 2, 14) ** 2
        color = _LAMP_COLORS[rng.integers(len(_LAMP_COLORS)), :, None, None]
        light.addcmul_(color, 1 / (1 + distance_squared / 60), value=0.6)
        glare.addcmul_(color + 0.15, 1 / (0.3 + distance_squared))
    return glare.addcmul_(image * image.sqrt(), light).clamp_(max=1)
