"""Reuses the memory of large CPU activations within one forward pass.

torch returns such memory to the system as soon as it is freed, so every layer of a network would
pay for its page faults again: about a sixth of the time of the bundled models.
"""

import functools
import math
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from derainops import torch_internals

# The C allocator already reuses smaller blocks.
_MIN_POOLED_BYTES = 1 << 20


class _ThreadState(threading.local):
    def __init__(self) -> None:
        #: The storages allocated since `open_pool`, or None if no pool is open.
        self.storages: list[torch.UntypedStorage] | None = None


_state = _ThreadState()


def open_pool() -> None:
    _state.storages = []


def close_pool() -> None:
    """Release the free storages. The others live on for as long as their tensors."""
    _state.storages = None


def reuse_buffers[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Keep a pool open during each call of `function`."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling() or _state.storages is not None:
            return function(*args, **kwargs)
        open_pool()
        try:
            return function(*args, **kwargs)
        finally:
            close_pool()

    return wrapper


def allocate_image(
    like: Tensor, shape: Sequence[int], memory_format: torch.memory_format
) -> Tensor:
    """An uninitialised image with the dtype and device of `like`, from the pool if one is open."""
    storages = _state.storages if type(like) is Tensor and like.is_cpu else None
    if storages is None or (byte_count := math.prod(shape) * like.itemsize) < _MIN_POOLED_BYTES:
        return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format)
    # The upper bound limits what a tensor that outlives the pool keeps allocated.
    reusable = [x for x in storages if byte_count <= x.nbytes() <= 2 * byte_count and _is_free(x)]
    if reusable:
        storage = min(reusable, key=torch.UntypedStorage.nbytes)
        return like.new_empty(0).set_(storage).resize_(shape, memory_format=memory_format)
    # Releasing the free storages first keeps the peak memory near what it is without a pool.
    storages[:] = [x for x in storages if not _is_free(x)]
    image = torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format)
    storages.append(image.untyped_storage())
    return image


def _is_free(storage: torch.UntypedStorage) -> bool:
    # Another process may still be reading shared memory.
    return torch_internals.is_storage_unused(storage) and not storage.is_shared()
