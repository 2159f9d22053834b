"""Decodes a video file through PyAV, past damaged packets and invalid timestamps."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.video.reformatter import VideoReformatter

from derainmodels.errors import DerainError
from derainmodels.io.files import TruncatedVideoError, Warn
from derainmodels.io.timestamps import TimestampRepairer
from derainmodels.io.video_frame import BT601_MATRIX, BT709_MATRIX, UNTAGGED_MATRICES, Frame, is_rgb

MAX_FRAME_PIXELS = 8192 * 8192

_DEFAULT_FRAME_RATE = 25
# BT.709, FCC, BT.601 (two codes), SMPTE 240M and BT.2020.
_SUPPORTED_MATRICES = (1, 4, 5, 6, 7, 9)
# These state an exact duration, and seek to exact keyframes.
_INDEXED_FORMATS = ("mov", "matroska")
# A file that is really a playlist must not make FFmpeg read other files or the network.
_ALLOWED_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,h264,hevc,m4v,yuv4mpegpipe,asf,ogg,mxf,dv,"
    "mjpeg,dhav,ivf,nut"
)


class VideoReader:
    """The frames of a file's main video stream. Each iteration decodes the file again.

    Args:
        path: the video file.
        start: the first time to include, in seconds from the start of the file.
        end: the first time to exclude, likewise.
        warn: called with a description of the damage, if frames are damaged.
    """

    def __init__(
        self,
        path: Path,
        start: float = 0,
        end: float = math.inf,
        warn: Warn = lambda message: None,
    ) -> None:
        self.path, self._warn = path, warn
        self.is_trimmed = start > 0 or end < math.inf
        with self.open_container() as container:
            stream = _select_video_stream(container, path)
            self.stream_index, self.time_base = stream.index, to_fraction(stream.time_base)
            self.frame_rate = to_fraction(stream.guessed_rate or _DEFAULT_FRAME_RATE)
            self.duration = _read_duration(container, stream)
            self.start_time = Fraction(container.start_time or 0, av.time_base)
            self._is_indexed = container.format.name.startswith(_INDEXED_FORMATS)
        # Half a millisecond absorbs the rounding of timestamps.
        self.time_range = tuple(self.start_time + x - 0.0005 for x in (start or -math.inf, end))

    def __iter__(self) -> Iterator[Frame]:
        start: float | Fraction
        start, end = self.time_range
        damaged_times: list[Fraction] = []
        # Frame threads report an error late, and PyAV loses the frames queued behind it. So at
        # any sign of damage, decoding resumes without them.
        for use_frame_threads in (True, False):
            damaged_times.clear()
            with closing(self._decode_frames(start, use_frame_threads, damaged_times)) as frames:
                for frame in frames:
                    if frame.time >= end or (use_frame_threads and damaged_times):
                        break
                    if frame.time > start:
                        start = frame.time
                        yield frame
            if not damaged_times:
                break
        if times := [time for time in damaged_times if self.time_range[0] < time < end]:
            first = float(min(times) - self.start_time)
            self._warn(f"{len(times)} damaged frame(s) skipped or concealed, from {first:.2f} s")

    @contextmanager
    def open_container(self) -> Iterator[Any]:
        """Open the file for demuxing. FFmpeg's errors in the block become a `DerainError`."""
        container_options = {"fflags": "-genpts", "format_whitelist": _ALLOWED_FORMATS}
        # FFmpeg decodes a frame while it probes, unless it is larger than this.
        options = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}
        try:
            with av.open(self.path, "r", None, options, container_options) as container:
                yield container
        except av.FFmpegError as error:
            raise DerainError(f"{self.path}: cannot read the video: {error.strerror}") from error

    def count_frames(self) -> int:
        """Count the frames in the time range without decoding them.

        Raises:
            TruncatedVideoError: if the file ends early, and within the time range.
        """
        (start, end), frame_count = self.time_range, 0
        last_time, longest_gap, previous_dts = 0.0, float(1 / self.frame_rate), None
        with self.open_container() as container:
            for packet in container.demux():
                if not packet.size:
                    continue
                timestamp = packet.dts if packet.pts is None else packet.pts
                time = float((timestamp or 0) * packet.time_base)
                if not packet.is_corrupt:
                    last_time = max(last_time, time + (packet.duration or 0) * packet.time_base)
                if packet.stream.index != self.stream_index:
                    continue
                frame_count += timestamp is None or start < time < end
                if packet.dts is not None:
                    if previous_dts is not None:
                        longest_gap = max(longest_gap, (packet.dts - previous_dts) * self.time_base)
                    previous_dts = packet.dts
                    if packet.dts * self.time_base >= end:
                        return frame_count
            is_stated = container.duration_estimation_method == "stream"
            is_exact = self._is_indexed or container.format.name == "avi"
        # The last frame's duration may be unrecorded.
        tolerance = 1.5 * longest_gap + (0 if is_exact else 0.2)
        if self.duration and is_stated and last_time < min(self.duration - tolerance, end):
            remaining = math.floor(100 * (last_time - self.start_time)) / 100
            raise TruncatedVideoError(
                f"{self.path}: is truncated: cut short at {remaining:.2f} s "
                f"of {self.duration:.2f} s"
            )
        return frame_count

    def _decode_frames(
        self, start: float | Fraction, use_frame_threads: bool, damaged_times: list[Fraction]
    ) -> Generator[Frame, None, None]:
        """Yield the frames from `start` or earlier, and record the times of damaged ones."""
        time, missing_count, reorder_delay = self.start_time, 0, None
        with self.open_container() as container:
            stream = container.streams[self.stream_index]
            decoder = _create_decoder(stream, use_frame_threads)
            repairer, reformatter = TimestampRepairer(container), VideoReformatter()
            if self._is_indexed and start > self.start_time:
                container.seek(math.floor(start / self.time_base), stream=stream)
            for packet in container.demux(stream):
                missing_count += bool(packet.size) and not packet.is_discard
                try:
                    pictures = decoder.decode(packet)
                except (av.InvalidDataError, av.ArgumentError, av.PermissionError):
                    damaged_times.append(
                        time if packet.pts is None else packet.pts * self.time_base
                    )
                    continue
                for picture in pictures:
                    missing_count -= 1
                    timestamp = picture.best_effort_timestamp
                    if timestamp is not None and container.format.name == "avi":
                        # AVI stores decoding times, which trail by the B-frame delay.
                        if reorder_delay is None:
                            reorder_delay = timestamp - (stream.start_time or 0)
                        timestamp -= reorder_delay
                    duration = picture.duration * self.time_base or 1 / self.frame_rate
                    stored_time = None if timestamp is None else timestamp * self.time_base
                    time = repairer.repair_time(stored_time, duration)
                    if picture.is_corrupt or picture.decode_error_flags:
                        damaged_times.append(time)
                    check_frame_size(self.path, picture.width, picture.height)
                    _resolve_matrix(picture, self.path)
                    quarter_turns = round(picture.rotation / 90)
                    yield Frame(picture, time, duration, quarter_turns, reformatter=reformatter)
        if use_frame_threads and missing_count > 0:
            damaged_times.append(time)


def check_frame_size(path: Path, width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise DerainError(f"{path}: {width}×{height} is past {describe_frame_limit()}")


def describe_frame_limit() -> str:
    return f"the limit of {MAX_FRAME_PIXELS // 10**6} megapixels a frame"


def to_fraction(rational: Any) -> Fraction:
    return Fraction(rational.numerator, rational.denominator)


def _select_video_stream(container: Any, path: Path) -> Any:
    stream = container.streams.best("video")
    if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
        raise DerainError(f"{path}: has no video stream")
    if stream.cctx is None:
        raise DerainError(f"{path}: FFmpeg has no decoder for its video stream")
    check_frame_size(path, stream.cctx.width, stream.cctx.height)
    return stream


def _read_duration(container: Any, stream: Any) -> float | None:
    # FFmpeg shortens a truncated AVI's duration to fit. A streamed AVI claims 2**30 frames.
    if container.format.name == "avi" and 0 < stream.frames < 2**30:
        return float(stream.frames * stream.time_base)
    return container.duration / av.time_base if container.duration else None


def _create_decoder(stream: Any, use_frame_threads: bool) -> Any:
    decoder = stream.cctx
    has_alpha = "1" in (stream.metadata.get("alpha_mode"), stream.metadata.get("ALPHA_MODE"))
    # FFmpeg's own VP8 and VP9 decoders ignore the alpha channel.
    if has_alpha and (name := {"vp8": "libvpx", "vp9": "libvpx-vp9"}.get(decoder.name)):
        decoder = av.CodecContext.create(name, "r")
    decoder.thread_type = "AUTO" if use_frame_threads else "SLICE"
    decoder.options = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}
    return decoder


def _resolve_matrix(picture: av.VideoFrame, path: Path) -> None:
    """Give an untagged picture the matrix that players assume for its size."""
    if is_rgb(picture):
        return
    if picture.colorspace in UNTAGGED_MATRICES:
        is_hd = picture.width >= 1280 or picture.height > 576
        picture.colorspace = BT709_MATRIX if is_hd else BT601_MATRIX
    elif picture.colorspace not in _SUPPORTED_MATRICES:
        raise DerainError(f"{path}: matrix coefficients {picture.colorspace} are not supported")
