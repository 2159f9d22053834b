import torch

from derainmodels.inference.streak_isolation import isolate_streaks
from tests.samples import load_photo, render_streaks

CLEAN = load_photo(256, 320)[None]


def test_dehazing_is_removed_and_streaks_are_kept():
    streaks = render_streaks(CLEAN[0], width=1)
    transmission = torch.linspace(0.5, 0.8, 320)
    rainy = transmission * CLEAN + 0.8 * (1 - transmission) + streaks
    error = isolate_streaks(rainy, CLEAN - rainy) + streaks
    assert error.square().mean() < 0.05 * streaks.square().mean()


def test_each_image_of_a_batch_is_weighted_by_its_own_coherence():
    torch.manual_seed(0)
    streaks = render_streaks(CLEAN[0], width=1).expand_as(CLEAN)
    change = -torch.cat([streaks, 0.1 * torch.rand_like(CLEAN)])
    parallel, isotropic = isolate_streaks(CLEAN - change, change)
    assert (parallel - change[0]).abs().mean() < 0.005
    assert not isotropic.any()
