"""Decides, stably within a shot, whether it rains and at which scales."""

from collections.abc import Callable
from typing import NamedTuple

from derainmodels.inference.derainer import Derainer, Scales
from derainmodels.inference.temporal.windows import Window

# In frames: between two checks, and until the check that confirms a different result.
_CHECK_INTERVAL, _CONFIRMATION_INTERVAL = 24, 4
_CONFIRMATION_COUNT = 3
# A change of `FramePlanes.ridge_level` between two frames that prompts a check at once, on
# top of three times its usual change.
_ABRUPT_RIDGE_CHANGE = 0.2


class Decision(NamedTuple):
    is_rainy: bool
    #: The model's scales. Empty for rain that shows only in motion, which is fused without it.
    scales: Scales


class RainTracker:
    """Combines the derainer's single-image decision with evidence of falling rain."""

    def __init__(self, derainer: Derainer) -> None:
        self._derainer = derainer
        self.decision = self._candidate = Decision(False, ())
        self._vote_count = self._next_check = 0
        self._ridge_level = self._ridge_noise = 0.0

    def update(self, window: Window, detect_falling_rain: Callable[[], bool]) -> bool:
        """Update `decision`. Return whether the picture changed abruptly: a cut, or sudden rain."""
        frame, was_rainy = window.frame, self.decision.is_rainy
        is_abrupt = self._detect_ridge_jump(window) or window.starts_shot
        if not is_abrupt and frame.index < self._next_check:
            return False

        scales = self._derainer.select_scales(frame.pixels)
        if self._derainer.scale == "auto":
            scales = scales[:1]  # Fusion removes the wide streaks that one pass leaves.
        # Within a steady dry shot, a detection counts only if rain is also seen to fall.
        is_rainy = (bool(scales) and (is_abrupt or was_rainy)) or detect_falling_rain()
        vote = Decision(is_rainy, scales if is_rainy else ())
        self._vote_count = self._vote_count + 1 if vote == self._candidate else 1
        self._candidate = vote
        is_reset = window.starts_shot or (is_abrupt and is_rainy != was_rainy)
        if is_reset or self._vote_count >= _CONFIRMATION_COUNT:
            self.decision = vote
        # A frame with no neighbours, as the first one is without look-ahead, shows no motion.
        is_settled = vote == self.decision and window.neighbors
        self._next_check = frame.index + (_CHECK_INTERVAL if is_settled else _CONFIRMATION_INTERVAL)
        return is_reset

    def _detect_ridge_jump(self, window: Window) -> bool:
        """Whether thin lines jumped in the direction that would reverse the decision."""
        level = window.frame.planes.ridge_level
        change, self._ridge_level = level - self._ridge_level, level
        threshold = _ABRUPT_RIDGE_CHANGE + 3 * self._ridge_noise
        if window.starts_shot:
            self._ridge_noise = 0
        else:
            self._ridge_noise += 0.1 * (min(abs(change), threshold) - self._ridge_noise)
        return (-change if self.decision.is_rainy else change) > threshold
