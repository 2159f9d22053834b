"""Scores a model on central crops of held-out scenes."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import batched
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import derainops
from derainmodels.data.image_pairs import ImageSource, Pair
from derainmodels.data.parallel import map_in_threads
from derainmodels.data.training_dataset import DataSettings
from derainmodels.data.transforms import resize_image
from derainmodels.io.pixel_formats import from_unit_range, to_unit_range
from derainmodels.metrics import luma, psnr
from derainmodels.runtime.runner import ModelRunner
from derainmodels.synthesis import add_rain
from derainmodels.synthesis.presets import WEATHER_PRESETS

_GRID_CELL_SIZE = (192, 192)
_MAX_PSNR = 50.0  # A rain-free image that comes back unchanged would otherwise score infinity.


class ValidationResult(NamedTuple):
    #: The mean luma PSNR of each category, by log column.
    metrics: dict[str, float]
    #: Their mean, weighted by each category's fraction of the training samples.
    score: float
    #: One row for each category: rainy, result, clean, and any auxiliary maps.
    grid: Tensor


class _Example(NamedTuple):
    category: str
    rainy: Tensor
    clean: Tensor


@dataclass(frozen=True)
class ValidationSet:
    settings: DataSettings
    pairs: list[Pair]
    #: Each is scored rain-free, and under one fixed draw of each weather preset.
    backgrounds: list[ImageSource]

    def evaluate(self, runner: ModelRunner) -> ValidationResult | None:
        """None if no scene is held out."""
        scores, grid_rows = defaultdict(list), {}
        for examples in self._get_batches(runner):
            rainy = to_unit_range(torch.stack([example.rainy for example in examples]))
            clean = to_unit_range(torch.stack([example.clean for example in examples]))
            restored, *maps = predict_images(runner, rainy)
            values = psnr(luma(restored), luma(clean)).clamp(max=_MAX_PSNR).tolist()
            for index, (category, _, _) in enumerate(examples):
                scores[category].append(values[index])
                if category not in grid_rows:
                    cells = (x[index] for x in (rainy, restored, clean, *maps))
                    resized = [resize_image(x, _GRID_CELL_SIZE).expand(3, -1, -1) for x in cells]
                    grid_rows[category] = torch.cat(resized, 2)
        if not scores:
            return None
        means = {category: fmean(values) for category, values in scores.items()}
        weights = [self._get_category_weight(category) for category in means]
        return ValidationResult(
            {f"psnr_{category}": mean for category, mean in means.items()},
            fmean(means.values(), weights if any(weights) else None),
            torch.cat(list(grid_rows.values()), 1),
        )

    def _get_category_weight(self, category: str) -> float:
        settings = self.settings
        weights = {"pairs": 1 - settings.generated_fraction, "dry": settings.dry}
        return weights.get(category, settings.synthetic / len(WEATHER_PRESETS))

    def _get_batches(self, runner: ModelRunner) -> Iterator[tuple[_Example, ...]]:
        for examples in self._examples_by_size:
            yield from batched(examples, runner.get_batch_size(examples[0].rainy.shape[1:]))

    @functools.cached_property
    def _examples_by_size(self) -> list[list[_Example]]:
        """The examples as uint8, generated once and grouped by size."""
        backgrounds = list(enumerate(self.backgrounds)) if self.settings.uses_backgrounds else []
        examples = map_in_threads(self._read_pair, self.pairs, "validation pairs")
        for rendered in map_in_threads(self._render_weathers, backgrounds, "validation rain"):
            examples += rendered
        examples_by_size = defaultdict(list)
        for example in examples:
            examples_by_size[example.rainy.shape].append(example)
        return list(examples_by_size.values())

    def _read_pair(self, pair: Pair) -> _Example:
        return _create_example("pairs", self._read_crop(pair.rainy), self._read_crop(pair.clean))

    def _render_weathers(self, indexed_background: tuple[int, ImageSource]) -> list[_Example]:
        index, background = indexed_background
        clean = self._read_crop(background)
        examples = [_create_example("dry", clean, clean)]
        for weather in WEATHER_PRESETS:
            scene = add_rain(clean, np.random.default_rng(index), weather=weather)
            examples.append(_create_example(weather, scene.rainy, scene.clean))
        return examples

    def _read_crop(self, source: ImageSource) -> Tensor:
        image, size = source.read(), self.settings.validation_crop
        top, left = (max(0, side - size) // 2 for side in image.shape[1:])
        return image[:, top : top + size, left : left + size]


@torch.no_grad()
def predict_images(runner: ModelRunner, rainy: Tensor) -> list[Tensor]:
    """The result and then the auxiliary maps, on the CPU."""
    # Compiling GPU kernels for these few calls would take longer than the reference does.
    with derainops.backend("reference") if runner.device.type == "cuda" else nullcontext():
        restored, maps = runner(rainy.to(runner.device))
    return [x.float().cpu() for x in (restored, *maps.values())]


def _create_example(category: str, rainy: Tensor, clean: Tensor) -> _Example:
    return _Example(category, from_unit_range(rainy), from_unit_range(clean))
