"""Training patches for the rain detector.

Every class passes through the same resampling, colour and camera augmentation, so that a
collection's resolution or JPEG history does not predict the label.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import Dataset

from derainmodels.data import transforms
from derainmodels.filters import Size, gaussian_blur, resample, scale_size
from derainmodels.io.pixel_formats import from_unit_range
from derainmodels.models.rain_detector import PATCH_SIZE
from derainmodels.synthesis import add_rain, compositing
from derainmodels.synthesis.camera import apply_camera_pipeline
from derainmodels.synthesis.noise import sample_log_uniform
from derainmodels.synthesis.real_rain import RealRain

_SIZE = PATCH_SIZE, PATCH_SIZE
_SYNTHETIC_COUNT, _DRY_COUNT, _REAL_COUNT = 4, 4, 4
_MAX_SCALE = 5.0


class DetectorSample(NamedTuple):
    """uint8 patches of shape (N, 3, PATCH_SIZE, PATCH_SIZE), and the labels of `synthetic`."""

    synthetic: Tensor
    dry: Tensor
    #: A bag of patches from one real rainy photo, not all of which show its rain.
    real: Tensor
    #: From 0 to 1: the loss weight, which is 0 where the streaks are too faint to see.
    visibility: Tensor
    log_width: Tensor


@dataclass(frozen=True)
class DetectorDataset(Dataset[DetectorSample]):
    """Sample `i` depends only on `seed` and `i`. Photos are stored (C, H, W) pixels."""

    dry_photos: Sequence[Tensor]
    rainy_photos: Sequence[Tensor]
    real_rain: RealRain
    seed: int

    def __getitem__(self, index: int) -> DetectorSample:
        rng = np.random.default_rng([self.seed, index])
        rainy, clean, visibility, log_width = zip(
            *(self._generate_synthetic(rng) for _ in range(_SYNTHETIC_COUNT)), strict=True
        )
        dry = [*clean[:2], *(self._generate_dry(rng) for _ in range(_DRY_COUNT))]
        stacks = torch.stack(rainy), torch.stack(dry), self._generate_real(rng)
        labels = torch.tensor(visibility), torch.tensor(log_width)
        return DetectorSample._make([*map(from_unit_range, stacks), *labels])

    def _generate_synthetic(self, rng: Generator) -> tuple[Tensor, Tensor, float, float]:
        choice, image_scale, streak_scale = rng.random(), 1.0, 1.0
        if choice < 0.25:
            image_scale = sample_log_uniform(rng, 1, _MAX_SCALE)
        elif choice < 0.5:
            streak_scale = sample_log_uniform(rng, 1, _MAX_SCALE)
        elif choice < 0.6:
            image_scale = 1 / rng.uniform(1.2, 2)
        clean = self._crop_dry(scale_size(_SIZE, 1 / image_scale), rng)
        rainy, clean, streaks, _ = add_rain(
            clean, rng, real_rain=self.real_rain, streak_scale=streak_scale
        )
        if streak_scale > 2 and rng.random() < 0.25:  # Near and far rain together.
            rainy, _, fine_streaks, _ = add_rain(rainy, rng, real_rain=self.real_rain)
            streaks = streaks + fine_streaks
        rainy, clean, streaks = resample(torch.cat([rainy, clean, streaks]), _SIZE).split(3)
        visibility, log_width = measure_streaks(rainy, clean, streaks)
        rainy, clean = _degrade(torch.stack([rainy, clean]), rng, 0.3)
        return rainy, clean, visibility, log_width

    def _generate_dry(self, rng: Generator) -> Tensor:
        image_scale = sample_log_uniform(rng, 1, _MAX_SCALE) if rng.random() < 0.25 else 1
        size = scale_size(_SIZE, 1 / image_scale)
        # Most crops are easy negatives, so prefer the one that most resembles rain.
        crops = [self._crop_dry(size, rng) for _ in range(rng.integers(1, 3))]
        image = max(crops, key=_measure_vertical_texture)
        if rng.random() < 0.2:
            image = transforms.reduce_contrast(image, rng)
        if rng.random() < 0.02:
            image = transforms.replace_with_noise(image, rng)
        return _degrade(resample(image, _SIZE)[None], rng, 0.5)[0]

    def _generate_real(self, rng: Generator) -> Tensor:
        photo = self.rainy_photos[int(rng.integers(len(self.rainy_photos)))]
        zoom = sample_log_uniform(rng, 0.5, 1.6) if rng.random() < 0.7 else 1
        crops = [_crop_stretched(photo, _SIZE, zoom, rng) for _ in range(_REAL_COUNT)]
        return _degrade(torch.stack([transforms.jitter_color(x, rng) for x in crops]), rng, 0.5)

    def _crop_dry(self, size: Size, rng: Generator) -> Tensor:
        photo = self.dry_photos[int(rng.integers(len(self.dry_photos)))]
        zoom = sample_log_uniform(rng, 0.8, 4) if rng.random() < 0.7 else 1
        image = _crop_stretched(photo, size, zoom, rng)
        # Transposition and inversion turn ripples and dark twigs into more hard negatives.
        if rng.random() < 0.2:
            image = image.transpose(1, 2).contiguous()
        if rng.random() < 0.05:
            image = 1 - image
        if rng.random() < 0.03:
            image = compositing.composite_lamps(image, rng)
        return transforms.jitter_color(image, rng)


def measure_streaks(rainy: Tensor, clean: Tensor, streaks: Tensor) -> tuple[float, float]:
    """The `visibility` and `log_width` labels of a synthetic patch."""
    planes = torch.stack([streaks[0], rainy[1] - clean[1], clean[1]])
    size = planes.shape[1], planes.shape[2]
    low_pass = resample(resample(planes, scale_size(size, 1 / 24), "bilinear"), size, "bilinear")
    layer_std, change_std, _ = (planes - low_pass).flatten(1).std(1).tolist()
    # For a Gaussian cross-section, the variance over the mean squared gradient is 2 sigma².
    gradient_power = sum(planes[0].diff(dim=axis).square().mean().item() for axis in (0, 1))
    width = math.sqrt((layer_std**2 + 1e-9) / (2 * gradient_power + 1e-9))
    texture_std = (clean[1] - gaussian_blur(clean[1], 1)).std().item()
    signal_to_noise = min(layer_std, change_std) / (0.005 + 0.25 * texture_std)
    return min(max(signal_to_noise - 0.7, 0.0), 1.0), math.log2(width)


def _crop_stretched(pixels: Tensor, size: Size, zoom: float, rng: Generator) -> Tensor:
    """A crop of `zoom * size` pixels at a random aspect ratio, resized to `size`."""
    stretch = sample_log_uniform(rng, 0.8, 1.25) if zoom != 1 else 1
    zoom = min(zoom, pixels.shape[1] / size[0], pixels.shape[2] / size[1])
    height, width = scale_size(size, zoom)
    height, width = max(1, round(height * stretch)), max(1, round(width / stretch))
    top = rng.integers(max(pixels.shape[1] - height, 0) + 1)
    left = rng.integers(max(pixels.shape[2] - width, 0) + 1)
    crop = pixels[:, top : top + height, left : left + width]
    return transforms.random_crop([crop], size, rng, resize=True)[0]


def _degrade(patches: Tensor, rng: Generator, probability: float) -> Tensor:
    return apply_camera_pipeline(patches, rng) if rng.random() < probability else patches


def _measure_vertical_texture(image: Tensor) -> float:
    across, along = (image[1].diff(dim=axis).abs().clamp(max=0.06).mean() for axis in (1, 0))
    return (across - 0.7 * along).item()
