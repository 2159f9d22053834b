"""`scale=`: the network works on a reduced image, and its change is applied at full size."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import derainmodels
from derainmodels import Derainer, DerainError, ModelSpec, metrics
from derainmodels.inference import rescaling
from tests.samples import EvenSizeNetwork, add_test_rain, load_photo, render_streaks


class Darken(nn.Module):
    spec = ModelSpec()

    def forward(self, image):
        return image - 10 / 255


def create_noise(shape, dtype=torch.uint8):
    return torch.randint(60, 200, shape, dtype=dtype)


@pytest.mark.parametrize(
    ("scale", "sizes"),
    [(2, [(30, 45)]), (2.5, [(24, 36)]), ((3, 1), [(60, 90), (20, 30)]), (1000, [(1, 1)])],
)
def test_the_change_is_applied_at_full_size(scale, sizes):
    network, input_sizes, pixels = Darken(), [], create_noise((4, 60, 90))
    network.register_forward_pre_hook(lambda _, inputs: input_sizes.append(inputs[0].shape[2:]))
    result = derainmodels.derain(pixels, model=network, scale=scale, strength=0.5)
    assert input_sizes == sizes
    assert torch.equal(result[:3], pixels[:3] - 5)
    assert torch.equal(result[3], pixels[3])


@pytest.mark.parametrize("scale", [(1, 2, 4), (2, 4)], ids=str)
def test_a_coarser_pass_sees_the_finer_result(scale):
    network, means = Darken(), []
    network.register_forward_pre_hook(lambda _, inputs: means.append(255 * inputs[0].mean().item()))
    derainmodels.derain(torch.full((3, 40, 40), 100, dtype=torch.uint8), model=network, scale=scale)
    assert means == pytest.approx([100, 90, 90][: len(scale)], abs=1e-3)


def test_only_the_first_pass_dehazes():
    class DehazeAndHalveStripes(Darken):
        def forward(self, image):
            return image.lerp(image.amin(3, keepdim=True), 0.5) - 0.1

    stripes = (torch.arange(240) % 48 < 8).expand(3, 240, 240)
    image = 0.5 + 0.2 * stripes
    result = derainmodels.derain(image, model=DehazeAndHalveStripes(), scale=(1, 2))
    assert result[~stripes].mean().item() == pytest.approx(0.4, abs=0.015)
    assert result[stripes].mean() - result[~stripes].mean() < 0.095


@pytest.mark.parametrize("strength", [1, 0.5])
def test_a_coarser_pass_removes_the_wide_streaks_that_remain(strength):
    clean = load_photo(384, 512)
    rainy = (clean + render_streaks(clean, width=1) + render_streaks(clean, width=5)).clamp(0, 1)
    once, twice = (derainmodels.derain(rainy, scale=scale) for scale in (1, (1, 3)))
    assert metrics.psnr(twice[None], clean[None]) > metrics.psnr(once[None], clean[None]) + 2
    result = derainmodels.derain(rainy, scale=(1, 3), strength=strength)
    assert_close(result, rainy.lerp(twice, strength))


@pytest.mark.parametrize("scale", [1.5, 3.7, (4, 2), (2, 1)], ids=str)
def test_strips_and_tiles_do_not_change_the_result(scale, monkeypatch):
    network, image = EvenSizeNetwork(), torch.rand(3, 131, 150)
    expected = derainmodels.derain(image, model=network, scale=scale)
    monkeypatch.setattr(rescaling, "_CPU_STRIP_PIXELS", 1)
    network.spec = ModelSpec(size_multiple=2, tile_size=32, receptive_radius=4)
    result = derainmodels.derain(image, model=network, scale=scale)
    assert_close(result, expected, atol=1e-4, rtol=0)


def test_wide_streaks_are_removed_at_their_scale():
    clean = load_photo(128, 160)
    pair = torch.stack([add_test_rain(clean), clean])
    rainy, clean = rescaling.resample(pair, (512, 640)).clamp(0, 1).split(1)
    coarse, bare = (metrics.psnr(derainmodels.derain(rainy, scale=x), clean) for x in (4, 1))
    assert coarse > bare + 2


def test_given_scales_override_the_setting():
    derainer, pixels = Derainer(scale=1), create_noise((3, 64, 96))
    result = derainer.process_pixels(pixels, scales=[4, 2])
    assert result.scales == (2, 4)
    assert result.maps["attention"].shape == (1, 8, 12)
    assert derainer.process_pixels(pixels, scales=()).pixels is pixels


def test_auto_is_the_default_of_bundled_models_only():
    assert Derainer().scale == "auto"
    assert Derainer(Darken()).scale == Derainer(derainmodels.load()).scale == (1,)


@pytest.mark.parametrize("scale", [0.5, 0, -2, float("nan"), float("inf"), "big", (), (2, None)])
def test_invalid_scales_are_refused(scale):
    with pytest.raises(DerainError, match="scale must be"):
        Derainer(Darken(), scale=scale)
