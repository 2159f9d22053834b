"""Semi-RainGAN on an image of any size, in bounded memory and with the untiled result.

The global stages work on small grids. A first pass runs the local stages on each tile and pools
their results into those grids; a second pass decodes each tile with its part of the global context.
"""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from derainmodels.models.forward import Maps
from derainmodels.models.resampling import count_cells, create_pooling_matrix, pool_to_grid
from derainmodels.models.tiles import ReadRegion, Span, WriteRegion

if TYPE_CHECKING:
    from derainmodels.models.semi_raingan.generator import SemiRainGAN

# Features of the first pass are cached up to this size; further tiles are encoded twice.
_FEATURE_CACHE_BYTES = 800 << 20


class Grid(NamedTuple):
    """Features at 1 / `stride` of the image, pooled by `pooling` to at most `cap` cells a side."""

    stride: int
    pooling: int
    cap: int | None

    def pool(self, features: Tensor) -> Tensor:
        return pool_to_grid(features, self.pooling, self.cap)


class TiledAveragePool:
    """`Grid.pool` of a feature map that arrives tile by tile, accumulated in float32."""

    def __init__(self, image_size: Sequence[int], grid: Grid) -> None:
        self.stride = grid.stride
        self.feature_size = [count_cells(side, grid.stride) for side in image_size]
        self.grid_size = [count_cells(side, grid.pooling, grid.cap) for side in self.feature_size]
        self.total: Tensor | None = None

    def add_tile(self, y: Span, x: Span, features: Tensor) -> None:
        y, x = y.downsample(self.stride), x.downsample(self.stride)
        self.dtype, features = (
            features.dtype,
            features[..., y.core_in_window, x.core_in_window].float(),
        )
        if self.total is None:
            self.total = features.new_zeros((*features.shape[:2], *self.grid_size))
        if self.grid_size == self.feature_size:
            self.total[..., y.core, x.core] = features
            return
        rows, columns = (
            create_pooling_matrix(side, count, features)
            for side, count in zip(self.feature_size, self.grid_size, strict=True)
        )
        self.total += (
            torch.einsum("ih,nchw->nciw", rows[:, y.core], features) @ columns[:, x.core].T
        )

    def get_result(self) -> Tensor:
        assert self.total is not None
        return self.total.to(self.dtype)

    def upsample_window(self, grid: Tensor, y: Span, x: Span) -> Tensor:
        """One tile's window of `grid`, resized bilinearly to the feature map."""
        rows, columns = (
            F.interpolate(torch.eye(count, device=grid.device)[None], side, mode="linear")[0]
            for side, count in zip(self.feature_size, self.grid_size, strict=True)
        )
        y, x = y.downsample(self.stride), x.downsample(self.stride)
        widened = torch.einsum("ncij,jw->niwc", grid.float(), columns[:, x.window])
        return torch.einsum("ih,niwc->nhwc", rows[:, y.window], widened).permute(0, 3, 1, 2)


def forward_tiles(
    model: "SemiRainGAN",
    size: Sequence[int],
    tiles: Sequence[tuple[Span, Span]],
    read: ReadRegion,
    write: WriteRegion,
) -> Maps:
    """Write the result for each tile of an image of `size`, and return the maps."""
    cfrn = model.cfrn
    guide_pools = {name: TiledAveragePool(size, grid) for name, grid in model.guide_grids.items()}
    trunk_pool = TiledAveragePool(size, Grid(cfrn.stride, 2, cfrn.guidance.grid_cap))
    cache: deque[tuple[Tensor, Tensor]] = deque()
    encoded_bytes = 0
    for y, x in tiles:
        image = read(y.window, x.window)
        for name, features in model.encode_guides(image).items():
            guide_pools[name].add_tile(y, x, features)
        detail, features = cfrn.encode(image)
        trunk_pool.add_tile(y, x, features)
        encoded_bytes += detail.nbytes + features.nbytes
        if encoded_bytes <= _FEATURE_CACHE_BYTES:
            cache.append((detail, features))
        del image, detail, features

    maps = model.predict_maps(
        {name: pool.get_result() for name, pool in guide_pools.items() if pool.total is not None}
    )
    context = cfrn.guidance.compute_context(
        trunk_pool.get_result(), maps.get("attention"), maps.get("depth")
    )
    for y, x in tiles:
        image = read(y.window, x.window)
        detail, features = cache.popleft() if cache else cfrn.encode(image)
        result = cfrn.decode(
            image, detail, features.add_(trunk_pool.upsample_window(context, y, x))
        )
        write(y.core, x.core, result[..., y.core_in_window, x.core_in_window].clamp(0, 1))
        del image, detail, features, result
    return maps
