"""Restricts a later pass to the streaks that the earlier ones left.

A network dehazes on every pass, which would darken the photo, and alters texture once no rain is
left. Nothing here synchronises with the host, so it can be captured in a CUDA graph.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from derainmodels.inference.streak_coherence import compute_orientations

# The streaks' weight rises from 0 to 1 over this range of their coherence.
_MIN_COHERENCE, _FULL_COHERENCE = 0.3, 0.45
_GRID_SIZE = 10
_FIT_SIZE = 384
_ITERATION_COUNT = 3
_STREAK_THRESHOLD = 0.01  # A pixel darkened this much beyond the fit is probably a streak.
_GAIN_REGULARIZATION = 0.03**2  # A lower local variance cannot determine a gain.


def isolate_streaks(image: Tensor, change: Tensor) -> Tensor:
    """A network's `change` to (N, 3, H, W) RGB less its dehazing, or 0 unless it is parallel."""
    coherence = compute_orientations(change.mean(1)).norm(dim=1)
    weight = ((coherence - _MIN_COHERENCE) / (_FULL_COHERENCE - _MIN_COHERENCE)).clamp_(0, 1)
    return (change - _estimate_dehazing(image + change, change)).mul_(weight[:, None, None, None])


def _estimate_dehazing(clean: Tensor, change: Tensor) -> Tensor:
    """The part of `change` that is a smooth affine function of its result, `clean`.

    Rain only brightens, so the fit is reweighted towards the pixels that were darkened least.
    """
    step = max(max(clean.shape[2:]) // _FIT_SIZE, 1)
    x, y = clean[..., ::step, ::step], change[..., ::step, ::step]
    grid_size = [max(round(_GRID_SIZE * side / max(x.shape[2:])), 1) for side in x.shape[2:]]
    weight = torch.ones_like(x[:, :1])
    for _ in range(_ITERATION_COUNT):
        moments = torch.cat([torch.ones_like(x), x, y, x * x, x * y], 1).mul_(weight)
        total, *sums = F.interpolate(moments, grid_size, mode="bilinear", antialias=True).chunk(
            5, 1
        )
        mean_x, mean_y, mean_xx, mean_xy = (value / total for value in sums)
        gain = (mean_xy - mean_x * mean_y) / (mean_xx - mean_x.square() + _GAIN_REGULARIZATION)
        coefficients = torch.cat([gain, mean_y - gain * mean_x], 1)
        residual = (y - _apply_affine_grid(coefficients, x)).mean(1, keepdim=True)
        weight = (residual / _STREAK_THRESHOLD).sigmoid().clamp(min=1e-3)
    return _apply_affine_grid(coefficients, clean)


def _apply_affine_grid(coefficients: Tensor, image: Tensor) -> Tensor:
    gain, bias = F.interpolate(coefficients, image.shape[2:], mode="bilinear").chunk(2, 1)
    return torch.addcmul(bias, gain, image)
