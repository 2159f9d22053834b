"""Losses on (N, C, H, W) images and maps in [0, 1]. As in torch, each is named `*_loss`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from derainmodels.filters import gaussian_filter

# The squared error at 43 dB, below which errors are hardly visible. With a lower floor, rain-free
# samples dominate the gradient and a model learns to ignore ambiguous rain.
_MSE_FLOOR = 5e-5
_CHARBONNIER_EPSILON = 1e-3


def charbonnier_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean of √(error² + ε²) with ε = 0.001, as in MPRNet."""
    return ((prediction - target).square() + _CHARBONNIER_EPSILON**2).sqrt().mean()


def ssim_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """1 − SSIM, per channel, with an 11×11 Gaussian window of σ = 1.5."""
    moments = [prediction, target, prediction.square() + target.square(), prediction * target]
    mean_x, mean_y, squares, product = gaussian_filter(torch.stack(moments), 5, 1.5)
    mean_product, mean_squares = mean_x * mean_y, mean_x.square() + mean_y.square()
    luminance = (2 * mean_product + 0.01**2) / (mean_squares + 0.01**2)
    structure = (2 * (product - mean_product) + 0.03**2) / (squares - mean_squares + 0.03**2)
    return 1 - (luminance * structure).mean()


def masked_l1_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean absolute error, in which NaN targets contribute 0."""
    return ((prediction - target.nan_to_num()).abs() * target.isfinite()).mean()


def masked_cross_entropy_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """The binary cross-entropy of a map in [0, 1], in which NaN targets contribute 0.

    Under an L1 loss, a map that is mostly 0 or mostly 1 saturates there and never recovers.
    """
    prediction, label = prediction.float(), target.nan_to_num()
    log_likelihood = label * (prediction + 1e-6).log() + (1 - label) * (1 + 1e-6 - prediction).log()
    return -(log_likelihood * target.isfinite()).mean()


def total_variation_loss(image: Tensor) -> Tensor:
    """Eq. 17 as ‖∇h‖₁ + ‖∇v‖₁ per pixel. Diagonal streaks would cancel in the printed sum."""
    return image.diff(dim=3).abs().mean() + image.diff(dim=2).abs().mean()


def log_mse_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """The logarithm of each image's squared error, so that light and heavy rain weigh equally.

    Half comes from the error's horizontal gradient, where faint streaks still count when a haze
    error dominates the pixel values.
    """
    error = prediction - target
    pixel_term, gradient_term = (
        x.square().mean((1, 2, 3)).add(_MSE_FLOOR).log() for x in (error, error.diff(dim=3))
    )
    return (pixel_term + gradient_term).mean() / 2


def residual_rain_loss(prediction: Tensor, target: Tensor, streaks: Tensor) -> Tensor:
    """The fraction of the energy of `streaks` that remains in `prediction`; 0 where it is NaN.

    Under a squared error alone, a model leaves most of any ambiguous faint rain. This projects
    the high-passed error onto the streaks in each 16×16 block, whatever their strength.
    """
    error, rain = (
        x - F.avg_pool2d(x, 11, 1, 5, count_include_pad=False)
        for x in ((prediction - target).mean(1), streaks[:, 0].nan_to_num())
    )
    correlation, energy = (F.avg_pool2d(x * rain, 16, ceil_mode=True) for x in (error, rain))
    remaining_energy = correlation.square() / (energy + _MSE_FLOOR / 10)
    return (remaining_energy.mean((1, 2)) / (energy.mean((1, 2)) + _MSE_FLOOR)).mean()
