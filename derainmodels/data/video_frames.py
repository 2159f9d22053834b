"""Extracts frames from a video, and recognizes consecutive frames among images."""

import math
from collections.abc import Sequence
from pathlib import Path

from derainmodels.data.image_pairs import ImageSource
from derainmodels.data.splits import Thumbnails, compute_thumbnail_distance
from derainmodels.errors import require_extra
from derainmodels.io.images import write_pixels

MAX_FRAME_COUNT = 200
#: The length of the runs of consecutive frames that stand for a long video.
CLIP_LENGTH = 10

_MIN_CLIP_LENGTH = 5
_MAX_FRAME_DISTANCE = 0.08  # Between thumbnails; that of unrelated photos is about 0.25.


def extract_frames(video: Path, output_directory: Path, clip_length: int) -> list[ImageSource]:
    """Write evenly spaced runs of `clip_length` frames, about `MAX_FRAME_COUNT` frames in all."""
    with require_extra("video"):
        from derainmodels.io.video_reader import VideoReader

    frames: list[ImageSource] = []
    reader, next_time = VideoReader(video), -math.inf
    for frame in reader:
        if len(frames) % clip_length == 0:
            if frame.time < next_time:
                continue
            next_time = frame.time + (reader.duration or 0) * clip_length / MAX_FRAME_COUNT
        frames.append(ImageSource(output_directory / f"{len(frames):05}.png"))
        write_pixels(frames[-1].path, frame.pixels)
    return frames


def find_clips(images: Sequence[ImageSource], thumbnails: Thumbnails) -> list[list[ImageSource]]:
    """The runs of `images` in which each resembles the one before it, as video frames do."""
    runs: list[list[ImageSource]] = []
    for image in images:
        previous = thumbnails[runs[-1][-1]] if runs else None
        if (
            previous is None
            or compute_thumbnail_distance(previous, thumbnails[image]) > _MAX_FRAME_DISTANCE
        ):
            runs.append([])
        runs[-1].append(image)
    return [run for run in runs if len(run) >= _MIN_CLIP_LENGTH]
