"""A ring buffer of samples on the training device, for when steps outrun the loader."""

import torch
from torch import Tensor

from derainmodels.data.dataloader import BatchLoader
from derainmodels.errors import DerainError


def copy_to_device(samples: Tensor, device: torch.device) -> Tensor:
    """Queue the transfer without waiting for the device."""
    if device.type == "cuda" and samples.is_cpu:
        samples = samples.pin_memory()
    return samples.to(device, non_blocking=True)


class SampleBuffer:
    """Holds the newest `capacity` samples of `loader`, and draws random batches from them."""

    def __init__(self, loader: BatchLoader, capacity: int, device: torch.device, seed: int) -> None:
        batch = loader.get_batch()
        self._loader, self._batch_size, self._device = loader, len(batch), device
        shape = (-(-capacity // len(batch)) * len(batch), *batch.shape[1:])
        try:
            self._samples = torch.empty(shape, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            raise DerainError(
                f"data.buffer = {capacity} needs {capacity * batch[0].nbytes / 2**30:.1f} GiB, "
                f"which {device} cannot allocate"
            ) from error
        self._generator = torch.Generator(device).manual_seed(seed)
        #: The number of samples received from the loader, overwritten ones included.
        self.received_count = 0
        self._insert_batch(batch)

    def get_batch(self) -> Tensor:
        """Insert the loader's finished batches, and draw one. This never waits for a worker."""
        for batch in self._loader.get_ready_batches():
            self._insert_batch(batch)
        indices = torch.randint(
            min(self.received_count, len(self._samples)),
            (self._batch_size,),
            generator=self._generator,
            device=self._device,
        )
        flips = torch.rand(len(indices), 1, 1, 1, generator=self._generator, device=self._device)
        batch = self._samples.index_select(0, indices)
        return torch.where(flips < 0.5, batch.flip(3), batch)

    def _insert_batch(self, batch: Tensor) -> None:
        start = self.received_count % len(self._samples)
        self._samples[start : start + len(batch)] = copy_to_device(batch, self._device)
        self.received_count += len(batch)
