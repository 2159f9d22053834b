"""Training losses."""

from derainmodels.losses.adversarial import compute_adversarial_losses
from derainmodels.losses.perceptual import PerceptualLoss
from derainmodels.losses.pixel import (
    charbonnier_loss,
    log_mse_loss,
    masked_cross_entropy_loss,
    masked_l1_loss,
    residual_rain_loss,
    ssim_loss,
    total_variation_loss,
)

__all__ = [
    "PerceptualLoss",
    "charbonnier_loss",
    "compute_adversarial_losses",
    "log_mse_loss",
    "masked_cross_entropy_loss",
    "masked_l1_loss",
    "residual_rain_loss",
    "ssim_loss",
    "total_variation_loss",
]
