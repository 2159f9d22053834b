"""Each loss against its equation or an independent implementation."""

import math

import huggingface_hub
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from skimage.metrics import structural_similarity

from derainmodels import DerainError, losses
from derainmodels.models.discriminators import ImageDiscriminator, PatchDiscriminator

IMAGE = torch.tensor([[0.0, 1.0], [0.5, 0.0]]).view(1, 1, 2, 2)
PARTIAL_MAP = torch.tensor([[0.25, torch.nan], [1.0, 0.0]]).view(1, 1, 2, 2)
LOGIT = torch.tensor([3.0]).log()


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (losses.total_variation_loss(IMAGE), (1 + 0.5) / 2 + (0.5 + 1) / 2),
        (losses.charbonnier_loss(IMAGE, 0 * IMAGE), (1.5 + 2 * 0.001) / 4),
        (losses.masked_l1_loss(IMAGE, PARTIAL_MAP), (0.25 + 0.5) / 4),
        (
            losses.masked_cross_entropy_loss(torch.full_like(IMAGE, 0.2), PARTIAL_MAP),
            -math.log(0.2**1.25 * 0.8**1.75) / 4,
        ),
        (losses.log_mse_loss(IMAGE, 0 * IMAGE), (math.log(1.25 / 4) + math.log(1.25 / 2)) / 2),
        (PatchDiscriminator.compute_loss(IMAGE, real=True), (1 + 0 + 0.25 + 1) / 4),
        (PatchDiscriminator.compute_loss(IMAGE, real=False), (1 + 0.25) / 4),
        (ImageDiscriminator.compute_loss(LOGIT, real=True), -math.log(3 / 4)),
        (ImageDiscriminator.compute_loss(LOGIT, real=False), -math.log(1 / 4)),
    ],
)
def test_loss_matches_its_equation(actual, expected):
    assert actual.item() == pytest.approx(expected, abs=2e-4)


def test_ssim_loss_matches_scikit_image_and_is_differentiable():
    target = torch.rand(1, 3, 20, 24, dtype=torch.float64)
    prediction = (0.7 * target + 0.2 * torch.rand_like(target)).requires_grad_()
    expected = structural_similarity(
        prediction[0].detach().numpy(),
        target[0].numpy(),
        data_range=1,
        channel_axis=0,
        gaussian_weights=True,
        use_sample_covariance=False,
    )
    assert losses.ssim_loss(prediction, target).item() == pytest.approx(1 - expected)
    assert torch.autograd.gradcheck(losses.ssim_loss, (prediction, target), fast_mode=True)


def test_residual_rain_loss_measures_remaining_streaks_and_ignores_other_errors():
    clean, streaks = torch.rand(1, 3, 64, 64), 0.3 * torch.rand(1, 1, 64, 64)
    for fraction in (0, 0.5, 1):
        loss = losses.residual_rain_loss(clean + fraction * streaks, clean, streaks)
        assert loss.item() == pytest.approx(fraction**2, abs=0.01)
    assert losses.residual_rain_loss(clean + 0.3 * torch.rand_like(streaks), clean, streaks) < 0.02
    assert losses.residual_rain_loss(clean + streaks, clean, streaks * torch.nan) == 0


def test_perceptual_loss_compares_relu2_2(vgg_path):
    state = safetensors.torch.load_file(vgg_path)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)

    def extract_features(image):
        x = (image - mean) / deviation
        for index in (0, 2, 5, 7):
            weight, bias = (state[f"features.{index}.{name}"] for name in ("weight", "bias"))
            x = F.conv2d(x, weight, bias, padding=1).relu()
            x = F.max_pool2d(x, 2) if index == 2 else x
        return x

    first, second = torch.rand(2, 1, 3, 12, 12)
    expected = F.mse_loss(extract_features(first), extract_features(second)).item()
    assert losses.PerceptualLoss(vgg_path)(first, second).item() == pytest.approx(expected, 1e-4)


def test_interrupted_download_of_the_pinned_vgg_gives_one_line(monkeypatch):
    class RemoteProtocolError(Exception):
        pass

    def fail_download(repository, filename, revision):
        assert len(revision) == 40
        raise RemoteProtocolError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    with pytest.raises(DerainError, match=r"could not download VGG-16 .*\(RemoteProtocolError\)"):
        losses.PerceptualLoss()
