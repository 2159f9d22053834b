"""The small network that fuses a video frame with estimates from its aligned neighbours.

Images are *packed*: YCrCb 4:2:0 as six half-size planes, which are the four luma samples of each
2×2 block, then Cr and Cb. Values are in 8-bit levels.
"""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from derainops import Conv2d

#: Luma estimates per pixel; `inference.temporal.alignment` lists them.
ESTIMATE_COUNT = 6
#: The packed frame, the packed luma estimates, and one chroma estimate.
INPUT_CHANNELS = 6 + 4 * ESTIMATE_COUNT + 2
WEIGHTS_PATH = Path(__file__).parent / "pretrained" / "auxiliary" / "temporal-fusion.safetensors"

_WIDTH, _COARSE_WIDTH = 24, 48
_STRIP_HEIGHT, _RECEPTIVE_RADIUS = 120, 12


class TemporalFusion(nn.Module):
    """Predicts a weight for each estimate's difference from the frame, and a residual."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(INPUT_CHANNELS, _WIDTH)
        self.encoder = Conv2d(_WIDTH, _WIDTH, 3, padding=1)
        self.down = Conv2d(_WIDTH, _COARSE_WIDTH, 2, stride=2)
        self.coarse = nn.ModuleList(
            Conv2d(_COARSE_WIDTH, _COARSE_WIDTH, 3, padding=dilation, dilation=dilation)
            for dilation in (1, 3)
        )
        self.up = Conv2d(_COARSE_WIDTH, _WIDTH, 1)
        self.decoder = Conv2d(_WIDTH, _WIDTH, 3, padding=1)
        self.head = nn.Linear(_WIDTH, INPUT_CHANNELS)
        self.error_head = Conv2d(_COARSE_WIDTH, 1, 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self.to(memory_format=torch.channels_last)

    def forward(self, planes: Tensor) -> tuple[Tensor, Tensor]:
        """Map (N, INPUT_CHANNELS, h, w) uint8 planes, with h and w even, to two tensors.

        The first is the (N, 6, h, w) change to the packed frame. The second is the logarithm of
        the expected squared luma error of the changed frame, as (N, 1, h / 2, w / 2).
        """
        batch_size, _, height, width = planes.shape
        inputs = planes.flatten(2).float()
        frame, differences = inputs[:, :6], inputs[:, 6:]
        luma_differences = differences[:, :-2].unflatten(1, (ESTIMATE_COUNT, 4))
        luma_differences -= frame[:, None, :4]
        differences[:, -2:] -= frame[:, 4:]
        frame.sub_(128).mul_(1 / 8)
        # Companding resolves differences of a level or two without saturating on bright streaks.
        companded = inputs.abs().add_(12).reciprocal_().mul_(inputs)

        # The two matrix products also convert between planar and channels-last layouts.
        x = torch.baddbmm(
            self.stem.bias, companded.mT, _expand(self.stem.weight.T, inputs), alpha=4
        )
        x = x.relu_().view(batch_size, height, width, -1).permute(0, 3, 1, 2)
        x = self.encoder(x, residual=x, relu=True)
        coarse = self.down(x, relu=True)
        for layer in self.coarse:
            coarse = layer(coarse, residual=coarse, relu=True)
        # Nearest-neighbour upsampling and the skip connection, as one broadcast sum.
        blocks = x.permute(0, 2, 3, 1).view(batch_size, height // 2, 2, width // 2, 2, -1)
        blocks = blocks + self.up(coarse).permute(0, 2, 3, 1)[:, :, None, :, None]
        x = blocks.reshape(batch_size, height, width, -1).permute(0, 3, 1, 2)
        x = self.decoder(x, residual=x, relu=True)
        outputs = torch.baddbmm(
            self.head.bias[:, None], _expand(self.head.weight, inputs), x.flatten(2)
        )

        residual, luma_weights, chroma_weights = outputs.split([6, 4 * ESTIMATE_COUNT, 2], 1)
        luma = 8 * residual[:, :4]
        for weight, difference in zip(
            luma_weights.split(4, 1), luma_differences.unbind(1), strict=True
        ):
            luma.addcmul_(weight, difference)
        chroma = residual[:, 4:].addcmul(chroma_weights, differences[:, -2:])
        return torch.cat([luma, chroma], 1).unflatten(2, (height, width)), self.error_head(coarse)


def run_in_strips(network: nn.Module, planes: Tensor) -> tuple[Tensor, Tensor]:
    """`network(planes)`, a few rows at a time, which bounds memory and suits the CPU's cache."""
    height, outputs = planes.shape[2], []
    for top in range(0, height, _STRIP_HEIGHT):
        start, stop = max(top - _RECEPTIVE_RADIUS, 0), top + _STRIP_HEIGHT
        change, log_variance = network(planes[:, :, start : stop + _RECEPTIVE_RADIUS])
        first, last = top - start, stop - start
        outputs.append((change[:, :, first:last], log_variance[:, :, first // 2 : last // 2]))
    changes, log_variances = zip(*outputs, strict=True)
    return torch.cat(changes, 2), torch.cat(log_variances, 2)


def run_with_mirror(network: nn.Module, planes: Tensor) -> tuple[Tensor, Tensor]:
    """`run_in_strips`, with the change averaged over `planes` and their mirror image."""
    change, log_variance = run_in_strips(network, planes)
    mirrored_change, _ = run_in_strips(network, _mirror(planes))
    return change.lerp_(_mirror(mirrored_change), 0.5), log_variance


def _mirror(planes: Tensor) -> Tensor:
    """Flip packed planes horizontally, which also swaps the columns of each luma block."""
    chroma = 4, 5, INPUT_CHANNELS - 2, INPUT_CHANNELS - 1
    return planes[:, [x if x in chroma else x ^ 1 for x in range(planes.shape[1])]].flip(3)


def _expand(matrix: Tensor, batch: Tensor) -> Tensor:
    return matrix.expand(len(batch), -1, -1)


def create_fusion_network() -> nn.Module:
    return TemporalFusion()


def load_fusion_network() -> nn.Module:
    """Return the network with its bundled weights, in eval mode."""
    network = TemporalFusion()
    network.load_state_dict(safetensors.torch.load_file(WEIGHTS_PATH))
    return network.eval().requires_grad_(False)
