from unittest import mock

import numpy as np
import pytest
import torch
from skimage import data

from derainmodels import Derainer
from derainmodels.filters import resample, scale_size
from derainmodels.inference import scale_selection
from derainmodels.inference.scale_selection import (
    LevelEstimate,
    choose_scales,
    sample_pyramid,
    select_scales,
)
from derainmodels.inference.streak_coherence import compute_coherence
from derainmodels.io.pixel_formats import from_unit_range
from derainmodels.synthesis.streaks import StreakLayer
from tests.samples import render_streaks


def load_photo(name):
    return torch.from_numpy(np.atleast_3d(getattr(data, name)())).permute(2, 0, 1) / 255


def enlarge(image, factor):
    return resample(image, scale_size(image.shape[1:], factor)).clamp(0, 1)


def add_streaks(image, width=1):
    return (image + render_streaks(image, width)).clamp(0, 1)


def compute_gain(result, rainy, clean):
    return 10 * ((rainy - clean).square().mean() / (result - clean).square().mean()).log10()


COFFEE = load_photo("coffee")


@pytest.mark.parametrize("factor", [1, 3])
@pytest.mark.parametrize("name", ["astronaut", "chelsea", "coffee", "camera", "gravel", "brick"])
def test_rain_free_photos_select_no_scale(name, factor, request):
    if (name, factor) == ("brick", 1):
        request.applymarker(pytest.mark.xfail(strict=True, reason="mortar lines look like rain"))
    assert select_scales(from_unit_range(enlarge(load_photo(name), factor))) == ()


@pytest.mark.parametrize("level", [0, 128, 255])
def test_flat_images_are_returned_as_they_are(level):
    pixels = torch.full((3, 200, 300), level, dtype=torch.uint8)
    assert Derainer().process_pixels(pixels).pixels is pixels


@pytest.mark.parametrize("name", ["astronaut", "chelsea", "camera"])
def test_thin_rain_is_processed_at_full_size(name):
    assert select_scales(add_streaks(load_photo(name)))[0] == 1


@pytest.mark.parametrize("factor", [3, 6])
def test_enlarged_rain_is_removed_almost_as_well_as_the_original(factor):
    clean, derainer = COFFEE[:, :192, 200:456], Derainer()
    rainy = add_streaks(clean)
    expected_gain = compute_gain(derainer.process_pixels(rainy).pixels, rainy, clean)
    rainy, clean = enlarge(rainy, factor), enlarge(clean, factor)
    result = derainer.process_pixels(rainy)
    assert 0.5 * factor <= result.scales[0] <= 1.2 * factor
    assert compute_gain(result.pixels, rainy, clean) > expected_gain - 1.5 > 8


def test_thin_and_wide_rain_together_get_two_passes():
    fine, coarse, *_ = select_scales(add_streaks(add_streaks(enlarge(COFFEE, 2.5), width=8)))
    assert fine == 1
    assert coarse >= 3


@pytest.mark.parametrize(
    ("convert", "cmyk"),
    [
        (lambda x: from_unit_range(x, torch.uint16), False),
        (lambda x: x.double(), False),
        (lambda x: from_unit_range(torch.cat([x, x[:1]])), False),
        (lambda x: from_unit_range(torch.cat([1 - x, 0 * x[:1]])), True),
    ],
    ids=["uint16", "float64", "alpha", "cmyk"],
)
def test_pixel_format_does_not_change_the_selection(convert, cmyk):
    rainy = add_streaks(enlarge(COFFEE, 1.5), width=5)
    expected = select_scales(from_unit_range(rainy))
    assert expected[0] > 1
    assert select_scales(convert(rainy), cmyk) == expected
    assert select_scales(convert(COFFEE), cmyk) == ()


@pytest.mark.parametrize("size", [(1, 1), (100, 100), (40, 3000)])
def test_images_too_small_to_classify_are_processed(size):
    assert select_scales(torch.zeros(3, *size)) == (1.0,)


@pytest.mark.parametrize("size", [(3000, 4000), (70, 30_000), (9000, 300)])
def test_patch_count_is_bounded(size):
    pyramid = sample_pyramid(torch.zeros(1, *size, dtype=torch.uint8))
    assert all(1 <= len(patches) <= 25 for patches in pyramid)


@pytest.mark.parametrize(
    ("streak_logits", "widths", "expected"),
    [
        ((4, 1, -2), (0.7, 0.6, 0.6), (1.0,)),
        ((3, 3, 4), (0.7, 0.6, 0.6), (1.0, 3.0)),
        ((4, 3, 2), (2.5, 1.9, 0.95), (4.0,)),
        ((-3, -1, 4), (0.6, 0.9, 0.95), (4.0,)),
        ((1, 0, 4), (0.6, 0.9, 1.1), (1.0, 4.0)),
    ],
    ids=["thin", "dense", "enlarged", "wide", "mostly wide"],
)
def test_scales_follow_the_streak_widths(streak_logits, widths, expected):
    levels = map(LevelEstimate, (1, 2, 4), streak_logits, streak_logits, widths)
    assert choose_scales(list(levels)) == expected


def test_coherence_is_high_only_for_parallel_streaks():
    def compute_for_angles(*angles):
        layers = (StreakLayer(0.3, 30, 0.6, 0.3, angle) for angle in angles)
        patches = [layer.render(np.random.default_rng(0), (128, 128)) for layer in layers]
        return compute_coherence(torch.stack(patches))

    assert compute_for_angles(0.2, 0.2) > 0.8
    assert compute_for_angles(-0.78, 0.78) < 0.1
    assert compute_coherence(torch.zeros(1, 64, 128)) == 0


def test_coherence_decides_when_the_detector_is_uncertain():
    with mock.patch.object(scale_selection, "_summarize_level") as summarize_level:
        summarize_level.return_value = LevelEstimate(1, 0, 0, 0.7)
        assert select_scales(add_streaks(COFFEE)) == (1.0,)
        assert select_scales(COFFEE) == ()
