"""Sensor noise, resampling, sharpening and JPEG compression, applied after the rain."""

import math

import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from derainmodels.filters import gaussian_blur, resample, scale_size
from derainmodels.synthesis.noise import generate_white_noise, sample_log_uniform

# Annex K of ITU-T T.81.
_LUMA_TABLE = torch.tensor(
    [
        [16, 11, 10, 16, 24, 40, 51, 61],
        [12, 12, 14, 19, 26, 58, 60, 55],
        [14, 13, 16, 24, 40, 57, 69, 56],
        [14, 17, 22, 29, 51, 87, 80, 62],
        [18, 22, 37, 56, 68, 109, 103, 77],
        [24, 35, 55, 64, 81, 104, 113, 92],
        [49, 64, 78, 87, 103, 121, 120, 101],
        [72, 92, 95, 98, 112, 100, 103, 99],
    ]
)
_CHROMA_TABLE = F.pad(
    torch.tensor([[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]]),
    (0, 4, 0, 4),
    value=99,
)
_RGB_TO_YCBCR = torch.tensor(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
)
_YCBCR_TO_RGB = _RGB_TO_YCBCR.inverse().contiguous()
_DCT = torch.cos(torch.arange(8)[:, None] * (torch.arange(8) + 0.5) * math.pi / 8) / 2
_DCT[0] /= math.sqrt(2)
_BLOCK_DCT = torch.kron(_DCT, _DCT)


def apply_camera_pipeline(images: Tensor, rng: Generator) -> Tensor:
    """Apply the same random degradations to each image of (N, 3, H, W)."""
    size = images.shape[2], images.shape[3]
    if rng.random() < 0.25:
        images = images + sample_log_uniform(rng, 0.002, 0.02) * generate_white_noise(rng, size)
    if rng.random() < 0.15:
        images = resample(images, scale_size(size, rng.uniform(0.45, 0.9)), "bilinear")
        if rng.random() < 0.5:  # A photo from the web has often been compressed twice.
            images = simulate_jpeg(images, rng.uniform(65, 97))
        images = resample(images, size)
    if rng.random() < 0.3:
        images = images.lerp(gaussian_blur(images, rng.uniform(0.6, 1.2)), -rng.uniform(0.3, 1.3))
    return simulate_jpeg(images, rng.uniform(65, 97)) if rng.random() < 0.6 else images.clamp(0, 1)


def simulate_jpeg(images: Tensor, quality: float) -> Tensor:
    """JPEG's quantization of (N, 3, H, W), with 4:2:0 chroma below `quality` 90, as in libvips.

    Omitting the entropy coding makes this several times faster than a codec's round trip.
    """
    height, width = images.shape[2:]
    padded = images.clamp(0, 1)
    if height % 16 or width % 16:
        padded = F.pad(padded, (0, -width % 16, 0, -height % 16), mode="replicate")
    planes = (_RGB_TO_YCBCR.to(images.device) @ padded.flatten(2)).view(padded.shape)
    planes[:, :1] = _quantize_blocks(planes[:, :1], _LUMA_TABLE, quality)
    if quality < 90:
        rows = planes[:, 1:, ::2] + planes[:, 1:, 1::2]
        chroma = _quantize_blocks((rows[..., ::2] + rows[..., 1::2]) / 4, _CHROMA_TABLE, quality)
        planes[:, 1:] = F.interpolate(chroma, scale_factor=2, mode="bilinear")
    else:
        planes[:, 1:] = _quantize_blocks(planes[:, 1:], _CHROMA_TABLE, quality)
    decoded = (_YCBCR_TO_RGB.to(images.device) @ planes.flatten(2)).view(padded.shape)
    return decoded[..., :height, :width].clamp(0, 1)


def _quantize_blocks(planes: Tensor, table: Tensor, quality: float) -> Tensor:
    multiplier = 50 / quality if quality < 50 else 2 - quality / 50
    steps = (table.flatten() * multiplier).round().clamp(1, 255) / 255
    forward, inverse = _BLOCK_DCT.T / steps, _BLOCK_DCT * steps[:, None]
    blocks = planes.reshape(-1, 8, planes.shape[-1] // 8, 8).transpose(1, 2)
    coefficients = (blocks.reshape(-1, 64) @ forward.to(planes.device)).round_()
    decoded = coefficients @ inverse.to(planes.device)
    return decoded.view(blocks.shape).transpose(1, 2).reshape(planes.shape)
