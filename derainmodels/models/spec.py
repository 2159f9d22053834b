"""What the runner, the trainer and the exporter need to know about a network."""

from dataclasses import dataclass
from typing import Literal

from derainmodels.errors import DerainError


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The input constraints of a network. The defaults serve any `nn.Module`.

    A module may declare its own in a `spec` attribute. For one that does not, `size_multiple` and
    `minimum_size` are measured with a few small forward passes.

    Attributes:
        name: identifies the model in error messages.
        size_multiple: inputs are padded until it divides their height and width.
        minimum_size: inputs are padded to at least this height and width.
        receptive_radius: the context around each tile, in pixels. If it covers the network's
            receptive field, tiling does not change the result.
        tile_size: an image of more than `tile_size ** 2` pixels is processed in tiles of at most
            this side, plus their context. None disables tiling.
        input_size: the (height, width) of a fixed-size graph, which then bounds the tiles.
        max_pixels: larger inputs are refused. None sets no limit.
        auxiliary_outputs: the keys of the maps that the module's `forward_with_maps` returns.
        discriminator: the discriminator of adversarial training, `"patch"` or `"image"`.
        default_scale: the `scale` that applies when none is given.
    """

    name: str = ""
    size_multiple: int = 1
    minimum_size: int = 1
    receptive_radius: int = 48
    tile_size: int | None = 768
    input_size: tuple[int, int] | None = None
    max_pixels: int | None = None
    auxiliary_outputs: tuple[str, ...] = ()
    discriminator: Literal["patch", "image"] = "patch"
    default_scale: float | Literal["auto"] = 1.0

    def __post_init__(self) -> None:
        minimums = {"size_multiple": 1, "minimum_size": 1, "receptive_radius": 0, "tile_size": 1}
        for field, minimum in minimums.items():
            if (value := getattr(self, field)) is not None and value < minimum:
                raise DerainError(f"ModelSpec.{field} must be at least {minimum}, not {value}")
