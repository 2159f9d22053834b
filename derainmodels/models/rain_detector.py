"""The patch classifier behind `scale="auto"`: MobileNetV3-Small (Howard et al.), three outputs."""

from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

PATCH_SIZE = 128
BUNDLED_WEIGHTS = Path(__file__).parent / "pretrained" / "rain-detector.safetensors"

# Kernel size, hidden channels, output channels, squeeze-and-excitation channels, stride.
_BLOCKS = (
    (3, 16, 16, 8, 2),
    (3, 72, 24, 0, 2),
    (3, 88, 24, 0, 1),
    (5, 96, 40, 24, 2),
    (5, 240, 40, 64, 1),
    (5, 240, 40, 64, 1),
    (5, 120, 48, 32, 1),
    (5, 144, 48, 40, 1),
    (5, 288, 96, 72, 2),
    (5, 576, 96, 144, 1),
    (5, 576, 96, 144, 1),
)
_RELU_BLOCK_COUNT = 3
_FEATURE_CHANNELS = 576


class PatchPredictions(NamedTuple):
    """One value per patch in each field."""

    #: Whether the patch comes from a rainy photo.
    rain_logit: Tensor
    #: Whether it shows streaks, so that `log_width` is meaningful.
    streak_logit: Tensor
    #: log2 of the standard deviation of a streak's cross-section, in the patch's pixels.
    log_width: Tensor


class RainDetector(nn.Module):
    """Maps (N, 3, H, W) RGB in [0, 1] to `PatchPredictions`.

    Args:
        batch_norm: true for training. The stored weights have it folded into the convolutions.
    """

    def __init__(self, batch_norm: bool = False) -> None:
        super().__init__()
        layers: list[nn.Module] = [_create_conv(3, 16, batch_norm, 3, 2), nn.Hardswish(True)]
        channels = 16
        for index, config in enumerate(_BLOCKS):
            activation = nn.ReLU(True) if index < _RELU_BLOCK_COUNT else nn.Hardswish(True)
            layers.append(_InvertedResidual(channels, config, activation, batch_norm))
            channels = config[2]
        layers += [_create_conv(channels, _FEATURE_CHANNELS, batch_norm), nn.Hardswish(True)]
        self.features = nn.Sequential(*layers)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(_FEATURE_CHANNELS, 3))

    def forward(self, patches: Tensor) -> PatchPredictions:
        # ImageNet's mean and standard deviation, averaged over the channels.
        x = ((patches - 0.449) / 0.226).contiguous(memory_format=torch.channels_last)
        return PatchPredictions(*self.head(self.features(x).mean((2, 3))).unbind(1))


class _InvertedResidual(nn.Sequential):
    def __init__(
        self, channels: int, config: tuple[int, ...], activation: nn.Module, batch_norm: bool
    ) -> None:
        super().__init__()
        kernel_size, hidden, out_channels, squeezed, stride = config
        if hidden != channels:
            self.extend([_create_conv(channels, hidden, batch_norm), activation])
        depthwise = _create_conv(hidden, hidden, batch_norm, kernel_size, stride, groups=hidden)
        self.extend([depthwise, activation])
        if squeezed:
            self.append(_SqueezeExcitation(hidden, squeezed))
        self.append(_create_conv(hidden, out_channels, batch_norm))
        self.has_skip = stride == 1 and channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + x if self.has_skip else super().forward(x)


class _SqueezeExcitation(nn.Sequential):
    def __init__(self, channels: int, squeezed: int) -> None:
        reduce, expand = nn.Linear(channels, squeezed), nn.Linear(squeezed, channels)
        super().__init__(reduce, nn.ReLU(), expand, nn.Hardsigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x.mean((2, 3)))[..., None, None]


def _create_conv(
    in_channels: int,
    out_channels: int,
    batch_norm: bool,
    kernel_size: int = 1,
    stride: int = 1,
    groups: int = 1,
) -> nn.Module:
    conv = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, kernel_size // 2, 1, groups, not batch_norm
    )
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels)) if batch_norm else conv


def load_detector(path: Path = BUNDLED_WEIGHTS) -> RainDetector:
    # Not the meta device: initialising there imports sympy, which takes 0.3 s.
    with torch.random.fork_rng(devices=[]):
        detector = RainDetector()
    detector.load_state_dict(safetensors.torch.load_file(path), assign=True)
    return detector.to(torch.float32, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]


def serialize_detector(detector: RainDetector) -> bytes:
    """The weights as `load_detector` reads them: in float16, with batch normalization folded."""
    state: dict[str, Tensor] = {}
    for name, module in detector.eval().named_modules():
        match list(module.children()):
            case [nn.Conv2d() as conv, nn.BatchNorm2d() as norm]:
                state |= nn.utils.fuse_conv_bn_eval(conv, norm).state_dict(prefix=f"{name}.")
            case [] if isinstance(module, nn.Linear | nn.Conv2d) and module.bias is not None:
                state |= module.state_dict(prefix=f"{name}.")
    return safetensors.torch.save({name: x.half().contiguous().cpu() for name, x in state.items()})
