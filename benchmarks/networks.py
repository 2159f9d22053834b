"""Common restoration networks in plain PyTorch, as users write them, for `accelerate_model`."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


def create_conv_block(in_channels, out_channels):
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


def create_double_block(in_channels, out_channels):
    return nn.Sequential(
        create_conv_block(in_channels, out_channels), create_conv_block(out_channels, out_channels)
    )


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128, 256)):
        super().__init__()
        self.encoders = nn.ModuleList(create_double_block(*pair) for pair in pairwise((3, *widths)))
        pairs = list(pairwise(widths[::-1]))
        self.upsamplers = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, stride=2) for pair in pairs)
        self.decoders = nn.ModuleList(create_double_block(*pair) for pair in pairs)
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, image):
        skips = [self.encoders[0](image)]
        for encoder in self.encoders[1:]:
            skips.append(encoder(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for upsampler, decoder in zip(self.upsamplers, self.decoders, strict=True):
            x, skip = upsampler(x), skips.pop()
            if x.shape[2:] != skip.shape[2:]:
                x = F.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))
            x = decoder(torch.cat([skip, x], 1))
        return image + self.head(x)


class DnCNN(nn.Module):
    def __init__(self, width=64, depth=17):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, width, 3, padding=1),
            nn.ReLU(inplace=True),
            *(create_conv_block(width, width) for _ in range(depth - 2)),
            nn.Conv2d(width, 3, 3, padding=1),
        )

    def forward(self, image):
        return image - self.layers(image)


class ResidualBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x):
        return x + 0.1 * self.second(F.relu(self.first(x)))


class ResNet(nn.Module):
    def __init__(self, width=64, block_count=8):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.Sequential(*(ResidualBlock(width) for _ in range(block_count)))
        self.head = nn.Conv2d(width, 3, 3, padding=1)

    def forward(self, image):
        features = F.leaky_relu(self.stem(image), 0.2)
        return image + self.head(self.blocks(features) + features)


NETWORKS = {"U-Net": UNet, "DnCNN": DnCNN, "ResNet": ResNet}
