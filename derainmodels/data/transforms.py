"""Random crops and photometric augmentation of (C, H, W) images."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from derainmodels.filters import Size, resample
from derainmodels.io.pixel_formats import to_rgb
from derainmodels.synthesis.depth import generate_depth_map


def resize_image(image: Tensor, size: Size) -> Tensor:
    """Bicubic resize of floating-point values in [0, 1]."""
    return image if image.shape[1:] == size else resample(image, size).clamp(0, 1)


def random_crop(
    images: list[Tensor], size: Size, rng: Generator, *, zoom: float = 1.0, resize: bool = False
) -> list[Tensor]:
    """The same random crop and horizontal flip of stored pixels, as float RGB of `size`.

    Args:
        zoom: the crop covers `zoom * size` pixels. Smaller images are padded by replication.
        resize: take the whole images instead of a crop.
    """
    if not resize:
        height, width = (max(1, int(side * zoom)) for side in size)
        top = rng.integers(max(images[0].shape[1] - height, 0) + 1)
        left = rng.integers(max(images[0].shape[2] - width, 0) + 1)
        images = [x[:, top : top + height, left : left + width] for x in images]
        bottom, right = height - images[0].shape[1], width - images[0].shape[2]
        if bottom or right:
            images = [F.pad(to_rgb(x), (0, right, 0, bottom), mode="replicate") for x in images]
    crops = [_resize_to_rgb(x, size) for x in images]
    return [x.flip(2) for x in crops] if rng.random() < 0.5 else crops


def _resize_to_rgb(pixels: Tensor, size: Size) -> Tensor:
    if pixels.dtype == torch.uint8:  # Resizes several times faster than float32.
        return to_rgb(resample(pixels[None], size)[0].contiguous())
    return resize_image(to_rgb(pixels), size).contiguous()


def crop_background(pixels: Tensor, size: Size, rng: Generator) -> Tensor:
    """A crop of stored pixels at a random scale and orientation, as float RGB."""
    is_transposed = rng.random() < 0.25
    height, width = size[::-1] if is_transposed else size
    max_zoom = min(pixels.shape[1] / height, pixels.shape[2] / width, 2.5)
    zoom = rng.uniform(1, max_zoom) if max_zoom > 1 and rng.random() < 0.6 else min(max_zoom, 1)
    (crop,) = random_crop([pixels], (height, width), rng, zoom=zoom)
    return crop.transpose(1, 2).contiguous() if is_transposed else crop


def jitter_color(image: Tensor, rng: Generator) -> Tensor:
    """Random channel order, saturation and exposure, and sometimes a dark colour cast."""
    matrix = np.eye(3)[rng.permutation(3)] if rng.random() < 0.2 else np.eye(3)
    if rng.random() < 0.4:
        saturation = max(rng.uniform(-0.15, 1), 0)
        matrix = saturation * matrix + (1 - saturation) / 3
    if rng.random() < 0.5:
        matrix *= rng.uniform(0.5, 1.35)
    image = (torch.from_numpy(matrix).to(image) @ image.flatten(1)).view(image.shape).clamp_(max=1)
    if rng.random() < 0.1:
        image.square_().mul_(
            torch.from_numpy(1 - 0.45 * rng.random((3, 1, 1), "float32")).to(image)
        )
    return image


def reduce_contrast(image: Tensor, rng: Generator) -> Tensor:
    """Imitate a rain-free scene of cloud, water or mist, which a model must not dehaze."""
    depth = generate_depth_map(rng, (image.shape[1], image.shape[2]))
    weight = rng.uniform(0.1, 0.55) * (1 - depth * rng.random() / 2)
    return torch.lerp(image, image.new_tensor(rng.uniform(0.35, 0.95)), weight)


def replace_with_noise(image: Tensor, rng: Generator) -> Tensor:
    """Flat colour, noise or a blend of them: neither a natural image nor rain."""
    bases = image, image.mean((1, 2), keepdim=True), image.new_zeros(()), image.new_ones(())
    noise = torch.from_numpy(rng.random((rng.choice([1, 3]), *image.shape[1:]), "float32"))
    weight = float(rng.choice([0, 1, rng.random() ** 2]))
    return torch.lerp(bases[rng.integers(len(bases))].expand_as(image), noise, weight)
