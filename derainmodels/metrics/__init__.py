"""Image quality. Each metric takes (N, C, H, W) `result` and `clean` in [0, 1], scores the
channels that it is given, and returns one float64 score per image."""

from derainmodels.metrics.scores import luma, psnr, ssim, vif

__all__ = ["luma", "psnr", "ssim", "vif"]
