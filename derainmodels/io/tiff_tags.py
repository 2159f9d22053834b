"""Reads and writes, through Pillow, the TIFF and EXIF tags that libvips ignores."""

import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2

type Tags = dict[int, Any]

#: The tags of the first directory that describe the photo, as opposed to its storage.
_DESCRIPTIVE_TAGS = (
    *(Tag.DocumentName, Tag.ImageDescription, Tag.Make, Tag.Model, Tag.Software, Tag.DateTime),
    *(Tag.Artist, Tag.HostComputer, Tag.Copyright, Tag.Rating, Tag.RatingPercent),
    *(Tag.XPTitle, Tag.XPComment, Tag.XPAuthor, Tag.XPKeywords, Tag.XPSubject),
    *(33550, 33922, 34264, 34735, 34736, 34737, 42112, 42113),  # GeoTIFF and GDAL
)
_REDUCED_RESOLUTION_OR_MASK = 0b101


class _RawText(str):
    """Pillow decodes text as Latin-1 but encodes it as ASCII. This restores the stored bytes."""

    def encode(self, encoding: str = "", errors: str = "") -> bytes:
        return super().encode("latin-1")


def find_full_size_pages(path: Path, page_count: int) -> list[int]:
    """Return the indices of the pages that are not thumbnails, pyramid levels or masks."""
    with path.open("rb") as file:
        return [
            index
            for index, directory in enumerate(islice(_read_directories(file), page_count))
            if not directory.get(Tag.NewSubfileType, 0) & _REDUCED_RESOLUTION_OR_MASK
        ]


def read_tiff_tags(path: Path) -> tuple[Tags, tuple[int, ...]]:
    """Return a TIFF file's descriptive tags, and its ExtraSamples."""
    with path.open("rb") as file:
        directory = next(_read_directories(file))
        exif = Image.Exif()
        exif.bigtiff, exif.endian = _is_bigtiff(file), "<" if directory.prefix == b"II" else ">"
        exif.load_from_fp(file, directory.offset)
        return _collect_tags(exif), tuple(directory.get(Tag.ExtraSamples, ()))


def decode_exif(block: bytes) -> Tags:
    """Return the descriptive tags of an EXIF block."""
    exif = Image.Exif()
    exif.load(block)
    return _collect_tags(exif)


def encode_exif(tags: Tags) -> bytes:
    exif = Image.Exif()
    exif.update(tags)
    return exif.tobytes()


def add_tiff_tags(tiff: bytes, tags: Tags) -> bytes:
    """Return the single-page, stripped TIFF file `tiff` with `tags` added or replaced."""
    directory = next(_read_directories(io.BytesIO(tiff)))
    directory.update({**directory, **tags})
    output = io.BytesIO()
    # Pillow shifts the strip offsets past the directory, so the old file follows as pixel data.
    directory.save(output)
    return output.getvalue() + tiff


def _is_bigtiff(file: BinaryIO) -> bool:
    file.seek(0)
    return file.read(4) in (b"II+\0", b"MM\0+")


def _read_directories(file: BinaryIO) -> Iterator[ImageFileDirectory_v2]:
    header_size = 16 if _is_bigtiff(file) else 8
    file.seek(0)
    directory = ImageFileDirectory_v2(file.read(header_size))
    while directory.next:
        file.seek(directory.next)
        directory.load(file)
        yield directory


def _collect_tags(exif: Image.Exif) -> Tags:
    tags = {tag: exif[tag] for tag in _DESCRIPTIVE_TAGS if tag in exif}
    for pointer in (IFD.Exif, IFD.GPSInfo):
        if nested := exif.get_ifd(pointer):
            # These hold a file offset, or a size that rotation outdates.
            outdated = (IFD.Interop, Tag.ExifImageWidth, Tag.ExifImageHeight)
            tags[pointer] = _protect_text({k: v for k, v in nested.items() if k not in outdated})
    return _protect_text(tags)


def _protect_text(tags: Tags) -> Tags:
    return {tag: _RawText(x) if isinstance(x, str) else x for tag, x in tags.items()}
