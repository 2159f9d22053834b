"""The weather presets: each samples a stack of rain layers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from numpy.random import Generator

from derainmodels.synthesis.noise import sample_log_uniform as log_uniform
from derainmodels.synthesis.streaks import NoiseLayer, RainLayer, StreakLayer


def _sample_angle(rng: Generator) -> float:
    return rng.normal(0, 0.22) if rng.random() < 0.65 else rng.uniform(-0.8, 0.8)


def _sample_shower(rng: Generator) -> list[RainLayer]:
    """Distinct streaks in one direction, usually bright."""
    angle = _sample_angle(rng)
    gain = 1 if rng.random() < 0.75 else log_uniform(rng, 0.25, 0.7)
    return [
        StreakLayer(
            coverage=log_uniform(rng, 0.015, 0.2),
            length=log_uniform(rng, 12, 80),
            sigma=log_uniform(rng, 0.3, 1.2),
            opacity=gain * log_uniform(rng, 0.15, 0.7),
            angle=angle,
            angle_std=log_uniform(rng, 0.005, 0.1),
            modulation=rng.uniform(0, 0.7),
            intensity_spread=rng.uniform(0.2, 0.8),
            sharpening=rng.uniform(0.2, 1) * (rng.random() < 0.1),
        )
        for _ in range(rng.integers(1, 3))
    ]


def _sample_storm(rng: Generator) -> list[RainLayer]:
    """Long, bright streaks, soft or hard-edged, in up to six crossing directions."""
    angle, angle_range = _sample_angle(rng) / 2, rng.uniform(0.02, 0.65)
    length, layer_count = log_uniform(rng, 35, 160), rng.integers(2, 7)
    hard_probability, coverage = rng.uniform(0.1, 1.3), rng.uniform(0.35, 1.3) / layer_count
    return [
        StreakLayer(
            coverage=coverage * rng.uniform(0.5, 1.5),
            length=length * log_uniform(rng, 0.6, 1.5),
            sigma=log_uniform(rng, 0.3, 1.7),
            opacity=log_uniform(rng, 0.2, 0.75),
            angle=angle + rng.uniform(-angle_range, angle_range),
            angle_std=log_uniform(rng, 0.002, 0.05),
            modulation=max(0, rng.uniform(-0.6, 0.6)),
            intensity_spread=rng.uniform(0.1, 0.6),
            taper=log_uniform(rng, 0.03, 0.5),
            hardness=log_uniform(rng, 0.5, 20) * (rng.random() < hard_probability),
        )
        for _ in range(layer_count)
    ]


def _sample_motion_blur(rng: Generator) -> list[RainLayer]:
    """Rain as image editors make it."""
    angle = _sample_angle(rng)
    return [
        NoiseLayer(
            sigma=log_uniform(rng, 0.35, 1.3),
            threshold=rng.uniform(-0.5, 2.7),
            length=log_uniform(rng, 8, 60),
            angle=angle + rng.normal(0, 0.04),
            black_level=max(0, rng.uniform(-0.3, 1.2)),
            contrast=log_uniform(rng, 0.03, 0.16),
        )
        for _ in range(1 + (rng.random() < 0.15))
    ]


def _sample_curtain(rng: Generator) -> list[RainLayer]:
    """Rain as cameras see it: dense, faint and fine far off, with a few blurred drops near by."""
    angle, angle_gradient = _sample_angle(rng), rng.normal(0, 4e-4)
    angle_std, exposure = log_uniform(rng, 0.01, 0.12), log_uniform(rng, 1.5, 45)
    # A short exposure concentrates a drop's light in fewer pixels.
    opacity = log_uniform(rng, 0.035, 0.25) * max(1, 10 / exposure) ** 0.5
    sharpening = rng.uniform(0.2, 2) if rng.random() < 0.7 else 0
    far_to_near = (
        # Coverage, relative length, sigma and relative opacity.
        (log_uniform(rng, 0.2, 1.5), 0.7, rng.uniform(0.25, 0.55), 0.7),
        (log_uniform(rng, 0.015, 0.3), 1.2, rng.uniform(0.3, 0.8), rng.uniform(1, 2)),
        (log_uniform(rng, 0.005, 0.1), 2.5, rng.uniform(0.7, 2.6), rng.uniform(0.6, 2)),
    )
    layers: list[RainLayer] = [
        StreakLayer(
            coverage,
            exposure * relative_length,
            sigma,
            opacity * relative_opacity,
            angle,
            angle_std,
            angle_gradient,
            modulation=rng.random() / 2,
            sharpening=sharpening * (sigma < 1.5),
        )
        for coverage, relative_length, sigma, relative_opacity in far_to_near
    ]
    return [layer for layer in layers if rng.random() < 0.75] or layers[:2]


def _sample_drizzle(rng: Generator) -> list[RainLayer]:
    """Rain that is barely visible: a soft grain, sparse highlights and defocused specks."""
    angle = _sample_angle(rng) if rng.random() < 0.78 else rng.uniform(-1.3, 1.3)
    angle_gradient, angle_std = rng.normal(0, 5e-4), log_uniform(rng, 0.01, 0.2)
    exposure = log_uniform(rng, 2, 50)
    opacity = log_uniform(rng, 0.025, 0.16) * max(1, 10 / exposure) ** 0.5
    sharpening = rng.uniform(0.2, 1.5) if rng.random() < 0.5 else 0
    far_to_near = (
        # Coverage, relative length, sigma and relative opacity.
        (log_uniform(rng, 0.15, 1.5), 0.8, log_uniform(rng, 0.3, 1.2), 0.7),
        (log_uniform(rng, 0.003, 0.12), 1.0, log_uniform(rng, 0.3, 1), rng.uniform(1.2, 4)),
        (log_uniform(rng, 0.003, 0.08), 1.3, log_uniform(rng, 0.8, 3.5), rng.uniform(1.5, 5)),
    )
    layers: list[RainLayer] = [
        StreakLayer(
            coverage,
            max(exposure * relative_length, 2 * sigma),
            sigma,
            min(opacity * relative_opacity, 0.6),
            angle + rng.normal(0, 0.06),
            angle_std,
            angle_gradient,
            modulation=0.9 * rng.random() ** 2,
            intensity_spread=rng.uniform(0.3, 0.8),
            hardness=rng.uniform(0.2, 2) * (sigma > 1 and rng.random() < 0.3),
            sharpening=sharpening * (sigma < 1.5),
        )
        for coverage, relative_length, sigma, relative_opacity in far_to_near
    ]
    probabilities = (0.7, 0.7, 0.5)
    return [x for x, p in zip(layers, probabilities, strict=True) if rng.random() < p] or layers[:2]


def _sample_drops(rng: Generator) -> list[RainLayer]:
    """Rain close to the lens: large drops, bokeh discs and thick streaks, over finer rain."""
    exposure = log_uniform(rng, 1, 25)  # The length of a streak over its width.
    base = StreakLayer(
        coverage=log_uniform(rng, 0.02, 0.3),
        length=2 * exposure,
        sigma=rng.uniform(0.4, 0.9),
        opacity=log_uniform(rng, 0.1, 0.5),
        angle=_sample_angle(rng),
        angle_std=log_uniform(rng, 0.01, 0.15),
        modulation=0.8 * rng.random(),
    )
    sigma, radius = rng.uniform(1, 3), log_uniform(rng, 2, 7)
    focused = replace(
        base,
        coverage=log_uniform(rng, 0.015, 0.15),
        length=min(2.5 * sigma * exposure, 150),
        sigma=sigma,
        opacity=log_uniform(rng, 0.2, 0.8),
        hardness=max(0, rng.uniform(-1.5, 2)),
        refraction=rng.uniform(0, 1.5) / math.sqrt(exposure),
    )
    defocused = replace(
        base,
        coverage=log_uniform(rng, 0.02, 0.25),
        length=min(2 * radius * (exposure - 1), 200),
        opacity=log_uniform(rng, 0.1, 0.45),
        defocus_radius=radius,
    )
    options: list[list[RainLayer]] = [[focused], [defocused], [focused, defocused]]
    return [base] * (rng.random() < 0.75) + options[rng.integers(3)]


def _sample_night(rng: Generator) -> list[RainLayer]:
    samplers = (_sample_shower, _sample_curtain, _sample_curtain, _sample_drops)
    return samplers[rng.integers(len(samplers))](rng)


def _sample_fog(rng: Generator) -> list[RainLayer]:
    return (_sample_shower if rng.random() < 0.7 else _sample_curtain)(rng)


@dataclass(frozen=True)
class Weather:
    sample_layers: Callable[[Generator], list[RainLayer]]
    #: The probability of this preset in the default mixture.
    weight: float
    camera_probability: float
    #: The probability that the streaks add light without occluding the background.
    additive_probability: float = 0.5
    haze_probability: float = 0.0
    #: The range of the haze's optical depth at the farthest point.
    optical_depth: tuple[float, float] = (0.25, 0.9)
    #: The probability that real rain, if any is given, replaces the rendered layers.
    real_rain_probability: float = 0.0
    #: The probability that the rain is visible in only part of the scene.
    mask_probability: float = 0.0
    #: Whether the rain takes its brightness and colour from the scene's highlights.
    is_lamp_lit: bool = False


WEATHER_PRESETS = {
    "shower": Weather(_sample_shower, weight=0.26, camera_probability=0.2),
    "storm": Weather(_sample_storm, weight=0.22, camera_probability=0.06, additive_probability=0.6),
    "motion-blur": Weather(
        _sample_motion_blur, weight=0.13, camera_probability=0.5, additive_probability=0.15
    ),
    "curtain": Weather(
        _sample_curtain,
        weight=0.14,
        camera_probability=0.65,
        haze_probability=0.35,
        real_rain_probability=0.5,
        mask_probability=0.5,
    ),
    "drizzle": Weather(
        _sample_drizzle,
        weight=0.09,
        camera_probability=0.75,
        haze_probability=0.25,
        real_rain_probability=0.15,
        mask_probability=0.65,
    ),
    "drops": Weather(
        _sample_drops,
        weight=0.06,
        camera_probability=0.55,
        haze_probability=0.1,
        mask_probability=0.25,
    ),
    "night": Weather(
        _sample_night,
        weight=0.035,
        camera_probability=0.6,
        real_rain_probability=0.2,
        is_lamp_lit=True,
    ),
    "fog": Weather(
        _sample_fog,
        weight=0.065,
        camera_probability=0.25,
        haze_probability=1.0,
        optical_depth=(0.5, 2.2),
        real_rain_probability=0.1,
    ),
}
