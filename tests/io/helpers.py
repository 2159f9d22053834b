"""Networks with a known effect, and media files to run them on."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from torch import nn

from derainmodels.cli.main import main
from tests.samples import load_photo

MEDIA = Path(__file__).parents[1] / "fixtures" / "media"
IDENTITY = ("--model", "tests.io.helpers:Identity", "--no-temporal")
DARKEN = ("--model", "tests.io.helpers:Darken", "--no-temporal")
#: In milliseconds, at an uneven rate.
TIMESTAMPS = (0, 40, 80, 200, 240, 330, 370, 410)


class Identity(nn.Module):
    def forward(self, image):
        return image.clone()


class Darken(nn.Module):
    def forward(self, image):
        return image * 0.75


def run_command(capsys, *arguments, status=0):
    """Run `derain run`, and return all that it printed."""
    actual_status = main(["run", *map(str, arguments)])
    output, errors = capsys.readouterr()
    assert actual_status == status, errors
    return errors + output


def create_rgb(height=48, width=64, index=0):
    """An (H, W, 3) uint8 photo."""
    image = (255 * load_photo(height, width, index)).round().byte()
    return image.permute(1, 2, 0).contiguous().numpy()


def read_tree(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_video(
    path,
    images,
    *,
    timestamps=None,
    codec="libx264",
    options=None,
    pixel_format="yuv420p",
    rotation=0,
    audio_codec=None,
    metadata=None,
    **tags,
):
    """Encode (H, W, 3) or (H, W, 4) uint8 arrays as BT.709, at 25 frames a second by default."""
    time_base = Fraction(1, 1000)
    timestamps = timestamps or range(0, 40 * len(images), 40)
    tags = {"colorspace": 1, "color_range": 1} | tags
    options = options or ({"crf": "4"} if codec == "libx264" else {})
    with av.open(path, "w") as container:
        container.metadata.update(metadata or {})
        height, width = images[0].shape[:2]
        video = container.add_stream(
            codec, 25, options, width=width, height=height, pix_fmt=pixel_format, **tags
        )
        video.time_base = video.cctx.time_base = time_base
        if rotation:
            video.set_display_rotation(rotation)
        audio = audio_codec and container.add_stream(
            audio_codec, 48_000, layout="stereo", bit_rate=128_000
        )
        for timestamp, image in zip(timestamps, images, strict=True):
            frame = av.VideoFrame.from_ndarray(image, "rgb24" if image.shape[2] == 3 else "rgba")
            frame = frame.reformat(
                format=pixel_format, dst_colorspace="itu709", dst_color_range=tags["color_range"]
            )
            frame.pts, frame.time_base = timestamp, time_base
            container.mux(video.encode(frame))
        if audio:
            samples = np.sin(np.arange(48 * timestamps[-1], dtype="float32") / 20) / 2
            tone = av.AudioFrame.from_ndarray(np.stack([samples] * 2), "fltp", "stereo")
            tone.sample_rate, tone.pts = 48_000, 0
            container.mux([*audio.encode(tone), *audio.encode(None)])
        container.mux(video.encode(None))
    return path


def decode_frames(path):
    with av.open(path) as container:
        return list(container.decode(video=0))


def decode_rgb(path):
    """(N, H, W, 3) as floats."""
    return np.stack([x.to_ndarray(format="rgb24") for x in decode_frames(path)]).astype(float)


def decode_plane(path, index=0):
    """(N, H, W) stored samples as floats; by default the luma."""
    planes = []
    for frame in decode_frames(path):
        plane, is_deep = frame.planes[index], frame.format.components[0].bits > 8
        samples = np.frombuffer(plane, np.uint16 if is_deep else np.uint8)
        planes.append(samples.reshape(plane.height, -1)[:, : plane.width])
    return np.stack(planes).astype(float)


def read_audio_packets(path):
    with av.open(path) as container:
        return [bytes(packet) for packet in container.demux(audio=0) if packet.size]


def list_codecs(path):
    with av.open(path) as container:
        return [x.cctx.codec.canonical_name if x.cctx else x.type for x in container.streams]
