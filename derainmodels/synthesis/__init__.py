"""Synthetic rain, after Eq. 1 of the Semi-RainGAN paper."""

from derainmodels.synthesis.rain import RainyScene, add_rain

__all__ = ["RainyScene", "add_rain"]
