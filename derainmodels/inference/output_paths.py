"""Decides where each input's result goes, before anything is written."""

import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from derainmodels.errors import DerainError
from derainmodels.inference.input_files import MEDIA_SUFFIXES, InputFinder
from derainmodels.inference.jobs import Job, Outcome
from derainmodels.io import files

type ExistingPolicy = Literal["refuse", "overwrite", "skip"]

#: In an output directory inside an input directory, this file tells results from originals.
MANIFEST_NAME = ".derain-outputs.json"


class OutputExistsError(DerainError):
    """An output exists, and the policy is "refuse"."""


@dataclass(frozen=True)
class Plan:
    #: A job whose outputs all exist and are kept has no `output_paths`.
    jobs: list[Job]
    #: The files and directories that were passed over.
    outcomes: list[Outcome]


def plan_jobs(
    inputs: Sequence[Path],
    output: Path,
    existing: ExistingPolicy = "refuse",
    extras: tuple[str, ...] = (),
) -> Plan:
    """Plan a job for each photo and video. Raises if any of them could lose a file."""
    inputs, finder = list(dict.fromkeys(inputs)), InputFinder()
    for path in inputs:
        if not path.exists():
            raise DerainError(f"{path}: no such file or directory")
    roots = [path.resolve() for path in inputs if path.is_dir()]
    has_manifest, results = False, set[Path]()
    if _names_one_file(inputs, output):
        jobs, roots = [_plan_single_output(inputs, output, finder)], []
    else:
        has_manifest = any(root in output.resolve().parents for root in roots)
        results = _read_manifest(output) if has_manifest else results
        jobs = _plan_directory_output(inputs, output, results, finder)
    video_extras = tuple(name for name in extras if name == "compare")
    jobs = [replace(x, extras=video_extras if files.is_video(x.target) else extras) for x in jobs]
    _check_outputs(jobs, existing, roots, results)
    jobs = [_apply_policy(job, existing) for job in jobs]
    if has_manifest:
        _write_manifest(output, results.union(*(job.output_paths.values() for job in jobs)))
    return Plan(jobs, finder.outcomes)


def _names_one_file(inputs: list[Path], output: Path) -> bool:
    if output.is_dir():
        return False
    # A name such as clean.gif is refused for its suffix, not made a directory.
    is_like_file = len(inputs) == 1 and inputs[0].is_file() and output.suffix[1:].isalpha()
    return is_like_file or output.exists() or output.suffix.lower() in MEDIA_SUFFIXES


def _plan_single_output(inputs: list[Path], output: Path, finder: InputFinder) -> Job:
    source, frame_paths = inputs[0], []
    if len(inputs) > 1 or (source.is_dir() and not files.is_video(output)):
        raise DerainError(f"{output}: names one file, but several inputs need a directory")
    if source.is_dir():
        frame_paths = finder.select_media(finder.list_files(source), files.PHOTO_SUFFIXES)
        if (directory_count := len({path.parent for path in frame_paths})) != 1:
            raise DerainError(f"{source}: expected frames in 1 directory, not {directory_count}")
    elif source.suffix.lower() == output.suffix.lower():
        output = _substitute_suffix(output)
    # A source with an unknown suffix is taken to be of the output's kind.
    is_known = source.is_file() and source.suffix.lower() in MEDIA_SUFFIXES
    is_video = files.is_video(source if is_known else output)
    suffixes = files.WRITABLE_VIDEO_SUFFIXES if is_video else files.WRITABLE_PHOTO_SUFFIXES
    if output.suffix.lower() not in suffixes:
        raise DerainError(f"{output}: the name must end in {', '.join(suffixes)}")
    return Job(source, output, frame_paths=tuple(files.sort_naturally(frame_paths)))


def _plan_directory_output(
    inputs: list[Path], output: Path, results: set[Path], finder: InputFinder
) -> list[Job]:
    targets = {x: output / x.name for x in finder.select_media(x for x in inputs if not x.is_dir())}
    for directory in filter(Path.is_dir, inputs):
        root = output if len(inputs) == 1 else output / directory.resolve().name
        holds_output = directory.resolve() in output.resolve().parents
        for path in finder.select_media(finder.list_files(directory)):
            if not (holds_output and output.resolve() in path.resolve().parents):
                targets[path] = root / path.relative_to(directory)
            elif output / path.resolve().relative_to(output.resolve()) not in results:
                finder.skip_path(path, "it is in the output directory")
    if not targets:
        raise DerainError(f"{', '.join(map(str, inputs))}: holds no supported photos or videos")
    jobs, claimed = [], {_normalize_path(target) for target in targets.values()}
    for source, target in targets.items():
        substitute = _substitute_suffix(target)
        if substitute != target and _normalize_path(substitute) in claimed:
            substitute = target.with_name(target.name + substitute.suffix)  # a.bmp beside a.png
        claimed.add(_normalize_path(substitute))
        jobs.append(Job(source, substitute))
    return jobs


def _substitute_suffix(path: Path) -> Path:
    return path.with_suffix(files.SUBSTITUTE_SUFFIXES.get(path.suffix.lower(), path.suffix))


def _check_outputs(
    jobs: list[Job], existing: ExistingPolicy, input_roots: list[Path], results: set[Path]
) -> None:
    sources = {_get_file_id(path) for job in jobs for path in (job.source, *job.frame_paths)}
    claimed: dict[str, Path] = {}
    for job in jobs:
        for path in job.output_paths.values():
            if (other := claimed.setdefault(_normalize_path(path), job.source)) != job.source:
                raise DerainError(f"{other} and {job.source} would both write {path}")
            if not path.exists():
                continue
            if _get_file_id(path) in sources:
                raise DerainError(f"{path}: is an input, and inputs are never overwritten")
            if path not in results and any(map(path.resolve().is_relative_to, input_roots)):
                if existing != "skip":
                    raise DerainError(
                        f"{path}: is in an input directory and is not an earlier result, "
                        "so it is never overwritten"
                    )
            elif existing == "refuse":
                raise OutputExistsError(f"{path}: exists")


def _apply_policy(job: Job, existing: ExistingPolicy) -> Job:
    kept = filter(Path.exists, job.output_paths.values()) if existing == "skip" else ()
    return replace(job, overwrite=existing == "overwrite", kept_outputs=frozenset(kept))


def _read_manifest(output: Path) -> set[Path]:
    path = output / MANIFEST_NAME
    try:
        return {output / name for name in json.loads(path.read_text())} if path.exists() else set()
    except (ValueError, TypeError) as error:
        raise DerainError(f"{path}: expected a JSON list of file names") from error


def _write_manifest(output: Path, results: set[Path]) -> None:
    names = sorted(path.relative_to(output).as_posix() for path in results)
    with files.write_atomically(output / MANIFEST_NAME) as temporary_path:
        temporary_path.write_text(json.dumps(names, indent=0))


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _normalize_path(path: Path) -> str:
    """Return a key that is equal for names that some file systems take to be the same."""
    return unicodedata.normalize("NFC", str(path.resolve())).casefold()
