"""Resampling for `scale`: reduces an image for the network, and enlarges the network's change.

Nothing here synchronises with the host, so it can be captured in a CUDA graph.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from derainmodels.inference.batch_pixels import convert_to_rgb

# Full-size work runs on strips of this many pixels: within the cache on a CPU, and few on a GPU.
_CPU_STRIP_PIXELS, _GPU_STRIP_PIXELS = 1 << 18, 1 << 24


def split_into_strips(pixels: Tensor) -> list[slice]:
    """Row ranges of an (N, C, H, W) batch that bound the size of float32 temporaries."""
    batch_size, _, height, width = pixels.shape
    budget = _CPU_STRIP_PIXELS if pixels.is_cpu else _GPU_STRIP_PIXELS
    step = max(budget // (batch_size * width), 16)
    return [slice(top, min(top + step, height)) for top in range(0, height, step)]


def reduce_pixels(pixels: Tensor, scale: float, cmyk: bool = False) -> Tensor:
    """Stored (N, C, H, W) pixels as float32 RGB in [0, 1], reduced `scale` times."""
    return convert_to_rgb(resize_pixels(pixels, scale, cmyk))


def resize_pixels(pixels: Tensor, scale: float, cmyk: bool = False) -> Tensor:
    """`reduce_pixels`, except that the result stays uint8 where that is faster."""
    height, width = (max(round(side / scale), 1) for side in pixels.shape[2:])
    if pixels.is_cpu and pixels.dtype == torch.uint8 and not cmyk:
        # Torch has a vectorised uint8 kernel, which needs no float32 copy of the image.
        return resample(pixels, (height, width))
    strips = [
        resample(convert_to_rgb(pixels[:, :, rows], cmyk), (rows.stop - rows.start, width))
        for rows in split_into_strips(pixels)
    ]
    return resample(torch.cat(strips, 2), (height, width)).clamp_(0, 1)


def resample(x: Tensor, size: Sequence[int]) -> Tensor:
    """Antialiased Catmull-Rom resampling, in either direction."""
    return F.interpolate(x, tuple(size), mode="bicubic", antialias=True)


def enlarge_region(change: Tensor, size: Sequence[int], rows: slice, columns: slice) -> Tensor:
    """`resample(change, size)[..., rows, columns]`, without computing the other rows."""
    if rows.stop - rows.start == size[0]:
        return resample(change, size)[..., columns]
    ratio = change.shape[2] / size[0]
    first = max(math.floor(rows.start * ratio) - 2, 0)
    last = min(math.ceil(rows.stop * ratio) + 2, change.shape[2])
    widened = resample(change[:, :, first:last], (last - first, size[1]))[..., columns]
    # Source coordinates relative to `first`, so that float32 resolves them in any image.
    offset = (rows.start + 0.5) * ratio - 0.5 - first
    centers = torch.arange(rows.stop - rows.start, device=change.device) * ratio + offset
    weights = _evaluate_cubic(centers[:, None] - torch.arange(last - first, device=change.device))
    enlarged = (weights / weights.sum(1, keepdim=True)) @ widened.permute(0, 2, 3, 1).flatten(2)
    return enlarged.unflatten(2, (-1, change.shape[1])).permute(0, 3, 1, 2)


def _evaluate_cubic(distance: Tensor) -> Tensor:
    x = distance.abs().clamp(max=2)
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
