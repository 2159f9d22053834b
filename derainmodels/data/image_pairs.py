"""One rainy image with its ground truth."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torch import Tensor

from derainmodels.errors import DerainError
from derainmodels.io.images import read_image_size, read_rgb

Side = Literal["left", "right"]


@dataclass(frozen=True)
class ImageSource:
    """An image file, or one half of it."""

    path: Path
    side: Side | None = None

    def read(self, decode: Callable[[Path], Tensor] = read_rgb) -> Tensor:
        image = decode(self.path)
        return image if self.side is None else image.chunk(2, 2)[self.side == "right"]


@dataclass(frozen=True)
class Pair:
    #: The rainy file's path within its dataset.
    name: str
    rainy: ImageSource
    clean: ImageSource
    depth: ImageSource | None = None

    def check_sizes(self) -> None:
        """Raise unless all images of the pair have the same size. Only headers are read."""
        height, width = read_image_size(self.rainy.path)
        if self.rainy.side and width % 2:
            raise DerainError(f"{self.rainy.path}: width {width} is odd, expected two equal halves")
        for other in (self.clean, self.depth):
            if other is None or other.side is not None:
                continue
            if (size := read_image_size(other.path)) != (height, width):
                raise DerainError(
                    f"{self.rainy.path} is {width}×{height}, "
                    f"but {other.path} is {size[1]}×{size[0]}"
                )
