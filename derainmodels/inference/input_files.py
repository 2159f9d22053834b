"""Decides which of the files that a run is given are its inputs."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from derainmodels.inference.jobs import Outcome, Status
from derainmodels.io.files import PHOTO_SUFFIXES, VIDEO_SUFFIXES, list_directory

MEDIA_SUFFIXES = PHOTO_SUFFIXES + VIDEO_SUFFIXES

_SIDECAR_SUFFIXES = (".xmp", ".aae", ".thm", ".lrv", ".lrf", ".pp3", ".dop", ".modd", ".moff")
_SIDECAR_NAMES = ("thumbs.db", "desktop.ini")
# These are sidecars only if they are named after a photo or a video.
_COMPANION_SUFFIXES = (".json", ".xml", ".txt", ".srt", ".vtt", ".gpx")


@dataclass
class InputFinder:
    #: What was passed over, other than hidden files and sidecars.
    outcomes: list[Outcome] = field(default_factory=list)

    def list_files(self, directory: Path) -> list[Path]:
        listing = list_directory(directory, follow_aliases=False)
        for path, reason in listing.skipped.items():
            self.skip_path(path, reason)
        for path, reason in listing.unreadable.items():
            self.outcomes.append(Outcome(path, Status.FAILED, [f"{path}: {reason}"]))
        return listing.files

    def select_media(
        self, paths: Iterable[Path], suffixes: Collection[str] = MEDIA_SUFFIXES
    ) -> list[Path]:
        """Return the regular files among `paths` that have one of `suffixes`."""
        paths = list(paths)
        media = [path for path in paths if path.suffix.lower() in suffixes]
        companions = {*media, *(path.with_suffix("") for path in media)}
        selected = []
        for path in paths:
            if path.suffix.lower() not in suffixes:
                if not _is_sidecar(path, companions):
                    self.skip_path(path, "unsupported file type")
            elif not path.is_file():
                self.skip_path(path, "not a readable regular file")
            else:
                selected.append(path)
        return selected

    def skip_path(self, path: Path, reason: str) -> None:
        self.outcomes.append(Outcome.create_skipped(path, reason))


def _is_sidecar(path: Path, companions: set[Path]) -> bool:
    suffix = path.suffix.lower()
    if suffix in _SIDECAR_SUFFIXES or path.name.lower() in _SIDECAR_NAMES:
        return True
    return suffix in _COMPANION_SUFFIXES and path.with_suffix("") in companions
