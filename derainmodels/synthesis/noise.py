"""Random numbers and random fields."""

import functools
import math

import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from derainmodels.filters import Size


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def generate_white_noise(rng: Generator, size: Size) -> Tensor:
    """(H, W) standard normal noise."""
    return torch.from_numpy(rng.standard_normal(size, "float32"))


def generate_smooth_noise(
    rng: Generator, size: Size, wavelength: float, aspect_ratio: float = 1
) -> Tensor:
    """(H, W) value noise in [0, 1], with knots `wavelength` rows apart.

    The knots are `wavelength * aspect_ratio` columns apart.
    """
    rows = _get_cubic_basis(size[0], int(size[0] / wavelength) + 2)
    columns = _get_cubic_basis(size[1], int(size[1] / (wavelength * aspect_ratio)) + 2)
    knots = torch.from_numpy(rng.random((len(rows), len(columns)), "float32"))
    return (rows.T @ (knots @ columns)).clamp_(0, 1)


@functools.lru_cache(maxsize=512)
def _get_cubic_basis(length: int, knot_count: int) -> Tensor:
    """(knot_count, length) interpolation weights: a product is 10× faster than `interpolate`."""
    identity = torch.eye(knot_count)[None, :, None]
    return F.interpolate(identity, (1, length), mode="bicubic", align_corners=True)[0, :, 0]
