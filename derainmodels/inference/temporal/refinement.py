"""Corrects the fused frame: runs the restoration model where it is uncertain."""

import cv2
import numpy as np
import torch
from torch import Tensor

from derainmodels.inference.derainer import Derainer, Scales
from derainmodels.inference.temporal.packing import pack_change

#: Rows and columns, in cells of 4×4 pixels, which is the resolution of the variance map.
type Region = tuple[slice, slice]

# A tile's side at scale 1.
_TILE_CELLS = 40
# Tiles may cover a share of the frame. A frame smaller than 720p leaves time to spare, and gets
# a share of the missing area too.
_COVERAGE, _SPARE_COVERAGE, _CELLS_720P = 0.06, 0.2, 180 * 320
# The mean expected squared error, in levels, below which a tile is not worth running.
_MIN_VARIANCE = 3.0
_OFFSET_WINDOW = 65, 65


def select_regions(variance: np.ndarray, scales: Scales) -> list[Region]:
    """Greedily choose the tiles with the most expected error."""
    height, width = (min(round(_TILE_CELLS * max(scales)), side) for side in variance.shape)
    budget = _COVERAGE * variance.size + _SPARE_COVERAGE * max(_CELLS_720P - variance.size, 0)
    # The model's cost falls with the square of the scale.
    budget *= min(scales) ** 2
    if budget >= variance.size:
        height, width = variance.shape
    tile_count = min(budget, variance.size) / (height * width)
    remaining, regions = variance.copy(), []
    for _ in range(max(1, round(tile_count))):
        means = cv2.blur(remaining, (width, height), anchor=(0, 0))
        valid = means[: len(means) - height + 1, : means.shape[1] - width + 1]
        _, highest, _, (left, top) = cv2.minMaxLoc(valid)
        if highest < _MIN_VARIANCE:
            break
        regions.append((slice(top, top + height), slice(left, left + width)))
        remaining[regions[-1]] = 0
    return regions


def scale_region(region: Region, factor: int) -> Region:
    rows, columns = (slice(axis.start * factor, axis.stop * factor) for axis in region)
    return rows, columns


def compute_model_changes(
    derainer: Derainer, images: list[np.ndarray], scales: Scales
) -> list[Tensor]:
    """Return the model's packed change to each (H, W, 3) uint8 image. They run as a batch."""
    inputs = [torch.from_numpy(image).permute(2, 0, 1) / 255 for image in images]
    results = derainer.process_frames(inputs, scales=scales)
    return [pack_change((y.pixels - x).mul_(255)) for x, y in zip(inputs, results, strict=True)]


def measure_miss_rate(change: Tensor, model_change: Tensor, variance: np.ndarray) -> float:
    """Return the share of the streaks that fusion confidently removes and the model leaves."""
    difference, expected = _compare_changes(change, model_change, variance)
    fused = change[:4].numpy()
    weighted = fused / (expected + 1)
    return max(0, float(-(weighted * difference[:4]).sum() / ((weighted * fused).sum() + 1)))


def blend_model_change(
    change: Tensor, model_change: Tensor, variance: np.ndarray, miss_rate: float
) -> None:
    """Move the fused `change`, in place, towards the model's by inverse-variance weighting."""
    difference, expected = _compare_changes(change, model_change, variance)
    disagreement = cv2.blur(np.square(difference[:4]).mean(0), (7, 7))
    missed = cv2.blur(np.square(miss_rate * change[:4].numpy()).mean(0), (3, 3))
    # The model's own variance is unknown. These coefficients were fitted on synthetic rain.
    model_variance = 6 + 0.3 * disagreement + 6 * missed
    change += torch.from_numpy(expected / (expected + model_variance) * difference)


def _compare_changes(
    change: Tensor, model_change: Tensor, variance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the model's difference from fusion without its offset, and `variance` at its size."""
    difference = (model_change - change).numpy()
    expected = cv2.resize(variance, difference.shape[:0:-1])
    # The model's offset varies between frames and tiles; `haze` applies it smoothly instead.
    confidence = 1 / (expected + 1)
    total = cv2.blur(confidence, _OFFSET_WINDOW)
    for planes in np.split(difference, [4, 5]):
        planes -= cv2.blur(confidence * planes.mean(0), _OFFSET_WINDOW) / total
    return difference, expected
