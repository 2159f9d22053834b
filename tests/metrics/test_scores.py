import pytest
import torch
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torchmetrics.functional.image import visual_information_fidelity

from derainmodels import DerainError, metrics
from tests.samples import add_test_rain, load_photo

CLEAN = load_photo(90, 121)[None]
RAINY = add_test_rain(CLEAN[0], weather="storm")[None]
METRICS = (metrics.psnr, metrics.ssim, metrics.vif)


@pytest.mark.parametrize("channels", [metrics.luma, torch.Tensor.double], ids=["luma", "rgb"])
def test_scores_match_other_libraries(channels):
    result, clean = channels(RAINY), channels(CLEAN)
    a, b = result[0].numpy(), clean[0].numpy()
    window = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0}
    expected = (
        peak_signal_noise_ratio(b, a, data_range=1),
        structural_similarity(a, b, data_range=1, **window),
        visual_information_fidelity(255 * result, 255 * clean).item(),
    )
    assert [metric(result, clean).item() for metric in METRICS] == pytest.approx(expected, abs=1e-4)


def test_luma_is_studio_range():
    expected = rgb2ycbcr(CLEAN[0].double().numpy(), channel_axis=0)[0]
    assert 255 * metrics.luma(CLEAN)[0, 0].numpy() == pytest.approx(expected)


def test_identical_flat_and_tiny_images():
    both = torch.cat([CLEAN, torch.full_like(CLEAN, 0.7)])
    for metric, best in zip(METRICS, (100, 1, 1), strict=True):
        assert metric(both, both).tolist() == pytest.approx([best, best])
        assert metric(both, both.flip(0)).isfinite().all()
    with pytest.raises(DerainError, match="VIF needs at least 41×41"):
        metrics.vif(CLEAN[..., :40], CLEAN[..., :40])


def test_scores_ignore_autocast():
    with torch.autocast("cpu"):
        inside = [metric(RAINY, CLEAN) for metric in METRICS]
    assert inside == [metric(RAINY, CLEAN) for metric in METRICS]
