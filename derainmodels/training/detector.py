"""Trains the rain detector, from an ImageNet-pretrained backbone."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

from derainmodels.data.detector_samples import DetectorDataset, DetectorSample
from derainmodels.errors import DerainError, require_extra
from derainmodels.io.files import find_files, write_atomically
from derainmodels.io.images import read_rgb
from derainmodels.io.pixel_formats import from_unit_range
from derainmodels.models.rain_detector import PatchPredictions, RainDetector, serialize_detector
from derainmodels.synthesis.real_rain import RealRain, extract_rain_patches

_log = logging.getLogger(__name__)

_BACKBONE_REPOSITORY = "timm/mobilenetv3_small_100.lamb_in1k"
_VALIDATION_STRIDE = 5
_WARMUP_FRACTION = 0.02
_LOG_INTERVAL = 100


def split_photos(directories: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The training and validation photos. Every fifth, in name order, is for validation."""
    paths = [path for directory in directories for path in sorted(find_files(directory))]
    if len(paths) < 2:
        raise DerainError(f"{', '.join(map(str, directories))}: contains fewer than 2 images")
    validation = paths[::_VALIDATION_STRIDE]
    return sorted(set(paths) - set(validation)), validation


def create_dataset(
    dry_photos: Sequence[Tensor], rainy_photos: Sequence[Tensor], seed: int
) -> DetectorDataset:
    patches = (extract_rain_patches(photo / 255) for photo in rainy_photos)
    real_rain = RealRain([x for x in patches if x is not None])
    return DetectorDataset(dry_photos, rainy_photos, real_rain, seed)


def read_pixels(path: Path) -> Tensor:
    return from_unit_range(read_rgb(path))


def load_backbone(detector: RainDetector, path: Path | None = None) -> None:
    """Fill `detector.features` from timm's weights, which are downloaded if `path` is None."""
    if path is None:
        with require_extra("train"):
            from huggingface_hub import hf_hub_download
        path = Path(hf_hub_download(_BACKBONE_REPOSITORY, "model.safetensors"))
    source = safetensors.torch.load_file(path)
    excitation = ["se.conv_reduce", "se.conv_expand"]
    layers = ["conv_stem", "bn1"]
    layers += [f"blocks.0.0.{x}" for x in ("conv_dw", "bn1", *excitation, "conv_pw", "bn2")]
    for block in sorted({key[:10] for key in source if key.startswith("blocks.")})[1:]:
        names = "conv", "conv_pw", "bn1", "conv_dw", "bn2", *excitation, "conv_pwl", "bn3"
        layers += [f"{block}.{name}" for name in names if f"{block}.{name}.weight" in source]
    modules = [x for x in detector.features.modules() if hasattr(x, "weight")]
    for module, layer in zip(modules, layers, strict=True):
        for name, tensor in module.state_dict().items():
            tensor.copy_(source[f"{layer}.{name}"].view_as(tensor))


def compute_losses(detector: RainDetector, batch: DetectorSample) -> dict[str, Tensor]:
    groups = batch.synthetic, batch.dry, batch.real
    outputs = torch.stack(detector(torch.cat(groups, 1).flatten(0, 1) / 255))
    per_group = outputs.unflatten(1, (len(batch.dry), -1)).split([x.shape[1] for x in groups], 2)
    synthetic, dry, real = (PatchPredictions(*x) for x in per_group)
    positive = F.softplus(-synthetic.rain_logit) + F.softplus(-synthetic.streak_logit)
    width_error = F.smooth_l1_loss(synthetic.log_width, batch.log_width, reduction="none", beta=0.2)
    # Multiple-instance learning: the lowest-scoring patch of a real photo need not show rain.
    bag_logit = real.rain_logit.topk(real.rain_logit.shape[1] - 1).values.mean(1)
    return {
        "synthetic": 0.5 * (positive * batch.visibility).mean(),
        "dry": (1.5 * F.softplus(dry.rain_logit) + 0.5 * F.softplus(dry.streak_logit)).mean(),
        "real": 0.5 * F.softplus(-bag_logit).mean(),
        "width": (width_error * batch.visibility).mean(),
    }


def train_detector(
    detector: RainDetector,
    dataset: DetectorDataset,
    output_path: Path,
    *,
    step_count: int,
    batch_size: int = 4,
    learning_rate: float = 1e-3,
    device: str = "cpu",
    worker_count: int = 0,
    timeout: float = float("inf"),
) -> None:
    """Train `detector` and write its weights to `output_path`.

    The learning rate reaches 0 after `step_count` steps or `timeout` seconds, whichever is first.
    """
    loader = DataLoader(
        dataset,
        batch_size,
        sampler=range(step_count * batch_size),
        num_workers=worker_count,
        # The workers share the decoded photos, and never call libvips.
        multiprocessing_context="fork" if worker_count else None,
    )
    detector.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    for parameter in detector.parameters():
        # The 5×5 depthwise kernels stay frozen: on a CPU their gradient is a third of a step.
        parameter.requires_grad_(parameter.shape[2:] != (5, 5))
    optimizer = torch.optim.AdamW(detector.parameters(), weight_decay=0.02, fused=True)
    start_time, history = time.monotonic(), []
    for step, batch in enumerate(loader):
        progress = max((step + 0.5) / step_count, (time.monotonic() - start_time) / timeout)
        if progress >= 1:
            break
        rate = learning_rate * min(progress / _WARMUP_FRACTION, 1 - progress)
        optimizer.param_groups[0]["lr"] = rate
        losses = compute_losses(detector, DetectorSample(*(x.to(device) for x in batch)))
        optimizer.zero_grad()
        values = torch.stack(list(losses.values()))
        values.sum().backward()
        torch.nn.utils.clip_grad_norm_(detector.parameters(), 5.0)
        optimizer.step()
        history.append(values.detach())
        if len(history) == _LOG_INTERVAL:
            means = zip(losses, torch.stack(history).mean(0).tolist(), strict=True)
            _log.info("step %d: %s", step + 1, ", ".join(f"{k} {v:.3f}" for k, v in means))
            history.clear()
            _save_detector(detector, output_path)
    _save_detector(detector, output_path)


def _save_detector(detector: RainDetector, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialize_detector(detector))
    detector.train()
