"""Semi-RainGAN's generator: MAPN and GDPN guiding CFRN."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from derainmodels.config import Config
from derainmodels.models.forward import Maps
from derainmodels.models.resampling import resize
from derainmodels.models.semi_raingan.cfrn import CFRN, CFRNConfig
from derainmodels.models.semi_raingan.gdpn import GDPN, GDPNConfig
from derainmodels.models.semi_raingan.mapn import MAPN, MAPNConfig
from derainmodels.models.semi_raingan.tiled_forward import Grid, forward_tiles
from derainmodels.models.spec import ModelSpec
from derainmodels.models.tiles import TILE_ALIGNMENT
from derainops import validation
from derainops.buffer_pool import reuse_buffers


class SemiRainGANConfig(Config, frozen=True, tag="semi-raingan"):
    """The defaults are the paper's size."""

    mapn: MAPNConfig = MAPNConfig()
    gdpn: GDPNConfig = GDPNConfig()
    cfrn: CFRNConfig = CFRNConfig()


class Prediction(NamedTuple):
    """A derained (N, 3, H, W) image with its (N, 1, H, W) maps. In `depth`, 1 is near."""

    image: Tensor
    #: None in the ablations that lack the network.
    attention: Tensor | None
    depth: Tensor | None


class SemiRainGAN(nn.Module):
    """Maps rainy RGB in [0, 1], of any size, to clean RGB. Only eval mode clamps the result."""

    def __init__(self, config: SemiRainGANConfig = SemiRainGANConfig()) -> None:
        super().__init__()
        self.config = config
        self.mapn = None if config.cfrn.attention_fusion == "none" else MAPN(config.mapn)
        self.gdpn = None if config.cfrn.depth_fusion == "none" else GDPN(config.gdpn)
        self.cfrn = CFRN(config.cfrn)
        # The maps and the tiled pass would bypass a subclass's own `forward`.
        self.spec = _create_spec(config) if type(self).forward is SemiRainGAN.forward else None
        #: How each result of `encode_guides` is pooled for `predict_maps`.
        self.guide_grids = {
            "attention_features": Grid(config.mapn.stride, 1, config.mapn.grid_cap),
            "local_attention": Grid(config.mapn.stride, 1, None),
            "image": Grid(1, config.gdpn.stride, config.gdpn.grid_cap),
        }

    def forward(self, image: Tensor) -> Tensor:
        return self.forward_with_maps(image)[0]

    def predict(self, image: Tensor) -> Prediction:
        """The result together with the attention and depth maps that guided it."""
        result, maps = self.forward_with_maps(image)
        maps = {name: resize(x, image.shape[2:]) for name, x in maps.items()}
        return Prediction(result, maps.get("attention"), maps.get("depth"))

    @reuse_buffers
    def forward_with_maps(self, image: Tensor) -> tuple[Tensor, Maps]:
        """The result, and each map at its network's own resolution."""
        validation.check_image("image", image, 3)
        image = image.contiguous(memory_format=torch.channels_last)
        maps = self.predict_maps(
            {name: self.guide_grids[name].pool(x) for name, x in self.encode_guides(image).items()}
        )
        result = self.cfrn(image, maps.get("attention"), maps.get("depth"))
        return result if self.training else result.clamp(0, 1), maps

    def encode_guides(self, image: Tensor) -> dict[str, Tensor]:
        """The local stage of MAPN and GDPN, which can run on a tile."""
        encoded = {} if self.gdpn is None else {"image": image}
        if self.mapn is not None:
            encoded["attention_features"] = features = self.mapn.encode(image)
            encoded["local_attention"] = self.mapn.msam.compute_local_maps(features)
        return encoded

    def predict_maps(self, grids: dict[str, Tensor]) -> Maps:
        """The global stage of MAPN and GDPN, on the pooled results of `encode_guides`."""
        maps = {}
        if self.mapn is not None:
            features, local_maps = grids["attention_features"], grids["local_attention"]
            maps["attention"] = self.mapn.msam.merge_maps(features, local_maps)
        if self.gdpn is not None:
            maps["depth"] = self.gdpn.forward_grid(grids["image"])
        return maps

    forward_tiles = reuse_buffers(forward_tiles)


def _create_spec(config: SemiRainGANConfig) -> ModelSpec:
    mapn, gdpn, cfrn = config.mapn, config.gdpn, config.cfrn
    fusions = {"attention": cfrn.attention_fusion, "depth": cfrn.depth_fusion}
    # Tiling needs global stages of bounded size, and strides that divide the tiles' alignment.
    is_capped = None not in (mapn.grid_cap, gdpn.grid_cap, cfrn.grid_cap)
    is_tileable = is_capped and TILE_ALIGNMENT % mapn.stride == 0
    # The side that keeps a tile's activations near 1 GB.
    floats_per_pixel = max(cfrn.width / cfrn.stride**2, cfrn.outer_width / 4, 8)
    tile_size = int(2048 * (8 / floats_per_pixel) ** 0.5)
    return ModelSpec(
        receptive_radius=max(mapn.receptive_radius, cfrn.receptive_radius),
        tile_size=tile_size if is_tileable else None,
        max_pixels=None if is_tileable else 4096 * 2160,
        auxiliary_outputs=tuple(name for name, fusion in fusions.items() if fusion != "none"),
    )
