"""Turns every kind of model reference into a module and its `ModelSpec`."""

import os
from dataclasses import replace
from pathlib import Path

from torch import nn

from derainmodels.config import DEFAULT_MODEL
from derainmodels.errors import DerainError
from derainmodels.models import serialization
from derainmodels.models.external import create_from_class, is_class_reference, load_with_spandrel
from derainmodels.models.forward import get_model_spec
from derainmodels.models.onnx_model import OnnxModel
from derainmodels.models.spec import ModelSpec

type ModelReference = nn.Module | str | os.PathLike[str]


def resolve_model(
    model: ModelReference = DEFAULT_MODEL, weights: str | os.PathLike[str] | None = None
) -> tuple[nn.Module, ModelSpec]:
    """Load `model`, and describe it.

    Args:
        model: a bundled name, a weights file, `file.py:Class`, `package.module:Class`, an `.onnx`
            file, a checkpoint that spandrel recognises, or a module. A module is returned itself;
            any other reference gives a new one, on the CPU and in eval mode.
        weights: a safetensors file or a PyTorch state dict to load into the model.
    """
    if isinstance(model, nn.Module):
        module, name = model, ""
    elif isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        module = _load_module(name).eval()
    else:
        raise DerainError(f"model must be a name, a path or an nn.Module instance, not {model!r}")
    if weights is not None:
        serialization.load_weights(module, weights)
    spec = get_model_spec(module, name)
    if weights is None and name in serialization.get_bundled_weights():
        spec = replace(spec, default_scale="auto")
    return module, spec


def _load_module(reference: str) -> nn.Module:
    path = Path(reference)
    if is_class_reference(reference):
        return create_from_class(reference)
    if path.suffix.lower() == ".py":
        raise DerainError(f"{reference}: name the class too, as in {reference}:Network")
    if path.is_file() and path.suffix.lower() == ".onnx":
        return OnnxModel(path)
    if path.is_file() and serialization.is_foreign_checkpoint(path):
        return load_with_spandrel(path)
    return serialization.load(reference)
