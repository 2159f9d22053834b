"""Weights files: safetensors whose metadata holds a format version and the architecture.

Loading a file never imports or runs code that the file names.
"""

import os
import pickle
from collections.abc import Mapping
from pathlib import Path

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from derainmodels.config import DEFAULT_MODEL
from derainmodels.errors import DerainError, summarize_error
from derainmodels.io.files import write_atomically
from derainmodels.models.architectures import ARCHITECTURES, ModelConfig, build_model, get_config

FORMAT_VERSION = "1"

_PICKLE_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin")
# Where BasicSR, Lightning and common training scripts put the state dict, best first.
_STATE_DICT_KEYS = ("params_ema", "params", "state_dict", "model_state_dict", "model", "net")


def get_bundled_weights() -> dict[str, Path]:
    """The trained restoration models in this package, by name."""
    paths = sorted(Path(__file__).with_name("pretrained").glob("*.safetensors"))
    return {path.stem: path for path in paths if path.stem in ARCHITECTURES}


def save(
    model: nn.Module, path: str | os.PathLike[str], dtype: torch.dtype = torch.float32
) -> None:
    """Write any module's weights atomically, with floating-point values as `dtype`.

    The file of a built-in network holds its architecture too. Non-finite values are refused.
    """
    # Copies, because safetensors refuses tied weights.
    state = {
        name: value.to(
            "cpu",
            dtype if value.is_floating_point() else value.dtype,
            copy=True,
            memory_format=torch.contiguous_format,
        )
        for name, value in model.state_dict().items()
    }
    check_finite(state, path)
    metadata = {"format_version": FORMAT_VERSION}
    if config := get_config(model):
        metadata["architecture"] = msgspec.json.encode(config).decode()
    else:
        metadata["class_name"] = type(model).__name__
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(state, metadata))


def load(name_or_path: str | os.PathLike[str] = DEFAULT_MODEL) -> nn.Module:
    """A trained built-in network in eval mode, from a bundled name or a weights file."""
    bundled = get_bundled_weights()
    path = bundled.get(str(name_or_path), Path(name_or_path))
    if not path.is_file():
        raise DerainError(f"{path}: neither a file nor a bundled model ({', '.join(bundled)})")
    metadata = _read_metadata(path)
    if "architecture" not in metadata:
        class_name = metadata.get("class_name", "Class")
        raise DerainError(
            f"{path}: holds weights but no architecture; give "
            f"file.py:{class_name} as the model and this file as its weights"
        )
    try:
        config = msgspec.json.decode(metadata["architecture"], type=ModelConfig)
    except msgspec.DecodeError as error:
        raise DerainError(f"{path}: invalid architecture: {error}") from error
    # Weight initialisation must not advance the caller's random number generator.
    with torch.random.fork_rng(devices=[]):
        model = build_model(config)
    load_weights(model, path)
    return model.eval()


def load_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load a safetensors file or a PyTorch state dict into `model`. All keys must match."""
    state, expected_keys = read_state_dict(Path(path)), model.state_dict().keys()
    check_finite(state, path)
    for prefix in ("_orig_mod.", "module.", "_orig_mod."):  # torch.compile and DataParallel
        if state.keys() != expected_keys and all(key.startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise DerainError(f"{path}: does not match the model: {summarize_error(error)}") from error


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file, or the state dict within a PyTorch checkpoint."""
    if not path.is_file():
        raise DerainError(f"{path}: no such weights file")
    if not _is_pickle(path):
        _read_metadata(path)
        return safetensors.torch.load_file(path)
    try:
        state = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DerainError(
            f"{path}: is damaged or holds pickled code, which is never loaded; "
            "expected a file written by torch.save(model.state_dict(), path)"
        ) from error
    except Exception as error:
        raise DerainError(f"{path}: not a model's weights: {summarize_error(error)}") from error
    if isinstance(state, Mapping):
        nested = (state[key] for key in _STATE_DICT_KEYS if isinstance(state.get(key), Mapping))
        state = next(nested, state)
    if not isinstance(state, Mapping) or not all(isinstance(x, Tensor) for x in state.values()):
        raise DerainError(f"{path}: not a model's weights: it holds no state dict")
    return dict(state)


def is_foreign_checkpoint(path: Path) -> bool:
    """Whether `path` holds weights that `save` did not write."""
    return _is_pickle(path) or "format_version" not in _read_metadata(path)


def check_finite(state: Mapping[str, Tensor], path: str | os.PathLike[str]) -> None:
    """Refuse NaN and infinite values, which would turn every result black."""
    for name, value in state.items():
        # The sum is a fast filter, but it can overflow by itself.
        if value.is_floating_point() and not (value.sum().isfinite() or value.isfinite().all()):
            raise DerainError(f"{path}: {name} has non-finite values (NaN or infinity)")


def _is_pickle(path: Path) -> bool:
    if path.suffix.lower() not in _PICKLE_SUFFIXES:
        return False
    # `save` accepts any suffix. A safetensors header is JSON after an 8-byte length.
    with path.open("rb") as file:
        return file.read(10)[8:] != b'{"'


def _read_metadata(path: Path) -> dict[str, str]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise DerainError(f"{path}: not a model's weights: {summarize_error(error)}") from error
    if (version := metadata.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise DerainError(
            f"{path}: has weights format {version}; this derainops reads {FORMAT_VERSION}"
        )
    return metadata
