"""Training samples made from rain-free backgrounds."""

from collections.abc import Callable

import torch
from numpy.random import Generator
from torch import Tensor

from derainmodels.data import transforms
from derainmodels.filters import Size, resample, scale_size
from derainmodels.synthesis import compositing
from derainmodels.synthesis.camera import apply_camera_pipeline
from derainmodels.synthesis.noise import sample_log_uniform
from derainmodels.synthesis.presets import WEATHER_PRESETS
from derainmodels.synthesis.rain import RainyScene, add_rain, sample_weather
from derainmodels.synthesis.real_rain import NO_REAL_RAIN, RealRain

#: Returns the stored (C, H, W) pixels of a randomly chosen rain-free photo.
type BackgroundReader = Callable[[], Tensor]

_MAX_STREAK_SCALE = 3.0


def generate_rainy_sample(
    read_background: BackgroundReader,
    size: Size,
    rng: Generator,
    real_rain: RealRain = NO_REAL_RAIN,
) -> RainyScene:
    """A random preset over a random background.

    Scale selection is approximate and resamples the photo, so 22% of samples have wider streaks,
    over a sharp or an equally upscaled background, and 6% are downscaled after rendering.
    """
    weather, choice = sample_weather(rng), rng.random()
    image_scale = streak_scale = 1.0
    if choice < 0.12:
        streak_scale = sample_log_uniform(rng, 1.15, _MAX_STREAK_SCALE)
    elif choice < 0.22:
        image_scale = sample_log_uniform(rng, 1.05, _MAX_STREAK_SCALE)
    elif choice < 0.28:
        image_scale = 1 / rng.uniform(1.05, 1.6)
        streak_scale = sample_log_uniform(rng, 1, 1.5 / image_scale)
    render_size = scale_size(size, 1 / image_scale)

    preset, depth = WEATHER_PRESETS[weather], None
    clean = generate_background(read_background, render_size, rng)
    if preset.is_lamp_lit:
        clean = compositing.composite_lamps(clean, rng)
    elif rng.random() < 0.35 * preset.haze_probability:
        foreground = generate_background(read_background, render_size, rng)
        clean, depth = compositing.composite_foreground(foreground, clean, rng)
    elif rng.random() < 0.25 * preset.mask_probability:
        clean = compositing.composite_wet_ground(clean, rng)
    scene = add_rain(
        clean, rng, weather=weather, depth=depth, real_rain=real_rain, streak_scale=streak_scale
    )
    if render_size == size:
        return scene
    return RainyScene(*resample(torch.cat(scene), size).clamp_(0, 1).split([3, 3, 1, 1]))


def generate_dry_sample(
    read_background: BackgroundReader, size: Size, rng: Generator
) -> RainyScene:
    """A rain-free sample, whose target is its input."""
    image = generate_background(read_background, size, rng, texture_probability=0.4)
    choice = rng.random()
    if choice < 0.08:
        foreground = generate_background(read_background, size, rng)
        image = compositing.composite_foreground(foreground, image, rng)[0]
    elif choice < 0.16:
        image = compositing.composite_wet_ground(image, rng)
    elif choice < 0.2:
        image = compositing.composite_lamps(image, rng)
    if rng.random() < 0.55:
        image = transforms.reduce_contrast(image, rng)
    if rng.random() < 0.25:
        image = apply_camera_pipeline(image[None], rng)[0]
    if rng.random() < 0.06:
        image = transforms.replace_with_noise(image, rng)
    return RainyScene(image, image, torch.zeros(1, *size), torch.ones(1, *size))


def generate_background(
    read_background: BackgroundReader, size: Size, rng: Generator, texture_probability: float = 0.2
) -> Tensor:
    """An augmented crop: with `texture_probability`, the most finely textured of three."""
    count = 3 if rng.random() < texture_probability else 1
    crops = [transforms.crop_background(read_background(), size, rng) for _ in range(count)]
    crop = max(crops, key=_measure_texture) if count > 1 else crops[0]
    return transforms.jitter_color(crop, rng)


def _measure_texture(image: Tensor) -> float:
    """High for foliage, fur and gravel, which are the most easily mistaken for rain."""
    return image[1, ::8].diff().abs().sqrt().sum().item()
