"""Moves batches to a device, runs a function there, and brings its outputs back."""

import threading
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from derainmodels.runtime.cuda_graphs import GraphCache, Outputs

#: Waits for the outputs of a submitted batch.
type PendingOutputs = Callable[[], Outputs]

# Beyond one 4K frame, launch overhead is negligible and a graph would hold gigabytes.
_MAX_GRAPH_PIXELS = 4096 * 2160


class Executor:
    """Runs each batch synchronously."""

    #: How many batches a caller should submit ahead of the one that it waits for.
    queue_depth = 0

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def submit(
        self, function: Callable[..., Outputs], images: Sequence[Tensor], *options: Hashable
    ) -> PendingOutputs:
        """Start `function(batch, *options)` on (C, H, W) images. Outputs go to their device."""
        outputs = function(stack_images([x.to(self.device) for x in images]), *options)
        return lambda: {name: x.to(images[0].device) for name, x in outputs.items()}


class CudaExecutor(Executor):
    """Replays CUDA graphs, and overlaps them with transfers through pinned memory."""

    queue_depth = 1

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.graph_cache = GraphCache()
        self._upload_stream = torch.cuda.Stream(device)
        self._download_stream = torch.cuda.Stream(device)
        # Graphs have static buffers, so calls from other threads or streams must not overlap.
        self._lock, self._computed = threading.Lock(), torch.cuda.Event()

    def submit(
        self, function: Callable[..., Outputs], images: Sequence[Tensor], *options: Hashable
    ) -> PendingOutputs:
        with self._lock, torch.cuda.device(self.device):
            stream = torch.cuda.current_stream()
            batch = stack_images([self._upload(x, stream) for x in images])
            stream.wait_event(self._computed)
            if batch.numel() // batch.shape[1] <= _MAX_GRAPH_PIXELS:
                outputs = self.graph_cache.run(function, batch, *options)
            else:
                outputs = function(batch, *options)
            self._computed.record(stream)
            if images[0].is_cpu:
                return self._download(outputs)
        return lambda: {name: x.to(images[0].device) for name, x in outputs.items()}

    def _upload(self, image: Tensor, compute_stream: torch.cuda.Stream) -> Tensor:
        if not image.is_cpu:
            return image.to(self.device)
        # Always a copy, since the caller may reuse its buffer before the transfer has run.
        pinned = _allocate_pinned(image).copy_(image)
        with torch.cuda.stream(self._upload_stream):
            uploaded = pinned.to(self.device, non_blocking=True)
        compute_stream.wait_stream(self._upload_stream)
        uploaded.record_stream(compute_stream)
        return uploaded

    def _download(self, outputs: Outputs) -> PendingOutputs:
        stream, downloaded = self._download_stream, {}
        stream.wait_event(self._computed)
        with torch.cuda.stream(stream):
            for name, x in outputs.items():
                downloaded[name] = _allocate_pinned(x).copy_(x, non_blocking=True)
                x.record_stream(stream)
        finished = stream.record_event()

        def wait_for_outputs() -> Outputs:
            finished.synchronize()
            return downloaded

        return wait_for_outputs


def create_executor(device: torch.device) -> Executor:
    return CudaExecutor(device) if device.type == "cuda" else Executor(device)


def stack_images(images: Sequence[Tensor]) -> Tensor:
    """(C, H, W) images as an (N, C, H, W) batch, keeping an interleaved layout."""
    is_interleaved = images[0].stride(0) == 1
    samples = [x.permute(1, 2, 0) if is_interleaved else x for x in images]
    batch = samples[0][None] if len(samples) == 1 else torch.stack(samples)
    return batch.permute(0, 3, 1, 2) if is_interleaved else batch


def _allocate_pinned(template: Tensor) -> Tensor:
    # Equal strides make the transfer one memcpy. Torch caches and reuses pinned blocks.
    return torch.empty_like(template, device="cpu", pin_memory=True)
