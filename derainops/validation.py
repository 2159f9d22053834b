"""Argument checks. Each error names the argument and its value.

The checks that layers call accept a `torch.fx` proxy, which has no shape, dtype or device.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Proxy

from derainops.tensors import is_autocast_active

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def check_floating_point(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in _DTYPES:
        raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, not {value.dtype}")


def check_image(name: str, value: Tensor, channels: int | None = None) -> None:
    """`value` is a floating-point (N, C, H, W) tensor in which only N may be 0."""
    if isinstance(value, Proxy):
        return
    check_floating_point(name, value)
    shape = value.shape
    if len(shape) != 4 or shape[1] == 0 or shape[2] == 0 or shape[3] == 0:
        raise ValueError(f"{name} must be (N, C, H, W) with C, H, W >= 1, not {tuple(shape)}")
    if channels is not None and shape[1] != channels:
        raise ValueError(f"{name} must have {channels} channels, not {shape[1]}")


def check_shape(name: str, value: Tensor, shape: Sequence[int]) -> None:
    check_floating_point(name, value)
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(value.shape)}")


def check_pixel_map(name: str, value: Tensor, features: Tensor) -> None:
    """`value` has one channel, and the batch size, height and width of `features`."""
    if isinstance(features, Proxy):
        return
    batch_size, _, height, width = features.shape
    check_shape(name, value, (batch_size, 1, height, width))


def check_same_device_and_dtype(**tensors: Tensor | None) -> None:
    """All have the first one's device and, unless autocast applies, its dtype."""
    (first_name, first), *others = tensors.items()
    assert first is not None
    if isinstance(first, Proxy):
        return
    device, dtype = first.device, first.dtype
    for name, value in others:
        if value is None:
            continue
        if value.device != device:
            raise ValueError(f"{name} is on {value.device}, but {first_name} is on {device}")
        if value.dtype != dtype and not (is_autocast_active(first) and is_autocast_active(value)):
            raise TypeError(f"{name} is {value.dtype}, but {first_name} is {dtype}")
