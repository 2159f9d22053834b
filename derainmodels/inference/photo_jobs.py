"""Derains photo files, decoding and encoding on threads while the network runs."""

import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from derainmodels.errors import DerainError
from derainmodels.inference.derainer import Derainer
from derainmodels.inference.jobs import Job, Outcome, RunSettings, Status
from derainmodels.inference.pipeline import consume_in_background, pair_with_results, prefetch_items
from derainmodels.inference.temporal import derain_clip
from derainmodels.io import hdr
from derainmodels.io.files import HEIC_SUFFIXES, JPEG_SUFFIXES, TIFF_SUFFIXES, sort_naturally
from derainmodels.io.images import Photo, read_photo, to_vips_image
from derainmodels.io.photo_encoder import encode_photo
from derainmodels.io.photo_metadata import PhotoMetadata, read_metadata
from derainmodels.io.pixel_formats import from_unit_range

type Report = Callable[[Outcome], None]

# The maps of a rain-free photo are computed at about this many pixels.
_MAP_PIXELS = 1_000_000


@dataclass
class _PhotoTask:
    job: Job
    outcome: Outcome
    photo: Photo
    metadata: PhotoMetadata
    #: The processed counterpart of `network_input`, or that itself if it is rain-free.
    result: Tensor | None = None
    maps: dict[str, Tensor] = field(default_factory=dict)

    @cached_property
    def network_input(self) -> Tensor:
        """The color channels, with HDR tone-mapped."""
        colors, transfer = (
            self.photo.pixels[: self.photo.color_channel_count],
            self.metadata.cicp[1],
        )
        if transfer not in hdr.HDR_TRANSFERS:
            return colors
        return torch.from_numpy(hdr.convert_to_sdr(colors.numpy(), transfer))


def run_photo_jobs(
    derainer: Derainer, jobs: Sequence[Job], settings: RunSettings, report: Report
) -> None:
    """Run each job, and pass its outcome to `report`, which may be called on any thread."""

    def write_outputs(task: _PhotoTask) -> None:
        if task.outcome.status != Status.FAILED:
            with task.outcome.record_failure(task.job):
                _write_outputs(task, settings)
        report(task.outcome)

    if not (settings.photos_are_frames and settings.temporal):
        with closing(prefetch_items(_read_photos(jobs, settings, report))) as tasks:
            consume_in_background(map(partial(_derain_photo, derainer), tasks), write_outputs)
        return
    for clip_jobs in _group_into_clips(jobs):
        with closing(prefetch_items(_read_photos(clip_jobs, settings, report))) as tasks:
            consume_in_background(_derain_frames(derainer, tasks, settings), write_outputs)


def _group_into_clips(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    by_source = {job.source: job for job in jobs}
    sources = sorted(sort_naturally(by_source), key=lambda path: path.parent)
    for _, group in groupby(sources, lambda path: path.parent):
        yield [by_source[source] for source in group]


def _read_photos(
    jobs: Iterable[Job], settings: RunSettings, report: Report
) -> Iterator[_PhotoTask]:
    for job in jobs:
        outcome = Outcome(job.source)
        with outcome.record_failure(job):
            photo = read_photo(job.source)
            if photo.cmyk and settings.photos_are_frames:
                raise DerainError("is CMYK, but a clip's frames must be grey or RGB")
            metadata = read_metadata(job.source, photo.header)
        if outcome.status == Status.FAILED:
            report(outcome)
        else:
            yield _PhotoTask(job, outcome, photo, metadata)


def _derain_photo(derainer: Derainer, task: _PhotoTask) -> _PhotoTask:
    with task.outcome.record_failure(task.job):
        pixels, cmyk = task.network_input, task.photo.cmyk
        result = derainer.process_pixels(pixels, cmyk)
        task.result, task.maps = result.pixels if result.scales else pixels, result.maps
        if not result.scales and set(task.job.extras) - {"compare"}:
            scale = max(1, math.sqrt(pixels[0].numel() / _MAP_PIXELS))
            task.maps = derainer.process_pixels(pixels, cmyk, [scale]).maps
    return task


def _derain_frames(
    derainer: Derainer, tasks: Iterator[_PhotoTask], settings: RunSettings
) -> Iterator[_PhotoTask]:
    """Yield every task, failing those that were in flight whenever the temporal stage raises."""
    in_flight: list[_PhotoTask] = []

    def get_input(task: _PhotoTask) -> Tensor:
        in_flight.append(task)
        return task.network_input

    transform = partial(derain_clip, derainer, lookahead=settings.lookahead)
    while True:
        try:
            for task, result in pair_with_results(tasks, get_input, transform):
                task.result = result
                yield in_flight.pop(0)
            return
        except Exception as error:
            if not in_flight:
                raise
            while in_flight:
                task = in_flight.pop(0)
                task.outcome.set_error(task.job, error)
                yield task


def _write_outputs(task: _PhotoTask, settings: RunSettings) -> None:
    job, photo, outcome = task.job, task.photo, task.outcome
    metadata = task.metadata.strip_tags() if settings.strip_metadata else task.metadata
    is_rain_free = task.result is task.network_input
    pixels = photo.pixels if is_rain_free else _merge_result(task)
    suffix = job.target.suffix.lower()
    can_copy = (
        is_rain_free
        and _is_same_format(job.source.suffix.lower(), suffix)
        and photo.orientation == 1
        and not settings.strip_metadata
    )
    if not job.output_paths:
        outcome.status = Status.SKIPPED
        outcome.add_message(f"skipped: {job.target} exists")
    elif is_rain_free:
        outcome.status = Status.UNCHANGED
        action = "copied unchanged" if can_copy else "only re-encoded"
        outcome.add_message(f"no rain detected; {action}")
    for name, path in job.output_paths.items():
        with job.write_output(path) as temporary_path:
            if name:
                data = _encode_extra(name, task, pixels, metadata, suffix)
            elif can_copy:
                shutil.copyfile(job.source, temporary_path)
                continue
            else:
                result = replace(photo, pixels=pixels)
                data = encode_photo(result, metadata, suffix, outcome.add_message)
            temporary_path.write_bytes(data)


def _is_same_format(*suffixes: str) -> bool:
    synonyms = (JPEG_SUFFIXES, TIFF_SUFFIXES, HEIC_SUFFIXES, suffixes[:1])
    return any(set(suffixes) <= set(group) for group in synonyms)


def _merge_result(task: _PhotoTask) -> Tensor:
    """Return the photo's pixels with the result's colors, in the photo's own transfer function."""
    assert task.result is not None
    pixels, colors, transfer = task.photo.pixels, task.result, task.metadata.cicp[1]
    if transfer in hdr.HDR_TRANSFERS:
        signal = pixels[: len(colors)].numpy()
        colors = torch.from_numpy(hdr.convert_to_hdr(colors.numpy(), signal, transfer))
    return colors if len(colors) == len(pixels) else torch.cat([colors, pixels[len(colors) :]])


def _encode_extra(
    name: str, task: _PhotoTask, pixels: Tensor, metadata: PhotoMetadata, suffix: str
) -> bytes:
    if name == "compare":
        photo = replace(task.photo, pixels=torch.cat([task.photo.pixels, pixels], 2))
        metadata = replace(metadata, header=metadata.header.copy())
        metadata.header.remove("gainmap-data")
    else:
        values = functional.interpolate(task.maps[name][None], pixels.shape[1:], mode="bilinear")
        levels = from_unit_range(values[0]).cpu()
        photo = Photo(levels, to_vips_image(levels))
        metadata = PhotoMetadata(photo.header)
    return encode_photo(photo, metadata, suffix, lambda message: None)
