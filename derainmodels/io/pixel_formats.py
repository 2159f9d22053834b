"""Conversions between stored pixels and the networks' RGB in [0, 1]."""

import torch
from torch import Tensor

_MAXIMUM = {torch.uint8: 255, torch.uint16: 65535}


def to_unit_range(pixels: Tensor) -> Tensor:
    """Integer or floating-point samples as float32 in [0, 1]."""
    return (
        pixels.float()
        if pixels.is_floating_point()
        else pixels.float().div_(_MAXIMUM[pixels.dtype])
    )


def from_unit_range(values: Tensor, dtype: torch.dtype = torch.uint8) -> Tensor:
    values = values.clamp(0, 1)
    return (values if dtype.is_floating_point else values.mul_(_MAXIMUM[dtype]).round_()).to(dtype)


def to_rgb(pixels: Tensor, cmyk: bool = False) -> Tensor:
    """(C, H, W) grey, RGB or CMYK, with or without alpha after it, as (3, H, W)."""
    if cmyk:
        transmittance = 1 - to_unit_range(pixels[:4])
        return transmittance[:3] * transmittance[3:]
    return (
        to_unit_range(pixels[:3])
        if len(pixels) >= 3
        else to_unit_range(pixels[:1]).expand(3, -1, -1)
    )


def from_rgb(rgb: Tensor, pixels: Tensor, cmyk: bool = False) -> Tensor:
    """`pixels` with their colors replaced by `rgb`, and their dtype, channels and alpha kept."""
    if cmyk:
        # The K channel stays as it is, unless the new color is too bright for it.
        old = to_unit_range(pixels[:4])
        brightness = torch.maximum(1 - old[3:], rgb.amax(0, keepdim=True))
        cmy = torch.where(brightness > 0, 1 - rgb / brightness, old[:3])
        colors = torch.cat([cmy, 1 - brightness])
    else:
        colors = rgb if len(pixels) >= 3 else rgb.mean(0, keepdim=True)
    colors = from_unit_range(colors, pixels.dtype)
    return colors if len(colors) == len(pixels) else torch.cat([colors, pixels[len(colors) :]])
