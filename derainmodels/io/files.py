"""Finds files, and writes them atomically."""

import fcntl
import hashlib
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from derainmodels.errors import DerainError

#: Receives a one-line description of something that was dropped, converted or damaged.
type Warn = Callable[[str], None]

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
TIFF_SUFFIXES = (".tif", ".tiff")
HEIC_SUFFIXES = (".heic", ".heif", ".hif")
WRITABLE_PHOTO_SUFFIXES = (*JPEG_SUFFIXES, ".png", *TIFF_SUFFIXES, ".webp", ".avif", *HEIC_SUFFIXES)
WRITABLE_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")

#: For each format that is read but not written, the nearest one that is.
SUBSTITUTE_SUFFIXES = {
    ".bmp": ".png",
    **dict.fromkeys((".mts", ".m2ts", ".ts", ".3gp", ".3g2", ".mpg", ".mpeg", ".flv"), ".mp4"),
    **dict.fromkeys((".h264", ".264", ".h265", ".265", ".hevc", ".y4m"), ".mp4"),
    **dict.fromkeys((".wmv", ".asf", ".ogv", ".vob", ".mxf", ".dv"), ".mkv"),
}
PHOTO_SUFFIXES = (*WRITABLE_PHOTO_SUFFIXES, ".bmp")
VIDEO_SUFFIXES = (
    *WRITABLE_VIDEO_SUFFIXES,
    *(suffix for suffix in SUBSTITUTE_SUFFIXES if suffix not in PHOTO_SUFFIXES),
)

_TEMPORARY_PREFIX = ".derain-partial-"
_logger = logging.getLogger(__name__)


class TruncatedVideoError(DerainError):
    """The file ends before the duration that its header states."""


@dataclass
class DirectoryListing:
    files: list[Path] = field(default_factory=list)
    #: The subdirectories that were not entered, with the reason.
    skipped: dict[Path, str] = field(default_factory=dict)
    unreadable: dict[Path, str] = field(default_factory=dict)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def sort_naturally(paths: Iterable[Path]) -> list[Path]:
    """Sort with runs of digits compared as numbers, so that 2.png precedes 10.png."""

    def get_key(path: Path) -> list[str | int]:
        parts = re.split(r"([0-9]+)", str(path))
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    return sorted(paths, key=get_key)


def list_directory(directory: Path, follow_aliases: bool = True) -> DirectoryListing:
    """List the non-hidden files below `directory`, sorted, without following symlink cycles.

    With `follow_aliases=False`, a symlink to a directory that is listed anyway is skipped too.
    """
    if not directory.is_dir():
        raise DerainError(f"{directory}: no such directory")
    listing, listed_roots = DirectoryListing(), [directory.resolve()]

    def record_error(error: OSError) -> None:
        listing.unreadable[Path(error.filename)] = f"cannot list the directory: {error.strerror}"

    def should_enter(path: Path) -> bool:
        if not path.is_symlink():
            return True
        target = path.resolve()
        ancestors = (directory / parent for parent in path.relative_to(directory).parents)
        if any(ancestor.resolve().is_relative_to(target) for ancestor in ancestors):
            listing.skipped[path] = "symlink cycle"
        elif not follow_aliases and any(map(target.is_relative_to, listed_roots)):
            listing.skipped[path] = f"symlink to {target}, which is already included"
        else:
            listed_roots.append(target)
        return path not in listing.skipped

    for parent, directories, names in directory.walk(on_error=record_error, follow_symlinks=True):
        directories[:] = [
            name for name in sorted(directories) if name[0] != "." and should_enter(parent / name)
        ]
        listing.files += [parent / name for name in names if name[0] != "."]
    listing.files.sort()
    return listing


def find_files(directory: Path, suffixes: Collection[str] = PHOTO_SUFFIXES) -> list[Path]:
    """Return the non-hidden files below `directory` that have one of `suffixes`, sorted."""
    listing = list_directory(directory)
    for path, reason in listing.unreadable.items():
        _logger.warning("%s: %s", path, reason)
    return [path for path in listing.files if path.suffix.lower() in suffixes]


@contextmanager
def write_atomically(path: Path, mode: int = 0o666, overwrite: bool = True) -> Iterator[Path]:
    """Yield a hidden temporary file, which is renamed to `path` only if the block succeeds.

    The temporary name depends only on `path`, and the file is locked while it is written. So a
    second writer is refused, and the file that a killed writer left is removed by the next one.

    Args:
        path: the file to create. Missing parent directories are created.
        mode: the permission bits, before the umask and those of a replaced file are applied.
        overwrite: whether an existing `path` may be replaced.
    """
    digest = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
    temporary_path = path.with_name(f"{_TEMPORARY_PREFIX}{digest}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            mode &= path.stat().st_mode | 0o600
        _remove_if_unlocked(temporary_path)
        with _create_locked(temporary_path, mode, path):
            try:
                if not overwrite and path.exists():
                    raise DerainError(f"{path}: another process created it during this run")
                yield temporary_path
                with temporary_path.open("rb+") as file:
                    os.fsync(file.fileno())
                temporary_path.replace(path)
            except BaseException:
                temporary_path.unlink(missing_ok=True)
                raise
    except OSError as error:
        raise DerainError(f"{path}: cannot write: {error.strerror or error}") from error


def remove_stale_temporary_files(directory: Path) -> None:
    """Remove what killed `write_atomically` calls left in `directory`."""
    for path in directory.glob(f"{_TEMPORARY_PREFIX}*"):
        _remove_if_unlocked(path)


def _try_lock(descriptor: int, path: Path) -> bool:
    """Lock an open file. False if another process holds it, or has renamed or removed `path`."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some cluster file systems have no locks.
    return path.exists() and os.path.samestat(os.fstat(descriptor), path.stat())


def _remove_if_unlocked(path: Path) -> None:
    with suppress(OSError), path.open("rb+") as file:
        if _try_lock(file.fileno(), path):
            path.unlink()


@contextmanager
def _create_locked(temporary_path: Path, mode: int, path: Path) -> Iterator[None]:
    conflict = DerainError(f"{path}: another process is writing it")
    try:
        descriptor = os.open(temporary_path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode)
    except FileExistsError:
        raise conflict from None
    try:
        if not _try_lock(descriptor, temporary_path):
            raise conflict
        yield
    finally:
        os.close(descriptor)
