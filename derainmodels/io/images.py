"""Decodes photos to upright pixels, and writes plain pixels, through libvips.

Pillow (BMP, multi-page TIFF) and pillow-heif (HEIC) are imported only for the files that need them.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyvips
import torch
from torch import Tensor

from derainmodels.errors import DerainError, require_extra
from derainmodels.io.files import JPEG_SUFFIXES, TIFF_SUFFIXES, write_atomically
from derainmodels.io.pixel_formats import from_unit_range, to_rgb

MAX_PIXELS = 200_000_000

#: The arguments of libvips's encoders, by suffix.
ENCODER_OPTIONS: dict[str, dict[str, Any]] = {
    **{suffix: {"Q": 95} for suffix in JPEG_SUFFIXES},
    **{suffix: {"compression": "deflate", "level": 3} for suffix in TIFF_SUFFIXES},
    ".png": {"compression": 2},
    ".webp": {"lossless": True, "exact": True},
    ".avif": {"Q": 90, "effort": 1},
}
_COLOR_CHANNEL_COUNTS = {"b-w": 1, "grey16": 1, "srgb": 3, "rgb": 3, "rgb16": 3, "cmyk": 4}
_HEIF_SEQUENCE_SIGNATURES = (b"ftypavis", b"ftypmsf1", b"ftyphevc")
_JPEG_END_MARKER = b"\xff\xd9"

# Each photo is read once, so libvips's cache of recent results would only hold memory.
pyvips.cache_set_max(0)


@dataclass(frozen=True)
class Photo:
    #: Upright (C, H, W) uint8 or uint16: the color channels, then alpha or any others.
    pixels: Tensor
    #: The image as it is stored, for its metadata.
    header: pyvips.Image

    @property
    def cmyk(self) -> bool:
        return self.header.interpretation == "cmyk"

    @property
    def color_channel_count(self) -> int:
        return _COLOR_CHANNEL_COUNTS[self.header.interpretation]

    @property
    def orientation(self) -> int:
        """The EXIF orientation that was applied to the pixels."""
        return get_field(self.header, "orientation", 1)


def read_photo(path: Path) -> Photo:
    with translate_errors(path):
        header = _open_header(path)
        if get_field(header, "heif-compression") == "hevc":
            return Photo(_decode_heic(path), header)
        try:
            return Photo(_decode_upright(header), header)
        except pyvips.Error:
            if get_field(header, "vips-loader") != "jpegload_source":
                raise
        return Photo(_decode_unterminated_jpeg(path), header)


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the upright height and width, from the header alone."""
    with translate_errors(path):
        image = _open_header(path).autorot()
        return image.height, image.width


def read_rgb(path: Path) -> Tensor:
    """Return the photo as upright (3, H, W) RGB in [0, 1]."""
    photo = read_photo(path)
    return to_rgb(photo.pixels[: photo.color_channel_count], photo.cmyk)


def write_image(path: Path, image: Tensor, dtype: torch.dtype = torch.uint8) -> None:
    """Write (1, H, W) or (3, H, W) values in [0, 1], with no metadata."""
    write_pixels(path, from_unit_range(image.detach().float().cpu(), dtype))


def write_pixels(path: Path, pixels: Tensor) -> None:
    """Write (C, H, W) uint8 or uint16 pixels, with no metadata."""
    with translate_errors(path):
        data = encode_image(to_vips_image(pixels), path.suffix.lower())
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def encode_image(image: pyvips.Image, suffix: str, **options: Any) -> bytes:
    if suffix not in ENCODER_OPTIONS:
        raise DerainError(f"cannot write {suffix!r}; expected one of {', '.join(ENCODER_OPTIONS)}")
    return image.write_to_buffer(suffix, **ENCODER_OPTIONS[suffix], **options)


def to_vips_image(pixels: Tensor) -> pyvips.Image:
    array = pixels.permute(1, 2, 0).contiguous().numpy()
    return pyvips.Image.new_from_array(array, interpretation="auto")


def get_field(image: pyvips.Image, name: str, default: Any = None) -> Any:
    return image.get(name) if image.get_typeof(name) else default


def open_heic(path: Path) -> Any:
    """Return the `pillow_heif.HeifFile`, whose pixels are decoded on first use."""
    try:
        with require_extra("heic"):
            import pillow_heif
    except DerainError as error:
        raise DerainError(f"{path}: cannot read HEIC: {error}") from error
    return pillow_heif.open_heif(path, convert_hdr_to_8bit=False)


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Turn a codec's exception into a one-line `DerainError` that names `path`."""
    try:
        yield
    except DerainError:
        raise
    except pyvips.Error as error:
        cause = (error.detail or error.message).strip().splitlines()[0]
        raise DerainError(f"{path}: {cause}") from error
    except OSError as error:
        raise DerainError(f"{path}: {error.strerror or error}") from error
    except (ValueError, EOFError, SyntaxError) as error:
        raise DerainError(f"{path}: {' '.join(str(error).split())}") from error


def _open_header(path: Path) -> pyvips.Image:
    with path.open("rb") as file:
        signature = file.read(12)
    if signature.startswith(b"BM"):
        return _read_bmp(path)
    if signature[4:] in _HEIF_SEQUENCE_SIGNATURES:
        raise DerainError(f"{path}: is an animation, not one photo")
    # A Source takes the name literally; new_from_file would read brackets as options.
    source = pyvips.Source.new_from_file(os.fsencode(path))
    image = pyvips.Image.new_from_source(source, "", fail_on="error", access="sequential")
    if image.get_n_pages() > 1:
        pages = list(range(image.get_n_pages()))
        if image.get("vips-loader").startswith("tiff"):
            from derainmodels.io.tiff_tags import find_full_size_pages

            pages = find_full_size_pages(path, len(pages))
        if len(pages) != 1:
            raise DerainError(f"{path}: holds {len(pages)} pages or frames, not one photo")
        image = pyvips.Image.tiffload_source(source, page=pages[0], fail_on="error")
    _check_size(path, image.width, image.height)
    if image.format not in ("uchar", "ushort") or image.interpretation not in _COLOR_CHANNEL_COUNTS:
        kind = f"{image.format} {image.interpretation}"
        raise DerainError(f"{path}: is {kind}; only 8- and 16-bit grey, RGB and CMYK can be read")
    return image


def _check_size(path: Path, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        limit = f"{MAX_PIXELS // 10**6} megapixels"
        raise DerainError(f"{path}: {width}×{height} is past the limit of {limit}")


def _decode_upright(image: pyvips.Image) -> Tensor:
    if get_field(image, "orientation", 1) != 1:
        image = image.copy_memory().autorot()  # Rotation needs random access.
    array = image.numpy().reshape(image.height, image.width, image.bands)
    return torch.from_numpy(array).permute(2, 0, 1)


def _decode_unterminated_jpeg(path: Path) -> Tensor:
    """Decode a JPEG that lacks only its end marker, as some cameras write it."""
    data = path.read_bytes().rstrip(b"\xff")
    # libjpeg makes up missing scan data, so the scan is complete only if padding changes nothing.
    plain, padded = (
        _decode_upright(pyvips.Image.jpegload_buffer(data + ending, fail_on="error"))
        for ending in (_JPEG_END_MARKER, b"\xa5" * 64 + _JPEG_END_MARKER)
    )
    if not torch.equal(plain, padded):
        raise DerainError(f"{path}: is truncated: its JPEG scan data ends early")
    return plain


def _decode_heic(path: Path) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(open_heic(path)))).permute(2, 0, 1)


def _read_bmp(path: Path) -> pyvips.Image:
    from PIL.BmpImagePlugin import BmpImageFile

    with BmpImageFile(path) as bitmap:
        _check_size(path, *bitmap.size)
        mode = {"1": "L", "P": "RGB"}.get(bitmap.mode, bitmap.mode)
        return pyvips.Image.new_from_array(np.array(bitmap.convert(mode)), interpretation="auto")
