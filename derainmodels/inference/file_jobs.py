"""Runs a plan's jobs. A job that fails is reported, and the others continue."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

from derainmodels.errors import DerainError, require_extra
from derainmodels.inference.derainer import Derainer
from derainmodels.inference.jobs import Job, Outcome, RunSettings, Status
from derainmodels.inference.output_paths import OutputExistsError, Plan, plan_jobs
from derainmodels.inference.photo_jobs import run_photo_jobs
from derainmodels.io.files import SUBSTITUTE_SUFFIXES, is_video, remove_stale_temporary_files

_logger = logging.getLogger(__name__)


def run_jobs(
    derainer: Derainer, plan: Plan, settings: RunSettings, report: Callable[[Outcome], None]
) -> None:
    """Call `report`, on any thread, once for each job and for each path that is passed over."""
    for directory in {job.target.parent for job in plan.jobs}:
        remove_stale_temporary_files(directory)
    for outcome in plan.outcomes:
        report(outcome)
    # A clip's finished frames are still needed, as the neighbours of the others.
    open_clips = {job.source.parent for job in plan.jobs if job.output_paths}
    is_clip = settings.photos_are_frames and settings.temporal
    jobs: dict[Path, Job] = {}
    for job in plan.jobs:
        is_neighbour = is_clip and job.source.parent in open_clips and not is_video(job.target)
        if job.output_paths or is_neighbour:
            jobs[job.source] = job
        else:
            report(Outcome.create_skipped(job.source, f"{job.target} exists"))

    is_hidden = not settings.show_progress or len(jobs) < 2
    with tqdm(total=len(jobs), unit="file", leave=False, disable=is_hidden or None) as progress:

        def finish_job(outcome: Outcome) -> None:
            source, target = outcome.source, jobs[outcome.source].target
            is_substitute = SUBSTITUTE_SUFFIXES.get(source.suffix.lower()) == target.suffix
            if is_substitute and outcome.status in (Status.WRITTEN, Status.UNCHANGED):
                outcome.add_message(f"{source.suffix} is read but not written; wrote {target}")
            progress.update()
            report(outcome)

        photo_jobs = [job for job in jobs.values() if not is_video(job.target)]
        run_photo_jobs(derainer, photo_jobs, settings, finish_job)
        for job in jobs.values():
            if is_video(job.target):
                finish_job(_run_video_job(derainer, job, settings))


def derain_path(
    derainer: Derainer,
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Path:
    """Derain a photo, a video or a directory, and return the output's path.

    The default output is `NAME-derained`, beside the source. Messages are logged as warnings.

    Raises:
        DerainError: naming each file that failed, after the others are written.
    """
    source = Path(source)
    if output is None:
        named = source.resolve() if source.is_dir() else source
        stem, suffix = (named.name, "") if source.is_dir() else (named.stem, named.suffix)
        output = named.with_name(f"{stem}-derained{suffix}")
    try:
        plan = plan_jobs([source], Path(output), "overwrite" if overwrite else "refuse")
    except OutputExistsError as error:
        raise DerainError(f"{error}; pass overwrite=True to replace it") from None
    failures: list[str] = []

    def report(outcome: Outcome) -> None:
        if outcome.status == Status.FAILED:
            failures.extend(outcome.messages)
        else:
            for message in outcome.messages:
                _logger.warning("%s", message)

    run_jobs(derainer, plan, RunSettings(), report)
    if failures:
        raise DerainError("\n".join(failures))
    return plan.jobs[0].target if plan.jobs[0].source == source else Path(output)


def _run_video_job(derainer: Derainer, job: Job, settings: RunSettings) -> Outcome:
    outcome = Outcome(job.source)
    with outcome.record_failure(job), require_extra("video"):
        from derainmodels.inference.video_jobs import run_video_job

        run_video_job(derainer, job, settings, outcome)
    return outcome
