from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import derainmodels
from derainmodels import Derainer, DerainError, ModelSpec
from derainmodels.models.semi_raingan import tiled_forward
from tests.samples import EvenSizeNetwork, add_test_rain, create_tiny_model, load_photo


def record_input_shapes(layer):
    shapes = []
    layer.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    return shapes


@pytest.mark.parametrize("cache_bytes", [0, 1 << 30])
def test_semi_raingan_tiles_match_the_whole_image(cache_bytes, monkeypatch):
    monkeypatch.setattr(tiled_forward, "_FEATURE_CACHE_BYTES", cache_bytes)
    model, image = derainmodels.load(), add_test_rain(load_photo(301, 599), weather="curtain")
    expected = Derainer(model).process_pixels(image)
    model.spec, shapes = replace(model.spec, tile_size=208), record_input_shapes(model.cfrn.stem)
    result = Derainer(model).process_pixels(image)
    assert len(shapes) == (6 if cache_bytes else 12)
    assert_close(result.pixels, expected.pixels, atol=1e-4, rtol=0)
    assert_close(result.maps, expected.maps, atol=1e-4, rtol=0)


@pytest.mark.parametrize("fusion", ["attention_fusion", "depth_fusion"])
def test_ablations_tile_too(fusion):
    model = create_tiny_model("semi-raingan-lite", f"model.cfrn.{fusion}=none")
    image = load_photo(50, 333)
    model.spec = replace(model.spec, tile_size=96)
    assert_close(derainmodels.derain(image, model=model), model(image[None])[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [(70, 131), (5, 700), (97, 97)], ids=str)
@pytest.mark.parametrize("name", ["dr-net", "custom"])
def test_convolutional_tiles_match_the_whole_image(name, size):
    model = EvenSizeNetwork() if name == "custom" else create_tiny_model(name)
    images = torch.rand(2, 3, *size)
    derainer = Derainer(model)
    expected = derainmodels.derain(images, model=model)
    model.spec = replace(derainer.spec, tile_size=48, receptive_radius=10)
    shapes = record_input_shapes(model)
    assert_close(derainmodels.derain(images, model=model), expected, atol=1e-5, rtol=0)
    assert max(max(shape[2:]) for shape in shapes) <= 48 + 2 * 32
    if size == (5, 700):
        assert max(shape[0] for shape in shapes) > 2, "interior tiles are batched"


@pytest.mark.parametrize("transposed", [False, True])
def test_a_global_network_leaves_no_seam(transposed):
    class GlobalMean(nn.Module):
        spec = ModelSpec(tile_size=64, receptive_radius=0)

        def forward(self, image):
            return image.mean((2, 3), keepdim=True).expand_as(image)

    ramp = torch.linspace(0, 1, 256).expand(3, 100, 256)
    result = derainmodels.derain(ramp.mT if transposed else ramp, model=GlobalMean())
    # Adjacent tiles differ by a quarter of the range.
    assert 0 < result.diff(dim=1 if transposed else 2).abs().max() < 0.25 / 16


def test_a_subclass_keeps_its_own_forward_pass():
    class Inverting(derainmodels.SemiRainGAN):
        def forward(self, image):
            return 1 - image

    model = Inverting(create_tiny_model("semi-raingan-lite").config)
    for image in (torch.rand(3, 20, 20), torch.rand(3, 700, 900)):
        assert_close(derainmodels.derain(image, model=model), 1 - image)


def test_a_model_with_unbounded_grids_states_its_limit():
    with pytest.raises(DerainError, match=r"4000×3000 is past .* 8\.8 megapixels"):
        derainmodels.derain(torch.zeros(1, 3000, 4000), model=create_tiny_model("semi-raingan"))
