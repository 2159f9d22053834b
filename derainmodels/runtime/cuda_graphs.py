"""Replays a function as a CUDA graph, which removes the cost of launching its kernels."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from derainmodels.errors import summarize_error

type Outputs = dict[str, Tensor]

# Each graph keeps its own activation memory.
MAX_GRAPH_COUNT = 4
# A capture costs several calls, so a directory of photos of different sizes must not trigger it.
EAGER_CALL_COUNT = 2
_MAX_TRACKED_KEYS = 64


class CapturedGraph:
    """`function(x)` for inputs with the shape, strides and dtype of `example`."""

    def __init__(self, function: Callable[[Tensor], Outputs], example: Tensor) -> None:
        self.input, self.graph = example.clone(), torch.cuda.CUDAGraph()
        caller_stream, stream = torch.cuda.current_stream(), torch.cuda.Stream()
        stream.wait_stream(caller_stream)
        try:
            # This context restores the caller's stream even if the capture fails.
            with torch.cuda.stream(stream):
                _warm_up(function, self.input)
                with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                    self.outputs = function(self.input)
        finally:
            caller_stream.wait_stream(stream)

    def __call__(self, x: Tensor) -> Outputs:
        self.input.copy_(x)
        self.graph.replay()
        # The next replay overwrites the static outputs.
        return {name: output.clone() for name, output in self.outputs.items()}


def _warm_up(function: Callable[[Tensor], Outputs], x: Tensor) -> None:
    """Create the stream's library workspaces, and raise if `function` synchronises.

    A synchronisation during the capture itself would leave torch's allocator in capture mode.
    """
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function(x)
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        raise RuntimeError("the model synchronises with the host")


class GraphCache:
    """A least-recently-used cache of one graph per recurring input signature."""

    def __init__(self) -> None:
        self.graphs: OrderedDict[Hashable, CapturedGraph] = OrderedDict()
        self.is_enabled = True
        self._call_counts: OrderedDict[Hashable, int] = OrderedDict()

    def run(self, function: Callable[..., Outputs], x: Tensor, *options: Hashable) -> Outputs:
        """`function(x, *options)`. The function must be pure, and the same on every call."""
        key = x.shape, x.stride(), x.dtype, options
        if key not in self.graphs and self.is_enabled and self._count_call(key) > EAGER_CALL_COUNT:
            self._capture(key, lambda static_input: function(static_input, *options), x)
        if key not in self.graphs:
            return function(x, *options)
        self.graphs.move_to_end(key)
        return self.graphs[key](x)

    def _count_call(self, key: Hashable) -> int:
        self._call_counts[key] = count = self._call_counts.pop(key, 0) + 1
        if len(self._call_counts) > _MAX_TRACKED_KEYS:
            self._call_counts.popitem(last=False)
        return count

    def _capture(self, key: Hashable, function: Callable[[Tensor], Outputs], x: Tensor) -> None:
        if len(self.graphs) == MAX_GRAPH_COUNT:
            evicted_key = self.graphs.popitem(last=False)[0]
            # Back off, so that more shapes than graphs do not cause a capture on every call.
            self._call_counts[evicted_key] = -8 * EAGER_CALL_COUNT
        try:
            self.graphs[key] = CapturedGraph(function, x)
        except (RuntimeError, ValueError) as error:
            self.is_enabled = False
            message = f"CUDA graph capture failed; running eagerly: {summarize_error(error)}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
