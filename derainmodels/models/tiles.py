"""Tile geometry, shared by the generic tiler and by networks with a `forward_tiles` method."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from derainmodels.models.resampling import count_cells

#: Tiles start at multiples of this, so that strided layers sample them as they sample the image.
TILE_ALIGNMENT = 16

#: Returns the (N, 3, h, w) float32 region of the input at (rows, columns).
type ReadRegion = Callable[[slice, slice], Tensor]
#: Receives the result for the region at (rows, columns).
type WriteRegion = Callable[[slice, slice, Tensor], None]


class Span(NamedTuple):
    """One axis of a tile: the `core` that it outputs, and the `window` that it reads."""

    core: slice
    window: slice

    @property
    def core_in_window(self) -> slice:
        return slice(self.core.start - self.window.start, self.core.stop - self.window.start)

    def downsample(self, stride: int) -> "Span":
        """The same span in a feature map at 1 / `stride` of the resolution."""
        return Span(*(slice(x.start // stride, count_cells(x.stop, stride)) for x in self))


def split_axis(
    length: int, max_core_size: int, margin: int, alignment: int = TILE_ALIGNMENT
) -> list[Span]:
    """Cover `length` with cores of equal size, each with at least `margin` pixels of context."""
    count = count_cells(length, max(max_core_size // alignment, 1) * alignment)
    step, margin = (
        count_cells(x, alignment) * alignment for x in (count_cells(length, count), margin)
    )
    return [
        Span(
            slice(start, min(start + step, length)),
            slice(max(start - margin, 0), min(start + step + margin, length)),
        )
        for start in range(0, length, step)
    ]
