"""Aligns frames by optical flow, and derives per-pixel estimates of the rain-free frame."""

import functools
import math
from collections.abc import Sequence

import cv2
import numpy as np

NEIGHBOR_COUNT = 4
#: In the result of `stack_estimates`, the first planes of the lowest and third-lowest luma.
BACKGROUND_PLANES = [6, 6 + 2 * 4]

# Flow runs on about this many pixels, but on at least a quarter of each side.
_FLOW_PIXELS, _MAX_FLOW_REDUCTION = 80_000, 4
# Frames are padded to suit the fusion network's stride, and the flow's smallest pyramid.
_SIZE_MULTIPLE, _MIN_SIZE = 4, 32


class FramePlanes:
    """An (H, W, 3) uint8 RGB frame as padded YCrCb 4:2:0 planes, with a thumbnail for flow."""

    def __init__(self, rgb: np.ndarray, flow_reduction: int | None = None) -> None:
        padding = [max(-side % _SIZE_MULTIPLE, _MIN_SIZE - side) for side in rgb.shape[:2]]
        if any(padding):
            rgb = cv2.copyMakeBorder(rgb, 0, padding[0], 0, padding[1], cv2.BORDER_REFLECT)
        self.rgb = rgb
        self.luma = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
        reduction = flow_reduction or min(
            math.ceil(math.sqrt(self.luma.size / _FLOW_PIXELS)), _MAX_FLOW_REDUCTION
        )
        # A horizontal opening removes most streaks, which the flow would otherwise follow.
        opened = cv2.morphologyEx(self.luma, cv2.MORPH_OPEN, np.ones((1, 5), np.uint8))
        #: The mean brightness of thin, steep lines, which jumps when rain starts or stops.
        self.ridge_level = cv2.mean(self.luma)[0] - cv2.mean(opened)[0]
        size = [max(side // reduction, _MIN_SIZE) for side in opened.shape[::-1]]
        self.thumbnail = cv2.resize(opened, size, interpolation=cv2.INTER_AREA)

    @functools.cached_property
    def chroma(self) -> np.ndarray:
        """(H / 2, W / 2, 2)."""
        half = cv2.resize(self.rgb, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        return cv2.merge(cv2.split(cv2.cvtColor(half, cv2.COLOR_RGB2YCrCb))[1:])

    def pack(self) -> np.ndarray:
        """Return the (6, H / 2, W / 2) layout of `models.temporal_fusion`."""
        return np.stack([*_split_blocks(self.luma), *cv2.split(self.chroma)])


def compute_flow(frame: FramePlanes, other: FramePlanes) -> np.ndarray:
    """Return each thumbnail pixel's (x, y) displacement to `other`, in thumbnail pixels."""
    solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    solver.setFinestScale(0)
    solver.setPatchStride(6)
    solver.setGradientDescentIterations(8)
    solver.setVariationalRefinementIterations(3)
    return solver.calc(frame.thumbnail, other.thumbnail, None)  # type: ignore[call-overload]


def warp(image: np.ndarray, flow: np.ndarray, fill: int | None = None) -> np.ndarray:
    """Sample `image` along `flow`, of any size. Outside it, take `fill` or else the edge."""
    size = image.shape[1::-1]
    ratio = np.divide(size, flow.shape[1::-1])
    displacement = cv2.resize(cv2.transform(flow, np.diag(ratio)), size)
    border = cv2.BORDER_REPLICATE if fill is None else cv2.BORDER_CONSTANT
    flags = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
    return cv2.remap(image, displacement, None, flags, None, border, fill or 0)


def stack_estimates(
    frame: FramePlanes, neighbors: Sequence[FramePlanes], flows: Sequence[np.ndarray]
) -> np.ndarray:
    """Return the fusion network's input from 1 to 4 neighbours, nearest first.

    The luma estimates are the four aligned neighbours in ascending order, the minimum of the two
    nearest, and the frame's own 5×5 median. The chroma estimate is the neighbours' median.
    """
    indices = [index % len(neighbors) for index in range(NEIGHBOR_COUNT)]
    # White sorts last, so samples from outside a neighbour are the least likely to be used.
    lumas = [warp(x.luma, flow, 255) for x, flow in zip(neighbors, flows, strict=True)]
    chromas = [warp(x.chroma, flow) for x, flow in zip(neighbors, flows, strict=True)]
    estimates = [
        *_sort_four(*(lumas[index] for index in indices)),
        cv2.min(lumas[0], lumas[indices[1]]),
        cv2.medianBlur(frame.luma, 5),
    ]
    _, low, high, _ = _sort_four(*(chromas[index] for index in indices))
    return np.stack(
        [
            *frame.pack(),
            *(plane for estimate in estimates for plane in _split_blocks(estimate)),
            *cv2.split(cv2.addWeighted(low, 0.5, high, 0.5, 0)),
        ]
    )


def _sort_four(*images: np.ndarray) -> list[np.ndarray]:
    """Sort per pixel, with a sorting network."""
    ordered = list(images)
    for i, j in ((0, 1), (2, 3), (0, 2), (1, 3), (1, 2)):
        ordered[i], ordered[j] = cv2.min(ordered[i], ordered[j]), cv2.max(ordered[i], ordered[j])
    return ordered


def _split_blocks(plane: np.ndarray) -> list[np.ndarray]:
    """Return the four half-size planes that `pixel_unshuffle` gives, several times faster."""
    pairs = plane.reshape(len(plane), -1, 2)
    return [*cv2.split(pairs[::2]), *cv2.split(pairs[1::2])]
