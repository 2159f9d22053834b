"""The infinite dataset of training samples, and their uint8 encoding."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import torch
from msgspec import Meta
from msgspec import field as config_field
from numpy.random import Generator
from torch import Tensor

from derainmodels.config import Config, NonNegativeInt, PositiveInt, Probability
from derainmodels.data.image_pairs import ImageSource, Pair
from derainmodels.data.synthetic_samples import generate_dry_sample, generate_rainy_sample
from derainmodels.data.transforms import random_crop
from derainmodels.io.images import read_photo
from derainmodels.io.pixel_formats import to_rgb
from derainmodels.synthesis.real_rain import RealRain

_MAP_MAXIMUM, _MAP_UNKNOWN = 254, 255


class DataSettings(Config, frozen=True):
    """The `data` table of a recipe. docs/recipes.md describes each key."""

    # msgspec crashes on a fixed-length tuple in this union.
    crop: PositiveInt | Annotated[tuple[PositiveInt, ...], Meta(min_length=2, max_length=2)] = 256
    resize_pairs: bool = False
    resize_unlabeled: bool = False
    synthetic: Probability = 0.0
    dry: Probability = 0.0
    pseudo_labeled: Probability = config_field(default=0.0, name="taught")
    temporal_labels: bool = False
    labeled_fraction: Annotated[float, Meta(gt=0, le=1)] = 1.0
    missing_depth: Probability | None = None
    validation: NonNegativeInt = 16
    validation_crop: Annotated[int, Meta(ge=16)] = 256
    buffer: NonNegativeInt = 0
    cache_megabytes: NonNegativeInt = 1024

    def __post_init__(self) -> None:
        if self.generated_fraction > 1:
            raise ValueError(
                f"synthetic + dry + taught is {self.generated_fraction:g}, expected at most 1"
            )

    @property
    def generated_fraction(self) -> float:
        """The fraction of samples that are not ground-truth pairs."""
        return math.fsum((self.synthetic, self.dry, self.pseudo_labeled))

    @property
    def uses_backgrounds(self) -> bool:
        return self.synthetic + self.dry > 0

    @property
    def crop_size(self) -> tuple[int, int]:
        height, width = (self.crop, self.crop) if isinstance(self.crop, int) else self.crop
        return height, width


class Batch(NamedTuple):
    """Images (N, 3, H, W) and maps (N, 1, H, W) in [0, 1]. Unknown map values are NaN."""

    rainy: Tensor
    clean: Tensor
    streaks: Tensor
    depth: Tensor
    #: Real rainy photos with no ground truth; 0 channels if the run has none.
    unlabeled: Tensor


def encode_sample(
    rainy: Tensor, clean: Tensor, streaks: Tensor, depth: Tensor, *unlabeled: Tensor
) -> Tensor:
    """Pack one sample as uint8 (8, H, W), or (11, H, W) with an unlabeled photo."""
    # Most streaks are faint, so their square root is what gets quantized.
    maps = torch.cat([streaks.clamp(min=0).sqrt(), depth]).clamp_(0, 1).mul_(_MAP_MAXIMUM)
    images = torch.cat([rainy, clean, *unlabeled]).clamp_(0, 1).mul_(255)
    return torch.cat([maps.nan_to_num_(_MAP_UNKNOWN), images]).round_().to(torch.uint8)


def decode_batch(samples: Tensor) -> Batch:
    """The inverse of `encode_sample` for (N, C, H, W), on the device of `samples`."""
    maps, images = samples[:, :2], samples[:, 2:] / 255
    maps = (maps / _MAP_MAXIMUM).masked_fill_(maps == _MAP_UNKNOWN, torch.nan)
    rainy, clean, unlabeled = (x.contiguous() for x in images.tensor_split((3, 6), 1))
    return Batch(rainy, clean, maps[:, :1].square(), maps[:, 1:], unlabeled)


def read_stored_pixels(path: Path) -> Tensor:
    """The file's integer samples, which are smaller and faster to crop than float RGB."""
    photo = read_photo(path)
    return to_rgb(photo.pixels, cmyk=True) if photo.cmyk else photo.pixels


@dataclass
class TrainingDataset:
    """Sample `i` depends on the seed and `i` alone, so a run resumes exactly on any devices."""

    settings: DataSettings
    seed: int
    pairs: Sequence[Pair] = ()
    backgrounds: Sequence[ImageSource] = ()
    unlabeled: Sequence[ImageSource] = ()
    pseudo_labeled: Sequence[Pair] = ()
    real_rain: RealRain = field(default_factory=RealRain)
    _cache: dict[Path, Tensor] = field(default_factory=dict)
    _cache_bytes: int = 0

    @property
    def sample_shape(self) -> tuple[int, int, int]:
        return (11 if self.unlabeled else 8, *self.settings.crop_size)

    def describe(self) -> str:
        counts = {
            "pairs": self.pairs,
            "backgrounds": self.backgrounds,
            "unlabeled images": self.unlabeled,
            "pseudo-labels": self.pseudo_labeled,
            "sets of real rain patches": self.real_rain.patches,
            "real streak layers": self.real_rain.layers,
        }
        return ", ".join(f"{len(items)} {name}" for name, items in counts.items() if items)

    def __getitem__(self, index: int) -> Tensor:
        rng = np.random.default_rng([self.seed, index])
        settings, size = self.settings, self.settings.crop_size

        def read_background() -> Tensor:
            return self.backgrounds[int(rng.integers(len(self.backgrounds)))].read(self._decode)

        parts: Sequence[Tensor]
        draw = rng.random() * (1 if self.pairs else settings.generated_fraction)
        if draw >= settings.generated_fraction:
            parts = self._crop_pair(self._select_in_epoch_order(self.pairs, index), rng)
        elif draw >= settings.synthetic + settings.dry:
            # Rescaling stops a model from recognizing rain by one collection's compression.
            zoom = rng.uniform(0.8, 1.3) if rng.random() < 0.5 else 1
            pair = self.pseudo_labeled[int(rng.integers(len(self.pseudo_labeled)))]
            parts = self._crop_pair(pair, rng, zoom)
        elif draw >= settings.dry:
            parts = generate_rainy_sample(read_background, size, rng, self.real_rain)
        else:
            parts = generate_dry_sample(read_background, size, rng)
        if self.unlabeled:
            image = self._select_in_epoch_order(self.unlabeled, index).read(self._decode)
            parts = [*parts, *random_crop([image], size, rng, resize=settings.resize_unlabeled)]
        return encode_sample(*parts)

    def _crop_pair(self, pair: Pair, rng: Generator, zoom: float = 1) -> list[Tensor]:
        settings = self.settings
        images = [x.read(self._decode) for x in (pair.rainy, pair.clean, pair.depth) if x]
        rainy, clean, *depths = random_crop(
            images, settings.crop_size, rng, zoom=zoom, resize=settings.resize_pairs
        )
        streaks = torch.full_like(rainy[:1], torch.nan)
        missing_depth = torch.nan if settings.missing_depth is None else settings.missing_depth
        depth = depths[0][:1] if depths else torch.full_like(streaks, missing_depth)
        return [rainy, clean, streaks, depth]

    def _select_in_epoch_order[T](self, items: Sequence[T], index: int) -> T:
        """Consecutive indices visit each item once an epoch, in a new order each epoch."""
        epoch, offset = divmod(index, len(items))
        return items[int(_get_permutation(self.seed, epoch, len(items))[offset])]

    def _decode(self, path: Path) -> Tensor:
        if path in self._cache:
            return self._cache[path]
        pixels = read_stored_pixels(path)
        if self._cache_bytes + pixels.nbytes <= self.settings.cache_megabytes << 20:
            self._cache[path] = pixels
            self._cache_bytes += pixels.nbytes
        return pixels


@functools.lru_cache(maxsize=4)
def _get_permutation(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, count]).permutation(count)
