"""Converts a decoded video frame to the network's pixels, and applies a change to it."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import av
import numpy as np
import torch
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray
from torch import Tensor

from derainmodels.io import hdr

# Matrix coefficients and ranges, as FFmpeg numbers them.
RGB_MATRIX, BT709_MATRIX, UNSPECIFIED_MATRIX, BT601_MATRIX, BT2020_MATRIX = 0, 1, 2, 6, 9
LIMITED_RANGE, FULL_RANGE = 1, 2
#: What cameras write for a YUV picture when they state no matrix. 3 is reserved.
UNTAGGED_MATRICES = (RGB_MATRIX, UNSPECIFIED_MATRIX, 3)

# By default swscale truncates, which would darken every frame by a level or two.
_ACCURATE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


@dataclass
class Frame:
    picture: av.VideoFrame
    #: The presentation time and the duration, in seconds.
    time: Fraction
    duration: Fraction
    #: The counterclockwise quarter turns that make the picture upright.
    quarter_turns: int = 0
    #: Whether `pixels` holds one field above the other, so that each shows whole streaks.
    separates_fields: bool = False
    reformatter: VideoReformatter | None = None

    @cached_property
    def rgb(self) -> NDArray:
        """(H, W, 3) uint8 or uint16, as stored: not rotated or tone-mapped."""
        is_deep = get_bit_depth(self.picture) > 8 or self.picture.color_trc in hdr.HDR_TRANSFERS
        converted = (self.reformatter or VideoReformatter()).reformat(
            self.picture,
            format="rgb48le" if is_deep else "rgb24",
            interpolation=_ACCURATE,
            dst_color_range=FULL_RANGE,
        )
        return converted.to_ndarray()

    @cached_property
    def pixels(self) -> Tensor:
        """Upright (3, H, W) uint8 or uint16 RGB, with HDR tone-mapped."""
        array = self.rgb
        if self.picture.color_trc in hdr.HDR_TRANSFERS:
            array = hdr.convert_to_sdr(array, self.picture.color_trc)
        if self.separates_fields:
            array = np.concatenate([array[0::2], array[1::2]])
        upright = np.ascontiguousarray(np.rot90(array, self.quarter_turns))
        return torch.from_numpy(upright).permute(2, 0, 1)

    def convert_to_rgb(self, pixels: Tensor) -> NDArray:
        """Invert `pixels` for a processed copy of it, giving the counterpart of `rgb`."""
        array = np.rot90(pixels.permute(1, 2, 0).numpy(), -self.quarter_turns)
        if self.separates_fields:
            fields, array = array, np.empty(array.shape, array.dtype)
            array[0::2], array[1::2] = np.array_split(fields, 2)
        if self.picture.color_trc in hdr.HDR_TRANSFERS:
            array = hdr.convert_to_hdr(array, self.rgb, self.picture.color_trc)
        return np.ascontiguousarray(array)

    def create_comparison(self, pixels: Tensor) -> "Frame":
        """Return a frame that displays this one on the left and `pixels` on the right."""
        halves = [np.rot90(x, self.quarter_turns) for x in (self.rgb, self.convert_to_rgb(pixels))]
        picture = create_rgb_picture(np.rot90(np.concatenate(halves, 1), -self.quarter_turns))
        picture.color_primaries = self.picture.color_primaries
        picture.color_trc = self.picture.color_trc
        return Frame(picture, self.time, self.duration, self.quarter_turns)


class YuvEncoder:
    """Converts pictures to one planar pixel format, matrix and range."""

    def __init__(self, pixel_format: str, matrix: int, color_range: int) -> None:
        self.pixel_format, self.matrix, self.color_range = pixel_format, matrix, color_range
        # Each caches the scaler of one conversion.
        self._rgb_reformatter, self._picture_reformatter = VideoReformatter(), VideoReformatter()

    def convert_rgb(self, rgb: NDArray) -> av.VideoFrame:
        return self._convert(create_rgb_picture(rgb), self._rgb_reformatter)

    def convert_frame(self, frame: Frame, pixels: Tensor | None = None) -> av.VideoFrame:
        """Return the frame's picture, with the change from `frame.pixels` to `pixels` applied.

        Only the change passes through RGB. So super-whites, chroma detail and alpha are kept, and
        an unchanged sample stays exact. The frame's own picture may be modified.
        """
        picture = self._convert(frame.picture, self._picture_reformatter)
        if pixels is None or pixels is frame.pixels:
            return picture
        before, after = self.convert_rgb(frame.rgb), self.convert_rgb(frame.convert_to_rgb(pixels))
        picture.make_writable()
        maximum = 2 ** get_bit_depth(picture) - 1
        for index in range(3):
            plane, old, new = (_view_plane(x, index) for x in (picture, before, after))
            plane[:] = hdr.transfer_change(plane, old, new, maximum)
        return picture

    def _convert(self, picture: av.VideoFrame, reformatter: VideoReformatter) -> av.VideoFrame:
        if is_rgb(picture):
            # swscale takes the destination's matrix from the source frame.
            picture.colorspace, picture.color_range = self.matrix, FULL_RANGE
        return reformatter.reformat(
            picture,
            format=self.pixel_format,
            interpolation=_ACCURATE,
            dst_color_range=self.color_range,
        )


def create_rgb_picture(rgb: NDArray) -> av.VideoFrame:
    """Wrap (H, W, 3) uint8 or uint16 samples."""
    pixel_format = "rgb24" if rgb.itemsize == 1 else "rgb48le"
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), pixel_format)


def get_bit_depth(picture: av.VideoFrame) -> int:
    return picture.format.components[0].bits


def is_rgb(picture: av.VideoFrame) -> bool:
    return picture.format.is_rgb or picture.format.has_palette


def _view_plane(picture: av.VideoFrame, index: int) -> NDArray:
    plane = picture.planes[index]
    samples = np.frombuffer(plane, np.uint8 if get_bit_depth(picture) == 8 else np.uint16)
    return samples.reshape(plane.height, -1)[:, : plane.width]
