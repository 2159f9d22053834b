"""Derains one window after another: fusion first, then the model for what that leaves."""

import copy
import functools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from derainmodels.inference.derainer import Derainer
from derainmodels.inference.temporal import refinement
from derainmodels.inference.temporal.alignment import BACKGROUND_PLANES, stack_estimates
from derainmodels.inference.temporal.haze import HazeSmoother, fit_haze, render_haze
from derainmodels.inference.temporal.packing import apply_change
from derainmodels.inference.temporal.rain_tracking import RainTracker
from derainmodels.inference.temporal.windows import Window
from derainmodels.models.temporal_fusion import load_fusion_network, run_in_strips, run_with_mirror

#: The model runs on a whole frame once in this many.
KEY_FRAME_INTERVAL = 48

# Rain is falling if, in a quarter of the frame, this share of pixels has streaks of this contrast.
_MIN_STREAK_SHARE, _MIN_STREAK_CONTRAST = 0.002, 4
# RMS levels. Dehazing fades in over this range; less is the model's error, not haze.
_HAZE_RANGE = 2.0, 4.0
# Rain is static if the model's streaks have this many times the RMS of those that fusion finds.
_STATIC_RATIO = 4
# Frames up to this size leave time to fuse their mirror image too, which gains about 0.15 dB.
_MAX_MIRROR_PIXELS = 960 * 540


class _Fused(NamedTuple):
    #: The packed uint8 frame and fusion's packed change to it.
    image: Tensor
    change: Tensor
    #: The expected squared error of the changed frame, for each 4×4 block.
    variance: np.ndarray
    #: The neighbours' lowest and third-lowest luma, at the first sample of each block.
    background_range: Tensor

    def measure_transient_streaks(self) -> Tensor:
        """The brightness that fusion removes, and that neighbours which agree all lack."""
        low, high = self.background_range.float()
        streaks = torch.minimum(self.image[0] - high, -self.change[0])
        return streaks.where(streaks > 2 * (high - low), 0)

    def detect_falling_rain(self) -> bool:
        # Rain is spread over the frame; misaligned highlights are confined to a few regions.
        is_streak = self.measure_transient_streaks() > _MIN_STREAK_CONTRAST
        shares = F.adaptive_avg_pool2d(is_streak.float()[None], 6)
        return bool(shares.quantile(0.75) > _MIN_STREAK_SHARE)


class TemporalStage:
    def __init__(self, derainer: Derainer) -> None:
        # Strength applies once, to the total change.
        self._strength, self._derainer = derainer.strength, copy.copy(derainer)
        self._derainer.strength = 1.0
        self._tracker = RainTracker(derainer)
        self._haze = HazeSmoother()
        self._next_key_frame = 0
        self._is_static = False
        self._mean_change = self._miss_rate = 0.0

    def process_window(self, window: Window) -> Tensor:
        frame, fuse = window.frame, functools.cache(lambda: self._fuse(window))
        is_reset = self._tracker.update(window, lambda: fuse().detect_falling_rain())
        is_rainy, scales = self._tracker.decision
        if is_reset:
            self._haze, self._next_key_frame = HazeSmoother(), frame.index
        if not scales:
            self._haze.target, self._is_static = None, False
        if not is_rainy and self._haze.current is None:
            return frame.pixels
        if not is_reset:
            self._haze.advance(window.flows[0], frame.planes.thumbnail)

        image, change, variance, _ = fused = fuse()
        if scales and frame.index >= self._next_key_frame:
            change = self._process_key_frame(window, fused, is_reset)
        elif scales:
            regions = refinement.select_regions(variance, scales)
            tiles = [frame.planes.rgb[refinement.scale_region(x, 4)] for x in regions]
            model_changes = refinement.compute_model_changes(self._derainer, tiles, scales)
            for region, model_change in zip(regions, model_changes, strict=True):
                tile_change = change[:, *refinement.scale_region(region, 2)]
                refinement.blend_model_change(
                    tile_change, model_change, variance[region], self._miss_rate
                )
        if self._haze.current is not None:
            # The model's streaks are dehazed already; those of fusion are not.
            change += render_haze(self._haze.current, image if self._is_static else image + change)
        self._mean_change = change[:4].mean().item()
        return apply_change(frame.pixels, change, self._strength)

    def _fuse(self, window: Window) -> _Fused:
        planes, device = window.frame.planes, self._derainer.device
        if not window.neighbors:
            image = torch.from_numpy(planes.pack())
            return _Fused(image, torch.zeros(image.shape), np.empty(0), image[[0, 0]])
        inputs = torch.from_numpy(stack_estimates(planes, window.neighbors, window.flows))
        run = run_with_mirror if planes.luma.size <= _MAX_MIRROR_PIXELS else run_in_strips
        with torch.autocast(device.type, enabled=False):
            change, log_variance = run(_get_fusion_network(device), inputs[None].to(device))
        variance = log_variance[0, 0].exp().cpu().numpy()
        return _Fused(inputs[:6], change[0].cpu(), variance, inputs[BACKGROUND_PLANES])

    def _process_key_frame(self, window: Window, fused: _Fused, is_reset: bool) -> Tensor:
        """Run the model on the whole frame, set the haze target, and return the other change."""
        image, change, scales = fused.image.float(), fused.change, self._tracker.decision.scales
        rgb = window.frame.planes.rgb
        (model_change,) = refinement.compute_model_changes(self._derainer, [rgb], scales)
        # Only pixels without streaks tell haze from rain.
        haze = fit_haze(image, model_change, 1 / (1 + change[:4].square()))
        haze_change = render_haze(haze, image)
        streak_change = model_change - haze_change
        transient_rms = _compute_rms(fused.measure_transient_streaks())
        was_static = self._is_static and not is_reset
        self._is_static = is_static = not fused.detect_falling_rain() and (
            was_static or _compute_rms(streak_change[:4]) >= _STATIC_RATIO * transient_rms
        )
        if is_static:
            # Time explains nothing, as in a pan over a photo, so every frame is a key frame.
            brightness = streak_change[:4].mean().item()
            haze[..., 1] += brightness
            streak_change[:4] -= brightness
            change = streak_change
        else:
            self._miss_rate = refinement.measure_miss_rate(change, streak_change, fused.variance)
            refinement.blend_model_change(change, streak_change, fused.variance, self._miss_rate)
            haze *= np.interp(_compute_rms(haze_change[:4]), _HAZE_RANGE, (0, 1))
        self._next_key_frame = window.frame.index + (1 if is_static else KEY_FRAME_INTERVAL)
        self._haze.target = haze if haze.any() else None
        if is_reset:
            self._haze.current = self._haze.target
        elif is_static != was_static:
            # The two modes split the change differently; keep its total brightness continuous.
            hazy = image if is_static else image + change
            step = (change + render_haze(haze, hazy))[:4].mean().item() - self._mean_change
            self._haze.current = haze - np.array([0, step, 0, 0], np.float32)
        return change


def _compute_rms(values: Tensor) -> float:
    return values.square().mean().sqrt().item()


@functools.cache
def _get_fusion_network(device: torch.device) -> nn.Module:
    return load_fusion_network().to(device)
