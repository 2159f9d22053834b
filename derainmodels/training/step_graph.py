"""Replays a training step as one CUDA graph."""

import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from derainmodels.errors import summarize_error

_WARMUP_STEPS = 3  # They compile kernels, run cuDNN's benchmarks and create the optimizer state.
_MAX_QUEUED_STEPS = 4

_logger = logging.getLogger(__name__)


class StepGraph:
    """Calls `run_step` exactly once for each call: eagerly at first, and then by replay.

    The returned tensor is overwritten by the next call.
    """

    def __init__(self, run_step: Callable[[Tensor], Tensor]) -> None:
        self._run_step = run_step
        self._stream = torch.cuda.Stream()
        self._call_count = 0
        self._queued_steps: deque[torch.cuda.Event] = deque()
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, samples: Tensor) -> Tensor:
        if self._call_count == _WARMUP_STEPS:
            self._capture_graph(samples)
        self._call_count += 1
        if self.graph is None:
            return self._run_on_capture_stream(samples)
        self._input.copy_(samples)
        self.graph.replay()
        self._limit_queue_depth()
        return self._output

    def _run_on_capture_stream(self, samples: Tensor) -> Tensor:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self._run_step(samples)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    def _capture_graph(self, samples: Tensor) -> None:
        graph, self._input = torch.cuda.CUDAGraph(), samples.clone()
        try:
            # The outer context restores the stream even if ending the capture raises.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
                _raise_on_synchronization(),
            ):
                self._output = self._run_step(self._input)
        except (RuntimeError, ValueError) as error:
            _logger.warning(
                "CUDA graph capture failed, so steps run eagerly: %s", summarize_error(error)
            )
        else:
            self.graph = graph

    def _limit_queue_depth(self) -> None:
        """Keep the host's clock close to the device's, without ever draining the queue."""
        # A blocking event sleeps where the default spins, which leaves the core to a worker.
        self._queued_steps.append(
            torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True))
        )
        if len(self._queued_steps) > _MAX_QUEUED_STEPS:
            self._queued_steps.popleft().synchronize()


@contextmanager
def _raise_on_synchronization() -> Iterator[None]:
    """Raise before a call such as `.item()` reaches CUDA, where it would invalidate the capture."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
