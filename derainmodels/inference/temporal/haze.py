"""The model's dehazing as a coarse affine colour map, which is smoothed over time."""

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from derainmodels.inference.temporal.alignment import warp

_GRID_SIZE = 40
# In squared levels: local contrast below this cannot determine a gain.
_GAIN_REGULARIZATION = 100
# Per frame: the largest step towards the target, and the largest change of mean luma, in levels.
_MAX_BLEND, _MAX_BRIGHTNESS_STEP = 0.1, 0.015


def fit_haze(image: Tensor, change: Tensor, weight: Tensor) -> np.ndarray:
    """Fit `change ≈ gain * (image - 128) + bias` locally, as a guided filter does.

    `image` and `change` are packed, and `weight` has the shape of their luma. Returns a coarse
    grid of four channels: the gain, and the biases of Y, Cr and Cb.
    """
    x, y = image - 128, change
    luma_moments = [weight * term for term in (1, x[:4], y[:4], x[:4] ** 2, x[:4] * y[:4])]
    planes = [term.mean(0) for term in luma_moments]
    planes += [planes[0] * chroma for chroma in (*x[4:], *y[4:])]
    size = [max(1, min(side, _GRID_SIZE * side // max(x.shape))) for side in x.shape[:0:-1]]
    total, *sums = (
        cv2.GaussianBlur(cv2.resize(plane.numpy(), size, interpolation=cv2.INTER_AREA), (0, 0), 1)
        for plane in planes
    )
    mean_x, mean_y, mean_xx, mean_xy, cr, cb, mean_cr_change, mean_cb_change = (
        np.stack(sums) / total
    )
    gain = (mean_xy - mean_x * mean_y) / (mean_xx - mean_x**2 + _GAIN_REGULARIZATION)
    biases = mean_y - gain * mean_x, mean_cr_change - gain * cr, mean_cb_change - gain * cb
    return np.dstack([gain, *biases])


def render_haze(grid: np.ndarray, image: Tensor) -> Tensor:
    """Return the packed change that `grid` makes to the packed `image`."""
    coefficients = torch.from_numpy(grid).permute(2, 0, 1).contiguous()[None]
    gain, *biases = F.interpolate(coefficients, image.shape[1:], mode="bilinear")[0]
    change = (image - 128.0).mul_(gain)
    for planes, bias in zip(change.split([4, 1, 1]), biases, strict=True):
        planes += bias
    return change


class HazeSmoother:
    """Moves the applied grid towards `target`, too slowly for the brightness to flicker."""

    def __init__(self) -> None:
        #: None stands for no dehazing.
        self.current: np.ndarray | None = None
        self.target: np.ndarray | None = None

    def advance(self, flow: np.ndarray, thumbnail: np.ndarray) -> None:
        """Step to the next frame, given its flow to the previous one."""
        grids = [grid for grid in (self.current, self.target) if grid is not None]
        if not grids:
            return
        size = grids[0].shape[1::-1]
        current, target = (
            np.zeros_like(grids[0]) if grid is None else warp(grid, flow)
            for grid in (self.current, self.target)
        )
        difference = target - current
        luma = cv2.resize(thumbnail, size, interpolation=cv2.INTER_AREA) - np.float32(128)
        luma_difference = difference[..., 0] * luma + difference[..., 1]
        if self.target is None and np.abs(luma_difference).max() < 0.25:
            self.current = None
            return
        blend = min(_MAX_BLEND, _MAX_BRIGHTNESS_STEP / max(abs(luma_difference.mean()), 1e-6))
        self.current = current + blend * difference
        self.target = None if self.target is None else target
