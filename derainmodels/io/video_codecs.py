"""Selects a video encoder, and its options and pixel format."""

import os
import re
import struct
from dataclasses import dataclass, field

import av
from av.codec.codec import find_best_pix_fmt_of_list

from derainmodels.errors import DerainError
from derainmodels.io.hdr import HDR_TRANSFERS
from derainmodels.io.video_frame import get_bit_depth, is_rgb

os.environ.setdefault("SVT_LOG", "1")  # SVT-AV1 otherwise prints its settings.

_MP4 = (".mp4", ".m4v")
_PLANAR_FORMAT = re.compile(r"(yuva?4(20|22|44)|gbra?)p(1[026]le)?")


@dataclass(frozen=True)
class VideoCodec:
    name: str
    encoder: str
    #: The containers that can hold it.
    suffixes: tuple[str, ...]
    #: None for the intra-frame mastering codecs, which have no constant rate factor.
    default_crf: int | None = None
    max_crf: int = 51
    options: dict[str, str] = field(default_factory=dict)
    #: The option that passes `key=value:...` to the encoder library.
    parameters_option: str | None = None
    supports_interlacing: bool = False
    supports_alpha: bool = False


CODECS = {
    codec.name: codec
    for codec in (
        VideoCodec(
            "h264",
            "libx264",
            (*_MP4, ".mov", ".mkv", ".avi"),
            default_crf=17,
            options={"preset": "veryfast"},
            parameters_option="x264-params",
            supports_interlacing=True,
        ),
        VideoCodec(
            "hevc",
            "libx265",
            (".mp4", ".mov", ".mkv"),
            default_crf=17,
            options={"preset": "veryfast", "x265-params": "log-level=none"},
            parameters_option="x265-params",
        ),
        VideoCodec(
            "vp9",
            "libvpx-vp9",
            (".webm", ".mp4", ".mkv"),
            default_crf=20,
            max_crf=63,
            options={"b": "0", "cpu-used": "4", "row-mt": "1"},
            supports_alpha=True,
        ),
        VideoCodec(
            "av1",
            "libsvtav1",
            (".webm", ".mp4", ".mkv"),
            default_crf=20,
            max_crf=63,
            options={"preset": "9"},
            parameters_option="svtav1-params",
        ),
        VideoCodec(
            "prores",
            "prores_ks",
            (".mov", ".mkv"),
            supports_interlacing=True,
            supports_alpha=True,
        ),
        VideoCodec(
            "ffv1", "ffv1", (".mkv", ".avi"), supports_interlacing=True, supports_alpha=True
        ),
    )
}


def select_codec(name: str | None, suffix: str, picture: av.VideoFrame) -> VideoCodec:
    """Return the codec called `name`, or the default for this container and kind of picture."""
    if name is None:
        if suffix == ".webm":
            # PyAV's build of VP9 has only 8 bits, and its AV1 has no alpha.
            is_deep = get_bit_depth(picture) > 8 and not has_alpha(picture.format)
            preferred = ["av1" if is_deep else "vp9"]
        elif has_alpha(picture.format):
            preferred = ["ffv1", "prores", "h264"]
        else:
            preferred = ["hevc", "h264"] if picture.color_trc in HDR_TRANSFERS else ["h264"]
        name = next(x for x in preferred if suffix in CODECS[x].suffixes)
    if name not in CODECS:
        raise DerainError(f"codec must be one of {', '.join(CODECS)}, not {name!r}")
    if suffix not in CODECS[name].suffixes:
        raise DerainError(
            f"{suffix} cannot hold {name}; write {' or '.join(CODECS[name].suffixes)}"
        )
    return CODECS[name]


def select_pixel_format(codec: VideoCodec, suffix: str, picture: av.VideoFrame) -> str:
    """Return the encoder's planar pixel format that is nearest to the picture's."""
    keeps_alpha = has_alpha(picture.format) and codec.supports_alpha and suffix not in _MP4
    is_odd = picture.width % 2 or picture.height % 2
    source = picture.format.name
    if codec.default_crf is not None:
        # Players expect 4:2:0, which H.264 and HEVC cannot store at odd sizes.
        is_subsampled = is_rgb(picture) or "gray" in source or "411" in source or keeps_alpha
        if is_odd or is_subsampled:
            chroma = "444" if is_odd and not keeps_alpha else "420"
            source = f"yuv{'a' * keeps_alpha}{chroma}p" + "10le" * (get_bit_depth(picture) > 8)
    candidates = [
        candidate
        for candidate in av.Codec(codec.encoder, "w").video_formats or ()
        if _PLANAR_FORMAT.fullmatch(candidate.name) and has_alpha(candidate) == keeps_alpha
    ]
    best, _ = find_best_pix_fmt_of_list(candidates, source.replace("yuvj", "yuv"), keeps_alpha)
    assert best is not None
    return best.name


def build_encoder_options(
    codec: VideoCodec, crf: int | None, pixel_format: str, picture: av.VideoFrame
) -> dict[str, str]:
    """Return the encoder's options, including the HDR10 metadata of `picture`."""
    options = dict(codec.options)
    if codec.default_crf is not None:
        if crf is not None and not 0 <= crf <= codec.max_crf:
            raise DerainError(f"crf must be from 0 to {codec.max_crf} for {codec.name}, not {crf}")
        options["crf"] = str(codec.default_crf if crf is None else crf)
    elif crf is not None:
        raise DerainError(f"crf does not apply to {codec.name}")
    if codec.name == "prores":
        options["profile"] = "4444" if "444" in pixel_format else "hq"
    if codec.parameters_option and (parameters := _format_hdr10_parameters(codec, picture)):
        existing = options.get(codec.parameters_option, "").split()
        options[codec.parameters_option] = ":".join(existing + parameters)
    return options


def has_alpha(pixel_format: av.VideoFormat) -> bool:
    components = pixel_format.components
    return len(components) in (2, 4) and not pixel_format.has_palette


def _format_hdr10_parameters(codec: VideoCodec, picture: av.VideoFrame) -> list[str]:
    parameters = []
    if display := picture.side_data.get("MASTERING_DISPLAY_METADATA"):
        # AVMasteringDisplayMetadata: x and y of red, green, blue and white, then the minimum and
        # maximum luminance, as rationals.
        integers = struct.unpack_from("20i", display)
        values = [n / (d or 1) for n, d in zip(integers[::2], integers[1::2], strict=True)]
        if codec.name != "av1":
            values = [round(x * (50_000 if i < 8 else 10_000)) for i, x in enumerate(values)]
        template = "G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({9},{8})"
        key = "master-display" if codec.name == "hevc" else "mastering-display"
        parameters.append(f"{key}={template.format(*values)}")
    if light_level := picture.side_data.get("CONTENT_LIGHT_LEVEL"):
        key = {"h264": "cll", "hevc": "max-cll", "av1": "content-light"}[codec.name]
        parameters.append("{}={},{}".format(key, *struct.unpack_from("2I", light_level)))
    return parameters
