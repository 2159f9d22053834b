"""`to_rgb` and `from_rgb` for (N, C, H, W) batches, which they see as one tall image."""

from torch import Tensor

from derainmodels.io.pixel_formats import from_rgb, to_rgb


def convert_to_rgb(pixels: Tensor, cmyk: bool = False) -> Tensor:
    """Stored pixels as (N, 3, H, W) float32 RGB. The result may be a view of `pixels`."""
    return _split_rows(to_rgb(_join_rows(pixels), cmyk), len(pixels))


def convert_from_rgb(rgb: Tensor, pixels: Tensor, cmyk: bool = False) -> Tensor:
    """`pixels` with their colours replaced by `rgb`."""
    return _split_rows(from_rgb(_join_rows(rgb), _join_rows(pixels), cmyk), len(pixels))


def _join_rows(batch: Tensor) -> Tensor:
    # A view, for one image or a channels-last batch.
    return batch.transpose(0, 1).flatten(1, 2)


def _split_rows(image: Tensor, batch_size: int) -> Tensor:
    return image.unflatten(1, (batch_size, -1)).transpose(0, 1)
