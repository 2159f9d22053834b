"""`train_model`, which assembles a run and starts it."""

import logging
import os
import shutil
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

from derainmodels.data.dataloader import open_batch_loader
from derainmodels.data.image_pairs import Side
from derainmodels.data.training_dataset import TrainingDataset
from derainmodels.data.video_frames import find_clips
from derainmodels.errors import DerainError, summarize_error
from derainmodels.models.forward import copy_module
from derainmodels.models.registry import ModelReference
from derainmodels.training.checkpoint import Checkpoint, load_checkpoint
from derainmodels.training.dataset_builder import build_datasets
from derainmodels.training.distributed import Hardware, ProcessGroup
from derainmodels.training.metrics_logger import MetricsLogger
from derainmodels.training.objective import Objective
from derainmodels.training.pseudo_labels import (
    PseudoLabels,
    generate_pseudo_labels,
    plan_pseudo_labels,
)
from derainmodels.training.recipe_loader import Overrides, parse_request
from derainmodels.training.run_directory import RunDirectory
from derainmodels.training.run_setup import RunSetup, set_up_new_run, set_up_resumed_run
from derainmodels.training.source_images import DataSources, SourceImages, collect_images
from derainmodels.training.train_step import TrainStep
from derainmodels.training.trainer import Trainer, generate_batch_indices

type PathLike = str | os.PathLike[str]

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingResult:
    #: The weights of `weights_path`, on the CPU and in eval mode.
    model: nn.Module
    weights_path: Path
    step: int
    #: Validation PSNR in dB before training, and of `model`. None if no scene was held out.
    initial_score: float | None
    final_score: float | None


def train_model(
    recipe: PathLike | None = None,
    *,
    output_directory: PathLike,
    model: ModelReference | None = None,
    weights: PathLike | None = None,
    data: PathLike | None = None,
    clean: PathLike | None = None,
    rainy_side: Side | None = None,
    backgrounds: PathLike | Sequence[PathLike] = (),
    unlabeled: PathLike | None = None,
    overrides: Overrides = (),
    steps: int | None = None,
    resume: bool = False,
    accelerator: str = "auto",
    devices: int = 1,
    nodes: int = 1,
    workers: int | None = None,
    tensorboard: bool = False,
) -> TrainingResult:
    """Train a model, as `derain train` does. SIGINT and SIGTERM save the run before they end it.

    Args:
        recipe: a built-in name or a TOML file. By default `fine-tune` for trained built-in
            networks, and `generic` or `generic-synthetic` for any other `model`.
        output_directory: must be empty or missing, unless `resume` is set.
        model: the network to train, in place of the recipe's. A module is copied.
        weights: initial weights for `model`.
        data: rainy and clean pairs in a known layout; only the rainy images if `clean` is given.
        clean: the directory of the clean images of `data`.
        rainy_side: which half is rainy, if each file of `data` holds a pair.
        backgrounds: directories or videos of rain-free scenes, for synthetic rain.
        unlabeled: a directory or a video of real rain with no ground truth.
        overrides: changes to the recipe, as `["loss.cycle=0"]` or `{"loss.cycle": 0}`.
        steps: the step at which to stop. It can extend the recipe's schedule but never shortens
            it, so that a resumed run equals an uninterrupted one.
        resume: continue from the checkpoint in `output_directory`, with the checkpoint's recipe.
        accelerator: `"auto"`, `"cpu"` or `"cuda"`.
        devices: processes on each node.
        nodes: machines.
        workers: data loader processes for each device. By default it depends on the CPU cores.
        tensorboard: also log to `output_directory/tensorboard`.
    """
    counts = {"steps": steps, "devices": devices, "nodes": nodes, "workers": workers}
    for name, count in counts.items():
        if count is not None and count < (minimum := 0 if name == "workers" else 1):
            raise DerainError(f"{name} is {count}, expected at least {minimum}")
    start_time, directory = time.monotonic(), RunDirectory(Path(output_directory))
    background_roots = [backgrounds] if isinstance(backgrounds, str | os.PathLike) else backgrounds
    data, clean, unlabeled = (None if x is None else Path(x) for x in (data, clean, unlabeled))
    sources = DataSources(data, clean, rainy_side, list(map(Path, background_roots)), unlabeled)
    request = parse_request(recipe, overrides)
    processes = ProcessGroup(Hardware(accelerator, devices, nodes, workers))

    with ExitStack() as stack:
        if resume:
            if processes.is_rank_zero and directory.checkpoint.is_file():
                stack.enter_context(directory.acquire_lock())
            stored = load_checkpoint(directory.checkpoint, directory.weights)
            setup = set_up_resumed_run(stored, request, model)
        else:
            if processes.is_rank_zero:
                directory.check_empty()
            setup = set_up_new_run(request, model, weights, sources)
        checkpoint, settings = setup.checkpoint, setup.checkpoint.recipe
        if settings.batch_size < processes.world_size:
            raise DerainError(
                f"batch is {settings.batch_size}, expected at least one sample for each of "
                f"{processes.world_size} devices"
            )
        frame_directory = Path(stack.enter_context(TemporaryDirectory(prefix="derain-frames-")))
        images = collect_images(settings, sources, frame_directory)
        _check_fingerprints(checkpoint, images, directory)
        objective = Objective(settings, setup.generator, setup.spec, bool(images.unlabeled))
        train_step = TrainStep(settings, objective, processes.device, processes.world_size)
        if resume:
            train_step.load_state_dict(checkpoint.trainer)
        elif processes.is_rank_zero:
            stack.enter_context(directory.acquire_lock())
            directory.check_empty()
            shutil.rmtree(directory.pseudo_labels, ignore_errors=True)

        pseudo_labels = _prepare_pseudo_labels(setup, images, directory, processes)
        processes.launch()
        dataset, validation = build_datasets(
            settings, images, pseudo_labels, checkpoint.split_version
        )
        _check_image_counts(checkpoint, dataset, sources, directory)
        batch_indices = generate_batch_indices(
            settings.batch_size, train_step.step, processes.rank, processes.world_size
        )
        loader = stack.enter_context(
            open_batch_loader(dataset, batch_indices, processes.get_worker_count())
        )
        metrics_logger = None
        if processes.is_rank_zero:
            suffix = f", in {processes.world_size} processes" if processes.world_size > 1 else ""
            _logger.info("training on %s%s", dataset.describe(), suffix)
            metrics_logger = MetricsLogger(directory.path, checkpoint.log, tensorboard)
            stack.enter_context(closing(metrics_logger))
        start_time -= checkpoint.elapsed_seconds
        trainer = Trainer(
            checkpoint, train_step, validation, processes, directory, metrics_logger, start_time
        )
        try:
            stop_signal = trainer.run(loader, settings.steps if steps is None else steps)
        except torch.OutOfMemoryError as error:
            raise DerainError(
                f"lower pixels_per_pass or data.buffer: {summarize_error(error, 120)}"
            ) from error

    if processes.is_rank_zero:
        _report_result(checkpoint, train_step.step, directory)
    if stop_signal is not None:
        raise KeyboardInterrupt if stop_signal == signal.SIGINT else SystemExit(128 + stop_signal)
    trained = copy_module(train_step.ema.model).cpu()
    if processes.is_rank_zero:
        trained.load_state_dict(checkpoint.exported_weights)
    return TrainingResult(
        trained.requires_grad_(),
        directory.weights,
        train_step.step,
        checkpoint.initial_score,
        checkpoint.exported_score,
    )


def _prepare_pseudo_labels(
    setup: RunSetup, images: SourceImages, directory: RunDirectory, processes: ProcessGroup
) -> PseudoLabels:
    """Rank 0 writes the missing labels, so a resumed run does not need its teacher."""
    recipe = setup.checkpoint.recipe
    if not recipe.uses_pseudo_labels:
        return PseudoLabels()
    clips = find_clips(images.unlabeled, images.thumbnails) if recipe.data.temporal_labels else []
    labels = plan_pseudo_labels(images.unlabeled, clips, directory.pseudo_labels)
    if processes.is_rank_zero and not all(pair.clean.path.is_file() for pair in labels.pairs):
        generate_pseudo_labels(labels, recipe.teacher or setup.generator, processes.device)
    return labels


def _check_fingerprints(
    checkpoint: Checkpoint, images: SourceImages, directory: RunDirectory
) -> None:
    for name, fingerprint in checkpoint.fingerprints.items():
        if images.fingerprints[name] != fingerprint:
            raise DerainError(f"{directory.path}: was trained on different {name}")
    checkpoint.fingerprints = images.fingerprints


def _check_image_counts(
    checkpoint: Checkpoint, dataset: TrainingDataset, sources: DataSources, directory: RunDirectory
) -> None:
    """The only check of its images that a format-1 checkpoint allows."""
    counts = {"pairs": len(dataset.pairs), "backgrounds": len(dataset.backgrounds)}
    if not (sources.data or sources.backgrounds):
        del counts["backgrounds"]  # They are pseudo-labels, whose sampling has changed.
    for name, count in counts.items():
        if (stored := checkpoint.image_counts.get(name, count)) != count:
            raise DerainError(f"{directory.path}: was trained on {stored} {name}, not {count}")
    checkpoint.image_counts = {}


def _report_result(checkpoint: Checkpoint, step: int, directory: RunDirectory) -> None:
    if checkpoint.initial_score is None:
        _logger.info("saved step %d as %s, with no validation", step, directory.weights)
        return
    message = "validation PSNR: %.2f dB before training, %.2f dB at step %d"
    _logger.info(message, checkpoint.initial_score, checkpoint.last_score, step)
    if checkpoint.exported_score != checkpoint.last_score:
        message = "%s keeps earlier weights, which score %.2f dB; the latest are in %s"
        _logger.warning(
            message, directory.weights, checkpoint.exported_score, directory.last_weights.name
        )
