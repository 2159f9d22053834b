"""Holds scenes out for validation."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from derainmodels.data.image_pairs import ImageSource
from derainmodels.io.pixel_formats import to_rgb

_SAME_SCENE_RMS = 0.02  # Thumbnails of one image differ by far less after JPEG compression.

type Thumbnails = Mapping[ImageSource, Tensor]

_logger = logging.getLogger(__name__)


def compute_thumbnail(pixels: Tensor) -> Tensor:
    """A flat 8×8 RGB reduction of stored (C, H, W) pixels, by which scenes are compared."""
    stride = max(1, min(pixels.shape[1:]) // 512)
    return F.adaptive_avg_pool2d(to_rgb(pixels[:, ::stride, ::stride]), 8).flatten()


def compute_thumbnail_distance(first: Tensor, second: Tensor) -> Tensor:
    """The RMS difference over the last dimension."""
    return (first - second).square().mean(-1).sqrt()


def split_images(
    image_sets: Sequence[Sequence[ImageSource]], thumbnails: Thumbnails, count: int
) -> tuple[set[ImageSource], set[ImageSource]]:
    """Up to `count` validation images of each set, and the images that training must exclude.

    Those are the validation images and, in any set, each image that shows the scene of one.
    """
    all_images = [image for images in image_sets for image in images]
    validation: set[ImageSource] = set()
    excluded: set[ImageSource] = set()
    for images in image_sets:
        candidates = _draw_candidates(images, count)
        repeats = dict(
            zip(candidates, _find_repeats(candidates, all_images, thumbnails), strict=True)
        )
        selected = _select_within_budget(
            {x: repeats[x].intersection(images) for x in candidates}, len(images)
        )
        excluded.update(*(repeats[image] for image in selected))
        if candidates and not selected:
            selected = list(images[-len(candidates) :])
            _logger.info(
                "most images show one scene, so validation uses the last %d", len(selected)
            )
        validation.update(selected)
    return validation, excluded | validation


def split_images_as_format_1(
    image_sets: Sequence[Sequence[ImageSource]], thumbnails: Thumbnails, count: int
) -> tuple[set[ImageSource], set[ImageSource]]:
    """The split of a format-1 run, which compares pixels only in side-by-side datasets."""
    validation: set[ImageSource] = set()
    for images in image_sets:
        candidates = _draw_candidates(images, count)
        validation.update(candidates)
        if candidates and candidates[0].side:
            validation.update(*_find_repeats(candidates, images, thumbnails))
    return validation, validation


def _select_within_budget(
    repeats: dict[ImageSource, set[ImageSource]], image_count: int
) -> list[ImageSource]:
    """The candidates whose `repeats` total at most a quarter of the images, or else half."""
    for budget in (image_count / 4, image_count / 2):
        selected, held_out = [], set[ImageSource]()
        for candidate in repeats:
            if len(held_out | repeats[candidate]) <= budget:
                selected.append(candidate)
                held_out |= repeats[candidate]
        if selected:
            break
    return selected


def _draw_candidates(images: Sequence[ImageSource], count: int) -> list[ImageSource]:
    """`count` images, but at most a fifth. No seed applies, so that runs are comparable."""
    permutation = np.random.default_rng(0).permutation(len(images)).tolist()
    return [images[index] for index in permutation[: min(count, len(images) // 5)]]


def _find_repeats(
    queries: Sequence[ImageSource], images: Sequence[ImageSource], thumbnails: Thumbnails
) -> list[set[ImageSource]]:
    """For each of `queries`, the `images` that show the same scene."""
    if not queries:
        return []
    stacked = torch.stack([thumbnails[image] for image in images])
    distances = (compute_thumbnail_distance(stacked, thumbnails[query]) for query in queries)
    return [
        {images[i] for i in np.flatnonzero(row < _SAME_SCENE_RMS).tolist()} for row in distances
    ]
