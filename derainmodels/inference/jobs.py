"""The unit of work on files, its settings and its outcome."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from enum import StrEnum, auto
from fractions import Fraction
from pathlib import Path

from derainmodels.errors import DerainError, summarize_error
from derainmodels.io.files import write_atomically


@dataclass(frozen=True)
class Job:
    #: A photo, a video, or the directory that holds `frame_paths`.
    source: Path
    target: Path
    #: The further outputs beside `target`: "compare", and the names of maps.
    extras: tuple[str, ...] = ()
    frame_paths: tuple[Path, ...] = ()
    overwrite: bool = False
    #: The outputs that exist and are left as they are.
    kept_outputs: frozenset[Path] = frozenset()

    @property
    def output_paths(self) -> dict[str, Path]:
        """The outputs to write, by the name of the extra; `target` has the empty name."""
        suffix = self.target.suffix
        paths = {name: self.target.with_suffix(f".{name}{suffix}") for name in self.extras}
        paths = {"": self.target} | paths
        return {name: path for name, path in paths.items() if path not in self.kept_outputs}

    def write_output(self, path: Path) -> AbstractContextManager[Path]:
        """Return `write_atomically` for an output, which is no more readable than the source."""
        mode = 0o666
        for source in self.frame_paths or [self.source]:
            mode &= source.stat().st_mode
        return write_atomically(path, mode | 0o600, self.overwrite)


@dataclass(frozen=True)
class RunSettings:
    strip_metadata: bool = False
    #: Whether neighbouring frames are fused, and how many later ones may be read.
    temporal: bool = True
    lookahead: int = 2
    #: Whether the photos of each directory are the frames of one clip.
    photos_are_frames: bool = False
    #: The frame rate of a video that is made from image files.
    frame_rate: Fraction = Fraction(25)
    codec: str | None = None
    crf: int | None = None
    #: The time range of video, in seconds.
    start: float = 0
    end: float = math.inf
    show_progress: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.start < self.end:
            raise DerainError(f"expected 0 <= start < end, not start={self.start}, end={self.end}")


class Status(StrEnum):
    WRITTEN = auto()
    #: Written too, but no rain was detected.
    UNCHANGED = auto()
    SKIPPED = auto()
    FAILED = auto()


@dataclass
class Outcome:
    source: Path
    status: Status = Status.WRITTEN
    #: One-line messages, each of which names a file.
    messages: list[str] = field(default_factory=list)
    error_type: type[Exception] | None = None

    @classmethod
    def create_skipped(cls, source: Path, reason: str) -> "Outcome":
        return cls(source, Status.SKIPPED, [f"{source}: skipped: {reason}"])

    def add_message(self, text: str) -> None:
        if (message := f"{self.source}: {text}") not in self.messages:
            self.messages.append(message)

    @contextmanager
    def record_failure(self, job: Job) -> Iterator[None]:
        """Turn any exception into a failed outcome, so that one file cannot end a batch."""
        try:
            yield
        except Exception as error:
            self.set_error(job, error)

    def set_error(self, job: Job, error: Exception) -> None:
        text, paths = _describe_error(error), (job.source, *job.output_paths.values())
        is_named = text.startswith(tuple(f"{path}:" for path in paths))
        self.messages = [text if is_named else f"{job.source}: {text}"]
        self.status, self.error_type = Status.FAILED, type(error)


def _describe_error(error: Exception) -> str:
    if isinstance(error, DerainError):
        return str(error)
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return "out of memory"
    return summarize_error(error)
