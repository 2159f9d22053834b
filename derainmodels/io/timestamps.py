"""Repairs missing, repeated and restarting timestamps."""

import math
from fractions import Fraction
from typing import Any

import av

# A larger step is a restart of the clock, as in concatenated recordings.
_MAX_REWIND_FRAMES, _MAX_GAP_SECONDS = 8, 10


def has_arbitrary_clock(container: Any) -> bool:
    """Whether timestamps may start anywhere and jump, as in a transport stream."""
    return bool(container.format.flags & av.format.Flags.ts_discont.value)


class TimestampRepairer:
    """Makes the times of one of `container`'s streams strictly increasing, and keeps valid ones."""

    def __init__(self, container: Any) -> None:
        self._max_gap = _MAX_GAP_SECONDS if has_arbitrary_clock(container) else math.inf
        self._previous: tuple[Fraction, Fraction] | None = None
        self._offset = Fraction(0)

    def repair_time(self, time: Fraction | None, duration: Fraction) -> Fraction:
        """Return the time of the next frame or packet, in seconds. `duration` must be positive."""
        if self._previous is None:
            repaired = time or Fraction(0)
        else:
            previous_time, previous_duration = self._previous
            expected = previous_time + previous_duration
            repaired = expected if time is None else time + self._offset
            if not -_MAX_REWIND_FRAMES * duration <= repaired - previous_time <= self._max_gap:
                self._offset += expected - repaired
                repaired = expected
            elif repaired <= previous_time:
                # Half a step, so that later times catch up and the streams stay synchronized.
                repaired = previous_time + previous_duration / 2
        self._previous = repaired, duration
        return repaired
