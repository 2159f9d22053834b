"""Training samples for the temporal fusion network: synthetic rain over rain-free clips."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from numpy.random import Generator

from derainmodels.inference.temporal.alignment import FramePlanes, compute_flow, stack_estimates
from derainmodels.synthesis import add_rain
from derainmodels.synthesis.noise import sample_log_uniform

SAMPLE_SIZE = 288

type Clip = Sequence[np.ndarray]

_WEATHER_SHARES = {"shower": 0.5, "storm": 0.12, "curtain": 0.22, "drizzle": 0.16}
# Neighbours' time offsets: with a look-ahead of 2, 1 and 0 frames, and in very short shots.
_OFFSETS = [(-1, 1, -2, 2)] * 12 + [(-1, 1, -2, -3)] * 2 + [(-1, -2, -3, -4)] * 4 + [(-1, 1), (-1,)]


def create_streak_layer(rng: Generator) -> np.ndarray:
    """Return a square opacity map, at least `SAMPLE_SIZE` wide."""
    zoom = 1 if rng.random() < 0.65 else sample_log_uniform(rng, 1, 4)
    size = SAMPLE_SIZE + 64
    if rng.random() < 0.25:
        layer = _draw_lines(rng, round(size / zoom))
    else:
        weather = rng.choice(list(_WEATHER_SHARES), p=list(_WEATHER_SHARES.values()))
        black = torch.zeros(3, round(size / zoom), round(size / zoom))
        layer = add_rain(black, rng, weather=str(weather)).streaks[0].numpy()
    # Rain that whitens the whole frame cannot be removed, and would dominate the gradients.
    return cv2.resize(layer, (size, size)) * min(1, 0.12 / max(float(layer.mean()), 1e-6))


def create_sample(
    clips: Sequence[Clip], layers: Sequence[np.ndarray], rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fusion network's input and the packed rain-free frame."""
    offsets = [0, *_choose_item(_OFFSETS, rng)]
    if rng.random() < 0.06:  # Frame-rate conversion repeats frames.
        offsets = [(offset + 1) // 2 for offset in offsets]
    times = sorted(set(offsets))
    frames = _crop_frames(clips, times, rng)
    if rng.random() < 0.08:  # An undetected cut, or motion that the flow cannot follow.
        others, is_isolated = _crop_frames(clips, times, rng), rng.random() < 0.5
        frames = {t: others[t] if t < 0 or (t and is_isolated) else frames[t] for t in times}
    for _ in range(rng.choice([0, 0, 1, 2, 5, 9])):
        _add_moving_object(frames, _crop_frames(clips, [0], rng)[0], rng)
    _add_lighting_and_noise(frames, rng)

    rainy = _add_streaks(frames, layers, rng) if rng.random() < 0.88 else frames
    quality = int(rng.integers(60, 98)) if rng.random() < 0.35 else None
    reduction = int(rng.integers(2, 5))
    planes = {t: FramePlanes(_encode(rainy[t], quality), reduction) for t in times}
    neighbors = [planes[offset] for offset in offsets[1:]]
    flows = [compute_flow(planes[0], neighbor) for neighbor in neighbors]
    target = FramePlanes(_encode(frames[0], quality)).pack()
    return stack_estimates(planes[0], neighbors, flows), target


def _choose_item[T](items: Sequence[T], rng: Generator) -> T:
    return items[int(rng.integers(len(items)))]


def _draw_lines(rng: Generator, size: int) -> np.ndarray:
    """Straight streaks of even opacity, as video editors' rain effects draw them."""
    layer = np.zeros((size, size), np.uint8)
    slant, length, max_thickness = rng.normal(0, 0.25), rng.uniform(12, 90), rng.integers(1, 4)
    for _ in range(round(sample_log_uniform(rng, 0.01, 0.15) * size**2 / length / max_thickness)):
        start, angle = rng.uniform(-length, size + length, 2), slant + rng.normal(0, 0.05)
        end = start + length * rng.uniform(0.5, 1.5) * np.array([np.sin(angle), np.cos(angle)])
        opacity, thickness = rng.uniform(80, 255), int(rng.integers(max_thickness)) + 1
        cv2.line(layer, np.int32(start), np.int32(end), opacity, thickness, cv2.LINE_AA)  # type: ignore[call-overload]
    blurred = cv2.GaussianBlur(layer.astype(np.float32), (0, 0), sample_log_uniform(rng, 0.2, 1.2))
    return blurred * (rng.uniform(0.15, 0.8) / 255)


def _crop_frames(clips: Sequence[Clip], times: list[int], rng: Generator) -> dict[int, np.ndarray]:
    """Float RGB crops at `times`, with random zoom, speed, camera motion and colours."""
    clip = _choose_item(clips, rng)
    step = rng.choice([-2, -1, -1, 0, 1, 1, 1, 1, 2, 3])
    center = rng.integers(12, len(clip) - 12)
    height, width = clip[0].shape[:2]
    side = SAMPLE_SIZE if rng.random() < 0.5 else int(rng.uniform(SAMPLE_SIZE, height - 20))
    corner = rng.uniform(0, (height - side, width - side))
    velocity, shake = (rng.random() < 0.4) * rng.normal(0, 4, 2), (rng.random() < 0.3) * 2
    flip, is_transposed = int(rng.integers(2)), rng.random() < 0.2
    colors = np.eye(3)[rng.permutation(3) if rng.random() < 0.4 else slice(None)]
    colors = colors * (1 if rng.random() < 0.5 else rng.uniform(0.25, 1))
    is_inverted = rng.random() < 0.2
    frames = {}
    for time in times:
        position = corner + velocity * time + shake * rng.normal(size=2)
        top, left = position.clip(0, (height - side, width - side)).astype(int)
        crop = clip[int(center + step * time)][top : top + side, left : left + side]
        crop = cv2.resize(crop, (SAMPLE_SIZE, SAMPLE_SIZE), interpolation=cv2.INTER_AREA)
        crop = cv2.flip(crop, 1) if flip else crop
        crop = cv2.transpose(crop) if is_transposed else crop
        frames[time] = cv2.transform(
            (255 - crop if is_inverted else crop).astype(np.float32), colors
        )
    return frames


def _add_moving_object(frames: dict[int, np.ndarray], texture: np.ndarray, rng: Generator) -> None:
    """Draw an opaque ball, box or pole that the network must keep."""
    radius = sample_log_uniform(rng, 2, 14) if rng.random() < 0.8 else rng.uniform(14, 60)
    size, angle = np.array([2, rng.uniform(2, 3)]) * radius, rng.uniform(0, 180)
    if rng.random() < 0.05:
        size, angle = np.array([rng.uniform(2, 12), 3 * SAMPLE_SIZE]), rng.normal(0, 15)
    if radius < 14 or rng.random() < 0.3:
        color = rng.uniform(0, 255, 3) if rng.random() < 0.4 else rng.uniform(190, 290)
        texture = np.clip(rng.random() ** 2 * 0.3 * texture + np.float32(color), 0, 255)
    start, is_round = rng.uniform(0, SAMPLE_SIZE, 2), rng.random() < 0.6
    velocity, softness = (
        rng.normal(0, sample_log_uniform(rng, 2, 30), 2),
        sample_log_uniform(rng, 0.1, 1.2),
    )
    for time, frame in frames.items():
        mask = np.zeros(frame.shape[:2], np.uint8)
        shift = np.round(velocity * time)
        rotation = angle if angle > 40 or size[1] > SAMPLE_SIZE else 0
        box = (start + shift).tolist(), size.tolist(), rotation
        if is_round:
            cv2.ellipse(mask, box, 255, -1, cv2.LINE_AA)
        else:
            cv2.fillConvexPoly(mask, cv2.boxPoints(box).astype(np.int32), 255)
        alpha = cv2.GaussianBlur(mask.astype(np.float32) / 255, (0, 0), softness)
        moved = np.roll(texture, shift.astype(int).tolist(), (1, 0))
        frames[time] = cv2.blendLinear(moved, frame, alpha, 1 - alpha)


def _add_lighting_and_noise(frames: dict[int, np.ndarray], rng: Generator) -> None:
    flicker = (rng.random() < 0.15) * sample_log_uniform(rng, 0.01, 0.2)
    noise = (rng.random() < 0.25) * sample_log_uniform(rng, 0.5, 5)
    for frame in frames.values():
        frame *= 1 + flicker * rng.normal()
        if noise:
            frame += noise * rng.standard_normal((*frame.shape[:2], 1), np.float32)
        frame.clip(0, 255, frame)


def _add_streaks(
    frames: dict[int, np.ndarray], layers: Sequence[np.ndarray], rng: Generator
) -> dict[int, np.ndarray]:
    layer, is_gusty = _choose_item(layers, rng), rng.random() < 0.15
    opacity, occlusion = min(1, rng.uniform(0.3, 1.5)), rng.choice([0, 0, 1, 1, rng.random()])
    color = 255 * (1 - (rng.random() < 0.2) * rng.uniform(0, 0.4, 3)).astype(np.float32)
    rainy = {}
    for time, frame in frames.items():
        if is_gusty:
            layer = _choose_item(layers, rng)
        shifted = np.roll(layer, rng.integers(len(layer), size=2).tolist(), (0, 1))
        alpha = cv2.merge([opacity * shifted[:SAMPLE_SIZE, :SAMPLE_SIZE]] * 3)
        rainy[time] = frame + alpha * (color - float(occlusion) * frame)
    return rainy


def _encode(frame: np.ndarray, jpeg_quality: int | None) -> np.ndarray:
    pixels = frame.round().clip(0, 255).astype(np.uint8)
    if jpeg_quality is None:
        return pixels
    _, encoded = cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, jpeg_quality])
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))
