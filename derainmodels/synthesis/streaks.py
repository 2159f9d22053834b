"""Layers of rain, each rendered to an (H, W) opacity. Lengths are in pixels, angles in radians."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from derainmodels.filters import Size, gaussian_blur
from derainmodels.synthesis.noise import generate_white_noise

_MAX_ROW_ANGLE = 1.15  # Beyond this, one sample per row would leave gaps in a streak.


@dataclass(frozen=True)
class StreakLayer:
    """The drops at one distance from the camera, rasterized as line segments."""

    #: The fraction of the image that the streaks would cover if none overlapped.
    coverage: float
    length: float
    #: The standard deviation of a streak's Gaussian cross-section.
    sigma: float
    opacity: float
    #: From the vertical: the mean, its standard deviation, and its change per column (perspective).
    angle: float
    angle_std: float = 0.02
    angle_gradient: float = 0.0
    #: The amplitude, from 0 to 1, by which an oscillating drop's intensity varies along its streak.
    modulation: float = 0.0
    #: The spread of the logarithm of the intensity between drops.
    intensity_spread: float = 0.5
    #: The unsharp-mask amount. Downscaled photos have one-pixel streaks with dark halos.
    sharpening: float = 0.0
    #: The largest fraction of its length over which a streak fades in and out.
    taper: float = 0.5
    #: Above 0, streaks are flat bars of differing widths, whose edges are this many times steeper.
    hardness: float = 0.0
    #: The radius of the circle of confusion, which turns short streaks into bokeh discs.
    defocus_radius: float = 0.0
    #: The contrast between the bright and the dark side of a refracting drop.
    refraction: float = 0.0

    def render(self, rng: Generator, size: Size) -> Tensor:
        if abs(self.angle) > math.pi / 4:
            angle = math.copysign(math.pi / 2, self.angle) - self.angle
            return replace(self, angle=angle).render(rng, (size[1], size[0])).T
        opacity = gaussian_blur(self._rasterize(rng, size), self.sigma)
        if self.defocus_radius:
            rows, columns = _get_frequencies(size)
            phase = (2 * math.pi * self.defocus_radius * torch.hypot(rows, columns)).clamp(min=1e-4)
            opacity = _apply_transfer(opacity, 2 * torch.special.bessel_j1(phase) / phase)
        if self.hardness:
            opacity = opacity.sub_(0.4).mul_(1 + self.hardness).add_(0.4).clamp_(0, 1)
        if self.refraction:
            opacity += self.refraction * (opacity - opacity.roll(math.ceil(self.sigma), 0))
        opacity *= self.opacity
        if self.sharpening:
            speckle = torch.from_numpy(rng.random(size, "float32") - 0.5)
            opacity = opacity.addcmul(opacity, speckle, value=0.7 * rng.random() ** 2)
            opacity = opacity.lerp(gaussian_blur(opacity, rng.uniform(0.5, 0.8)), -self.sharpening)
        return opacity

    def _rasterize(self, rng: Generator, size: Size) -> Tensor:
        """Wu's antialiased lines: in each row, a streak is shared between two columns."""
        height, width = size
        thickness = max(1.0, 2.5 * self.sigma, 2 * self.defocus_radius)
        length = max(self.length, 1.0)
        footprint = max(length, thickness) * thickness
        margin = 0.7 * length  # Streaks also enter from outside the image.
        count = rng.poisson(
            self.coverage * (height + 2 * margin) * (width + 2 * margin) / footprint
        )

        def sample(low: float, high: float) -> np.ndarray:
            return low + (high - low) * rng.random(count, "float32")

        x, y = sample(-margin, width + margin), sample(-margin, height + margin)
        angle = self.angle + self.angle_gradient * (x - width / 2)
        angle = (angle + self.angle_std * sample(-1.7, 1.7)).clip(-_MAX_ROW_ANGLE, _MAX_ROW_ANGLE)
        cosine, slope = np.cos(angle), np.tan(angle)
        half_rows = sample(0.225, 0.7) * length * cosine + 0.5
        intensity = np.exp(self.intensity_spread * sample(-2, 1)) * (footprint / length) / cosine
        taper_rows = np.maximum(2 * half_rows * self.taper * sample(0.06, 1), 1)
        frequency, phase = sample(1.5, 12.5) / half_rows, sample(0, 2 * math.pi)

        first_row = np.ceil(y - half_rows).clip(min=0)
        row_counts = (np.floor(y + half_rows).clip(max=height - 1) - first_row + 1).clip(min=0)
        is_visible = np.abs(x - width / 2) < width / 2 + 1 + half_rows * np.abs(slope)
        row_counts = (row_counts * is_visible).astype(np.int64)

        def per_row(values: np.ndarray) -> np.ndarray:
            return values.repeat(row_counts)

        rows = per_row(first_row.astype(np.int64) - row_counts.cumsum() + row_counts)
        rows += np.arange(len(rows))
        offsets = rows.astype(np.float32) - per_row(y)
        weights = np.minimum((per_row(half_rows) - np.abs(offsets)) / per_row(taper_rows), 1)
        weights *= per_row(intensity)
        if self.modulation:
            weights *= 1 + self.modulation * np.sin(offsets * per_row(frequency) + per_row(phase))
        # Samples outside the image accumulate in padding columns: one left, two right.
        columns = (per_row(x + 1) + offsets * per_row(slope)).clip(0, width + 1)
        left = np.floor(columns)
        indices, right_weights = (
            rows * (width + 3) + left.astype(np.int64),
            weights * (columns - left),
        )
        canvas = torch.zeros(height * (width + 3))
        canvas.scatter_add_(0, torch.from_numpy(indices), torch.from_numpy(weights - right_weights))
        canvas[1:].scatter_add_(0, torch.from_numpy(indices), torch.from_numpy(right_weights))
        return canvas.view(height, -1)[:, 1:-2]


@dataclass(frozen=True)
class NoiseLayer:
    """Thresholded noise under a motion blur: the method behind Rain800, Rain1200 and Rain1400."""

    #: The standard deviation of the Gaussian that smooths the noise, which sets the streak width.
    sigma: float
    #: In standard deviations of the noise. Higher values leave fewer streaks.
    threshold: float
    length: float
    angle: float
    #: The multiple of the blurred layer's mean that is subtracted. 0 leaves a uniform veil.
    black_level: float
    #: The standard deviation of the result.
    contrast: float

    def render(self, rng: Generator, size: Size) -> Tensor:
        noise = gaussian_blur(generate_white_noise(rng, size), self.sigma)
        drops = noise.sub_(self.threshold * _compute_std(noise)).clamp_(min=0)
        rows, columns = _get_frequencies(size)
        along = rows * math.cos(self.angle) + columns * math.sin(self.angle)
        layer = _apply_transfer(drops, torch.sinc(along * self.length))
        layer = layer.sub_(self.black_level * layer.mean()).clamp_(min=0)
        return layer.mul_(self.contrast / _compute_std(layer)).clamp_(max=0.9)


type RainLayer = StreakLayer | NoiseLayer


def _compute_std(x: Tensor) -> float:
    return max((x - x.mean()).norm().item() / math.sqrt(x.numel()), 1e-4)


def _get_frequencies(size: Size) -> tuple[Tensor, Tensor]:
    return torch.fft.fftfreq(size[0])[:, None], torch.fft.rfftfreq(size[1])


def _apply_transfer(x: Tensor, transfer_function: Tensor) -> Tensor:
    """Circular convolution. Rain is stationary, so the wrap-around does not show."""
    return torch.fft.irfft2(torch.fft.rfft2(x) * transfer_function, x.shape)
