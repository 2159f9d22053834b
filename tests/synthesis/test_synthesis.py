import io
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from skimage import data

from derainmodels.cli.synth import WEATHER_NAMES
from derainmodels.data.layouts import find_pairs
from derainmodels.data.synthetic_samples import generate_dry_sample, generate_rainy_sample
from derainmodels.filters import gaussian_blur
from derainmodels.io.images import read_rgb, write_image
from derainmodels.synthesis import add_rain
from derainmodels.synthesis.camera import simulate_jpeg
from derainmodels.synthesis.compositing import composite_foreground, composite_wet_ground
from derainmodels.synthesis.depth import estimate_depth
from derainmodels.synthesis.presets import WEATHER_PRESETS, Weather
from derainmodels.synthesis.real_rain import (
    RealRain,
    extract_rain_patches,
    extract_streak_layer,
    tile_rain_patches,
)
from derainmodels.synthesis.streaks import NoiseLayer, StreakLayer

PIXELS = torch.from_numpy(data.chelsea()).permute(2, 0, 1)
PHOTO = PIXELS[:, 60:252, 120:312] / 255
create_rng = np.random.default_rng


def compute_correlation(a, b):
    return torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].item()


def measure_angle(layer):
    """The dominant angle from the vertical, by the structure tensor."""
    dy, dx = torch.gradient(gaussian_blur(layer, 1.5))
    return -0.5 * torch.atan2(2 * (dx * dy).mean(), (dx**2 - dy**2).mean()).item()


def test_command_offers_every_preset_and_weights_sum_to_one():
    assert tuple(WEATHER_PRESETS) == WEATHER_NAMES
    assert sum(preset.weight for preset in WEATHER_PRESETS.values()) == pytest.approx(1)


@pytest.mark.parametrize("weather", WEATHER_PRESETS)
def test_rain_is_deterministic_and_haze_increases_with_distance(weather):
    clean, depth = torch.zeros(3, 96, 96), torch.linspace(0, 1, 96).expand(1, 96, 96)
    first, second = (add_rain(clean, create_rng(1), weather=weather, depth=depth) for _ in range(2))
    assert torch.equal(first.rainy, second.rainy)
    assert (first.depth.diff() > 0).all()
    assert 0 < first.streaks.mean() < first.rainy.mean() <= first.rainy.max() <= 1


@pytest.mark.parametrize("generate_sample", [generate_rainy_sample, generate_dry_sample])
@pytest.mark.parametrize("size", [(1, 1), (3, 50), (45, 33)])
def test_samples_have_the_requested_size_and_unit_range(generate_sample, size):
    backgrounds = PIXELS, PIXELS[:1, :20, :9], (PIXELS.int() * 257).to(torch.uint16)
    for seed in range(60):
        scene = generate_sample(lambda: backgrounds[seed % 3], size, create_rng(seed))  # noqa: B023
        assert [x.shape for x in scene] == [(channels, *size) for channels in (3, 3, 1, 1)]
        assert all(x.min() >= 0 and x.max() <= 1 + 1e-5 for x in scene)


def test_sample_pairs_differ_only_by_their_rain():
    errors = []
    for seed in range(60):
        scene = generate_rainy_sample(lambda: PIXELS, (64, 64), create_rng(seed))
        is_clear = (gaussian_blur(scene.streaks, 3) < 1e-3) & (scene.depth > 0.999)
        errors.append((scene.rainy - scene.clean)[is_clear.expand(3, -1, -1)].abs())
    assert torch.cat(errors).mean() < 0.002


def test_haze_requires_visible_rain():
    def measure_haze(opacity):
        layers = [StreakLayer(0.3, 20, 0.4, opacity, 0)]
        preset = Weather(lambda rng: layers, weight=1, camera_probability=0, haze_probability=1)
        with mock.patch.dict(WEATHER_PRESETS, drizzle=preset):
            return 1 - add_rain(PHOTO, create_rng(0), weather="drizzle").depth.min()

    assert measure_haze(0.002) < 0.2 * measure_haze(0.2)


def test_streak_scale_widens_streaks():
    def measure_width(scale):
        streaks = add_rain(PHOTO, create_rng(0), weather="shower", streak_scale=scale).streaks
        return streaks.std() / streaks.diff().std()

    assert measure_width(3) > 2 * measure_width(1)


def test_night_rain_takes_the_brightness_and_color_of_lamps():
    clean = torch.zeros(3, 128, 128)
    clean[0, :, :16] = 0.9
    scenes = [add_rain(clean, create_rng(seed), weather="night") for seed in range(8)]
    light = sum(scene.rainy - scene.clean for scene in scenes)
    assert light[0, :, 16:24].mean() > 4 * light[0, :, 96:].mean()
    assert light[0, :, 16:24].mean() > 3 * light[2, :, 16:24].mean()


@pytest.mark.parametrize("angle", [-1.2, -0.5, 0, 0.3, 1.0])
def test_layers_have_the_requested_angle(angle):
    for layer in (StreakLayer(0.2, 40, 0.6, 0.5, angle), NoiseLayer(0.6, 1.5, 40, angle, 0.5, 0.1)):
        opacity = layer.render(create_rng(0), (128, 160))
        assert measure_angle(opacity) == pytest.approx(angle, abs=0.06)


def test_hard_streaks_are_flat_bars():
    def measure_flat_fraction(hardness):
        layer = StreakLayer(0.3, 60, 1.2, 0.4, angle=0.2, hardness=hardness)
        opacity = layer.render(create_rng(0), (128, 128))
        return (opacity[opacity > 0.01] - 0.4).abs().lt(0.01).float().mean()

    assert measure_flat_fraction(20) > 0.75
    assert measure_flat_fraction(0) < 0.1


def test_defocus_turns_drops_into_discs():
    layer = StreakLayer(0.05, 0, 0.5, 0.4, angle=0, intensity_spread=0)
    sharp, blurred = (
        replace(layer, defocus_radius=radius).render(create_rng(0), (192, 192)) for radius in (0, 6)
    )
    assert compute_correlation(blurred, blurred.roll(4, 1)) > 0.5
    assert compute_correlation(sharp, sharp.roll(4, 1)) < 0.1


@pytest.mark.parametrize("angle", [0, 0.7])
def test_long_streaks_are_as_dense_at_the_borders_as_inside(angle):
    layer, rng = StreakLayer(3, 100, 0.4, 0.1, angle), create_rng(0)
    total = sum(layer.render(rng, (48, 48)) for _ in range(40))
    for border in (total[:4], total[-4:], total[:, :4], total[:, -4:]):
        assert border.mean().item() == pytest.approx(total.mean().item(), rel=0.15)


@pytest.mark.parametrize("quality", [40, 75, 95])
def test_simulated_jpeg_matches_a_codec(quality):
    buffer, image = io.BytesIO(), Image.fromarray(data.chelsea())
    image.save(buffer, "JPEG", quality=quality, subsampling=2 * (quality < 90))
    expected = torch.from_numpy(np.array(Image.open(buffer))).permute(2, 0, 1) / 255
    actual = simulate_jpeg(PIXELS[None] / 255, quality)[0]
    assert (actual - expected).std() < 0.7 * (PIXELS / 255 - expected).std()


@pytest.mark.parametrize("seed", range(4))
def test_composited_foreground_is_nearer_than_its_background(seed):
    near, far = torch.ones(3, 64, 80), torch.zeros(3, 64, 80)
    scene, depth = composite_foreground(near, far, create_rng(seed))
    assert 0.05 < scene.mean() < 0.55
    assert depth[scene[:1] > 0.99].min() > 0.75
    assert depth[scene[:1] < 0.01].max() < 0.65


def test_wet_ground_has_horizontal_ripples():
    ground = composite_wet_ground(torch.full((3, 96, 96), 0.4), create_rng(0))[0, 70:]
    assert ground.diff(dim=0).std() > 1.3 * ground.diff(dim=1).std() > 0


def test_estimated_depth_puts_the_sky_behind_a_dark_object():
    image = torch.full((3, 128, 128), 0.9)
    image[:, :, 40:80] = 0.1
    depth = sum(estimate_depth(image, create_rng(seed)) for seed in range(4))[0]
    assert depth[:, 41].mean() > 1.5 * depth[:, 38].mean()


def test_patches_are_extracted_from_flat_backgrounds_and_tiled_at_any_size():
    sky, rng = torch.full((3, 192, 192), 0.4), create_rng(0)
    assert extract_rain_patches(sky) is None
    assert extract_rain_patches(sky + 0.3 * (torch.arange(192) % 24 == 0)) is None, "poles"
    rain = StreakLayer(0.4, 8, 0.3, 0.15, angle=0.1, sharpening=1).render(rng, (192, 192))
    field = tile_rain_patches(extract_rain_patches(sky + rain), rng, 50, 301)
    assert field.shape == (50, 301)
    assert field.mean() > 0
    assert field.diff(dim=1).std() > 1.5 * field.diff(dim=0).std()


def test_streak_layer_keeps_the_rain_and_drops_the_dehazing_residual():
    rain = StreakLayer(0.4, 20, 0.5, 0.1, angle=0.1).render(create_rng(0), (192, 192))
    hazy = 0.5 * PHOTO + 0.3
    assert extract_streak_layer(hazy, PHOTO) is None
    layer = extract_streak_layer(hazy + rain, PHOTO)
    assert compute_correlation(layer.float(), rain) > 0.8
    assert abs(compute_correlation(layer.float().diff(), PHOTO.mean(0).diff())) < 0.1
    assert RealRain(layers=[layer]).render(create_rng(0), (300, 70)).shape == (300, 70)


def test_synth_writes_a_dataset_whose_copies_share_one_scene(run_derain, tmp_path):
    write_image(tmp_path / "photos/cat.png", PHOTO)
    write_image(tmp_path / "maps/cat.png", torch.full((1, 192, 192), 0.2))
    command = "synth", tmp_path / "photos", "-o", tmp_path / "set", "--depth", tmp_path / "maps"
    assert "from 1 to 16, not nan" in run_derain(*command, "--streak-scale", "nan", status=1)
    run_derain(*command, "--copies", 16)
    pairs = find_pairs(tmp_path / "set", "train")
    assert len(pairs) == 16
    assert read_rgb(pairs[0].depth.path).mean() == pytest.approx(0.2)
    assert not torch.equal(pairs[0].rainy.read(), pairs[1].rainy.read())
    for pair in pairs:
        assert F.adaptive_avg_pool2d(pair.clean.read() - PHOTO, 8).abs().max() < 0.01
    assert "not empty" in run_derain(*command, status=1)
