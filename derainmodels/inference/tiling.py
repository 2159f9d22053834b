"""Runs any network on an image of any size, in bounded memory."""

import math
from collections.abc import Iterator, Sequence
from itertools import batched, groupby, product

import torch
from torch import Tensor

from derainmodels.errors import DerainError
from derainmodels.models.forward import Maps
from derainmodels.models.tiles import TILE_ALIGNMENT, ReadRegion, Span, WriteRegion, split_axis
from derainmodels.runtime.runner import ModelRunner

# Adjacent tiles are cross-faded over this many pixels. That hides the seams of networks with a
# global receptive field, and does not change the result of the others.
_BLEND_WIDTH = 16


def run_tiled(
    runner: ModelRunner, size: Sequence[int], read: ReadRegion, write: WriteRegion
) -> Maps:
    """Write the network's result for an image of `size`, and return its auxiliary maps."""
    spec, (height, width) = runner.spec, size
    if spec.max_pixels is not None and height * width > spec.max_pixels:
        raise DerainError(
            f"{width}×{height} is past this model's limit of {spec.max_pixels / 1e6:.1f} "
            "megapixels; the default model takes larger photos"
        )
    if not _needs_tiles(runner, height, width):
        region = slice(0, height), slice(0, width)
        result, maps = runner(read(*region))
        write(*region, result)
        return maps
    # Only a network that declares its receptive radius can tile itself.
    forward_tiles = getattr(runner.module, "forward_tiles", None)
    if forward_tiles and getattr(runner.module, "spec", None):
        assert runner.tile_size is not None
        spans = (split_axis(length, runner.tile_size, spec.receptive_radius) for length in size)
        return forward_tiles(size, list(product(*spans)), read, write)
    _run_blended_tiles(runner, size, read, write)
    return {}


def _needs_tiles(runner: ModelRunner, height: int, width: int) -> bool:
    spec = runner.spec
    if spec.input_size is not None:
        return height > spec.input_size[0] or width > spec.input_size[1]
    return runner.tile_size is not None and height * width > runner.tile_size**2


def _run_blended_tiles(
    runner: ModelRunner, size: Sequence[int], read: ReadRegion, write: WriteRegion
) -> None:
    rows, columns = (_split_for_blending(runner, size[axis], axis) for axis in (0, 1))
    # What the tiles above and to the left computed beyond their cores.
    bottom_overlaps: list[Tensor | None] = [None] * len(columns)
    for y in rows:
        right_overlap = None
        results = _run_row(runner, y, columns, read)
        for index, (x, result) in enumerate(zip(columns, results, strict=True)):
            result, right_overlap = _blend_axis(result, right_overlap, x, 3)
            result, bottom_overlaps[index] = _blend_axis(result, bottom_overlaps[index], y, 2)
            write(y.core, x.core, result)


def _split_for_blending(runner: ModelRunner, length: int, axis: int) -> list[Span]:
    spec = runner.spec
    margin = max(spec.receptive_radius, _BLEND_WIDTH) + _BLEND_WIDTH
    if spec.input_size is None:
        assert runner.tile_size is not None
        alignment = math.lcm(TILE_ALIGNMENT, spec.size_multiple)
        return split_axis(length, runner.tile_size, margin, alignment)
    # The window cannot exceed a fixed-size graph's input, so the context is cut to fit.
    window_size = spec.input_size[axis]
    if length <= window_size:
        return split_axis(length, length, 0, 1)
    alignment = TILE_ALIGNMENT if window_size >= 4 * TILE_ALIGNMENT else 1
    margin = min(math.ceil(margin / alignment), window_size // 4 // alignment) * alignment
    return split_axis(length, window_size - 2 * margin, margin, alignment)


def _run_row(
    runner: ModelRunner, y: Span, columns: Sequence[Span], read: ReadRegion
) -> Iterator[Tensor]:
    """The result for each tile's window. Windows of equal size are batched."""
    height = y.window.stop - y.window.start
    for width, group in groupby(columns, lambda x: x.window.stop - x.window.start):
        for batch in batched(group, runner.get_batch_size((height, width))):
            windows = [read(y.window, x.window) for x in batch]
            yield from runner(torch.cat(windows))[0].chunk(len(batch))


def _blend_axis(
    result: Tensor, overlap: Tensor | None, span: Span, axis: int
) -> tuple[Tensor, Tensor]:
    """Fade from the previous tile's `overlap`. Returns the core, and this tile's own overlap."""
    start, stop = span.core_in_window.start, span.core_in_window.stop
    core = result.narrow(axis, start, stop - start)
    if overlap is not None:
        width = min(overlap.shape[axis], stop - start)
        ramp = torch.arange(1, width + 1, device=result.device) / (width + 1)
        faded = core.narrow(axis, 0, width)
        faded.lerp_(overlap.narrow(axis, 0, width), 1 - ramp.view(-1, *[1] * (3 - axis)))
    # The outer half of a short margin is too close to the window's edge.
    overlap_width = min(_BLEND_WIDTH, (result.shape[axis] - stop) // 2)
    return core, result.narrow(axis, stop, overlap_width).clone()
