"""Conversions between stored pixels and the packed layout of `models.temporal_fusion`."""

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from derainmodels.io.pixel_formats import from_unit_range, to_rgb

_YCRCB_TO_RGB = np.array([[1, 1.403, 0], [1, -0.714, -0.344], [1, 0, 1.773]])
_RGB_TO_YCRCB = torch.from_numpy(np.linalg.inv(_YCRCB_TO_RGB)).float()


def convert_to_rgb8(pixels: Tensor) -> np.ndarray:
    """(C, H, W) stored pixels as (H, W, 3) uint8; a view where they are stored that way."""
    if pixels.dtype != torch.uint8 or len(pixels) != 3:
        pixels = from_unit_range(to_rgb(pixels))
    return pixels.permute(1, 2, 0).contiguous().numpy()


def pack_change(change: Tensor) -> Tensor:
    """A (3, H, W) change to RGB, with H and W even, as a packed (6, H / 2, W / 2) change."""
    luma, chroma = torch.tensordot(_RGB_TO_YCRCB, change, 1).split([1, 2])
    return torch.cat([F.pixel_unshuffle(luma, 2), F.avg_pool2d(chroma, 2)])


def apply_change(pixels: Tensor, change: Tensor, strength: float) -> Tensor:
    """Add a packed change in 8-bit levels to (C, H, W) pixels, keeping their dtype and alpha."""
    channel_count, height, width = pixels.shape
    planes = change.contiguous().numpy()
    luma = np.stack([cv2.merge(list(planes[:2])), cv2.merge(list(planes[2:4]))], 1)
    luma = luma.reshape(2 * planes.shape[1], -1)
    ycrcb = cv2.merge([luma, *(cv2.resize(x, luma.shape[::-1]) for x in planes[4:])])

    is_float = pixels.is_floating_point()
    matrix = np.zeros((channel_count, 3))
    colors = _YCRCB_TO_RGB if channel_count >= 3 else np.array([[1, 0, 0]])
    white = 1 if is_float else torch.iinfo(pixels.dtype).max
    matrix[: len(colors)] = colors * strength * white / 255
    source = (pixels.float() if is_float else pixels).permute(1, 2, 0).contiguous().numpy()
    depth = {"uint8": cv2.CV_8U, "uint16": cv2.CV_16U, "float32": cv2.CV_32F}[source.dtype.name]
    # OpenCV rounds and saturates integers in the same pass.
    total = cv2.add(source, cv2.transform(ycrcb[:height, :width], matrix), dtype=depth)
    result = torch.from_numpy(total.reshape(source.shape)).permute(2, 0, 1)
    return result.clamp_(0, 1).to(pixels.dtype) if is_float else result
