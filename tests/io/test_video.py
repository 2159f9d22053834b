"""Video keeps its timing, colors and other streams, whatever recorded it."""

import struct
import sys
import weakref
from itertools import pairwise

import av
import numpy as np
import pytest
import torch

from derainmodels import Derainer
from derainmodels.cli.run import CODEC_NAMES
from derainmodels.inference.temporal import derain_clip
from derainmodels.io import video_codecs, video_reader
from derainmodels.io.images import read_photo, write_pixels
from derainmodels.io.video_filters import conform_frames
from derainmodels.io.video_reader import VideoReader
from tests.io.helpers import (
    DARKEN,
    IDENTITY,
    MEDIA,
    TIMESTAMPS,
    create_rgb,
    decode_frames,
    decode_plane,
    decode_rgb,
    list_codecs,
    read_audio_packets,
    write_video,
)
from tests.samples import add_test_rain, load_photo

IMAGES = [create_rgb(64, 96, index) for index in range(8)]
LOSSLESS = ("--codec", "ffv1")


def create_rainy_frames():
    clean = load_photo(96, 128, index=3)
    return [(255 * add_test_rain(clean, seed)).round().byte() for seed in range(6)]


def read_times(path):
    return [frame.time for frame in decode_frames(path)]


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        (".mp4", {"rotation": 90}),
        (".mkv", {"color_range": 2}),
        (".mov", {"pixel_format": "yuv420p10le"}),
        (".m4v", {"pixel_format": "yuv422p", "colorspace": 2}),
    ],
)
def test_timing_tags_and_audio_are_kept(suffix, options, convert, tmp_path):
    source = tmp_path / f"12:30 %d [é]{suffix}"
    if suffix == ".m4v":
        write_video(tmp_path / "a.mp4", IMAGES, audio_codec="aac", **options).rename(source)
    else:
        write_video(source, IMAGES, timestamps=TIMESTAMPS, audio_codec="aac", **options)
    target, _ = convert(source)
    assert read_audio_packets(target) == read_audio_packets(source)
    for before, after in zip(decode_frames(source), decode_frames(target), strict=True):
        for name in ("time", "rotation", "colorspace", "width", "height"):
            assert getattr(after, name) == getattr(before, name), name
        assert (after.color_range == 2) == (before.color_range == 2)
        assert after.format.name == before.format.name
    error = decode_rgb(target) - 0.75 * decode_rgb(source)
    assert np.abs(error.mean((0, 1, 2))).max() < 1.2
    assert np.abs(error).mean() < 3


@pytest.mark.parametrize(
    ("name", "suffix", "frame_count", "codecs"),
    [
        ("b-frames.avi", ".avi", 15, ["h264", "mp3"]),
        ("b-frames.avi", ".mp4", 15, ["h264", "mp3"]),
        ("b-frames.avi", ".mkv", 15, ["h264", "mp3"]),
        ("camcorder.MTS", ".mp4", 15, ["h264", "ac3"]),
        ("cctv.mkv", ".mkv", 15, ["h264", "pcm_alaw"]),
        ("cctv.mkv", ".mov", 15, ["h264", "pcm_alaw"]),
        ("raw.h264", ".mp4", 15, ["h264"]),
        ("subtitles.mp4", ".mov", 15, ["h264", "aac", "mov_text"]),
        ("font.mkv", ".mkv", 15, ["h264", "aac", "ass", "attachment"]),
    ],
)
def test_frames_are_in_display_order_at_the_right_rate(name, suffix, frame_count, codecs, convert):
    target, _ = convert(name, suffix)
    assert list_codecs(target) == codecs
    frames = list(VideoReader(target))
    assert len(frames) == frame_count
    assert frames[0].time < 0.04
    assert [float(b.time - a.time) for a, b in pairwise(frames)] == pytest.approx([0.04] * 14)
    with av.open(target) as container:
        assert container.streams.video[0].average_rate == 25
    error = decode_plane(target) - 16 - 0.75 * (decode_plane(MEDIA / name) - 16)
    assert np.abs(error).mean((1, 2)).max() < 3
    if len(codecs) > 1:
        assert b"".join(read_audio_packets(target)) == b"".join(read_audio_packets(MEDIA / name))


def test_own_avi_output_is_a_valid_input(convert, tmp_path):
    target, _ = convert(write_video(tmp_path / "a.mp4", IMAGES), ".avi", IDENTITY)
    with av.open(target) as container:
        assert container.streams.video[0].time_base == av.AVRational(1, 25)
    assert read_times(convert(target, ".mkv")[0]) == pytest.approx(np.arange(8) / 25)


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv"])
def test_repeated_timestamps_become_strictly_increasing(suffix, convert):
    times = read_times(convert("repeated-time.mkv", suffix)[0])
    assert len(times) == 25
    assert all(a < b for a, b in pairwise(times))
    assert times[-1] == pytest.approx(0.96)


@pytest.mark.parametrize("suffix", [".ts", ".3gp"])
def test_read_only_container_is_written_as_mp4(suffix, run, tmp_path):
    source = write_video(tmp_path / f"a{suffix}", IMAGES, audio_codec="aac")
    assert "b.mp4" in run(source, "-o", tmp_path / f"b{suffix}", *DARKEN)
    assert list_codecs(tmp_path / "b.mp4") == ["h264", "aac"]
    assert len(decode_frames(tmp_path / "b.mp4")) == 8


def test_concatenated_recordings_play_in_sequence(convert, tmp_path):
    (tmp_path / "a.ts").write_bytes(2 * (MEDIA / "camcorder.MTS").read_bytes())
    target, _ = convert(tmp_path / "a.ts", ".mp4")
    assert np.diff(read_times(target)) == pytest.approx([0.04] * 29)
    assert len(read_audio_packets(target)) == 2 * 19


def test_jump_of_a_transport_stream_clock_leaves_no_gap(convert, tmp_path):
    parts = [
        write_video(tmp_path / "part.ts", IMAGES, timestamps=range(x, x + 320, 40)).read_bytes()
        for x in (3_600_000, 0, 7_200_000)
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    times = read_times(convert(tmp_path / "a.ts", ".mp4")[0])
    assert times == pytest.approx(np.arange(24) / 25, abs=0.002)


def test_chapters_follow_the_time_range(convert, tmp_path):
    with av.open(MEDIA / "phone.MOV") as source, av.open(tmp_path / "a.mkv", "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0], opaque=True)
        chapter = {"id": 1, "start": 300, "end": 600, "time_base": av.AVRational(1, 1000)}
        output.set_chapters([chapter | {"metadata": {"title": "Zoë"}}])
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                output.mux(packet)
    target, _ = convert(tmp_path / "a.mkv", options=(*DARKEN, "--start", 0.2, "--end", 0.48))
    with av.open(target) as container:
        (chapter,) = container.chapters()
    times = [float(chapter[key] * chapter["time_base"]) for key in ("start", "end")]
    assert (times, chapter["metadata"]) == (pytest.approx([0.1, 0.28], abs=0.002), {"title": "Zoë"})


def test_damaged_packet_costs_one_frame(convert, monkeypatch):
    create_decoder = video_reader._create_decoder

    def create_wide_decoder(*arguments):
        decoder = create_decoder(*arguments)
        decoder.thread_count = 8  # The error then surfaces while the decoder is drained.
        return decoder

    for index, factory in enumerate((create_decoder, create_wide_decoder)):
        monkeypatch.setattr(video_reader, "_create_decoder", factory)
        target, messages = convert("one-bad-packet.mp4", (".mp4", ".mov")[index])
        assert read_times(target) == pytest.approx([x / 25 for x in range(50) if x != 44])
        assert "1 damaged frame(s) skipped or concealed, from 1.76 s" in messages
        assert read_audio_packets(target) == read_audio_packets(MEDIA / "one-bad-packet.mp4")


def test_truncated_file_is_refused_unless_the_range_ends_in_time(convert):
    target, messages = convert("cut-short.mkv", status=1)
    assert "is truncated: cut short at 1.86 s of 2.02 s; pass that time as --end" in messages
    assert not target.exists()
    assert len(decode_frames(convert("cut-short.mkv", options=(*DARKEN, "--end", 1.86))[0])) == 44


def test_truncated_avi_is_refused(convert, tmp_path):
    data = (MEDIA / "b-frames.avi").read_bytes()
    (tmp_path / "a.avi").write_bytes(data[: len(data) * 4 // 5])
    assert "is truncated" in convert(tmp_path / "a.avi", status=1)[1]


@pytest.mark.parametrize("length", [0, 20, 3000])
def test_unreadable_video_leaves_no_output(length, convert, tmp_path):
    source = write_video(tmp_path / "a.mkv", IMAGES)
    source.write_bytes(source.read_bytes()[:length])
    target, messages = convert(source, status=1)
    assert messages.startswith(f"derain: {source}: ")
    assert not list(target.parent.glob("*"))


def test_playlist_named_as_a_video_reads_no_other_file(convert, tmp_path):
    write_video(tmp_path / "other.mkv", IMAGES)
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mkv\n")
    assert not convert(tmp_path / "a.mp4", status=1)[0].exists()


def test_frame_past_the_limit_is_refused_before_decoding(convert, monkeypatch):
    assert video_reader.MAX_FRAME_PIXELS > 8192 * 4320
    monkeypatch.setattr(video_reader, "MAX_FRAME_PIXELS", 10_000)
    monkeypatch.delattr(video_reader, "_create_decoder")
    assert "128×96 is past the limit" in convert("cctv.mkv", status=1)[1]


def test_audio_without_a_decoder_is_dropped_with_a_message(convert):
    target, messages = convert("spatial-audio.mov")
    assert (list_codecs(target), len(decode_frames(target))) == (["h264", "aac"], 15)
    assert "dropped audio stream 2" in messages


@pytest.mark.parametrize("audio_codec", ["pcm_mulaw", "adpcm_ms", "wmav2"])
def test_wave_tagged_audio_is_copied_into_matroska(audio_codec, convert, tmp_path):
    source = write_video(tmp_path / "a.mov", IMAGES, rotation=90, audio_codec="pcm_mulaw")
    if audio_codec != "pcm_mulaw":
        source = write_video(tmp_path / "a.avi", IMAGES, audio_codec=audio_codec)
    target, _ = convert(source, ".mkv")
    assert list_codecs(target) == ["h264", audio_codec]
    assert read_audio_packets(target) == read_audio_packets(source)
    assert [x.rotation for x in decode_frames(target)] == [
        x.rotation for x in decode_frames(source)
    ]


@pytest.mark.parametrize(
    ("name", "suffix", "codecs"),
    [
        ("subtitles.mp4", ".mkv", ["h264", "aac", "ass"]),
        ("subtitles.mp4", ".webm", ["vp9", "opus", "webvtt"]),
        ("font.mkv", ".mp4", ["h264", "aac", "mov_text"]),
    ],
)
def test_streams_that_do_not_fit_are_converted(name, suffix, codecs, convert):
    target, messages = convert(name, suffix)
    assert list_codecs(target) == codecs
    assert f"converted it to {codecs[2]}" in messages
    with av.open(target) as container:
        packets = [x for x in container.demux(subtitles=0) if bytes(x).strip(b"\0")]
        assert [x.decode()[0].dialogue for x in packets] == [b"hi"]
        assert float(packets[0].pts * packets[0].time_base) == pytest.approx(0.1, abs=0.03)
        assert float(packets[0].duration * packets[0].time_base) == pytest.approx(0.3)
    with av.open(target) as container:
        seconds = sum(x.samples / x.sample_rate for x in container.decode(audio=0))
        assert seconds == pytest.approx(0.6, abs=0.05)


def test_dispositions_and_fonts_are_kept(convert):
    with av.open(MEDIA / "font.mkv") as before, av.open(convert("font.mkv")[0]) as after:
        assert [x.disposition for x in after.streams] == [x.disposition for x in before.streams]
        assert after.streams[0].disposition & av.stream.Disposition.default
        assert after.streams[3].data == before.streams[3].data


def test_date_and_location_are_kept_unless_stripped(convert):
    with av.open(convert("phone.MOV")[0]) as container:
        tags = container.metadata
    assert tags["creation_time"].split(";")[0] == "2024-05-01T08:00:00.000000Z"
    assert {k.removeprefix("com.apple.quicktime."): v for k, v in tags.items() if "." in k} == {
        "make": "Apple",
        "model": "iPhone",
        "location.ISO6709": "+48.85+002.29/",
        "creationdate": "2024-05-01T10:00:00+0200",
    }
    target, _ = convert("phone.MOV", ".mp4", (*DARKEN, "--strip-metadata"))
    assert b"+48.85" not in target.read_bytes()
    with av.open(target) as container:
        assert not [x for x in (container, *container.streams) if "creation_time" in x.metadata]


def test_android_location_is_kept(convert, tmp_path):
    tags = {"location": "+48.8500+002.2900/", "title": "Zoë"}
    with av.open(convert(write_video(tmp_path / "a.mp4", IMAGES, metadata=tags))[0]) as container:
        assert tags.items() <= container.metadata.items()


@pytest.mark.parametrize("codec", [None, "h264", "av1"])
def test_hdr10_metadata_is_kept(codec, convert):
    target, _ = convert("hdr10.mp4", options=(*DARKEN, *(("--codec", codec) if codec else ())))
    assert list_codecs(target) == [codec or "hevc"]
    frame = decode_frames(target)[0]
    assert (frame.format.name, frame.colorspace, frame.color_trc) == ("yuv420p10le", 9, 16)
    assert struct.unpack("2I", frame.side_data["CONTENT_LIGHT_LEVEL"]) == (1000, 400)
    integers = struct.unpack_from("20i", frame.side_data["MASTERING_DISPLAY_METADATA"])
    expected = [0.68, 0.32, 0.265, 0.69, 0.15, 0.06, 0.3127, 0.329, 0.0001, 1000]
    assert np.divide(integers[::2], integers[1::2]) == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize(("transfer", "level", "expected"), [(16, 148, 0.478), (18, 191, 0.576)])
def test_hdr_video_is_processed_in_the_sdr_domain(transfer, level, expected, convert, tmp_path):
    # Diffuse white, 203 cd/m², is darkened to 74 cd/m² in both transfer functions.
    images = [np.full((64, 64, 3), level, np.uint8)]
    source = write_video(tmp_path / "a.mp4", images, pixel_format="yuv420p10le", color_trc=transfer)
    target, _ = convert(source)
    assert decode_frames(target)[0].color_trc == transfer
    assert (decode_plane(target).mean() - 64) / 876 == pytest.approx(expected, abs=0.006)


def test_pq_video_keeps_its_brightness_and_loses_its_rain(convert, tmp_path):
    def write_pq(name, image):
        # SMPTE ST 2084, with diffuse white at 203 cd/m².
        power = (image.permute(1, 2, 0).numpy() ** 2.2 * 203 / 10_000) ** 0.1593
        signal = ((0.8359 + 18.8516 * power) / (1 + 18.6875 * power)) ** 78.8438
        images = [(255 * signal).round().astype(np.uint8)]
        return write_video(tmp_path / name, images, pixel_format="yuv420p10le", color_trc=16)

    clean = load_photo(192, 192)
    source = write_pq("rainy.mkv", add_test_rain(clean))
    paths = write_pq("clean.mkv", clean), source, convert(source, options=("--scale", 1))[0]
    expected, before, after = (decode_plane(path).astype(float) for path in paths)
    assert after.mean() == pytest.approx(expected.mean(), rel=0.02)
    assert (after - expected).std() < 0.5 * (before - expected).std()


def test_super_whites_are_kept(convert):
    before = decode_plane(MEDIA / "super-white.mp4")
    target, _ = convert("super-white.mp4", ".mkv", (*IDENTITY, *LOSSLESS))
    assert before.max() > 250
    assert np.array_equal(decode_plane(target), before)
    target, _ = convert("super-white.mp4", options=("--strength", 0, "--crf", 17))
    assert decode_plane(target).max() > 250


def test_unchanged_pixels_suffer_no_color_round_trip(convert, tmp_path):
    source = write_video(tmp_path / "a.mp4", IMAGES, rotation=270)
    target, _ = convert(source, ".mkv", (*IDENTITY, *LOSSLESS))
    for index in range(3):
        assert np.array_equal(decode_plane(target, index), decode_plane(source, index))


@pytest.mark.parametrize(("width", "is_bt709"), [(1280, True), (640, False)])
def test_untagged_video_gets_the_matrix_of_its_size(width, is_bt709, tmp_path):
    green = np.full((16, width, 3), (20, 200, 40), np.uint8)
    source = write_video(tmp_path / "a.mkv", [green], colorspace=2)
    pixel = next(iter(VideoReader(source))).pixels[:, 0, 0]
    assert ((pixel - torch.tensor([20, 200, 40])).abs().max() <= 2) == is_bt709


def test_pixels_are_upright(tmp_path):
    source = write_video(tmp_path / "a.mp4", [np.rot90(IMAGES[0], -1).copy()], rotation=90)
    pixels = next(iter(VideoReader(source))).pixels.permute(1, 2, 0).numpy()
    assert np.abs(pixels - IMAGES[0].astype(float)).mean() < 3


def test_interlacing_is_kept_or_removed_with_a_message(convert):
    target, _ = convert("interlaced.mp4")
    assert [frame.interlaced_frame for frame in decode_frames(target)] == [True] * 15
    with av.open(target) as container:
        assert container.streams.video[0].cctx.field_order == 2  # Top field first.
    error = decode_plane(target) - 16 - 0.75 * (decode_plane(MEDIA / "interlaced.mp4") - 16)
    assert np.abs(error).mean() < 2
    target, messages = convert("interlaced.mp4", ".webm")
    assert "deinterlaced" in messages
    assert read_times(target) == pytest.approx(np.arange(15) / 25)


def test_network_sees_each_field_whole():
    reader = VideoReader(MEDIA / "interlaced.mp4")
    frame = next(conform_frames(reader, next(iter(reader)), True, print))
    assert np.array_equal(frame.pixels[:, 48:].permute(1, 2, 0), frame.rgb[1::2])
    assert np.array_equal(frame.convert_to_rgb(frame.pixels), frame.rgb)


def test_size_change_keeps_the_aspect_ratio(convert):
    target, messages = convert("size-change.mkv", options=IDENTITY)
    luma = decode_plane(target)
    assert luma.shape == (30, 96, 128)
    assert "96×128 were fitted into 128×96" in messages
    assert luma[15:, :, :24].mean() < 17 < 40 < luma[15:, :, 30:98].mean()


@pytest.mark.parametrize("suffix", [".mov", ".mkv", ".webm", ".mp4"])
def test_alpha_is_kept_where_the_container_allows(suffix, convert, tmp_path):
    alpha = np.broadcast_to(np.linspace(0, 255, 96).astype(np.uint8), (64, 96))
    images = [np.dstack([image, alpha]) for image in IMAGES[:2]]
    source = tmp_path / "a.mov"
    write_video(source, images, codec="prores_ks", pixel_format="yuva444p10le")
    target, messages = convert(source, suffix)
    assert ("dropped the alpha channel" in messages) == (suffix == ".mp4")
    if suffix != ".mp4":
        rgba = next(iter(VideoReader(target))).picture.to_ndarray(format="rgba")
        assert np.abs(rgba[..., 3] - alpha.astype(float)).max() <= 3
        assert np.abs(rgba[..., :3] - 0.75 * IMAGES[0]).mean() < 4


def test_odd_size_is_kept(convert, tmp_path):
    source = write_video(tmp_path / "a.mkv", [create_rgb(33, 47)] * 2, codec="ffv1")
    assert decode_rgb(convert(source, ".mp4")[0]).shape == (2, 33, 47, 3)


@pytest.mark.parametrize("codec", CODEC_NAMES)
def test_each_codec_encodes(codec, convert, tmp_path):
    assert tuple(video_codecs.CODECS) == CODEC_NAMES
    source = write_video(tmp_path / "a.mp4", IMAGES[:3])
    target, _ = convert(source, ".mkv", (*DARKEN, "--codec", codec))
    assert list_codecs(target) == [codec]
    assert np.abs(decode_rgb(target) - 0.75 * decode_rgb(source)).mean() < 4


def test_crf_sets_the_quality(convert):
    high, _ = convert("phone.MOV", ".mp4", (*DARKEN, "--crf", 5))
    low, _ = convert("phone.MOV", ".mov", (*DARKEN, "--crf", 40))
    assert high.stat().st_size > 1.5 * low.stat().st_size


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--codec", "prores"), ".mp4 cannot hold prores; write .mov or .mkv"),
        (("--crf", 52), "crf must be from 0 to 51 for h264, not 52"),
        (("--start", 5), "no decodable frames in the time range"),
        (("--start", 2, "--end", 1), "start < end"),
        (("--maps", "--model", "semi-raingan-lite"), "--maps applies to photos"),
    ],
)
def test_invalid_options_name_the_cause(options, cause, convert):
    assert cause in convert("subtitles.mp4", options=(*DARKEN, *options), status=1)[1]


@pytest.mark.parametrize("name", ["phone.MOV", "camcorder.MTS", "b-frames.avi"])
def test_time_range_trims_video_and_audio(name, convert):
    options = (*IDENTITY, *LOSSLESS, "--start", 0.2, "--end", "0:00.4")
    target, _ = convert(name, ".mkv", options)
    assert np.array_equal(decode_plane(target), decode_plane(MEDIA / name)[5:10])
    assert read_times(target) == pytest.approx(np.arange(5) / 25)
    with av.open(target) as container:
        times = [float(x.pts * x.time_base) for x in container.demux(audio=0) if x.size]
    assert 0 <= times[0] < 0.04
    assert 0.16 < times[-1] < 0.2


@pytest.mark.parametrize("rotation", [0, 90, 270])
def test_comparison_displays_before_beside_after(rotation, convert, tmp_path):
    source = write_video(tmp_path / "a.mp4", IMAGES[:2], rotation=rotation)
    target, _ = convert(source, options=(*DARKEN, "--compare"))
    before, comparison = (
        next(iter(VideoReader(path))).pixels.float()
        for path in (source, target.with_name("a.compare.mp4"))
    )
    assert (comparison - torch.cat([before, 0.75 * before], 2)).abs().mean() < 4


def test_directory_of_frames_becomes_a_video_in_numeric_order(run, tmp_path):
    for index, image in enumerate(IMAGES):
        write_pixels(tmp_path / f"frames/{5 * index}.png", torch.from_numpy(image).permute(2, 0, 1))
    run(tmp_path / "frames", "-o", tmp_path / "a.mp4", "--fps", 10, "--start", 0.1, *DARKEN)
    assert read_times(tmp_path / "a.mp4") == pytest.approx(np.arange(7) / 10)
    assert np.abs(decode_rgb(tmp_path / "a.mp4") - 0.75 * np.stack(IMAGES[1:])).mean() < 4


def test_temporal_stage_is_the_default_for_video(run, tmp_path):
    images = [frame.permute(1, 2, 0).contiguous().numpy() for frame in create_rainy_frames()]
    source = write_video(tmp_path / "a.mkv", images)
    results = []
    for index, options in enumerate([(), ("--lookahead", 0), ("--no-temporal",)]):
        run(source, "-o", tmp_path / f"{index}.mkv", "--scale", 1, *LOSSLESS, *options)
        results.append(decode_rgb(tmp_path / f"{index}.mkv"))
    flicker = [np.abs(np.diff(x, axis=0)).mean() for x in (*results, decode_rgb(source))]
    assert flicker[0] < flicker[2] < flicker[3]
    assert not np.array_equal(results[0], results[1])


def test_clip_runs_numbered_frames_through_the_temporal_stage(run, tmp_path):
    frames = create_rainy_frames()
    for index, frame in enumerate(frames, 8):
        write_pixels(tmp_path / f"frames/{index}.png", frame)
    expected = torch.stack(list(derain_clip(Derainer(scale=1), frames)))

    def compute_error(*options):
        messages = run(
            tmp_path / "frames", "-o", tmp_path / "out", "--clip", "--scale", 1, *options
        )
        results = [read_photo(tmp_path / f"out/{index}.png").pixels for index in range(8, 14)]
        return (torch.stack(results).float() - expected).abs().max(), messages

    assert compute_error()[0] <= 1
    # Finished frames still serve as neighbours.
    (tmp_path / "out/10.png").unlink()
    error, messages = compute_error("--skip-existing")
    assert error <= 1
    assert "1 written, 0 unchanged, 5 skipped" in messages


def test_rain_free_video_is_copied(convert, rain_free):
    target, messages = convert("phone.MOV")
    assert target.read_bytes() == (MEDIA / "phone.MOV").read_bytes()
    assert "no rain detected; copied unchanged" in messages
    assert "no rain detected; only re-encoded" in convert("phone.MOV", ".mkv")[1]


def test_frames_before_the_first_rain_are_written(convert, tmp_path, monkeypatch):
    selections = iter([()] * 5 + [(1.0,)] * 3)
    monkeypatch.setattr(Derainer, "select_scales", lambda *arguments: next(selections))
    source = write_video(tmp_path / "a.mp4", IMAGES)
    ratios = decode_rgb(convert(source)[0]).mean((1, 2, 3)) / decode_rgb(source).mean((1, 2, 3))
    assert ratios == pytest.approx([1] * 5 + [0.75] * 3, abs=0.02)


def test_frames_in_memory_are_bounded(convert, tmp_path, monkeypatch):
    references, live_counts = [], []
    create_frame = video_reader.Frame

    def track_frame(*arguments, **options):
        live_counts.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(frame := create_frame(*arguments, **options)))
        return frame

    monkeypatch.setattr(video_reader, "Frame", track_frame)
    convert(write_video(tmp_path / "a.mp4", IMAGES * 10), options=DARKEN[:2])
    assert len(live_counts) >= 80
    assert max(live_counts) < 24


def test_missing_extra_names_its_install_command(convert, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    for name in ("inference.video_jobs", "io.frame_sequence", "io.video_frame"):
        monkeypatch.delitem(sys.modules, f"derainmodels.{name}", raising=False)
    assert 'pip install ".[video]"' in convert("cctv.mkv", status=1)[1]
