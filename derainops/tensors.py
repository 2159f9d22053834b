"""The memory format and precision rules that every op shares."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def get_memory_format(x: Tensor) -> torch.memory_format:
    """Channels-last for an image, or a view of one, whose channels are its innermost dimension."""
    strides = x.stride()
    if len(strides) == 4 and 0 < strides[1] < strides[2] and strides[1] <= strides[3]:
        return torch.channels_last
    return torch.contiguous_format


def allocate_like(x: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """A dense, uninitialised tensor with the dtype, device and memory format of `x`."""
    memory_format = get_memory_format(x)
    if shape is None:
        return torch.empty_like(x, memory_format=memory_format)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format)


def get_accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of `dtype` are accumulated."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_autocast_active(x: Tensor) -> bool:
    """Whether autocast applies to `x`. As in torch, it excludes float64."""
    if x.dtype == torch.float64 or x.is_meta:
        return False
    # Reading `x.device.type` takes longer than the rest of this function.
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type)


def compute_in_full_precision[**P](function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Compute in at least float32, even under autocast, and return the first tensor's dtype."""

    def upcast(value: Any) -> Any:
        return value.to(get_accumulator_dtype(value.dtype)) if isinstance(value, Tensor) else value

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        if is_autocast_active(first):
            with torch.autocast(first.device.type, enabled=False):
                return wrapper(*args, **kwargs)
        upcast_kwargs = {name: upcast(value) for name, value in kwargs.items()}
        return function(*map(upcast, args), **upcast_kwargs).to(first.dtype)

    return wrapper
