import cv2
import numpy as np
import safetensors.torch
import torch
from skimage import data

from derainmodels.models.temporal_fusion import create_fusion_network
from derainmodels.training import fusion_trainer
from derainmodels.training.fusion_samples import create_sample, create_streak_layer


def test_training_lowers_the_loss_on_synthesized_samples(tmp_path, monkeypatch):
    rng, photo = np.random.default_rng(0), cv2.resize(data.coffee(), (500, 320))
    clips = [[photo[:, index : index + 400] for index in range(30)]]
    layers = [create_streak_layer(rng) for _ in range(8)]
    samples = [np.concatenate(create_sample(clips, layers, rng)) for _ in range(8)]
    batch = torch.from_numpy(np.stack(samples))[..., 40:72, 40:72]
    monkeypatch.setattr(fusion_trainer, "WARMUP_STEPS", 1)
    fusion_trainer.train_fusion(batch, batch, tmp_path / "fusion.safetensors", step_count=20)

    network = create_fusion_network()
    _, initial_psnr = fusion_trainer.compute_loss(network, batch)
    network.load_state_dict(safetensors.torch.load_file(tmp_path / "fusion.safetensors"))
    assert fusion_trainer.compute_loss(network, batch)[1] > initial_psnr + 0.5
