"""Small models, images and datasets for tests."""

import functools

import numpy as np
import torch
from torch import nn

from derainmodels.io.images import write_image
from derainmodels.models.architectures import build_model
from derainmodels.synthesis import add_rain
from derainmodels.synthesis.streaks import StreakLayer
from derainmodels.training.recipe_loader import read_recipe

#: Overrides that shrink any Semi-RainGAN recipe, and any DR-Net recipe.
SEMI_RAINGAN_OVERRIDES = [
    "model.cfrn.width=24",
    "model.cfrn.blocks=1",
    "model.cfrn.outer_width=8",
    "model.mapn.width=8",
    "model.gdpn.widths=[8, 8]",
]
DR_NET_OVERRIDES = ["model.width=8", "model.layers=2"]


class EvenSizeNetwork(nn.Module):
    """A user's network, which fails unless the height and width are even."""

    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(3, 8, 4, stride=2, padding=1)
        self.norm = nn.BatchNorm2d(8)
        self.up = nn.ConvTranspose2d(8, 3, 4, stride=2, padding=1)

    def forward(self, image):
        return image + self.up(self.norm(self.down(image)).relu())


def create_tiny_recipe(name, *overrides):
    base = DR_NET_OVERRIDES if name.startswith("dr-net") else SEMI_RAINGAN_OVERRIDES
    return read_recipe(name, [*base, "batch=2", "data.crop=40", "data.validation=1", *overrides])


def set_nonzero_gates(model):
    for name, parameter in model.named_parameters():
        if name.endswith((".gamma", ".beta")):
            parameter.data.fill_(0.5)
    return model


def create_tiny_model(name, *overrides):
    return set_nonzero_gates(build_model(create_tiny_recipe(name, *overrides).model)).eval()


@functools.cache
def _load_coffee():
    from skimage import data

    return torch.from_numpy(data.coffee()).permute(2, 0, 1)


def load_photo(height=48, width=64, index=0):
    """A (3, H, W) crop in [0, 1] of scikit-image's CC0 photo of coffee, at most 400×600."""
    top, left = 37 * index % (401 - height), 91 * index % (601 - width)
    return _load_coffee()[:, top : top + height, left : left + width] / 255


def render_streaks(image, width):
    layer = StreakLayer(0.12, 30 * width, 0.6 * width, 0.4, angle=0.15, modulation=0.3)
    return layer.render(np.random.default_rng(0), image.shape[1:])


def add_test_rain(clean, seed=0, weather="shower"):
    return add_rain(clean, np.random.default_rng(seed), weather=weather).rainy


def write_pairs(directory, count=6):
    for index in range(count):
        clean = load_photo(index=index)
        write_image(directory / "input" / f"{index}.png", add_test_rain(clean, index))
        write_image(directory / "target" / f"{index}.png", clean)
    return directory
