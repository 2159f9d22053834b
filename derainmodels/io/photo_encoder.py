"""Encodes a processed photo with its metadata, converting what the format cannot hold."""

import io
import struct
from dataclasses import replace
from itertools import takewhile

import numpy as np
import pyvips
import torch
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.PngImagePlugin import putchunk
from torch import Tensor

from derainmodels.errors import require_extra
from derainmodels.io import hdr
from derainmodels.io.files import HEIC_SUFFIXES, JPEG_SUFFIXES, TIFF_SUFFIXES, Warn
from derainmodels.io.images import Photo, encode_image, get_field, to_vips_image
from derainmodels.io.photo_metadata import (
    IPTC_RESOURCE_ID,
    SRGB_CICP,
    PhotoMetadata,
    read_jpeg_header,
)
from derainmodels.io.tiff_tags import Tags, add_tiff_tags, decode_exif, encode_exif

_THUMBNAIL_SIZE = 160
_PNG_HEADER_SIZE = 33  # The signature and IHDR.
_SRGB_GAMMA = 45455
_UNSPECIFIED_CICP = (2, 2)
_BLOB = pyvips.GValue.blob_type


def encode_photo(photo: Photo, metadata: PhotoMetadata, suffix: str, warn: Warn) -> bytes:
    """Return the file's bytes. `warn` is called for each part that is dropped or converted."""
    for part in metadata.dropped_parts:
        warn(f"dropped {part}")
    pixels = (
        photo.pixels if suffix in TIFF_SUFFIXES else _drop_extra_channels(photo, metadata, warn)
    )
    is_hdr, is_rgb = metadata.cicp[1] in hdr.HDR_TRANSFERS, photo.color_channel_count == 3
    needs_cicp = not metadata.icc_cicp and (
        is_hdr or (metadata.cicp[0] in hdr.TO_BT709 and not _get_profile(metadata))
    )
    if needs_cicp and suffix == ".avif" and is_hdr and is_rgb and len(pixels) == 3:
        return _encode_hdr_avif(pixels, metadata, warn)
    if needs_cicp and suffix not in (".png", *HEIC_SUFFIXES):
        warn(f"{suffix} cannot hold its HDR or wide-gamut colors; converted to sRGB")
        pixels = _convert_to_srgb(pixels, photo.color_channel_count, metadata.cicp)
        metadata = replace(metadata, cicp=SRGB_CICP, header=metadata.header.copy())
        metadata.header.remove("icc-profile-data")
    gamma = int.from_bytes(metadata.png_chunks.get(b"gAMA", b"")) or _SRGB_GAMMA
    if suffix != ".png" and abs(gamma - _SRGB_GAMMA) > 500 and not _get_profile(metadata):
        warn(f"{suffix} cannot hold its gamma of {gamma / 100_000:g}; write .png to keep it")
    if metadata.header.get_typeof("gainmap-data") and suffix not in JPEG_SUFFIXES:
        warn(f"{suffix} cannot hold its HDR gain map; write .jpg to keep it")

    image = _attach_metadata(to_vips_image(pixels), metadata)
    if suffix in JPEG_SUFFIXES:
        return _encode_jpeg(image, metadata, warn)
    if suffix in TIFF_SUFFIXES:
        return _encode_tiff(image, metadata)
    if suffix in HEIC_SUFFIXES:
        return _encode_heic(image, metadata)
    if suffix == ".png":
        return _encode_png(image, metadata, needs_cicp)
    if suffix == ".avif":
        return encode_image(image, suffix, bitdepth=8 if image.format == "uchar" else 10)
    return encode_image(image, suffix)


def _drop_extra_channels(photo: Photo, metadata: PhotoMetadata, warn: Warn) -> Tensor:
    color_count = photo.color_channel_count
    if 0 not in metadata.extra_samples:
        return photo.pixels[: color_count + 1]
    warn("dropped the extra channels that are not alpha; write .tif to keep them")
    alpha = [color_count + index for index, kind in enumerate(metadata.extra_samples) if kind]
    return torch.from_numpy(photo.pixels.numpy()[[*range(color_count), *alpha[:1]]])


def _convert_to_srgb(pixels: Tensor, color_count: int, cicp: tuple[int, int]) -> Tensor:
    samples = hdr.widen_samples(pixels.permute(1, 2, 0).numpy()).copy()
    primaries = cicp[0] if color_count == 3 else SRGB_CICP[0]
    samples[..., :color_count] = hdr.convert_to_srgb(samples[..., :color_count], primaries, cicp[1])
    return torch.from_numpy(samples).permute(2, 0, 1)


def _get_profile(metadata: PhotoMetadata) -> bytes | None:
    return get_field(metadata.header, "icc-profile-data")


def _get_tags(metadata: PhotoMetadata) -> Tags:
    block = get_field(metadata.header, "exif-data") if metadata.keep_tags else None
    return decode_exif(block) if block else metadata.tiff_tags


def _copy_fields(source: pyvips.Image, target: pyvips.Image, *prefixes: str) -> None:
    for name in source.get_fields():
        if name.startswith(prefixes):
            target.set_type(source.get_typeof(name), name, source.get(name))


def _attach_metadata(image: pyvips.Image, metadata: PhotoMetadata) -> pyvips.Image:
    header = metadata.header
    interpretation = header.interpretation
    if image.format == "ushort":
        interpretation = {"srgb": "rgb16", "b-w": "grey16"}.get(interpretation, interpretation)
    resolution = (header.xres, header.yres)[:: -1 if get_field(header, "orientation", 1) > 4 else 1]
    image = image.copy(interpretation=interpretation, xres=resolution[0], yres=resolution[1])
    _copy_fields(header, image, "icc-", "resolution-")
    if metadata.tiff_tags:
        # libvips writes only the EXIF tags that it has parsed into fields while loading a file.
        carrier = io.BytesIO()
        Image.new("L", (1, 1)).save(carrier, "PNG", exif=encode_exif(metadata.tiff_tags))
        _copy_fields(pyvips.Image.pngload_buffer(carrier.getvalue()), image, "exif-")
    elif metadata.keep_tags:
        _copy_fields(header, image, "exif-", "png-comment-")
        if header.get_typeof("jpeg-thumbnail-data"):
            image.set_type(_BLOB, "jpeg-thumbnail-data", _encode_thumbnail(image))
    if metadata.xmp:
        image.set_type(_BLOB, "xmp-data", metadata.xmp)
    image.set_type(pyvips.GValue.gint_type, "orientation", 1)
    return image


def _encode_thumbnail(image: pyvips.Image) -> bytes:
    scale = min(1, _THUMBNAIL_SIZE / max(image.width, image.height))
    return image.resize(scale, kernel="linear").colourspace("srgb").jpegsave_buffer(keep="none")


def _encode_jpeg(image: pyvips.Image, metadata: PhotoMetadata, warn: Warn) -> bytes:
    if image.hasalpha():
        white = 255 if image.format == "uchar" else 65535
        background = 0 if image.interpretation == "cmyk" else white
        image = image.flatten(background=background, max_alpha=white)
    image, header = image.copy(), metadata.header
    # libvips writes no comment, and no XMP beside a gain map, so these are inserted afterwards.
    image.remove("xmp-data")
    if gain_map := get_field(header, "gainmap-data"):
        _copy_fields(header, image, "gainmap-")
        if (orientation := get_field(header, "orientation", 1)) != 1:
            stored = pyvips.Image.jpegload_buffer(gain_map).copy()
            stored.set_type(pyvips.GValue.gint_type, "orientation", orientation)
            image.set_type(pyvips.GValue.image_type, "gainmap", stored.autorot())
    segments = b""
    for name, marker, payload in (
        ("XMP packet", 0xE1, metadata.xmp and b"http://ns.adobe.com/xap/1.0/\0" + metadata.xmp),
        ("IPTC record", 0xED, metadata.iptc and _wrap_iptc(metadata.iptc)),
        ("comment", 0xFE, metadata.comment),
    ):
        if payload and len(payload) + 2 > 0xFFFF:
            warn(f"dropped the {name}, which exceeds the 64 KiB of a JPEG segment")
        elif payload:
            segments += struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload
    data = encode_image(image, ".jpg")
    existing = read_jpeg_header(io.BytesIO(data)).applist
    leading = takewhile(lambda segment: segment[0] in ("APP0", "APP1"), existing)
    offset = 2 + sum(4 + len(payload) for _, payload in leading)
    return data[:offset] + segments + data[offset:]


def _wrap_iptc(record: bytes) -> bytes:
    resource = struct.pack(">4sHHI", b"8BIM", IPTC_RESOURCE_ID, 0, len(record))
    return b"Photoshop 3.0\0" + resource + record + bytes(len(record) % 2)


def _encode_png(image: pyvips.Image, metadata: PhotoMetadata, needs_cicp: bool) -> bytes:
    chunks = {b"cICP": bytes([*metadata.cicp, 0, 1])} if needs_cicp else {}
    inserted = io.BytesIO()
    for name, payload in (chunks | metadata.png_chunks).items():
        putchunk(inserted, name, payload)
    if metadata.comment:
        putchunk(inserted, b"iTXt", b"Comment\0\0\0\0\0" + metadata.comment)
    data = encode_image(image, ".png")
    return data[:_PNG_HEADER_SIZE] + inserted.getvalue() + data[_PNG_HEADER_SIZE:]


def _encode_tiff(image: pyvips.Image, metadata: PhotoMetadata) -> bytes:
    if metadata.iptc:
        image.set_type(_BLOB, "iptc-data", metadata.iptc)
    data, tags = encode_image(image, ".tif"), dict(_get_tags(metadata))
    if 0 in metadata.extra_samples:
        # libvips calls every first extra channel alpha. It has unpremultiplied associated alpha.
        tags[Tag.ExtraSamples] = tuple(2 if kind else 0 for kind in metadata.extra_samples)
    return add_tiff_tags(data, tags) if tags else data


def _encode_heic(image: pyvips.Image, metadata: PhotoMetadata) -> bytes:
    with require_extra("heic"):
        import pillow_heif

    profile = _get_profile(metadata)
    if image.interpretation == "cmyk":
        image, profile = image.colourspace("srgb"), None
    mode = ("L", "LA", "RGB", "RGBA")[image.bands - 1] + ";16" * (image.format == "ushort")
    tags, output = _get_tags(metadata), io.BytesIO()
    # The sRGB code points would contradict a profile.
    cicp = _UNSPECIFIED_CICP if profile and metadata.cicp == SRGB_CICP else metadata.cicp
    pillow_heif.encode(
        mode,
        (image.width, image.height),
        bytes(image.write_to_memory()),
        output,
        quality=80,
        enc_params={"preset": "ultrafast"},
        exif=encode_exif(tags) if tags else None,
        xmp=metadata.xmp,
        icc_profile=profile,
        color_primaries=cicp[0],
        transfer_characteristics=cicp[1],
        **metadata.heif_properties,
    )
    return output.getvalue()


def _encode_hdr_avif(pixels: Tensor, metadata: PhotoMetadata, warn: Warn) -> bytes:
    with require_extra("video"):
        from derainmodels.io.avif import encode_hdr_avif

    if metadata.xmp or _get_tags(metadata):
        warn("dropped EXIF and XMP, which HDR .avif is written without; .png keeps them")
    return encode_hdr_avif(np.ascontiguousarray(pixels.permute(1, 2, 0).numpy()), metadata.cicp)
