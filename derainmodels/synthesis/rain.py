"""Composites streaks and haze over a clean photo."""

from typing import NamedTuple

import torch
from numpy.random import Generator
from torch import Tensor

from derainmodels.errors import DerainError
from derainmodels.filters import Size, gaussian_blur, resample, scale_size
from derainmodels.synthesis.camera import apply_camera_pipeline
from derainmodels.synthesis.depth import estimate_depth, generate_depth_map
from derainmodels.synthesis.noise import generate_smooth_noise
from derainmodels.synthesis.presets import WEATHER_PRESETS, Weather
from derainmodels.synthesis.real_rain import NO_REAL_RAIN, RealRain

_VISIBLE_CONTRAST = 0.012  # The RMS high-pass amplitude above which streaks are obvious.


class RainyScene(NamedTuple):
    """A (3, H, W) pair, the (1, H, W) opacity of the streaks, and the (1, H, W) depth.

    `clean` has the same camera degradations as `rainy`. `depth` is the haze's transmission, as
    in RainCityscapes: 1 is near, and a scene with no haze is 1 throughout.
    """

    rainy: Tensor
    clean: Tensor
    streaks: Tensor
    depth: Tensor


def add_rain(
    clean: Tensor,
    rng: Generator,
    *,
    weather: str | None = None,
    depth: Tensor | None = None,
    real_rain: RealRain = NO_REAL_RAIN,
    streak_scale: float = 1.0,
) -> RainyScene:
    """Add rain to (3, H, W) RGB in [0, 1], by `O = B(1 - R - A) + R + αA`.

    Args:
        weather: a key of `WEATHER_PRESETS`; sampled by the presets' weights by default.
        depth: (1, H, W) in [0, 1] with 1 near. If given, the scene always has haze.
        real_rain: rain extracted from photos, which some presets use in place of rendered layers.
        streak_scale: the factor by which the streaks are wider and longer than the preset's.
    """
    weather = sample_weather(rng) if weather is None else weather
    if weather not in WEATHER_PRESETS:
        raise DerainError(f"unknown weather {weather!r}; choose from {', '.join(WEATHER_PRESETS)}")
    preset, size = WEATHER_PRESETS[weather], (clean.shape[1], clean.shape[2])

    streaks = render_streaks(preset, rng, scale_size(size, 1 / streak_scale), real_rain)
    streaks = resample(streaks, size)
    if rng.random() < preset.mask_probability:
        streaks *= _generate_visibility_mask(clean, rng)
    if preset.is_lamp_lit:
        illumination = _estimate_illumination(clean, rng)
        brightness = illumination.amax(0, keepdim=True)
        streaks, color = streaks * brightness, illumination / brightness
    else:
        color = _compute_tint(clean, rng.random()) if rng.random() < 0.25 else torch.ones(3, 1, 1)

    background, transmission = clean, torch.ones(1, *size)
    if depth is not None or rng.random() < preset.haze_probability:
        if depth is None:
            is_estimated = rng.random() < 0.6
            depth = estimate_depth(clean, rng) if is_estimated else generate_depth_map(rng, size)
        # Haze without visible rain would teach a model to darken every low-contrast photo.
        contrast = (streaks - gaussian_blur(streaks, 1.5 * streak_scale)).std(correction=0).item()
        visibility = min(max(contrast / _VISIBLE_CONTRAST, 0.1), 1)
        optical_depth = visibility * rng.uniform(*preset.optical_depth)
        transmission = torch.exp(-optical_depth * (1.03 - depth) ** rng.uniform(1, 1.8))
        airlight = rng.uniform(0.5, 1) * _compute_tint(clean, max(0, rng.uniform(-0.4, 0.8)))
        background = torch.lerp(airlight, clean, transmission)
        # Less rain falls between the camera and near objects.
        streaks *= 1.7 - rng.uniform(0, 1.5) * depth
    # Scaling by the transmission keeps 1 - R - A non-negative.
    streaks = streaks.clamp_(max=1) * transmission

    # 0 is additive blending and 1 is alpha blending, in which grey rain can darken the sky.
    occlusion = 0 if rng.random() < preset.additive_probability else min(rng.uniform(0, 2.5), 1)
    if occlusion == 1 and rng.random() < 0.2:
        color = color * rng.uniform(0.7, 1)
    rainy = background.addcmul(streaks, color - occlusion * clean).clamp_(0, 1)

    if rng.random() < preset.camera_probability:
        rainy, clean = apply_camera_pipeline(torch.stack([rainy, clean]), rng)
    return RainyScene(rainy, clean, streaks.clamp_(min=0), transmission)


def sample_weather(rng: Generator) -> str:
    weights = [preset.weight for preset in WEATHER_PRESETS.values()]
    return list(WEATHER_PRESETS)[rng.multinomial(1, weights).argmax()]


def render_streaks(
    preset: Weather, rng: Generator, size: Size, real_rain: RealRain = NO_REAL_RAIN
) -> Tensor:
    """The (1, H, W) opacity of all layers. Sharpening halos make it negative in places."""
    layers, opacities = preset.sample_layers(rng), []
    if real_rain and rng.random() < preset.real_rain_probability:
        opacities.append(real_rain.render(rng, size))
        layers = layers[-1:] * (rng.random() < 0.4)
    opacities += [layer.render(rng, size) for layer in layers]
    total = torch.zeros(1, *size)
    for opacity in opacities:
        total += opacity
        if (unevenness := rng.random() ** 3) > 0.1:
            gusts = generate_smooth_noise(rng, size, rng.uniform(40, 200))
            total.addcmul_(opacity, gusts, value=-unevenness)
    return total


def _generate_visibility_mask(image: Tensor, rng: Generator) -> Tensor:
    """An (H, W) gain for the streaks, which real scenes seldom show everywhere."""
    size, choice = (image.shape[1], image.shape[2]), rng.random()
    if choice < 0.15:
        return _estimate_illumination(image[1:2], rng)[0]
    if choice < 0.5:
        # A drop is only as bright as the ambient light, so it is visible against darker objects.
        gray = image.mean(0)
        return 1.5 * (1 - gray / (gray.mean() * rng.uniform(1, 2) + 0.05)).clamp(min=0)
    field = generate_smooth_noise(rng, size, rng.uniform(50, 160))
    if choice < 0.7:  # Near ground has little rain in front of it.
        field = torch.lerp(field, torch.linspace(1, 0, size[0])[:, None], 0.75)
    return (rng.uniform(6, 30) * (field - rng.uniform(0.3, 0.62))).sigmoid()


def _estimate_illumination(image: Tensor, rng: Generator) -> Tensor:
    """(C, H, W) light that the highlights of `image` cast on the rain, with a mean near 1."""
    size = image.shape[1], image.shape[2]
    highlights = resample(image, scale_size(size, min(1, 32 / max(size))), "bilinear").square()
    glow = (gaussian_blur(highlights, rng.uniform(1, 3.5)) + 0.003) ** rng.uniform(0.5, 0.9)
    return resample((glow / glow.mean()).clamp_(max=3), size, "bilinear")


def _compute_tint(image: Tensor, amount: float) -> Tensor:
    """(3, 1, 1) white, interpolated by `amount` towards the mean colour of `image`."""
    color = image.mean((1, 2), keepdim=True) + 0.05
    return 1 + amount * (color / color.max() - 1)
