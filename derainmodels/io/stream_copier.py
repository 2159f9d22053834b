"""Carries a video's audio, subtitles, attachments, chapters and tags into the output."""

import io
import math
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av

from derainmodels.io.files import Warn
from derainmodels.io.timestamps import TimestampRepairer

# These describe the old encoding.
_OUTDATED_TAG = re.compile(
    r"(major_brand|minor_version|compatible_brands|encoder|vendor_id|alpha_mode|duration|bps"
    r"|number_of_(frames|bytes)|_statistics_\w+)(-\w+)?",
    re.IGNORECASE,
)
_ESSENTIAL_TAGS = ("language", "filename", "mimetype")
_SUBTITLE_ENCODERS = {"matroska": "ass", "webm": "webvtt", "avi": None}
# Matroska stores these by their WAVE tags, but PyAV's check before the muxer does not know that.
_WAVE_TAGGED_CODECS = ("pcm_alaw", "pcm_mulaw", "adpcm_ima_wav", "adpcm_ms", "wmav1", "wmav2")
_MILLISECOND = Fraction(1, 1000)


class StreamCopier:
    """Copies each stream that the output can hold, and converts or drops the others.

    Args:
        source: the input container, not yet demuxed.
        output: the output container, whose header is not yet written.
        video_index: the source stream that the caller encodes.
        time_range: the source times to include, in seconds.
        origin: the source time that becomes 0.
        strip_metadata: whether to omit tags.
        warn: called for each stream that is converted or dropped.
    """

    def __init__(
        self,
        source: Any,
        output: Any,
        video_index: int,
        time_range: tuple[float | Fraction, float],
        origin: Fraction,
        strip_metadata: bool,
        warn: Warn,
    ) -> None:
        self._source, self._output, self._warn = source, output, warn
        self._time_range, self._origin = time_range, origin
        self._targets: dict[int, Any] = {}
        self._converted_indices: set[int] = set()
        for stream in source.streams:
            if stream.index != video_index and (target := self._add_stream(stream)):
                copy_stream_properties(stream, target, strip_metadata)
                self._targets[stream.index] = target
            else:
                stream.discard = av.stream.Discard.all
        output.metadata.update(filter_tags(source.metadata, strip_metadata))
        self._copy_chapters(strip_metadata)
        self._packets = self._read_packets()
        self._latest_time: float | Fraction = -math.inf

    def copy_until(self, time: float | Fraction) -> None:
        """Mux the packets up to `time` in the output's timeline, to interleave them with video."""
        while self._latest_time <= time and (packet := next(self._packets, None)) is not None:
            self._latest_time = packet.pts * packet.time_base
            target = self._targets[packet.stream.index]
            if packet.stream.index not in self._converted_indices:
                packet.stream = target
                self._output.mux(packet)
            elif target.type == "audio":
                self._convert_audio(packet, target)
            else:
                self._convert_subtitle(packet, target)

    def finish(self) -> None:
        self.copy_until(math.inf)
        for index in self._converted_indices:
            if self._targets[index].type == "audio":
                self._output.mux(self._targets[index].encode(None))

    def _add_stream(self, stream: Any) -> Any:
        format_name = get_muxer_name(self._output)
        description = f"{stream.type} stream {stream.index}"
        if stream.type == "attachment" and format_name == "matroska":
            return self._output.add_stream_from_template(stream)
        if stream.type not in ("audio", "subtitle"):
            # The muxer rebuilds the timecode and chapter tracks from tags and chapters.
            is_chapter_track = stream.name == "bin_data" and self._source.chapters()
            if "timecode" not in stream.metadata and not is_chapter_track:
                self._warn(f"dropped {description}")
            return None
        if stream.cctx is None or (stream.type == "audio" and not stream.cctx.sample_rate):
            self._warn(f"dropped {description}, which FFmpeg has no decoder for")
            return None
        is_wrapped = self._output.format.name == "fifo"
        if (is_wrapped and stream.cctx.name in _WAVE_TAGGED_CODECS) or _can_mux(
            stream, format_name
        ):
            return self._output.add_stream_from_template(stream, opaque=True)
        problem = f"{format_name} cannot hold its {stream.cctx.codec.canonical_name} {stream.type}"
        if stream.type == "audio":
            target = self._add_audio_encoder(stream.cctx, format_name)
        elif stream.cctx.codec.text_sub and (
            name := _SUBTITLE_ENCODERS.get(format_name, "mov_text")
        ):
            target = self._output.add_stream(name, time_base=_MILLISECOND)
            target.cctx.time_base = _MILLISECOND
            stream.cctx.open(strict=False)
            target.cctx.subtitle_header = stream.cctx.subtitle_header
        else:
            self._warn(f"{problem}; dropped it (.mkv would keep it)")
            return None
        self._warn(f"{problem}; converted it to {target.cctx.codec.canonical_name}")
        self._converted_indices.add(stream.index)
        return target

    def _add_audio_encoder(self, decoder: Any, format_name: str) -> Any:
        name, rate, channel_count = "aac", decoder.sample_rate, decoder.layout.nb_channels
        if format_name == "webm":
            name = "libopus"
        elif decoder.name.startswith(("pcm_", "adpcm_")) and format_name in ("matroska", "mov"):
            name = "pcm_s16le" if decoder.format.bits <= 16 else "pcm_s24le"
        if rate not in (av.Codec(name, "w").audio_rates or [rate]):
            rate = 48_000
        return self._output.add_stream(
            name, rate, layout=f"{channel_count}c", bit_rate=2 * rate * channel_count
        )

    def _copy_chapters(self, strip_metadata: bool) -> None:
        chapters = []
        for chapter in () if strip_metadata else self._source.chapters():
            time_base = chapter["time_base"]
            start = max(chapter["start"] * time_base, self._origin)
            end = min(chapter["end"] * time_base, self._time_range[1])
            if start < end:
                start, end = (round((x - self._origin) / time_base) for x in (start, end))
                chapters.append(chapter | {"start": start, "end": end})
        self._output.set_chapters(chapters)

    def _read_packets(self) -> Iterator[Any]:
        """Yield the packets in the time range, with timestamps in the output's timeline."""
        repairers = {
            i: TimestampRepairer(self._source)
            for i, x in self._targets.items()
            if x.type == "audio"
        }
        streams = [self._source.streams[index] for index in self._targets]
        start, end = self._time_range
        for packet in self._source.demux(streams) if streams else ():
            if not packet.size:
                continue
            time_base = packet.time_base
            time = None if packet.pts is None else packet.pts * time_base
            if repairer := repairers.get(packet.stream.index):
                time = repairer.repair_time(time, max(packet.duration or 0, 2) * time_base)
            elif time is not None and time < start < time + (packet.duration or 0) * time_base:
                packet.duration -= round((self._origin - time) / time_base)
                time = self._origin  # The cue is already on screen.
            if time is not None and start <= time < end:
                packet.pts = packet.dts = round((time - self._origin) / time_base)
                yield packet

    def _convert_audio(self, packet: Any, target: Any) -> None:
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            self._warn(f"skipped damaged packets of audio stream {packet.stream.index}")
            return
        for frame in frames:
            self._output.mux(target.encode(frame))

    def _convert_subtitle(self, packet: Any, target: Any) -> None:
        cue = packet.stream.cctx.decode2(packet)
        if cue and any(part.dialogue for part in cue):
            converted = target.cctx.encode_subtitle(cue)
            converted.stream, converted.time_base = target, packet.time_base
            converted.pts = converted.dts = packet.pts
            converted.duration = packet.duration
            self._output.mux(converted)


def select_muxer(
    source: Any, suffix: str, strip_metadata: bool
) -> tuple[str | None, dict[str, str]]:
    """Return the `format` and `container_options` of an output that keeps the most of `source`."""
    codecs = {stream.cctx.name for stream in source.streams.audio if stream.cctx}
    # FFmpeg's fifo muxer passes any codec on to the real one, but no chapters.
    if suffix == ".mkv" and codecs.intersection(_WAVE_TAGGED_CODECS) and not source.chapters():
        return "fifo", {"fifo_format": "matroska"}
    # Phones store the make, model and location under reverse-DNS keys.
    has_keys = not strip_metadata and any("." in key for key in source.metadata)
    is_quicktime = suffix in (".mov", ".mp4", ".m4v")
    return None, {"movflags": "use_metadata_tags"} if has_keys and is_quicktime else {}


def get_muxer_name(output: Any) -> str:
    return output.container_options.get("fifo_format", output.format.name)


def copy_stream_properties(source: Any, target: Any, strip_metadata: bool) -> None:
    target.disposition = source.disposition
    target.metadata.update(filter_tags(source.metadata, strip_metadata))


def filter_tags(tags: dict[str, str], strip_metadata: bool) -> dict[str, str]:
    if strip_metadata:
        return {key: value for key, value in tags.items() if key.lower() in _ESSENTIAL_TAGS}
    kept = {key: value for key, value in tags.items() if not _OUTDATED_TAG.fullmatch(key)}
    if "creation_time" in kept:
        # FFmpeg joins the header's time and the tag's with a semicolon, and cannot parse that.
        kept["creation_time"] = kept["creation_time"].split(";")[0]
    return kept


def _can_mux(stream: Any, format_name: str) -> bool:
    """Write a trial header, since `supported_codecs` is wrong for several pairs."""
    try:
        with av.open(io.BytesIO(), "w", format_name) as trial:
            trial.add_stream_from_template(stream, opaque=True)
            trial.start_encoding()
    except (ValueError, av.FFmpegError):
        return False
    return True
