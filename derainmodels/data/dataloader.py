"""Generates batches in worker processes.

torch's DataLoader cannot be polled, needs space in /dev/shm, and turns a worker's error into a
traceback. Here the dataset and the batches travel through memory-mapped temporary files.
"""

import io
import itertools
import multiprocessing
import multiprocessing.resource_tracker
import os
import shutil
import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyvips
import torch
from torch import Tensor

from derainmodels.data.training_dataset import TrainingDataset
from derainmodels.errors import DerainError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_PREFETCH_BATCHES_PER_WORKER = 3

_worker_state: dict[str, Any] = {}


class BatchLoader:
    """Loads uint8 (N, C, H, W) batches in the order of `batch_indices`, in this process."""

    def __init__(self, dataset: TrainingDataset, batch_indices: Iterator[Sequence[int]]) -> None:
        self._dataset, self._batch_indices = dataset, batch_indices

    def get_batch(self) -> Tensor:
        """The next batch, waiting for it if necessary."""
        return torch.stack([self._dataset[index] for index in next(self._batch_indices)])

    def get_ready_batches(self) -> Iterator[Tensor]:
        """The batches that workers have finished. With no workers, one new batch."""
        yield self.get_batch()

    def close(self) -> None:
        pass


class ParallelBatchLoader(BatchLoader):
    """Prefetches batches in `worker_count` processes, each batch into a slot of a shared file."""

    def __init__(
        self,
        dataset: TrainingDataset,
        batch_indices: Iterator[Sequence[int]],
        worker_count: int,
    ) -> None:
        first_indices = next(batch_indices)
        super().__init__(dataset, itertools.chain([first_indices], batch_indices))
        self._directory = TemporaryDirectory(prefix="derain-loader-")
        directory = Path(self._directory.name)
        # In memory first: torch reports a failed write as a RuntimeError with no cause.
        torch.save(dataset, serialized := io.BytesIO())
        (directory / "dataset.pt").write_bytes(serialized.getbuffer())
        shape = (
            worker_count * _PREFETCH_BATCHES_PER_WORKER,
            len(first_indices),
            *dataset.sample_shape,
        )
        # Writing the zeros reserves the space: a full disk raises here, and not SIGBUS later.
        np.save(directory / "slots.npy", np.zeros(shape, np.uint8))
        self._slots = _map_slots(directory)
        self._pending: deque[tuple[int, Future[None]]] = deque()
        # The threads of libvips do not survive a fork.
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(worker_count, context, _initialize_worker, (directory,))
        self._other_children = set(multiprocessing.active_children())
        try:
            with _block_stop_signals():
                for slot_index in range(len(self._slots)):
                    self._submit_batch(slot_index)
        except BaseException:
            self.close()
            raise

    def get_batch(self) -> Tensor:
        slot_index, future = self._pending.popleft()
        try:
            future.result()
            batch = self._slots[slot_index].clone()
            self._submit_batch(slot_index)
        except BrokenProcessPool as error:
            raise DerainError(
                "a data loader worker died: it ran out of memory, or the calling script lacks "
                'an `if __name__ == "__main__":` guard'
            ) from error
        return batch

    def get_ready_batches(self) -> Iterator[Tensor]:
        for _ in range(len(self._pending)):
            if not self._pending[0][1].done():
                return
            yield self.get_batch()

    def close(self) -> None:
        # Workers block the SIGTERM with which the pool would end them, and hold nothing to save.
        for worker in set(multiprocessing.active_children()) - self._other_children:
            worker.kill()
        self._pool.shutdown()
        self._directory.cleanup()

    def _submit_batch(self, slot_index: int) -> None:
        future = self._pool.submit(_fill_slot, slot_index, next(self._batch_indices))
        self._pending.append((slot_index, future))


def open_batch_loader(
    dataset: TrainingDataset,
    batch_indices: Iterator[Sequence[int]],
    worker_count: int,
) -> closing[BatchLoader]:
    """`batch_indices` is infinite, and its items have equal lengths."""
    if worker_count == 0:
        return closing(BatchLoader(dataset, batch_indices))
    return closing(ParallelBatchLoader(dataset, batch_indices, worker_count))


@contextmanager
def _block_stop_signals() -> Iterator[None]:
    """Workers inherit the mask, so Ctrl-C cannot interrupt even their imports."""
    # Starting the resource tracker would unblock the signals.
    multiprocessing.resource_tracker.ensure_running()
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _map_slots(directory: Path) -> Tensor:
    return torch.from_numpy(np.load(directory / "slots.npy", mmap_mode="r+"))


def _initialize_worker(directory: Path) -> None:
    threading.Thread(target=_exit_with_parent, args=(directory,), daemon=True).start()
    torch.set_num_threads(1)
    pyvips.concurrency_set(1)
    _worker_state["dataset"] = torch.load(directory / "dataset.pt", weights_only=False, mmap=True)
    _worker_state["slots"] = _map_slots(directory)


def _exit_with_parent(directory: Path) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        shutil.rmtree(directory, ignore_errors=True)
        os._exit(1)


def _fill_slot(slot_index: int, sample_indices: Sequence[int]) -> None:
    for sample, index in zip(_worker_state["slots"][slot_index], sample_indices, strict=True):
        sample.copy_(_worker_state["dataset"][index])
