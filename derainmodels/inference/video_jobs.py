"""Derains a video file or a directory of frames, in constant memory."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, islice

from torch import Tensor
from tqdm import tqdm

from derainmodels.errors import DerainError
from derainmodels.inference.derainer import Derainer
from derainmodels.inference.jobs import Job, Outcome, RunSettings, Status
from derainmodels.inference.pipeline import consume_in_background, pair_with_results, prefetch_items
from derainmodels.inference.temporal import derain_clip
from derainmodels.io.frame_sequence import FrameSequence
from derainmodels.io.video_filters import conform_frames
from derainmodels.io.video_frame import Frame
from derainmodels.io.video_reader import VideoReader, describe_frame_limit
from derainmodels.io.video_writer import Clip, VideoEncoding, VideoWriter, open_video_writer

#: A frame and its processed pixels, or None if they are unchanged.
type FrameResult = tuple[Frame, Tensor | None]


def run_video_job(derainer: Derainer, job: Job, settings: RunSettings, outcome: Outcome) -> None:
    """Write the job's outputs, and record the status and messages in `outcome`."""
    clip: Clip
    if job.frame_paths:
        clip = FrameSequence(job.frame_paths, settings.frame_rate, settings.start, settings.end)
    else:
        clip = VideoReader(job.source, settings.start, settings.end, outcome.add_message)
    frame_count, first = clip.count_frames(), next(iter(clip), None)
    if first is None and clip.is_trimmed:
        raise DerainError("has no decodable frames in the time range")
    if first is None:
        # FFmpeg rejects a far larger frame without always reporting its size.
        raise DerainError(f"has no decodable frames within {describe_frame_limit()}")
    suffix = job.target.suffix.lower()
    encoding = VideoEncoding.select(first, suffix, settings.codec, settings.crf)
    # These apply only if the frames are encoded.
    warnings: dict[str, None] = {}
    read_frames = partial(conform_frames, clip, first, encoding.is_interlaced, warnings.setdefault)

    with ExitStack() as stack:
        # Creating the files first reports an unwritable output before any work.
        paths = {k: stack.enter_context(job.write_output(v)) for k, v in job.output_paths.items()}
        frames = stack.enter_context(closing(prefetch_items(map(_load_pixels, read_frames()))))
        progress = tqdm(
            _derain_frames(derainer, frames, settings),
            job.source.name,
            frame_count,
            leave=False,
            disable=None if settings.show_progress else True,
            unit="frame",
        )
        results = _record_changes(stack.enter_context(progress), outcome)
        if derainer.strength > 0 and _can_copy(job, settings, clip):
            # Nothing is encoded until a frame changes. The earlier ones are then decoded again.
            changes = ((index, x) for index, x in enumerate(results) if x[1] is not None)
            if (change := next(changes, None)) is None:
                shutil.copyfile(job.source, paths[""])
                outcome.add_message("no rain detected; copied unchanged")
                return
            earlier = ((frame, None) for frame in islice(read_frames(), change[0]))
            results = chain(earlier, [change[1]], results)

        writers: dict[str, VideoWriter] = {}
        for name, path in paths.items():
            template, selected = first, encoding
            if name == "compare":
                template = first.create_comparison(first.pixels)
                selected = VideoEncoding.select(template, suffix, settings.codec, settings.crf)
            writer = open_video_writer(
                path, clip, template, selected, settings.strip_metadata, warnings.setdefault
            )
            writers[name] = stack.enter_context(writer)
        consume_in_background(results, partial(_write_result, writers))
    if derainer.strength == 0:
        outcome.status = Status.WRITTEN
    if outcome.status == Status.UNCHANGED:
        outcome.add_message("no rain detected; only re-encoded")
    for warning in warnings:
        outcome.add_message(warning)


def _load_pixels(frame: Frame) -> Frame:
    _ = frame.pixels  # Cached, so that the decoding thread converts the colors.
    return frame


def _derain_frames(
    derainer: Derainer, frames: Iterable[Frame], settings: RunSettings
) -> Iterator[FrameResult]:
    def derain_pixels(inputs: Iterator[Tensor]) -> Iterator[Tensor]:
        if settings.temporal:
            return derain_clip(derainer, inputs, lookahead=settings.lookahead)
        return (result.pixels for result in derainer.process_frames(inputs))

    for frame, pixels in pair_with_results(frames, lambda frame: frame.pixels, derain_pixels):
        yield frame, None if pixels is frame.pixels else pixels


def _record_changes(results: Iterable[FrameResult], outcome: Outcome) -> Iterator[FrameResult]:
    outcome.status = Status.UNCHANGED
    for frame, pixels in results:
        if pixels is not None:
            outcome.status = Status.WRITTEN
        yield frame, pixels


def _can_copy(job: Job, settings: RunSettings, clip: Clip) -> bool:
    """Whether the source's own bytes are the right output, if no frame changes."""
    return (
        isinstance(clip, VideoReader)
        and job.source.suffix.lower() == job.target.suffix.lower()
        and list(job.output_paths) == [""]
        and not (clip.is_trimmed or settings.strip_metadata)
        and (settings.codec, settings.crf) == (None, None)
    )


def _write_result(writers: dict[str, VideoWriter], result: FrameResult) -> None:
    frame, pixels = result
    if "compare" in writers:
        comparison = frame.create_comparison(frame.pixels if pixels is None else pixels)
        writers["compare"].write_frame(comparison)
    if "" in writers:
        writers[""].write_frame(frame, pixels)
