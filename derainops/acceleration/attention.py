"""Recognises other projects' attention modules and converts them to the drop-in layers."""

import copy

import torch
from torch import Tensor, nn

from derainops import torch_internals
from derainops.layers.channel_fusion import ChannelAttention
from derainops.layers.criss_cross_attention import CrissCrossAttention
from derainops.layers.irnn import IRNN
from derainops.layers.position_attention import PositionAttention


class SpaNetIRNN(IRNN):
    """`IRNN` with the result of SPANet's module: a tuple of the four scans."""

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return tuple(scan.contiguous() for scan in super().forward(x).chunk(4, 1))


class MmcvCrissCrossAttention(CrissCrossAttention):
    """`CrissCrossAttention` with mmcv's state-dict key for the gate, `gamma.scale`."""

    def get_gate(self) -> Tensor:
        return self.get_parameter("gamma.scale")


_LAYER_TYPES: dict[str, type[nn.Module]] = {
    "CrissCrossAttention": CrissCrossAttention,
    "PAM_Module": PositionAttention,
    "CAM_Module": ChannelAttention,
    "Spacial_IRNN": SpaNetIRNN,
}
_PROBE_SIZES = ((5, 7), (6, 3))


def is_known_attention(module: nn.Module) -> bool:
    layer_type = _LAYER_TYPES.get(type(module).__name__)
    return layer_type is not None and not isinstance(module, layer_type)


def convert_attention(module: nn.Module) -> str | None:
    """Change the class of `module` in place, or return the reason for leaving it unchanged.

    Projects modify these modules without renaming them, so a copy with random parameters must first
    give the same results before and after the conversion.
    """
    if any(torch_internals.has_hooks(child) for child in module.modules()):
        return "it has hooks, which verifying it would call"
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            _compare_with_converted_copy(module)
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        return f"it could not be verified ({type(error).__name__}: {summary})"
    _change_class(module)
    return None


def _get_channel_count(module: nn.Module) -> int:
    convolutions = [child for child in module.children() if isinstance(child, nn.Conv2d)]
    return convolutions[0].in_channels if convolutions else 8


def _change_class(module: nn.Module) -> None:
    layer_type = _LAYER_TYPES[type(module).__name__]
    if layer_type is CrissCrossAttention and isinstance(module.gamma, nn.Module):
        layer_type = MmcvCrissCrossAttention
    vars(module).update(channels=_get_channel_count(module), clamp_weights=False)
    module.__class__ = layer_type


def _compare_with_converted_copy(module: nn.Module) -> None:
    original = copy.deepcopy(module).float()
    generator = torch.Generator().manual_seed(0)
    for parameter in original.parameters():
        fan_in = parameter[0].numel() if parameter.dim() > 1 else 1
        parameter.copy_((torch.rand(parameter.shape, generator=generator) * 2 - 0.9) / fan_in**0.5)
        if parameter.numel() == 1:
            parameter.fill_(0.8)
    converted = copy.deepcopy(original)
    _change_class(converted)
    device = next(original.parameters()).device
    for training, size in zip((True, False), _PROBE_SIZES, strict=True):
        x = torch.randn(2, _get_channel_count(module), *size, generator=generator).to(device) / 2
        attribute_ids = {name: id(value) for name, value in vars(original.train(training)).items()}
        expected = original(x.clone())
        if attribute_ids != {name: id(value) for name, value in vars(original).items()}:
            raise ValueError("its forward pass sets an attribute")
        tolerance = 1e-4 if x.is_cpu else 5e-3  # A GPU's convolutions use TF32 by default.
        torch.testing.assert_close(converted(x), expected, atol=tolerance, rtol=tolerance)
