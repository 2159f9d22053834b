"""Reads numbered image files as the frames of a clip."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path

from derainmodels.io.images import read_photo
from derainmodels.io.photo_metadata import read_metadata
from derainmodels.io.pixel_formats import from_unit_range, to_rgb
from derainmodels.io.video_frame import Frame, create_rgb_picture
from derainmodels.io.video_reader import check_frame_size


class FrameSequence:
    """The counterpart of `VideoReader` for `paths`, which are in display order."""

    def __init__(
        self, paths: Sequence[Path], frame_rate: Fraction, start: float = 0, end: float = math.inf
    ) -> None:
        self.frame_rate, self.time_base = frame_rate, 1 / frame_rate
        self.is_trimmed = start > 0 or end < math.inf
        self._paths = [x for i, x in enumerate(paths) if start <= float(i / frame_rate) < end]

    def __iter__(self) -> Iterator[Frame]:
        for index, path in enumerate(self._paths):
            photo = read_photo(path)
            rgb = photo.pixels[: photo.color_channel_count]
            check_frame_size(path, rgb.shape[2], rgb.shape[1])
            if len(rgb) != 3:
                rgb = from_unit_range(to_rgb(rgb, photo.cmyk), rgb.dtype)
            picture = create_rgb_picture(rgb.permute(1, 2, 0).numpy())
            picture.color_primaries, picture.color_trc = read_metadata(path, photo.header).cicp
            yield Frame(picture, index * self.time_base, self.time_base)

    def count_frames(self) -> int:
        return len(self._paths)
