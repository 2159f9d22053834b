"""Decides whether a photo is rainy, and at which scales to run the network.

The detector scores a bounded number of patches at each level of an image pyramid. The constants
were set on the validation split of its training photos.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from derainmodels.config import DEFAULT_MODEL
from derainmodels.inference.batch_pixels import convert_to_rgb
from derainmodels.inference.rescaling import resize_pixels
from derainmodels.inference.streak_coherence import compute_coherence
from derainmodels.models.rain_detector import (
    PATCH_SIZE,
    PatchPredictions,
    RainDetector,
    load_detector,
)
from derainmodels.models.registry import resolve_model
from derainmodels.runtime.runner import ModelRunner

_PATCHES_PER_LEVEL = 16
# A level with fewer patches than this is less reliable, so its rain_logit is lowered.
_RELIABLE_PATCH_COUNT, _FEW_PATCHES_PENALTY = 6, 1.5
# Between these logits the detector is inconclusive, and the restoration network is consulted.
_RAIN_FREE_LOGIT, _RAINY_LOGIT = -2.2, 2.5
# A logistic regression on the inconclusive photos, scaled so that the logit's weight is 1.
_COHERENCE_WEIGHT, _LOGIT_DROP_WEIGHT, _RAIN_THRESHOLD = 7.5, 0.4, 4.0
# Widths are standard deviations of a streak's cross-section, in pixels.
_TARGET_WIDTH = 1.0  # Where the restoration network gains most.
_MEASURABLE_WIDTH, _MEASURABLE_OCTAVES = 1.15, 0.15  # A level's estimate saturates far from it.
_MIN_SCALE = 1.33  # Below this, resampling loses more than it gains.
_WIDE_STREAK = 1.1  # Thin rain that a coarse level does not resolve stays below this width.
# Relative to the dominant scale: the finer pass, the level that shows wide rain, and its pass.
_FINER_PASS_RATIO, _COARSER_LEVEL_RATIO, _COARSER_PASS_RATIO = 2, 2.5, 3
_FINER_PASS_LOGIT, _COARSER_PASS_LOGIT = 0.5, -0.5


class LevelEstimate(NamedTuple):
    """The detector's output for one pyramid level."""

    #: The factor by which the level is smaller than the photo.
    scale: int
    rain_logit: float
    streak_logit: float
    #: In the level's pixels.
    width: float


@torch.inference_mode()
def select_scales(pixels: Tensor, cmyk: bool = False) -> tuple[float, ...]:
    """The scales for stored (C, H, W) pixels, fine to coarse; empty if they are rain-free."""
    height, width = pixels.shape[1:]
    if height * width < PATCH_SIZE**2 or min(height, width) < PATCH_SIZE // 2:
        return (1.0,)  # Too few pixels to rule rain out.
    with torch.autocast(pixels.device.type, enabled=False):
        pyramid = sample_pyramid(pixels, cmyk)
        levels = estimate_levels(pyramid)
        return choose_scales(levels) if _detect_rain(levels, pyramid) else ()


def _detect_rain(levels: list[LevelEstimate], pyramid: list[Tensor]) -> bool:
    counts = [min(len(patches), _RELIABLE_PATCH_COUNT) for patches in pyramid]
    logit, index = max(
        (level.rain_logit - _FEW_PATCHES_PENALTY * math.log(counts[0] / counts[index]), index)
        for index, level in enumerate(levels)
    )
    if not _RAIN_FREE_LOGIT < logit < _RAINY_LOGIT:
        return logit > 0
    patches = pyramid[index]
    patches = patches[torch.linspace(0, len(patches) - 1, counts[index]).round().long()]
    return logit + _measure_restoration_evidence(patches) > _RAIN_THRESHOLD


def _measure_restoration_evidence(patches: Tensor) -> float:
    """High if the default model removes parallel lines, and the detector then sees less rain."""
    derained, _ = _get_runner(patches.device)(patches)
    logits = _get_detector(patches.device)(torch.cat([patches, derained])).rain_logit
    before, after = logits.view(2, -1).mean(1).tolist()
    coherence = compute_coherence((patches - derained).mean(1))
    return _COHERENCE_WEIGHT * coherence + _LOGIT_DROP_WEIGHT * (before - after)


def choose_scales(levels: list[LevelEstimate]) -> tuple[float, ...]:
    """One pass for the dominant streaks, and more for any that are much wider or thinner."""
    dominant = _compute_scale(_estimate_dominant_width(levels))
    finer = [
        scale
        for level in levels
        if level.streak_logit > _FINER_PASS_LOGIT
        and (level.scale == 1 or level.width > _WIDE_STREAK)
        and (scale := _compute_scale(level.scale * level.width)) <= dominant / _FINER_PASS_RATIO
    ]
    # Dense thin rain hides wide streaks from the detector. Running this pass is therefore the only
    # test for them: it costs a ninth of the dominant pass, and applies only to parallel lines.
    has_coarser = any(
        level.scale >= dominant * _COARSER_LEVEL_RATIO
        and max(level.rain_logit, level.streak_logit) > _COARSER_PASS_LOGIT
        for level in levels
    )
    coarser = [round(_COARSER_PASS_RATIO * dominant, 1)] if has_coarser else []
    return *finer[:1], dominant, *coarser


def _estimate_dominant_width(levels: list[LevelEstimate]) -> float:
    """In the photo's pixels: a mean over the levels that show streaks and can measure them."""
    scales, _, logits, widths = torch.tensor(levels).T
    octaves = (widths / _MEASURABLE_WIDTH).log2()
    # No finer level exists for thinner streaks, and no coarser one for wider streaks.
    octaves[0].clamp_(min=0)
    octaves[-1].clamp_(max=0)
    weights = (logits - (octaves / _MEASURABLE_OCTAVES).square() / 2).softmax(0)
    return (weights @ (scales * widths).log()).exp().item()


def _compute_scale(width: float) -> float:
    """Rounded to a quarter octave, so that similar frames share a scale and can be batched."""
    scale = width / _TARGET_WIDTH
    return round(2 ** (round(4 * math.log2(scale)) / 4), 1) if scale >= _MIN_SCALE else 1.0


def estimate_levels(pyramid: list[Tensor]) -> list[LevelEstimate]:
    outputs = torch.stack(_get_detector(pyramid[0].device)(torch.cat(pyramid)))
    per_level = outputs.split([len(patches) for patches in pyramid], 1)
    return [
        _summarize_level(2**index, PatchPredictions(*output), patches)
        for index, (output, patches) in enumerate(zip(per_level, pyramid, strict=True))
    ]


def _summarize_level(scale: int, predictions: PatchPredictions, patches: Tensor) -> LevelEstimate:
    # Rain is invisible against saturated white, which is therefore no evidence against it.
    weights = (patches[..., ::4, ::4].amin(1) < 0.96).float().mean((1, 2)) + 0.01
    weights /= weights.sum()
    width_weights = torch.nn.functional.logsigmoid(predictions.streak_logit).softmax(0)
    rain_logit, streak_logit, log_width = torch.stack(
        [
            weights @ predictions.rain_logit,
            weights @ predictions.streak_logit,
            width_weights @ predictions.log_width,
        ]
    ).tolist()
    return LevelEstimate(scale, rain_logit, streak_logit, 2**log_width)


def sample_pyramid(pixels: Tensor, cmyk: bool = False) -> list[Tensor]:
    """(N, 3, h, w) RGB patches at scales 1, 2, 4 and so on, while a patch fits."""
    level = pixels[None]
    pyramid = [convert_to_rgb(_sample_patches(level), cmyk)]
    while min(level.shape[2:]) >= 2 * PATCH_SIZE:
        level, cmyk = resize_pixels(level, 2, cmyk), False
        pyramid.append(convert_to_rgb(_sample_patches(level)))
    return pyramid


def _sample_patches(level: Tensor) -> Tensor:
    """An evenly spaced grid of patches from (1, C, H, W)."""
    height, width = level.shape[2:]
    spacing = max(PATCH_SIZE, math.sqrt(height * width / _PATCHES_PER_LEVEL))
    rows, columns = (_get_slices(side, spacing) for side in (height, width))
    return torch.cat([level[..., y, x] for y in rows for x in columns])


def _get_slices(length: int, spacing: float) -> list[slice]:
    count = min(max(round(length / spacing), 1), _PATCHES_PER_LEVEL)
    centered = (int((index + 0.5) * length / count) - PATCH_SIZE // 2 for index in range(count))
    starts = (max(min(start, length - PATCH_SIZE), 0) for start in centered)
    return [slice(start, start + PATCH_SIZE) for start in starts]


@functools.cache
def _get_detector(device: torch.device) -> RainDetector:
    return load_detector().to(device).requires_grad_(False)


@functools.cache
def _get_runner(device: torch.device) -> ModelRunner:
    return ModelRunner(*resolve_model(DEFAULT_MODEL), device, "float32")
