"""Metadata is kept, brought up to date, or reported as dropped."""

import io

import numpy as np
import pillow_heif
import pytest
import pyvips
from PIL import Image, IptcImagePlugin
from PIL.ExifTags import GPS, IFD, Base

from derainmodels.io.images import read_photo, read_rgb
from derainmodels.io.xmp import update_xmp
from tests.io.helpers import DARKEN, IDENTITY, MEDIA, create_rgb

SUFFIXES = [".jpg", ".png", ".webp", ".tif", ".avif", ".heic"]


def open_image(path):
    return pillow_heif.open_heif(path).to_pillow() if path.suffix == ".heic" else Image.open(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["exif.tif", "turned.jpg"])
def test_exif_is_kept_and_orientation_applied(name, suffix, convert):
    target, _ = convert(name, suffix)
    image = open_image(target)
    exif = image.getexif()
    assert image.size == (96, 128)
    assert exif.get(Base.Orientation, 1) == 1
    assert (exif[Base.Make], exif[Base.Model]) == ("Canon", "R5")
    assert exif[Base.Artist].encode("latin-1").decode() == "Zoë"
    assert exif.get_ifd(IFD.Exif)[Base.DateTimeOriginal] == "2024:05:01 10:00:00"
    assert exif.get_ifd(IFD.Exif)[Base.LensModel] == "RF50"
    assert exif.get_ifd(IFD.GPSInfo)[GPS.GPSLatitude] == (48, 51, 0)
    assert b"Orientation>1<" in read_photo(target).header.get("xmp-data")
    assert (read_rgb(target) - 0.75 * read_rgb(MEDIA / name)).abs().mean() < 3 / 255
    if suffix in (".jpg", ".tif"):
        assert IptcImagePlugin.getiptcinfo(image)[2, 25] == b"rain"


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_exif_thumbnail_never_shows_the_original(suffix, convert):
    original = read_photo(MEDIA / "turned.jpg").header.get("jpeg-thumbnail-data")
    target, _ = convert("turned.jpg", suffix)
    assert original[-200:] not in target.read_bytes()
    if suffix == ".jpg":
        thumbnail = Image.open(io.BytesIO(read_photo(target).header.get("jpeg-thumbnail-data")))
        assert thumbnail.size == (96, 128)
        assert np.mean(thumbnail) == pytest.approx(255 * read_rgb(target).mean(), abs=2)


def test_jpeg_comment_is_kept(convert):
    assert Image.open(convert("turned.jpg")[0]).info["comment"] == b"hello"
    assert Image.open(convert("turned.jpg", ".png")[0]).info["Comment"] == "hello"


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_strip_metadata_keeps_only_the_color_profile(suffix, convert, tmp_path):
    image = pyvips.Image.new_from_file(MEDIA / "turned.jpg")
    image = image.icc_transform("p3", input_profile="srgb")
    image.write_to_file(source := tmp_path / "a.jpg")
    for path in (source, MEDIA / "exif.tif"):
        target, _ = convert(path, suffix, (*DARKEN, "--strip-metadata"))
        for text in (b"Canon", b"RF50", b"hello", b"rain", b"xmpmeta", b"2024:05"):
            assert text not in target.read_bytes()
        assert not open_image(target).getexif().get_ifd(IFD.GPSInfo)
    profile = read_photo(target.with_stem("a")).header.get("icc-profile-data")
    assert profile == image.get("icc-profile-data")


def test_motion_photo_tags_are_removed_with_a_message(convert):
    target, messages = convert("motion.jpg")
    assert "dropped the motion photo's video" in messages
    assert b"MicroVideo" not in target.read_bytes()


def test_xmp_properties_are_updated_as_attributes_and_as_elements():
    packet = b"""<x:xmpmeta xmlns:x="adobe:ns:meta/" xmlns:t="http://ns.adobe.com/tiff/1.0/"
        xmlns:c="http://ns.google.com/photos/1.0/camera/" xmlns:dc="http://purl.org/dc/elements/1.1/"
        xmlns:b="http://ns.google.com/photos/1.0/container/">
        <d t:Orientation="8" c:MotionPhoto="1"><b:Directory><b:Item/></b:Directory>
        <dc:title>Zo\xc3\xab &amp; Orientation="8"</dc:title></d></x:xmpmeta>\0"""
    updated, removed_names = update_xmp(packet)
    assert removed_names == {"MotionPhoto", "Directory", "Item"}
    assert b'<d t:Orientation="1">' in updated
    assert "Zoë &amp; Orientation=".encode() in updated


def test_malformed_xmp_is_dropped_with_a_message(convert, tmp_path):
    Image.fromarray(create_rgb()).save(tmp_path / "a.jpg", xmp=b"<unclosed>")
    assert "dropped the malformed XMP" in convert(tmp_path / "a.jpg")[1]


def test_gain_map_is_kept_and_rotated(convert, tmp_path):
    original = read_photo(MEDIA / "ultra-hdr.jpg").header
    header = read_photo(convert("ultra-hdr.jpg")[0]).header
    assert header.get("gainmap-data")[-1000:] == original.get("gainmap-data")[-1000:]
    assert header.get("gainmap-max-content-boost") == original.get("gainmap-max-content-boost")

    sideways = pyvips.Image.new_from_file(MEDIA / "ultra-hdr.jpg").copy()
    sideways.set("orientation", 6)
    sideways.write_to_file(tmp_path / "a.jpg")
    header = read_photo(convert(tmp_path / "a.jpg")[0]).header
    before, after = (Image.open(io.BytesIO(x.get("gainmap-data"))) for x in (original, header))
    assert np.abs(np.rot90(np.array(before), -1).astype(int) - np.array(after)).mean() < 4
    assert "cannot hold its HDR gain map" in convert("ultra-hdr.jpg", ".png")[1]


def test_secondary_jpeg_images_are_reported(convert, tmp_path):
    image = Image.fromarray(create_rgb())
    image.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[image])
    assert "dropped the secondary images" in convert(tmp_path / "a.jpg")[1]


@pytest.mark.parametrize("options", [{"bigtiff": True}, {"tile": True}, {"pyramid": True}])
def test_tiff_variants_keep_their_pixels_and_tags(options, convert, tmp_path):
    image = pyvips.Image.new_from_array(create_rgb(300, 400), interpretation="srgb").copy()
    image.set_type(pyvips.GValue.gstr_type, "image-description", "Zoë")
    image.tiffsave(tmp_path / "a.tif", **options)
    result = pyvips.Image.new_from_file(convert(tmp_path / "a.tif", options=IDENTITY)[0])
    assert result.get("image-description") == "Zoë"
    assert np.array_equal(result.numpy(), image.numpy())
