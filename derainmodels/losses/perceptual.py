"""The VGG-16 perceptual loss."""

from pathlib import Path

import safetensors
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from derainmodels.errors import DerainError, require_extra
from derainmodels.models.blocks import create_conv

_REPOSITORY = "timm/vgg16.tv_in1k"
_REVISION = "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"


class PerceptualLoss(nn.Module):
    """The mean squared difference of VGG-16's relu2_2 features.

    Args:
        weights: a safetensors file with torchvision's `features.N.*` keys. By default ImageNet's
            are downloaded, once. Only the four layers needed are read from it.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, weights: str | Path | None = None) -> None:
        super().__init__()
        shapes = {"0": (3, 64), "2": (64, 64), "5": (64, 128), "7": (128, 128)}
        self.features = nn.ModuleDict(
            {index: create_conv(*shape) for index, shape in shapes.items()}
        )
        path = weights or _download_weights()
        try:
            with safetensors.safe_open(path, "pt") as file:
                self.load_state_dict({name: file.get_tensor(name) for name in self.state_dict()})
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            raise DerainError(f"{path}: not VGG-16 weights in safetensors: {error}") from error
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406])[:, None, None])
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225])[:, None, None])
        self.requires_grad_(False)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(
            self._extract_features(prediction).float(), self._extract_features(target).float()
        )

    def _extract_features(self, image: Tensor) -> Tensor:
        x = (image - self.mean) / self.deviation
        for index, layer in self.features.items():
            x = layer(F.max_pool2d(x, 2) if index == "5" else x, relu=True)
        return x


def _download_weights() -> str:
    with require_extra("train"):
        from huggingface_hub import hf_hub_download
    try:
        return hf_hub_download(_REPOSITORY, "model.safetensors", revision=_REVISION)
    except Exception as error:  # The HTTP client's errors are not OSErrors.
        raise DerainError(
            f"could not download VGG-16 from {_REPOSITORY} ({type(error).__name__}); "
            "set the recipe key `vgg` to a copy of its model.safetensors"
        ) from error
