"""Building blocks that several networks share."""

import torch.nn.functional as F
from torch import Tensor, nn

from derainops import Conv2d


def create_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, dilation: int = 1, bias: bool = True
) -> Conv2d:
    """A convolution padded to keep the height and width."""
    return Conv2d(
        in_channels,
        out_channels,
        kernel_size,
        padding=dilation * (kernel_size // 2),
        dilation=dilation,
        bias=bias,
    )


def create_downsampling_conv(in_channels: int, out_channels: int, bias: bool = True) -> Conv2d:
    return Conv2d(in_channels, out_channels, 4, stride=2, padding=1, bias=bias)


def center_image(image: Tensor, layer: nn.Conv2d) -> Tensor:
    """`image - 0.5` in the dtype of `layer`, so that the image itself can stay float32."""
    return (image - 0.5).to(layer.weight.dtype)


class BatchNorm(nn.BatchNorm2d):
    """Batch normalisation that uses its running statistics to train on a single pixel."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or input.numel() > self.num_features:
            return super().forward(input)
        statistics = self.running_mean, self.running_var
        return F.batch_norm(input, *statistics, self.weight, self.bias, eps=self.eps)


def add_batch_norm(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(layer, BatchNorm(layer.out_channels), nn.ReLU(inplace=True))


class ResidualBlock(nn.Module):
    """`x + conv(relu(conv(x)))`."""

    def __init__(self, channels: int, dilation: int = 1) -> None:
        super().__init__()
        self.first = create_conv(channels, channels, dilation=dilation)
        self.second = create_conv(channels, channels, dilation=dilation)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x, relu=True), residual=x)
