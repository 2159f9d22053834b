"""Splits a stream of frames into shots, and gives each frame its neighbours within the shot."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from torch import Tensor

from derainmodels.inference.temporal.alignment import (
    NEIGHBOR_COUNT,
    FramePlanes,
    compute_flow,
    warp,
)
from derainmodels.inference.temporal.packing import convert_to_rgb8

# Thumbnails at least this similar are in one shot: as they are, or else once aligned.
_MIN_UNALIGNED_SIMILARITY, _MIN_ALIGNED_SIMILARITY = 0.7, 0.5


@dataclass(frozen=True, eq=False)
class Frame:
    index: int
    #: The index of the shot's first frame.
    shot_start: int
    pixels: Tensor
    planes: FramePlanes


@dataclass(frozen=True, eq=False)
class Window:
    frame: Frame
    #: Nearest first, and the earlier of two that are equally near.
    neighbors: list[FramePlanes]

    @property
    def starts_shot(self) -> bool:
        return self.frame.index == self.frame.shot_start

    @cached_property
    def flows(self) -> list[np.ndarray]:
        return [compute_flow(self.frame.planes, neighbor) for neighbor in self.neighbors]


def iterate_windows(frames: Iterable[Tensor], lookahead: int) -> Iterator[Window]:
    """Yield the window of each frame after reading at most `lookahead` further frames."""
    buffer: deque[Frame] = deque(maxlen=NEIGHBOR_COUNT + 1 + lookahead)
    for index, pixels in enumerate(frames):
        planes = FramePlanes(convert_to_rgb8(pixels))
        is_cut = (
            not buffer
            or pixels.shape != buffer[-1].pixels.shape
            or detect_cut(buffer[-1].planes, planes)
        )
        buffer.append(Frame(index, index if is_cut else buffer[-1].shot_start, pixels, planes))
        if index >= lookahead:
            yield _create_window(buffer[-1 - lookahead], buffer)
    for frame in list(buffer)[max(len(buffer) - lookahead, 0) :]:
        yield _create_window(frame, buffer)


def _create_window(frame: Frame, buffer: Iterable[Frame]) -> Window:
    shot = [x for x in buffer if x.shot_start == frame.shot_start and x is not frame]
    shot.sort(key=lambda x: abs(x.index - frame.index))
    return Window(frame, [x.planes for x in shot[:NEIGHBOR_COUNT]])


def detect_cut(previous: FramePlanes, current: FramePlanes) -> bool:
    if _compute_similarity(previous.thumbnail, current.thumbnail) >= _MIN_UNALIGNED_SIMILARITY:
        return False
    aligned = warp(previous.thumbnail, compute_flow(current, previous))
    return _compute_similarity(aligned, current.thumbnail) < _MIN_ALIGNED_SIMILARITY


def _compute_similarity(*thumbnails: np.ndarray) -> float:
    """SSIM's structure term on a band between rain's frequencies and those that flow can fake."""
    first, second = (
        cv2.blur(x, (3, 3)) - cv2.blur(x, (15, 15)) for x in np.array(thumbnails, np.float32)
    )
    # The constant makes two featureless frames similar.
    return float((2 * (first * second).mean() + 4) / ((first**2 + second**2).mean() + 4))
