import numpy as np
import pytest
import safetensors.torch
import torch

import derainmodels
from derainmodels import DerainError, metrics
from derainmodels.config import DEFAULT_MODEL
from derainmodels.models.serialization import get_bundled_weights, read_state_dict
from derainmodels.synthesis import add_rain
from tests.samples import add_test_rain, create_tiny_model, load_photo


@pytest.mark.parametrize("name", ["semi-raingan-lite", "m3", "dr-net-5x5"])
def test_saved_weights_include_their_architecture(name, tmp_path):
    model, x = create_tiny_model(name), torch.rand(1, 3, 20, 20)
    derainmodels.save(model, tmp_path / "m.safetensors")
    assert torch.equal(derainmodels.load(tmp_path / "m.safetensors")(x), model(x))


def test_bad_files_are_named(tmp_path):
    path, state = tmp_path / "m.safetensors", create_tiny_model("dr-net").state_dict()
    state = {name: x.contiguous() for name, x in state.items()}
    with pytest.raises(DerainError, match="neither a file nor a bundled model"):
        derainmodels.load(path)
    torch.save(state, path)
    with pytest.raises(DerainError, match="not a model's weights"):
        derainmodels.load(path)
    safetensors.torch.save_file(state, path, {"format_version": "2"})
    with pytest.raises(DerainError, match="format 2"):
        derainmodels.load(path)
    safetensors.torch.save_file(
        state, path, {"format_version": "1", "architecture": '{"type":"dr-net"}'}
    )
    with pytest.raises(DerainError, match="Missing key"):
        derainmodels.load(path)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_weights_are_refused(value, tmp_path):
    model, path = create_tiny_model("dr-net"), tmp_path / "m.safetensors"
    derainmodels.save(model, path)
    valid_bytes = path.read_bytes()
    model.head.bias.data[1] = value
    with pytest.raises(DerainError, match=r"head\.bias has non-finite values"):
        derainmodels.save(model, path)
    assert path.read_bytes() == valid_bytes
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    state = {name: x.contiguous() for name, x in model.state_dict().items()}
    safetensors.torch.save_file(state, path, metadata)
    with pytest.raises(DerainError, match=r"head\.bias has non-finite values"):
        derainmodels.load(path)


def test_overflow_in_the_stored_dtype_is_refused(tmp_path):
    model = create_tiny_model("dr-net")
    model.head.bias.data.fill_(6e4)
    derainmodels.save(model, tmp_path / "m.safetensors", torch.float16)
    model.head.bias.data.fill_(1e5)
    with pytest.raises(DerainError, match="non-finite"):
        derainmodels.save(model, tmp_path / "m.safetensors", torch.float16)


def test_tied_weights_are_saved(tmp_path):
    model = torch.nn.Sequential(*[torch.nn.Conv2d(3, 3, 1)] * 2)
    derainmodels.save(model, tmp_path / "m.safetensors")
    torch.testing.assert_close(read_state_dict(tmp_path / "m.safetensors"), model.state_dict())


def test_the_default_weights_are_small():
    assert get_bundled_weights()[DEFAULT_MODEL].stat().st_size < 5e6


def measure_gain(clean, rainy):
    before, after = (
        metrics.psnr(x[None], clean[None]).item() for x in (rainy, derainmodels.derain(rainy))
    )
    return after - before


@pytest.mark.parametrize(("weather", "decibels"), [("shower", 5), ("storm", 8), ("curtain", 2)])
def test_the_default_model_removes_rain(weather, decibels):
    clean = load_photo(256, 320)
    assert (
        sum(measure_gain(clean, add_test_rain(clean, seed, weather)) for seed in range(4)) / 4
        > decibels
    )


@pytest.mark.parametrize("scale", [1, "auto"])
def test_the_default_model_removes_the_haze_of_rain(scale):
    clean, far = load_photo(256, 320), torch.zeros(1, 256, 320)
    for seed in range(4):
        scene = add_rain(clean, np.random.default_rng(seed), weather="curtain", depth=far)
        # Averaged over large squares, streaks leave little error and haze leaves all of its own.
        before, after = (
            torch.nn.functional.avg_pool2d(x - scene.clean, 32).abs().mean()
            for x in (scene.rainy, derainmodels.derain(scene.rainy, scale=scale))
        )
        assert after < 0.7 * before


@pytest.mark.parametrize(
    "image",
    [
        load_photo(256, 320),
        0.3 + 0.6 * load_photo(256, 320),
        torch.zeros(3, 99, 99),
        torch.ones(3, 99, 99),
        torch.rand(3, 99, 99),
    ],
    ids=["dry", "dull", "black", "white", "noise"],
)
def test_the_default_model_preserves_rain_free_images(image):
    assert metrics.psnr(derainmodels.derain(image, scale=1)[None], image[None]) > 38
