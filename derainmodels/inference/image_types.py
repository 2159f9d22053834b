"""Converts arrays, tensors and PIL images to (C, H, W) pixel tensors, and back."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from derainmodels.errors import DerainError

_PIL_MODES = ("L", "LA", "RGB", "RGBA", "CMYK", "I;16", "I;16B", "I;16L", "F")
_EXIF_ORIENTATION = 0x0112
# For each EXIF orientation, the `Image.Transpose` from the upright image to the stored one.
_STORED_FROM_UPRIGHT = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}


class DecodedImage(NamedTuple):
    #: (C, H, W), in RGB order. It may share memory with the source.
    pixels: Tensor
    #: Converts pixels of the same shape to the source's type, layout and channel order.
    encode: Callable[[Tensor], Any]
    cmyk: bool = False


def decode_image(source: Any, channel_order: str = "rgb") -> DecodedImage:
    """Validate a (C, H, W) tensor, an (H, W) or (H, W, C) array, or a PIL image."""
    if isinstance(source, Tensor):
        return _decode_tensor(source, channel_order)
    if isinstance(source, np.ndarray):
        return _decode_array(source, channel_order)
    # Pillow is no dependency; a caller who has one of its images has imported it.
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(source, pillow.Image):
        return _decode_pil_image(source)
    raise TypeError(
        "source must be a path, a PIL image, an array, a tensor or a list of these, "
        f"not {type(source).__name__}"
    )


def _decode_tensor(pixels: Tensor, channel_order: str) -> DecodedImage:
    if pixels.dim() != 3 or not 1 <= len(pixels) <= 4 or not pixels.numel():
        raise DerainError(
            "expected 1 to 4 channels of at least one pixel, as (C, H, W) or (N, C, H, W), "
            f"not an image of shape {tuple(pixels.shape)}"
        )
    pixels = pixels.detach()
    if pixels.is_floating_point():
        low, high = (x.item() for x in pixels.aminmax())
        # Resampling overshoots a little; 0 to 255 or -1 to 1 is a mistake.
        if not -0.25 <= low <= high <= 1.25:
            raise DerainError(f"floating-point values must lie in [0, 1], not [{low:g}, {high:g}]")
    elif pixels.dtype not in (torch.uint8, torch.uint16):
        raise DerainError(f"values must be uint8, uint16 or floating point, not {pixels.dtype}")
    if channel_order == "bgr" and len(pixels) >= 3:
        return DecodedImage(_swap_red_and_blue(pixels), _swap_red_and_blue)
    return DecodedImage(pixels, lambda result: result)


def _swap_red_and_blue(pixels: Tensor) -> Tensor:
    swapped = pixels.clone()
    swapped[0], swapped[2] = pixels[2], pixels[0]
    return swapped


def _decode_array(source: np.ndarray, channel_order: str) -> DecodedImage:
    if source.ndim not in (2, 3) or np.atleast_3d(source).shape[2] > 4:
        raise DerainError(
            "an array must be (H, W), (H, W, C) or (N, H, W, C) with C <= 4, "
            f"not an image of shape {source.shape}"
        )
    if source.dtype.kind not in "uif" or source.itemsize > 8:
        raise DerainError(f"values must be uint8, uint16 or floating point, not {source.dtype}")
    # Copies only what torch cannot view: read-only memory, other strides or another byte order.
    array = np.require(np.atleast_3d(source), source.dtype.newbyteorder("="), ["C", "W", "A"])
    pixels = torch.from_numpy(array.reshape(-1)).view(array.shape).permute(2, 0, 1)
    image = _decode_tensor(pixels, channel_order)

    def encode_array(result: Tensor) -> np.ndarray:
        return image.encode(result).permute(1, 2, 0).contiguous().numpy().reshape(source.shape)

    return DecodedImage(image.pixels, encode_array)


def _decode_pil_image(source: Any) -> DecodedImage:
    from PIL import Image, ImageOps

    # Rain has a direction, so the network sees the image upright.
    upright = ImageOps.exif_transpose(source)
    transpose = _STORED_FROM_UPRIGHT.get(source.getexif().get(_EXIF_ORIENTATION))
    info = dict(source.info)
    if upright.mode == "I":
        upright = upright.convert("I;16")
    elif upright.mode not in _PIL_MODES:
        upright = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
        info.pop("transparency", None)
    image = _decode_array(np.array(upright), "rgb")
    mode = "I;16" if upright.mode.startswith("I;16") else upright.mode

    def encode_pil_image(result: Tensor) -> Any:
        encoded = Image.frombytes(mode, upright.size, image.encode(result).tobytes())
        if transpose is not None:
            encoded = encoded.transpose(Image.Transpose(transpose))
        encoded.info = info
        return encoded

    return DecodedImage(image.pixels, encode_pil_image, cmyk=mode == "CMYK")
