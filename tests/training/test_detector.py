import math
from unittest import mock

import numpy as np
import pytest
import torch
from skimage import data

from derainmodels.cli import train_detector
from derainmodels.data.detector_samples import measure_streaks
from derainmodels.io.images import write_image
from derainmodels.models.rain_detector import RainDetector, load_detector, serialize_detector
from derainmodels.synthesis.streaks import StreakLayer
from derainmodels.training.detector import compute_losses, create_dataset, split_photos

PIXELS = torch.from_numpy(data.chelsea()).permute(2, 0, 1)


@pytest.mark.parametrize("sigma", [1, 2])
def test_labels_measure_the_width_and_visibility_of_streaks(sigma):
    layer = StreakLayer(0.2, 80, sigma, 0.4, angle=0.2)
    streaks, clean = (
        layer.render(np.random.default_rng(0), (128, 128))[None],
        torch.zeros(3, 128, 128),
    )
    visibility, log_width = measure_streaks(clean + streaks, clean, streaks)
    assert visibility == 1
    assert log_width == pytest.approx(math.log2(sigma), abs=0.3)
    assert measure_streaks(clean + streaks / 100, clean, streaks / 100)[0] == 0


def test_stored_weights_match_the_trained_network(tmp_path):
    torch.manual_seed(0)
    detector, patches = RainDetector(batch_norm=True), torch.rand(4, 3, 64, 64)
    for _ in range(30):
        detector(patches * torch.rand(4, 1, 1, 1))  # Updates the running statistics.
    (tmp_path / "weights").write_bytes(serialize_detector(detector))
    expected, actual = (
        torch.stack(model(patches)) for model in (detector, load_detector(tmp_path / "weights"))
    )
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_bundled_detector_has_a_lower_loss_than_an_untrained_one():
    dataset = create_dataset([PIXELS], [PIXELS], seed=0)
    batch = torch.utils.data.default_collate([dataset[index] for index in range(4)])
    assert torch.equal(dataset[0].synthetic, batch.synthetic[0])
    with torch.no_grad():
        trained, untrained = (compute_losses(x, batch) for x in (load_detector(), RainDetector()))
    assert trained["synthetic"] + trained["dry"] < 0.6 * (untrained["synthetic"] + untrained["dry"])
    assert trained["width"] < 0.6 * untrained["width"]


def test_command_trains_without_the_validation_photos(tmp_path):
    for index in range(3):
        write_image(tmp_path / f"photos/{index}.png", PIXELS[:, 50 * index :] / 255)
    (validation_path,) = split_photos([tmp_path / "photos"])[1]
    validation_path.write_bytes(b"fails if it is read")
    sources = "--dry", tmp_path / "photos", "--rainy", tmp_path / "photos"
    arguments = *sources, "-o", tmp_path / "weights", "--steps", 2, "--batch-size", 1
    with mock.patch("derainmodels.training.detector.load_backbone"):
        train_detector.main([str(argument) for argument in arguments])
    torch.manual_seed(0)
    initial = RainDetector(batch_norm=True).head[1].weight
    assert 2e-4 < (load_detector(tmp_path / "weights").head[1].weight - initial).abs().max() < 5e-3
