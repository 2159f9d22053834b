"""Collects what a photo file holds besides its pixels."""

import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO
from xml.parsers.expat import ExpatError

import pyvips
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import ChunkStream

from derainmodels.errors import DerainError
from derainmodels.io.images import get_field, open_heic, translate_errors
from derainmodels.io.tiff_tags import Tags, read_tiff_tags
from derainmodels.io.xmp import update_xmp

IPTC_RESOURCE_ID = 0x0404
#: Color primaries and transfer characteristics, as ITU-T H.273 numbers them.
SRGB_CICP = (1, 13)

_pixel_limit_lock = threading.Lock()

_PNG_COLOR_CHUNKS = (b"cICP", b"gAMA", b"cHRM", b"sRGB", b"mDCV", b"cLLI", b"mDCv", b"cLLi")
_HEIF_COLOR_KEYS = (
    "content_light_level",
    "mastering_display_colour_volume",
    "ambient_viewing_environment",
    "nominal_diffuse_white_luminance",
)
_AVIF_CICP_BOX, _AVIF_HEADER_SIZE = b"colrnclx", 2**16
_ICC_CICP_TAG = b"cicp\0\0\0\0"


@dataclass
class PhotoMetadata:
    #: libvips's image, whose fields hold the EXIF block, ICC profile, gain map and PNG text.
    header: pyvips.Image
    #: Whether EXIF and PNG text are written.
    keep_tags: bool = True
    #: The EXIF of a TIFF file, which has no EXIF block.
    tiff_tags: Tags = field(default_factory=dict)
    xmp: bytes | None = None
    iptc: bytes | None = None
    comment: bytes | None = None
    #: The color primaries and transfer characteristics, if the file states them.
    cicp: tuple[int, int] = SRGB_CICP
    png_chunks: dict[bytes, bytes] = field(default_factory=dict)
    heif_properties: dict[str, Any] = field(default_factory=dict)
    #: TIFF's ExtraSamples: 0 for each extra channel that is not alpha.
    extra_samples: tuple[int, ...] = ()
    #: Descriptions of the parts that no re-encoded file can keep.
    dropped_parts: list[str] = field(default_factory=list)

    @property
    def icc_cicp(self) -> tuple[int, int] | None:
        """The code points that the ICC profile states, as HDR profiles do."""
        values = get_field(self.header, "icc-profile-data", b"").partition(_ICC_CICP_TAG)[2]
        return (values[0], values[1]) if len(values) >= 2 else None

    def strip_tags(self) -> "PhotoMetadata":
        """Return a copy with only what is needed to display the colors."""
        return replace(self, keep_tags=False, tiff_tags={}, xmp=None, iptc=None, comment=None)


def read_metadata(path: Path, header: pyvips.Image) -> PhotoMetadata:
    """Read the metadata of the photo whose libvips image is `header`. Refuses animations."""
    metadata = PhotoMetadata(header)
    metadata.cicp = metadata.icc_cicp or SRGB_CICP
    loader = get_field(header, "vips-loader", "").removesuffix("load_source")
    with translate_errors(path):
        if loader in ("jpeg", "uhdr"):
            _read_jpeg_segments(path, metadata)
        elif loader == "png":
            _read_png_chunks(path, metadata)
        elif loader == "heif":
            _read_heif_properties(path, metadata)
        elif loader == "tiff":
            metadata.tiff_tags, metadata.extra_samples = read_tiff_tags(path)
            metadata.iptc = get_field(header, "iptc-data")
    if metadata.xmp is None:
        metadata.xmp = get_field(header, "xmp-data")
    _update_xmp(metadata)
    return metadata


def _update_xmp(metadata: PhotoMetadata) -> None:
    if not metadata.xmp:
        return
    try:
        metadata.xmp, removed_names = update_xmp(metadata.xmp)
    except ExpatError:
        metadata.xmp, removed_names = None, set()
        metadata.dropped_parts.append("the malformed XMP packet")
    if removed_names & {"MicroVideo", "MotionPhoto"}:
        metadata.dropped_parts.append("the motion photo's video, with its XMP tags")
    if "HasExtendedXMP" in removed_names:
        metadata.dropped_parts.append("the extended XMP packet")


def read_jpeg_header(source: Path | BinaryIO) -> JpegImageFile:
    """Parse the segments only. Pillow's pixel limit, which is below `MAX_PIXELS`, is suspended."""
    with _pixel_limit_lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            with JpegImageFile(source) as jpeg:
                return jpeg
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _read_jpeg_segments(path: Path, metadata: PhotoMetadata) -> None:
    info = read_jpeg_header(path).info
    metadata.comment, metadata.xmp = info.get("comment"), info.get("xmp")
    # Photoshop's other resources include a thumbnail of the unprocessed photo.
    metadata.iptc = info.get("photoshop", {}).get(IPTC_RESOURCE_ID)
    if "mp" in info and not metadata.header.get_typeof("gainmap-data"):
        metadata.dropped_parts.append("the secondary images (gain map, depth map or preview)")


def _read_png_chunks(path: Path, metadata: PhotoMetadata) -> None:
    with path.open("rb") as file:
        file.seek(8)
        stream = ChunkStream(file)
        while (chunk := stream.read())[0] != b"IDAT":
            name, offset, length = chunk
            if name == b"acTL" and (frame_count := int.from_bytes(file.read(4))) > 1:
                raise DerainError(f"{path}: is an animation of {frame_count} frames, not one photo")
            if name in _PNG_COLOR_CHUNKS:
                metadata.png_chunks[name] = file.read(length)
            file.seek(offset + length + 4)
    if len(cicp := metadata.png_chunks.get(b"cICP", b"")) == 4:
        metadata.cicp = cicp[0], cicp[1]


def _read_heif_properties(path: Path, metadata: PhotoMetadata) -> None:
    if metadata.header.get("heif-compression") == "hevc":
        info = open_heic(path).info
        metadata.heif_properties = {key: info[key] for key in _HEIF_COLOR_KEYS if key in info}
        if nclx := info.get("nclx_profile"):
            metadata.cicp = nclx["color_primaries"], nclx["transfer_characteristics"]
        if info.get("aux") or info.get("depth_images"):
            metadata.dropped_parts.append("the auxiliary images (gain map, depth map or mattes)")
    elif not metadata.header.get_typeof("icc-profile-data"):
        # Neither libvips nor Pillow reports an AVIF's code points.
        with path.open("rb") as file:
            values = file.read(_AVIF_HEADER_SIZE).partition(_AVIF_CICP_BOX)[2]
        if len(values) >= 4:
            metadata.cicp = int.from_bytes(values[:2]), int.from_bytes(values[2:4])
