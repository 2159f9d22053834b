"""Trains the temporal fusion network on one CPU core.

    python -m derainmodels.training.fusion_trainer OUTPUT VALIDATION_CLIP TRAINING_CLIP...

The clips are rain-free videos of at least 25 frames of 320×320 pixels. They are held in memory.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from derainmodels.io.video_reader import VideoReader
from derainmodels.models.temporal_fusion import INPUT_CHANNELS, create_fusion_network
from derainmodels.training.fusion_samples import create_sample, create_streak_layer
from derainmodels.training.muon import Muon

SAMPLE_COUNT, STEP_COUNT, BATCH_SIZE, CROP_SIZE = 4000, 24_000, 16, 32
LEARNING_RATE, WARMUP_STEPS, VALIDATION_INTERVAL = 3e-3, 200, 1000


def create_samples(paths: Sequence[Path], sample_count: int, seed: int) -> Tensor:
    """Return samples whose channels are the network's input, then its target."""
    clips = [
        [frame.pixels.permute(1, 2, 0).contiguous().numpy() for frame in VideoReader(path)]
        for path in paths
    ]
    rng = np.random.default_rng(seed)
    layers = [create_streak_layer(rng) for _ in range(max(sample_count // 5, 64))]
    samples = [np.concatenate(create_sample(clips, layers, rng)) for _ in range(sample_count)]
    return torch.from_numpy(np.stack(samples))


def compute_loss(network: nn.Module, batch: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss, and the mean luma PSNR with each sample's capped at 60 dB."""
    planes, target = batch[:, :INPUT_CHANNELS], batch[:, INPUT_CHANNELS:]
    change, log_variance = network(planes)
    errors = (change + planes[:, :6] - target).square()
    luma_error = errors[:, :4].mean(1, keepdim=True)
    # The fourth root keeps faint rain and rain-free samples from being drowned out by storms.
    image_loss = (luma_error + errors[:, 4:].mean(1, keepdim=True)).mean((1, 2, 3)).add(0.2) ** 0.25
    local_error = F.avg_pool2d(luma_error.detach(), 2) + 0.2
    # The negative log-likelihood of a Gaussian error.
    variance_loss = log_variance + local_error * (-log_variance).exp()
    psnr = 10 * (255**2 / luma_error.detach().mean((1, 2, 3))).log10().clamp_max(6).mean()
    return image_loss.mean() + 0.03 * variance_loss.mean(), psnr


def train_fusion(
    training: Tensor, validation: Tensor, output_path: Path, step_count: int = STEP_COUNT
) -> None:
    torch.manual_seed(0)
    rng, network = np.random.default_rng(0), create_fusion_network()
    hidden = [x for x in network.parameters() if x.dim() == 4 and len(x) > 1]
    others = [x for x in network.parameters() if x.dim() < 4 or len(x) == 1]
    optimizers = [Muon(hidden, torch.zeros(()), 0.02), torch.optim.Adam(others, fused=True)]
    for step in range(1, step_count + 1):
        indices = rng.integers(len(training), size=BATCH_SIZE)
        corners = rng.integers(training.shape[-1] - CROP_SIZE + 1, size=(BATCH_SIZE, 2))
        crops = [
            training[index, :, top : top + CROP_SIZE, left : left + CROP_SIZE]
            for index, (top, left) in zip(indices, corners, strict=True)
        ]
        network.zero_grad()
        compute_loss(network, torch.stack(crops))[0].backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        for optimizer in optimizers:
            factor = min(step / WARMUP_STEPS, 1 - step / step_count)
            optimizer.param_groups[0]["lr"] = torch.tensor(LEARNING_RATE * factor)
            optimizer.step()
        if step % VALIDATION_INTERVAL == 0 or step == step_count:
            with torch.no_grad():
                loss, psnr = compute_loss(network, validation)
            print(f"step {step}: validation loss {loss:.4f}, PSNR {psnr:.2f} dB", flush=True)
            state = {name: x.contiguous() for name, x in network.state_dict().items()}
            safetensors.torch.save_file(state, output_path)


if __name__ == "__main__":
    output, validation_clip, *training_clips = map(Path, sys.argv[1:])
    train_fusion(
        create_samples(training_clips, SAMPLE_COUNT, seed=0),
        create_samples([validation_clip], 64, seed=1),
        output,
    )
