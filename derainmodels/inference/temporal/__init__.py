"""The temporal stage: derains video from neighbouring frames, with any model."""

from derainmodels.inference.temporal.api import derain_clip, derain_frames

__all__ = ["derain_clip", "derain_frames"]
