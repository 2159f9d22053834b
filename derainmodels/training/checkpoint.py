"""The checkpoint file, and the migration from format 1."""

import io
import pickle
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import msgspec
import torch

from derainmodels.errors import DerainError, summarize_error
from derainmodels.io.files import write_atomically
from derainmodels.models import serialization
from derainmodels.models.architectures import get_config
from derainmodels.training.recipe import Recipe

FORMAT_VERSION = 2


class Checkpoint(msgspec.Struct, kw_only=True):
    """All that a run needs to resume, besides its images and pseudo-labels."""

    format_version: int = FORMAT_VERSION
    #: Fully resolved, so that later changes to the built-in recipes do not affect the run.
    recipe: Recipe
    #: The built-in recipe that it derives from. Format 1 did not record it.
    base: str | None
    #: `SourceImages.fingerprints`. Empty in format 1, which recorded only `image_counts`.
    fingerprints: dict[str, str] = {}
    image_counts: dict[str, int] = {}
    split_version: int = 2
    #: `TrainStep.state_dict()`; empty before the first save.
    trainer: dict[str, Any] = {}
    #: The state dict of model.safetensors.
    exported_weights: dict[str, Any] = {}
    log: list[dict[str, Any]] = []
    elapsed_seconds: float = 0.0
    #: Validation scores: the first, the last, the highest, and that of `exported_weights`.
    initial_score: float | None = None
    last_score: float | None = None
    best_score: float | None = None
    exported_score: float | None = None


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    state = msgspec.structs.asdict(checkpoint) | {"recipe": msgspec.to_builtins(checkpoint.recipe)}
    # In memory first: torch reports a failed write as a RuntimeError with no cause.
    buffer = io.BytesIO()
    torch.save(state, buffer)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def load_checkpoint(path: Path, weights_path: Path) -> Checkpoint:
    """`weights_path` is the run's model.safetensors, which the migration may read."""
    if not path.is_file():
        raise DerainError(f"{path.parent}: has no checkpoint to resume from")
    try:
        # torch.save stores a CRC-32 of every record, but torch.load does not verify them.
        with zipfile.ZipFile(path) as archive:
            if (name := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"checksum mismatch in {name}")
        state = torch.load(path, "cpu", weights_only=True)
    except (
        zipfile.BadZipFile,
        zlib.error,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        ValueError,
    ) as error:
        raise DerainError(
            f"{path}: is damaged or is not a checkpoint: {summarize_error(error, 120)}"
        ) from error
    version = state.get("format_version") if isinstance(state, dict) else None
    if version not in (1, FORMAT_VERSION):
        raise DerainError(
            f"{path}: has checkpoint format {version}, expected 1 or {FORMAT_VERSION}"
        )
    try:
        return msgspec.convert(
            _migrate_format_1(state, weights_path) if version == 1 else state, Checkpoint
        )
    except (msgspec.ValidationError, KeyError) as error:
        raise DerainError(f"{path}: is not a valid format-{version} checkpoint: {error}") from error


def _migrate_format_1(state: dict[str, Any], weights_path: Path) -> dict[str, Any]:
    recipe = state["recipe"]
    # Format 1 chose the discriminator by `model`, even if `init` replaced that architecture.
    recipe["discriminator"] = "image" if recipe["model"]["type"] == "dr-net" else "patch"
    if recipe["init"]:
        source = weights_path if weights_path.is_file() else recipe["init"]
        recipe["model"] = msgspec.to_builtins(get_config(serialization.load(source)))
    recipe["data"]["validation_crop"] = 1024
    pair_count, background_count, *_ = map(int, re.findall(r"\d+", state["corpus"]))
    return {
        "recipe": recipe,
        "base": None,
        "image_counts": {"pairs": pair_count, "backgrounds": background_count},
        "split_version": 1,
        "trainer": state["trainer"],
        "exported_weights": state["trainer"]["average"],
        "log": state["log"],
    }
