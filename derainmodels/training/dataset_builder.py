"""Builds the training and validation datasets from a run's images."""

import logging
import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from derainmodels.data.image_pairs import ImageSource, Pair
from derainmodels.data.parallel import map_in_threads
from derainmodels.data.splits import split_images, split_images_as_format_1
from derainmodels.data.training_dataset import TrainingDataset
from derainmodels.errors import DerainError
from derainmodels.synthesis.real_rain import RealRain, extract_rain_patches, extract_streak_layer
from derainmodels.training.pseudo_labels import PseudoLabels, subsample_evenly
from derainmodels.training.recipe import Recipe
from derainmodels.training.source_images import SourceImages
from derainmodels.training.validation import ValidationSet

_logger = logging.getLogger(__name__)


def build_datasets(
    recipe: Recipe, images: SourceImages, labels: PseudoLabels, split_version: int = 2
) -> tuple[TrainingDataset, ValidationSet]:
    settings, pairs, backgrounds = recipe.data, images.pairs, images.backgrounds
    pseudo_labels = labels.pairs
    thumbnails = images.thumbnails | {x.clean: images.thumbnails[x.rainy] for x in pseudo_labels}
    if not (pairs or backgrounds):
        backgrounds = [pair.clean for pair in labels.photos]
    pairs = pairs or labels.frames

    split = split_images_as_format_1 if split_version == 1 else split_images
    pair_by_target = {pair.clean: pair for pair in pairs}
    held_out, excluded = split([list(pair_by_target), backgrounds], thumbnails, settings.validation)
    validation_pairs = [pair for target, pair in pair_by_target.items() if target in held_out]
    validation_backgrounds = [image for image in backgrounds if image in held_out]
    pairs = _select_fraction(
        [x for x in pairs if x.clean not in excluded], settings.labeled_fraction
    )
    backgrounds = [image for image in backgrounds if image not in excluded]
    backgrounds += dict.fromkeys(pair.clean for pair in pairs)
    if not backgrounds:
        raise DerainError("every image repeats a validation scene; set data.validation = 0")
    if not (pairs or settings.generated_fraction):
        raise DerainError("nothing to train on: there are no pairs, and data.synthetic is 0")

    if recipe.loss.uses_unlabeled and not images.unlabeled:
        _logger.warning("no unlabeled images: training only the supervised branch")
    if images.unlabeled and not (
        recipe.loss.uses_unlabeled or settings.generated_fraction or labels.clips
    ):
        _logger.warning("the unlabeled images are unused: no loss of this recipe takes them")
    dataset = TrainingDataset(
        settings,
        recipe.seed,
        pairs,
        backgrounds,
        images.unlabeled if recipe.loss.uses_unlabeled else [],
        pseudo_labels,
        _extract_real_rain(images.unlabeled, pseudo_labels) if settings.synthetic else RealRain(),
    )
    validation_backgrounds = validation_backgrounds or [pair.clean for pair in validation_pairs]
    return dataset, ValidationSet(settings, validation_pairs, validation_backgrounds)


def _extract_real_rain(unlabeled: Sequence[ImageSource], pseudo_labels: list[Pair]) -> RealRain:
    label_by_image = {pair.rainy: pair.clean for pair in pseudo_labels}

    def extract_rain(image: ImageSource) -> tuple[Tensor | None, Tensor | None]:
        rainy, label = image.read(), label_by_image.get(image)
        layer = extract_streak_layer(rainy, label.read()) if label else None
        return extract_rain_patches(rainy), layer

    images = list(label_by_image) or subsample_evenly(unlabeled)
    results = map_in_threads(extract_rain, images, "extracting rain")
    return RealRain(
        [patches for patches, _ in results if patches is not None],
        [layer for _, layer in results if layer is not None],
    )


def _select_fraction(pairs: list[Pair], fraction: float) -> list[Pair]:
    """A smaller `fraction` selects a subset of a larger one."""
    permutation = np.random.default_rng(0).permutation(len(pairs))
    return [pairs[index] for index in sorted(permutation[: math.ceil(fraction * len(pairs))])]
