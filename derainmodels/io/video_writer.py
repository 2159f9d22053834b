"""Encodes processed frames, with the source's timing, color tags and other streams."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.codec.context import Flags
from torch import Tensor

from derainmodels.errors import DerainError
from derainmodels.io import video_codecs, video_frame
from derainmodels.io.files import Warn
from derainmodels.io.frame_sequence import FrameSequence
from derainmodels.io.stream_copier import (
    StreamCopier,
    copy_stream_properties,
    get_muxer_name,
    select_muxer,
)
from derainmodels.io.timestamps import has_arbitrary_clock
from derainmodels.io.video_frame import Frame
from derainmodels.io.video_reader import VideoReader

type Clip = VideoReader | FrameSequence

_BT2020_PRIMARIES = 9
# FFmpeg's AVFieldOrder.
_UNKNOWN_FIELD_ORDER, _PROGRESSIVE = 0, 1
_UNSUPPORTED_SIDE_DATA = {
    "DOVI_METADATA": "Dolby Vision metadata",
    "DYNAMIC_HDR_PLUS": "HDR10+ metadata",
    "SPHERICAL": "360° projection metadata",
}


@dataclass(frozen=True)
class VideoEncoding:
    """How a clip will be encoded, decided from its first frame before any work is done."""

    codec: video_codecs.VideoCodec
    pixel_format: str
    options: dict[str, str]
    is_interlaced: bool

    @classmethod
    def select(
        cls, first: Frame, suffix: str, name: str | None, crf: int | None
    ) -> "VideoEncoding":
        picture = first.picture
        if first.quarter_turns and suffix == ".avi":
            raise DerainError(".avi cannot hold its rotation; write .mp4, .mov or .mkv")
        codec = video_codecs.select_codec(name, suffix, picture)
        pixel_format = video_codecs.select_pixel_format(codec, suffix, picture)
        options = video_codecs.build_encoder_options(codec, crf, pixel_format, picture)
        if suffix == ".avi":
            options["bf"] = "0"  # AVI has no presentation timestamps.
        can_interlace = codec.supports_interlacing and picture.height % 4 == 0
        return cls(codec, pixel_format, options, picture.interlaced_frame and can_interlace)


class VideoWriter:
    """Encodes frames into `output`, and interleaves the other streams of the clip's file."""

    def __init__(self, output: Any, clip: Clip, first: Frame, encoding: VideoEncoding) -> None:
        self._output, picture, is_avi = output, first.picture, output.format.name == "avi"
        self._time_base = 1 / clip.frame_rate if is_avi else clip.time_base
        #: The source time that becomes 0.
        self._origin = first.time if clip.is_trimmed or is_avi else Fraction(0)
        matrix, color_range = _select_matrix_and_range(picture, encoding.pixel_format)
        self._converter = video_frame.YuvEncoder(encoding.pixel_format, matrix, color_range)
        self._stream = output.add_stream(
            encoding.codec.encoder,
            clip.frame_rate,
            dict(encoding.options),
            time_base=self._time_base,
            width=picture.width,
            height=picture.height,
            pix_fmt=encoding.pixel_format,
            colorspace=matrix,
            color_range=color_range,
            color_primaries=picture.color_primaries,
            color_trc=picture.color_trc,
            field_order=_UNKNOWN_FIELD_ORDER if encoding.is_interlaced else _PROGRESSIVE,
            thread_type="AUTO",
        )
        context = self._stream.cctx
        context.time_base = self._time_base
        if get_muxer_name(output) == "matroska":
            context.flags |= Flags.global_header  # PyAV omits it behind the fifo muxer.
        elif encoding.codec.name == "hevc":
            context.codec_tag = "hvc1"  # Apple's players refuse the default, hev1.
        if encoding.is_interlaced:
            context.flags |= Flags.interlaced_dct | Flags.interlaced_me
        if display_matrix := picture.side_data.get("DISPLAYMATRIX"):
            self._stream.set_display_matrix(np.frombuffer(display_matrix, np.int32).tolist())
        elif first.quarter_turns:
            self._stream.set_display_rotation(90 * first.quarter_turns)
        self._is_rgb_source = video_frame.is_rgb(picture)
        self._copier: StreamCopier | None = None
        self._previous_pts = -math.inf
        self._durations: dict[int, int] = {}

    def copy_from(self, source: Any, clip: VideoReader, strip_metadata: bool, warn: Warn) -> None:
        """Carry over the video stream's properties, and all else that `source` holds."""
        stream, context = source.streams[clip.stream_index], self._stream.cctx
        copy_stream_properties(stream, self._stream, strip_metadata)
        if stream.sample_aspect_ratio:
            context.sample_aspect_ratio = stream.sample_aspect_ratio
        if _PROGRESSIVE not in (stream.cctx.field_order, context.field_order):
            context.field_order = stream.cctx.field_order
        if stream.cctx.colorspace == video_frame.UNSPECIFIED_MATRIX and not self._is_rgb_source:
            context.colorspace = video_frame.UNSPECIFIED_MATRIX
        time_range = (self._origin or -math.inf, clip.time_range[1])
        if not self._origin and has_arbitrary_clock(source):
            self._origin = clip.start_time
        self._copier = StreamCopier(
            source, self._output, clip.stream_index, time_range, self._origin, strip_metadata, warn
        )

    def write_frame(self, frame: Frame, pixels: Tensor | None = None) -> None:
        """Encode `frame`, changed to `pixels` if they are given. See `YuvEncoder.convert_frame`."""
        picture = self._converter.convert_frame(frame, pixels)
        pts = int(max(round((frame.time - self._origin) / self._time_base), self._previous_pts + 1))
        picture.pts, picture.time_base, self._previous_pts = pts, self._time_base, pts
        picture.duration = self._durations[pts] = max(1, round(frame.duration / self._time_base))
        picture.pict_type = av.video.frame.PictureType.NONE  # Or the encoder copies the old types.
        self._mux_packets(self._stream.encode(picture))

    def finish(self) -> None:
        self._mux_packets(self._stream.encode(None))
        if self._copier:
            self._copier.finish()

    def _mux_packets(self, packets: list[Any]) -> None:
        for packet in packets:
            # Encoders drop durations, and a container takes its own length from the last one.
            packet.duration = self._durations.pop(packet.pts, 0)
            if self._copier:
                self._copier.copy_until(packet.pts * self._time_base)
            self._output.mux(packet)


@contextmanager
def open_video_writer(
    path: Path, clip: Clip, first: Frame, encoding: VideoEncoding, strip_metadata: bool, warn: Warn
) -> Iterator[VideoWriter]:
    """Write `path` with frames like `first`. `warn` is called for what is dropped or converted."""
    for name, description in _UNSUPPORTED_SIDE_DATA.items():
        if first.picture.side_data.get(name):
            warn(f"dropped the {description}")
    keeps_alpha = video_codecs.has_alpha(av.VideoFormat(encoding.pixel_format))
    if video_codecs.has_alpha(first.picture.format) and not keeps_alpha:
        warn("dropped the alpha channel; the default codecs of .mov and .mkv keep it")
    with clip.open_container() if isinstance(clip, VideoReader) else nullcontext() as source:
        muxer, options = (
            select_muxer(source, path.suffix.lower(), strip_metadata) if source else (None, {})
        )
        try:
            with av.open(path, "w", muxer, container_options=options) as output:
                writer = VideoWriter(output, clip, first, encoding)
                if isinstance(clip, VideoReader):
                    writer.copy_from(source, clip, strip_metadata, warn)
                yield writer
                writer.finish()
        except av.FFmpegError as error:
            if isinstance(error, OSError):
                raise OSError(error.errno, error.strerror) from error
            description = f"{encoding.codec.name} in {path.suffix}"
            raise DerainError(f"cannot encode it as {description}: {error.strerror}") from error


def _select_matrix_and_range(picture: av.VideoFrame, pixel_format: str) -> tuple[int, int]:
    if av.VideoFormat(pixel_format).is_rgb:
        return video_frame.RGB_MATRIX, video_frame.FULL_RANGE
    if not video_frame.is_rgb(picture):
        return picture.colorspace, picture.color_range or video_frame.LIMITED_RANGE
    is_bt2020 = picture.color_primaries == _BT2020_PRIMARIES
    matrix = video_frame.BT2020_MATRIX if is_bt2020 else video_frame.BT709_MATRIX
    return matrix, video_frame.LIMITED_RANGE
