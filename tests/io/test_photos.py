"""Photos keep their channels, depth and colors in every format."""

import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
import pyvips
import torch
from PIL import Image

from derainmodels import DerainError
from derainmodels.io import hdr, images
from derainmodels.io.avif import encode_hdr_avif
from derainmodels.io.images import read_image_size, read_photo, read_rgb
from derainmodels.io.photo_metadata import read_metadata
from tests.io.helpers import IDENTITY, MEDIA, create_rgb

RGB = create_rgb(67, 83)
SRGB = pyvips.Image.new_from_array(RGB, interpretation="srgb")
GREY, DEEP = SRGB.colourspace("b-w"), (SRGB.colourspace("rgb16") * 0.99 + 3).cast("ushort")
KINDS = {
    "rgb.jpg": SRGB,
    "rgb.jfif": SRGB,
    "rgb.webp": SRGB,
    "rgb.avif": SRGB,
    "grey.jpg": GREY,
    "grey-alpha.png": GREY.bandjoin(GREY.fliphor()),
    "alpha.png": SRGB.bandjoin(GREY),
    "alpha.webp": SRGB.bandjoin(GREY),
    "deep.png": DEEP.bandjoin(DEEP[1]),
    "deep.tiff": DEEP,
    "deep-grey.png": GREY.colourspace("grey16"),
    "cmyk.jpg": SRGB.colourspace("cmyk"),
    "cmyk.tif": SRGB.colourspace("cmyk"),
    "one-pixel.png": SRGB.crop(0, 0, 1, 1),
}


def compute_error(actual, expected):
    """The mean absolute difference, in 8-bit levels."""
    return 255 * (actual - expected).abs().mean()


def write_png(path, image, **chunks):
    extra = b""
    for name, payload in chunks.items():
        body = name.encode() + payload
        extra += struct.pack(">I", len(payload)) + body + zlib.crc32(body).to_bytes(4)
    data = image.pngsave_buffer()
    path.write_bytes(data[:33] + extra + data[33:])
    return path


def render_on_white(path):
    photo = read_photo(path)
    image = images.to_vips_image(photo.pixels)
    image = (image.copy(interpretation="cmyk") if photo.cmyk else image).colourspace("srgb")
    return image.flatten(background=255) if image.hasalpha() else image


def read_cicp(path):
    return read_metadata(path, read_photo(path).header).cicp


@pytest.mark.parametrize("name", KINDS)
def test_channels_depth_and_alpha_are_kept(name, convert, tmp_path):
    KINDS[name].write_to_file(source := tmp_path / name)
    target, _ = convert(source)
    before, after = read_photo(source), read_photo(target)
    assert (after.pixels.shape, after.pixels.dtype) == (before.pixels.shape, before.pixels.dtype)
    assert after.header.interpretation == before.header.interpretation
    if before.header.hasalpha():
        assert torch.equal(after.pixels[-1], before.pixels[-1])
    if after.pixels.dtype == torch.uint16:
        assert (after.pixels.int() % 257).any(), "it passed through 8 bits"
    assert compute_error(read_rgb(target), 0.75 * read_rgb(source)) < 2


@pytest.mark.parametrize("name", ["cmyk.tif", "deep.png", "grey-alpha.png"])
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".avif", ".heic"])
def test_changing_the_format_keeps_the_appearance(name, suffix, convert, tmp_path):
    KINDS[name].write_to_file(source := tmp_path / name)
    target, _ = convert(source, suffix, IDENTITY)
    assert (render_on_white(source) - render_on_white(target)).abs().avg() < 4


def test_palette_png_is_read_as_its_colors(tmp_path):
    palette = Image.fromarray(RGB).quantize()
    palette.save(tmp_path / "palette.png")
    pixels = read_photo(tmp_path / "palette.png").pixels
    assert np.array_equal(pixels.permute(1, 2, 0), palette.convert("RGB"))


@pytest.mark.parametrize("mode", ["RGB", "L", "P"])
def test_bmp_is_written_as_png(mode, run, tmp_path):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / "a.BMP")
    assert "wrote" in run(tmp_path / "a.BMP", "-o", tmp_path / "out", *IDENTITY)
    assert np.array_equal(Image.open(tmp_path / "out/a.png").convert("RGB"), image.convert("RGB"))


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        ("phone.HEIC", ".jpg"),
        ("phone.HEIC", None),
        ("photo.avif", None),
        ("thumbnail.tif", None),
        ("no-end-marker.jpg", None),
    ],
)
def test_camera_files_are_processed(name, suffix, convert):
    target, _ = convert(name, suffix)
    assert read_image_size(target) == (96, 128)
    assert compute_error(read_rgb(target), 0.75 * read_rgb(MEDIA / name)) < 3


def test_heic_without_its_extra_names_the_format(convert, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    _, messages = convert("phone.HEIC", ".jpg", status=1)
    assert "cannot read HEIC" in messages
    assert 'pip install ".[heic]"' in messages


def test_rotated_heic_is_turned_once(convert, tmp_path):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "Apple"
    heic = pillow_heif.from_bytes("RGB", (83, 67), RGB.tobytes())
    heic.save(source := tmp_path / "a.heic", exif=exif.tobytes(), quality=90)
    expected = torch.from_numpy(np.rot90(RGB, -1).copy()).permute(2, 0, 1) / 255
    for suffix in (".heic", ".png"):
        target, _ = convert(source, suffix, IDENTITY)
        assert compute_error(read_rgb(target), expected) < 4
        assert read_photo(target).header.get("exif-ifd0-Make").startswith("Apple")


@pytest.mark.parametrize("interlace", [False, True])
@pytest.mark.parametrize("missing_bytes", [5, 20, 366, 1500])
def test_jpeg_with_missing_scan_data_is_refused(missing_bytes, interlace, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(
        SRGB.jpegsave_buffer(Q=95, interlace=interlace)[:-missing_bytes]
    )
    with pytest.raises(DerainError, match=r"a\.jpg"):
        read_photo(path)


@pytest.mark.parametrize("suffix", [".png", ".webp", ".tif", ".avif"])
def test_animations_and_documents_are_refused(suffix, convert, tmp_path):
    pages = [Image.fromarray(create_rgb(index=index)) for index in range(3)]
    pages[0].save(source := tmp_path / f"a{suffix}", save_all=True, append_images=pages[1:])
    for path in (source, MEDIA / "animated.png"):
        target, messages = convert(path, status=1)
        assert "not one photo" in messages
        assert not target.exists()


def test_unspecified_tiff_channel_is_not_alpha(convert):
    target, _ = convert("fourth-channel.tif")
    assert Image.open(target).tag_v2[338] == (0,)
    assert torch.equal(read_photo(target).pixels[3], torch.zeros(96, 128, dtype=torch.uint8))
    expected = 0.75 * read_rgb(MEDIA / "fourth-channel.tif")
    assert compute_error(read_rgb(target), expected) < 0.5
    for suffix in (".jpg", ".png"):
        target, messages = convert("fourth-channel.tif", suffix)
        assert len(read_photo(target).pixels) == 3
        assert compute_error(read_rgb(target), expected) < 2
        assert "dropped the extra channels" in messages


@pytest.mark.parametrize(
    "chunks",
    [
        {"gAMA": struct.pack(">I", 100_000)},
        {"cHRM": struct.pack(">8I", 31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000)},
        {"sRGB": b"\1"},
        {"cICP": bytes([9, 16, 0, 1]), "cLLI": struct.pack(">2I", 10_000_000, 4_000_000)},
    ],
    ids=lambda chunks: next(iter(chunks)),
)
def test_png_color_chunks_are_copied(chunks, convert, tmp_path):
    data = convert(write_png(tmp_path / "a.png", SRGB, **chunks))[0].read_bytes()
    for name, payload in chunks.items():
        assert data.count(name.encode() + payload) == 1


def test_cicp_of_an_8_bit_png_is_kept(convert):
    assert b"cICP" + bytes([9, 16, 0, 1]) in convert("cicp.png")[0].read_bytes()


@pytest.mark.parametrize("suffix", [".png", ".heic", ".avif"])
def test_pq_photo_is_processed_in_the_sdr_domain(suffix, convert, tmp_path):
    # 58% PQ is 203 cd/m². Scaling the PQ signal by 0.75 would give 48 cd/m².
    signal = np.full((64, 64, 3), round(0.5807 * 65535), np.uint16)
    source = tmp_path / f"a{suffix}"
    if suffix == ".png":
        image = pyvips.Image.new_from_array(signal, interpretation="rgb16")
        write_png(source, image, cICP=bytes([9, 16, 0, 1]))
    elif suffix == ".heic":
        codes = {"color_primaries": 9, "transfer_characteristics": 16}
        pillow_heif.encode("RGB;16", (64, 64), signal.tobytes(), source, **codes)
    else:
        source.write_bytes(encode_hdr_avif(signal, (9, 16)))
    target, _ = convert(source)
    assert read_cicp(target) == (9, hdr.PQ)
    assert read_rgb(target).mean() == pytest.approx(0.478, abs=0.005)  # 74 cd/m²
    target, messages = convert(source, ".jpg", IDENTITY)
    assert "converted to sRGB" in messages
    assert read_rgb(target).mean() == pytest.approx(0.85, abs=0.01)


def test_pq_is_recognized_by_the_icc_profile(convert, tmp_path):
    signal = np.full((16, 16, 3), round(0.5807 * 65535), np.uint16)
    image = pyvips.Image.new_from_array(signal, interpretation="rgb16").copy()
    profile = SRGB.icc_transform("p3", input_profile="srgb").get("icc-profile-data")
    profile += b"cicp" + bytes([0, 0, 0, 0, 12, 16, 0, 1])
    image.set_type(pyvips.GValue.blob_type, "icc-profile-data", profile)
    image.tiffsave(tmp_path / "a.tif")
    target, _ = convert(tmp_path / "a.tif")
    assert read_photo(target).header.get("icc-profile-data") == profile
    assert read_rgb(target).mean() == pytest.approx(0.478, abs=0.005)


def test_wide_gamut_code_points_are_converted_for_jpeg(convert, tmp_path):
    colorful = create_rgb(200, 300, 3)
    display_p3 = pyvips.Image.new_from_array(colorful, interpretation="srgb")
    display_p3 = display_p3.icc_transform("p3", input_profile="srgb").copy()
    display_p3.remove("icc-profile-data")
    source = write_png(tmp_path / "a.png", display_p3, cICP=bytes([12, 13, 0, 1]))
    expected = torch.from_numpy(colorful).permute(2, 0, 1) / 255
    assert compute_error(read_rgb(source), expected) > 5
    assert compute_error(read_rgb(convert(source, ".jpg", IDENTITY)[0]), expected) < 2.5


def test_photo_past_the_limit_is_refused_from_its_header(convert, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    (tmp_path / "a.png").write_bytes(SRGB.pngsave_buffer()[:400])
    assert "83×67 is past the limit" in convert(tmp_path / "a.png", status=1)[1]


def test_jpeg_past_only_pillows_limit_is_processed(convert, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert read_image_size(convert("turned.jpg")[0]) == (128, 96)
    assert Image.MAX_IMAGE_PIXELS == 1000


def test_reading_jpeg_and_png_needs_only_libvips():
    code = (
        "import sys, pathlib; sys.modules.update(PIL=None, av=None, pillow_heif=None)\n"
        "from derainmodels.io.images import read_rgb\n"
        "for path in sys.argv[1:]: read_rgb(pathlib.Path(path))"
    )
    paths = [MEDIA / "turned.jpg", MEDIA / "cicp.png"]
    subprocess.run([sys.executable, "-c", code, *paths], check=True)
