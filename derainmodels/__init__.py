"""Rain removal: the networks of Semi-RainGAN and DR-Net, with trained weights."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from derainmodels import metrics
    from derainmodels.errors import DerainError
    from derainmodels.evaluation.api import evaluate_model
    from derainmodels.inference.api import derain
    from derainmodels.inference.derainer import Derainer
    from derainmodels.inference.temporal import derain_frames
    from derainmodels.models import CFRN, GDPN, MAPN, DRNet, SemiRainGAN, create
    from derainmodels.models.serialization import load, save
    from derainmodels.models.spec import ModelSpec
    from derainmodels.training.api import train_model

__all__ = [
    "CFRN",
    "GDPN",
    "MAPN",
    "DRNet",
    "DerainError",
    "Derainer",
    "ModelSpec",
    "SemiRainGAN",
    "create",
    "derain",
    "derain_frames",
    "evaluate_model",
    "load",
    "metrics",
    "save",
    "train_model",
]

# The submodule that defines each name, where it is not `models`.
_SUBMODULES = {
    "DerainError": "errors",
    "Derainer": "inference.derainer",
    "ModelSpec": "models.spec",
    "derain": "inference.api",
    "train_model": "training.api",
    "evaluate_model": "evaluation.api",
    "derain_frames": "inference.temporal",
    "load": "models.serialization",
    "save": "models.serialization",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `derain --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "metrics":
        return importlib.import_module(f"{__name__}.metrics")
    return getattr(importlib.import_module(f"{__name__}.{_SUBMODULES.get(name, 'models')}"), name)


def __dir__() -> list[str]:
    return __all__
