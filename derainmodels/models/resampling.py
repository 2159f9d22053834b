"""Padding, pooling and resizing that also export with dynamic shapes.

Under `torch.export` sizes may be symbolic, so the shortcuts that compare them are skipped and
pooling becomes two matrix products. `torch.fx` records each function as one node.
"""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_exporting

from derainops.backends.dispatch import runs_eagerly_on_cpu
from derainops.ops.add_subpixels.op import fused_add_subpixels
from derainops.registration import trace_as_leaf


def count_cells(side: int, stride: int, cap: int | None = None) -> int:
    """How many cells of `stride` cover `side`, or `cap` wider ones if that is fewer."""
    count = (side + stride - 1) // stride
    return count if cap is None else cast(int, torch.sym_min(count, cap))


@trace_as_leaf
def pad_to_multiple(x: Tensor, multiple: int, minimum: int = 1) -> Tensor:
    """Pad until the height and width are multiples of `multiple`, and at least `minimum`."""
    if multiple == minimum == 1:
        return x
    sides = [cast(int, torch.sym_max(n, minimum)) if minimum > 1 else n for n in x.shape[2:]]
    return pad_to_size(x, [count_cells(side, multiple) * multiple for side in sides])


def pad_to_size(x: Tensor, size: Sequence[int]) -> Tensor:
    """Replicate the last row and column up to `size`."""
    if is_exporting():
        return _gather_to_size(x, *size)
    bottom, right = size[0] - x.shape[2], size[1] - x.shape[3]
    if not (bottom or right):
        return x
    padded = F.pad(x, (0, right, 0, bottom), mode="replicate")
    # The CUDA kernel returns a contiguous tensor for a channels-last input.
    return padded.contiguous(memory_format=torch.channels_last) if x.stride(1) == 1 else padded


@trace_as_leaf
def shuffle_pixels(x: Tensor) -> Tensor:
    """`pixel_shuffle(x, 2)` with a channels-last result, which torch gives only on a CPU."""
    if x.is_cpu or is_exporting():
        return F.pixel_shuffle(x, 2)
    cells = x.unflatten(1, (-1, 2, 2)).permute(0, 4, 2, 5, 3, 1).contiguous()
    return cells.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def add_shuffled(features: Tensor, cells: Tensor) -> Tensor:
    """`features + shuffle_pixels(cells)`."""
    if runs_eagerly_on_cpu(cells):
        return fused_add_subpixels(features, cells)
    return shuffle_pixels(cells).add_(features)


def apply_shuffled_change(image: Tensor, cells: Tensor, has_gain: bool) -> Tensor:
    """Add the cropped `shuffle_pixels(cells)`. A fourth channel is a gain on `image - 1`."""
    if runs_eagerly_on_cpu(cells) and image.dtype == cells.dtype:
        return fused_add_subpixels(image, cells)
    change = crop_like(shuffle_pixels(cells), image)
    if has_gain:
        return torch.addcmul(image + change[:, :3], change[:, 3:], image - 1)
    return image + change


@trace_as_leaf
def crop_like(x: Tensor, other: Tensor) -> Tensor:
    height, width = other.shape[2:]
    return _gather_to_size(x, height, width) if is_exporting() else x[..., :height, :width]


def _gather_to_size(x: Tensor, height: int, width: int) -> Tensor:
    for axis, side in ((2, height), (3, width)):
        x = x.index_select(axis, torch.arange(side, device=x.device).clamp(max=x.shape[axis] - 1))
    return x


@trace_as_leaf
def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    if not is_exporting() and x.shape[2:] == size:
        return x
    return F.interpolate(x, tuple(size), mode="bilinear")


@trace_as_leaf
def pool_to(x: Tensor, size: Sequence[int]) -> Tensor:
    """Adaptive average pooling."""
    if is_exporting():
        return _pool_with_matrices(x, size)
    return x if x.shape[2:] == tuple(size) else F.adaptive_avg_pool2d(x, (size[0], size[1]))


@trace_as_leaf
def pool_to_grid(x: Tensor, stride: int, cap: int | None) -> Tensor:
    if stride == 1 and cap is None:
        return x
    return pool_to(x, [count_cells(side, stride, cap) for side in x.shape[2:]])


@trace_as_leaf
def pool_by(x: Tensor, factor: int) -> Tensor:
    """Average over windows of `factor` × `factor`; those at the far edges may be smaller."""
    if is_exporting():
        return _pool_with_matrices(x, [count_cells(side, factor) for side in x.shape[2:]], factor)
    return F.avg_pool2d(x, factor, ceil_mode=True)


def create_pooling_matrix(side: int, count: int, like: Tensor, factor: int | None = None) -> Tensor:
    """The (count, side) matrix of adaptive average pooling, or of pooling by `factor`."""
    position_step, cell_step = (count, side) if factor is None else (1, factor)
    positions, cells = (torch.arange(length, device=like.device) for length in (side, count))
    distance = positions * position_step - cells[:, None] * cell_step
    # A product, since OpenCV's ONNX importer has no boolean And.
    inside = (distance + position_step > 0).to(like.dtype) * (distance < cell_step).to(like.dtype)
    return inside / inside.sum(1, keepdim=True)


def _pool_with_matrices(x: Tensor, size: Sequence[int], factor: int | None = None) -> Tensor:
    rows, columns = (create_pooling_matrix(x.shape[2 + i], size[i], x, factor) for i in (0, 1))
    return rows @ x @ columns.T
