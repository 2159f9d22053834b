"""The paths of a run, and the lock that gives it a single writer."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from derainmodels.errors import DerainError


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoint.pt"
        self.last_good_checkpoint = path / "checkpoint-last-good.pt"
        self.weights = path / "model.safetensors"
        self.last_weights = path / "last.safetensors"
        self.pseudo_labels = path / ".pseudo_labels"

    def check_empty(self) -> None:
        """Hidden files do not count: they are all that a run leaves before its first checkpoint."""
        if self.path.exists() and any(not x.name.startswith(".") for x in self.path.iterdir()):
            raise DerainError(
                f"{self.path}: is not empty; resume its run or choose another output directory"
            )

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise DerainError(f"{self.path}: another run is using it") from None
        try:
            yield
        finally:
            lock.release()
