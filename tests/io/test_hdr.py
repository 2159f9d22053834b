import numpy as np
import pytest

from derainmodels.io import hdr

LEVELS = np.arange(65536, dtype=np.uint16)
each_transfer = pytest.mark.parametrize("transfer", hdr.HDR_TRANSFERS)


@pytest.mark.parametrize(
    ("transfer", "diffuse_white", "peak"), [(hdr.PQ, 0.5807, 0.7518), (hdr.HLG, 0.75, 1.0)]
)
def test_reference_levels_of_bt2408_map_alike(transfer, diffuse_white, peak):
    signal = np.rint(65535 * np.array([0, diffuse_white, peak])).astype(np.uint16)
    assert hdr.convert_to_sdr(signal, transfer) / 65535 == pytest.approx([0, 0.852, 1], abs=0.002)


@each_transfer
@pytest.mark.parametrize("signal", [LEVELS, np.arange(256, dtype=np.uint8)], ids=["16", "8"])
def test_unchanged_samples_are_exact_even_above_the_peak(signal, transfer):
    sdr = hdr.convert_to_sdr(signal, transfer)
    assert np.array_equal(hdr.convert_to_hdr(sdr, signal, transfer), signal)


@each_transfer
def test_removed_streak_takes_the_background_whatever_its_brightness(transfer):
    streak = LEVELS[45_000:]
    background = np.full_like(streak, 25_000)
    result = hdr.convert_to_hdr(hdr.convert_to_sdr(background, transfer), streak, transfer)
    assert np.abs(result.astype(int) - 25_000).max() <= 2
