"""Real rain, extracted from rainy photos to be composited over rain-free ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from derainmodels.filters import Size, gaussian_blur, resample
from derainmodels.synthesis.noise import sample_log_uniform

_PATCH_SIZE = 32
_MIN_PATCH_COUNT, _MAX_PATCH_COUNT = 4, 24
_MAX_LAYER_SIDE = 768  # Bounds the memory of a layer from a large photo.
_MIN_LAYER_CONTRAST, _MAX_CONTRAST = 0.007, 0.12


@dataclass(frozen=True)
class RealRain:
    #: Results of `extract_rain_patches`, one per photo.
    patches: Sequence[Tensor] = ()
    #: Results of `extract_streak_layer`.
    layers: Sequence[Tensor] = ()

    def __bool__(self) -> bool:
        return bool(self.patches or self.layers)

    def render(self, rng: Generator, size: Size) -> Tensor:
        """An (H, W) opacity from one randomly chosen photo."""
        index = int(rng.integers(len(self.patches) + len(self.layers)))
        if index < len(self.patches):
            return tile_rain_patches(self.patches[index], rng, *size)
        return _crop_streak_layer(self.layers[index - len(self.patches)], rng, size)


NO_REAL_RAIN = RealRain()


def extract_streak_layer(rainy: Tensor, derained: Tensor) -> Tensor | None:
    """The (H, W) streaks that a model removed from (3, H, W) `rainy`, or None if too few."""
    rainy, derained = (x[:, :_MAX_LAYER_SIDE, :_MAX_LAYER_SIDE].mean(0) for x in (rainy, derained))
    if min(rainy.shape) < _PATCH_SIZE:
        return None
    residual, detail = (x - gaussian_blur(x, 6) for x in (rainy - derained, derained))
    # Dehazing leaves a scaled copy of the scene's edges in the residual: regress it out locally.
    slope = gaussian_blur(residual * detail, 4) / (gaussian_blur(detail**2, 4) + 3e-4)
    layer = residual - slope * detail
    # Splashes and scene texture are isotropic or horizontal; falling rain is near vertical.
    vertical, horizontal = (gaussian_blur(x**2, 8) + 1e-6 for x in torch.gradient(layer))
    mask = ((horizontal / vertical - 1.2) / 0.6).clamp(0, 1)
    layer *= mask
    if mask.mean() < 0.4 or layer.std() < _MIN_LAYER_CONTRAST:
        return None
    # The high-pass filter removed the mean light that the rain adds.
    return (layer + 0.6 * gaussian_blur(layer**2, 12).sqrt()).half()


def _crop_streak_layer(layer: Tensor, rng: Generator, size: Size) -> Tensor:
    """A random crop at a random gain. A `layer` smaller than `size` is repeated."""
    layer = layer.tile(math.ceil(size[0] / layer.shape[0]), math.ceil(size[1] / layer.shape[1]))
    top, left = (rng.integers(layer.shape[axis] - size[axis] + 1) for axis in (0, 1))
    crop = _flip_randomly(layer[top : top + size[0], left : left + size[1]].float(), rng)
    contrast = crop.std(correction=0).item() + 1e-6
    return crop * min(sample_log_uniform(rng, 0.9, 2.5), _MAX_CONTRAST / contrast)


def extract_rain_patches(photo: Tensor) -> Tensor | None:
    """(N, 32, 32) high-passed patches of (3, H, W) that hold only rain, or None if too few."""
    # The bottom of a photo is mostly ground, whose splashes and reflections are not falling rain.
    photo = photo[:, : photo.shape[1] * 2 // 3]
    if min(photo.shape[1:]) < _PATCH_SIZE:
        return None

    def split_patches(x: Tensor) -> Tensor:
        stride = _PATCH_SIZE // 2
        return x.unfold(0, _PATCH_SIZE, stride).unfold(1, _PATCH_SIZE, stride).flatten(0, 1)

    def compute_power(x: Tensor) -> Tensor:
        return x.square().mean((1, 2)) + 1e-9

    gray = photo.mean(0)
    detail = split_patches(gray - gaussian_blur(gray, 2.5))
    band_power = compute_power(split_patches(gaussian_blur(gray, 1.5) - gaussian_blur(gray, 5)))
    power = compute_power(detail)
    anisotropy = compute_power(detail.diff(dim=2)) / compute_power(detail.diff(dim=1))
    # Rain is brighter than its background and spatially uniform, unlike an edge or a pole.
    skewness = detail.pow(3).mean((1, 2)) / power**1.5
    cell_powers = F.avg_pool2d(detail.square()[:, None], _PATCH_SIZE // 4).flatten(1)
    uniformity = cell_powers.median(1).values / cell_powers.mean(1).clamp_min(1e-9)
    structure = band_power / power
    column_power, row_power = (detail.mean(axis).square().mean(1) / power for axis in (1, 2))
    has_streaks = (anisotropy > 1.6) & (skewness > 0.2) | (anisotropy > 1.15) & (skewness > 0.35)
    has_streaks &= (uniformity > 0.7) & (structure < 0.4) & (band_power < 0.016**2)
    has_specks = (anisotropy > 1.05) & (skewness > 0.1) & (uniformity > 0.88) & (structure < 0.14)
    is_rain = (has_streaks | has_specks) & (column_power < 0.3) & (row_power < 0.055)
    is_rain &= (power > 0.008**2) & (power < 0.07**2)
    count = min(int(is_rain.sum()), _MAX_PATCH_COUNT)
    indices = structure.where(is_rain, torch.inf).argsort()[:count]
    return detail[indices] if count >= _MIN_PATCH_COUNT else None


def tile_rain_patches(patches: Tensor, rng: Generator, height: int, width: int) -> Tensor:
    """An (H, W) overlap-add of one photo's patches, with a window that keeps the variance even."""
    # A vertical stretch simulates a longer exposure.
    source_height = math.ceil(height / (1 if rng.random() < 0.6 else sample_log_uniform(rng, 1, 3)))
    stride = _PATCH_SIZE // 2
    row_count, column_count = source_height // stride + 3, width // stride + 3
    window = torch.sin((torch.arange(_PATCH_SIZE) + 0.5) * math.pi / _PATCH_SIZE)
    indices = torch.from_numpy(rng.integers(len(patches), size=row_count * column_count))
    columns = (patches * window * window[:, None]).flatten(1).index_select(0, indices).T
    canvas_size = stride * (row_count + 1), stride * (column_count + 1)
    canvas = F.fold(columns, canvas_size, _PATCH_SIZE, stride=stride)[0]
    top, left = stride + rng.integers(stride, size=2)
    field = resample(canvas[top : top + source_height, left : left + width], (height, width))
    field = field * min(sample_log_uniform(rng, 0.7, 3.5), _MAX_CONTRAST / patches.std().item())
    # The high-pass filter removed the mean light that the rain adds.
    return _flip_randomly(field + field.std(correction=0), rng)


def _flip_randomly(x: Tensor, rng: Generator) -> Tensor:
    return x.flip([axis for axis in (0, 1) if rng.random() < 0.5])
