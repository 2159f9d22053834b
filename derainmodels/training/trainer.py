"""The training loop, with its logging, validation and checkpoints."""

import copy
import itertools
import logging
import math
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from tqdm import tqdm

from derainmodels.data.dataloader import STOP_SIGNALS, BatchLoader
from derainmodels.data.sample_buffer import SampleBuffer, copy_to_device
from derainmodels.data.training_dataset import decode_batch
from derainmodels.errors import DerainError
from derainmodels.io.files import write_atomically
from derainmodels.models import serialization
from derainmodels.models.forward import copy_module
from derainmodels.runtime.runner import ModelRunner
from derainmodels.training.checkpoint import Checkpoint, save_checkpoint
from derainmodels.training.distributed import ProcessGroup
from derainmodels.training.metrics_logger import MetricsLogger
from derainmodels.training.run_directory import RunDirectory
from derainmodels.training.train_step import TrainStep
from derainmodels.training.validation import ValidationResult, ValidationSet, predict_images

#: A validation score this many dB below the run's best counts as a collapse.
_COLLAPSE_MARGIN = 6.0

_logger = logging.getLogger(__name__)


@dataclass
class Trainer:
    checkpoint: Checkpoint
    train_step: TrainStep
    validation: ValidationSet
    processes: ProcessGroup
    directory: RunDirectory
    #: None on every rank but 0, which alone validates and writes.
    metrics_logger: MetricsLogger | None
    #: The `time.monotonic()` at which the run would have started had it never been interrupted.
    start_time: float
    #: How long the last validation and save took: a time budget reserves as much for its end.
    save_seconds: float = 0.0

    def run(self, loader: BatchLoader, stop_step: int) -> signal.Signals | None:
        """Train until `stop_step`, the time budget or a signal. Returns that signal."""
        with _defer_stop_signals() as received_signals:
            if self.metrics_logger is not None:
                self._save_initial_state()
            source: BatchLoader | SampleBuffer = loader
            if capacity := self.checkpoint.recipe.data.buffer:
                source = SampleBuffer(
                    loader, capacity, self.processes.device, self._get_step_seed()
                )
            stop_signal = self._run_steps(source, stop_step, received_signals)
            self.processes.reduce_max(0)  # Wait for rank 0 to finish writing.
        return stop_signal

    def _run_steps(
        self, source: BatchLoader | SampleBuffer, stop_step: int, received_signals: list[int]
    ) -> signal.Signals | None:
        recipe, train_step = self.checkpoint.recipe, self.train_step
        device, schedule_steps = self.processes.device, max(recipe.steps, stop_step)
        torch.manual_seed(self._get_step_seed())
        signal_number, time_progress = self._exchange_status(received_signals)
        if time_progress >= 1 and train_step.step == 0:
            raise DerainError(
                f"start-up used all of max_seconds = {recipe.max_seconds:g}; resume with more"
            )
        logged_step, logged_time, loading_seconds = train_step.step, time.perf_counter(), 0.0
        is_last = bool(train_step.step >= stop_step or time_progress >= 1 or signal_number)
        with tqdm(
            initial=train_step.step,
            total=stop_step,
            unit="step",
            disable=not self.processes.is_rank_zero,
            mininterval=1,
        ) as progress_bar:
            while not is_last:
                loading_seconds -= time.perf_counter()
                samples = source.get_batch()
                loading_seconds += time.perf_counter()
                # Dropout on a CPU then repeats exactly after a resume.
                torch.default_generator.manual_seed(self._get_step_seed())
                with _enable_cudnn_benchmark():
                    progress = max(train_step.step / schedule_steps, time_progress)
                    train_step(copy_to_device(samples, device), progress)
                progress_bar.update()

                step = train_step.step
                signal_number, time_progress = self._exchange_status(received_signals)
                is_last = bool(step >= stop_step or time_progress >= 1 or signal_number)
                should_save = is_last or step % recipe.save_every == 0
                if should_save or step % recipe.log_every == 0:
                    metrics = train_step.read_metrics()
                    metrics["loading"] = loading_seconds / (step - logged_step)
                    metrics["seconds"] = (time.perf_counter() - logged_time) / (step - logged_step)
                    if isinstance(source, SampleBuffer):
                        metrics["samples"] = source.received_count
                    if self.metrics_logger is not None and should_save:
                        self._validate_and_save(self.metrics_logger, metrics, samples)
                        progress_bar.set_postfix(psnr=self.checkpoint.last_score, refresh=False)
                    elif self.metrics_logger is not None:
                        self.metrics_logger.log_metrics(step, metrics)
                    logged_step, logged_time, loading_seconds = step, time.perf_counter(), 0.0
        return signal.Signals(signal_number) if signal_number else None

    def _exchange_status(self, received_signals: list[int]) -> tuple[int, float]:
        """Any process's signal, and the used fraction of the time budget: equal on all ranks."""
        budget = self.checkpoint.recipe.max_seconds or math.inf
        time_progress = (time.monotonic() - self.start_time + self.save_seconds) / budget
        number, time_progress = self.processes.reduce_max(
            max(received_signals, default=0), time_progress
        )
        return int(number), time_progress

    def _get_step_seed(self) -> int:
        return hash((self.checkpoint.recipe.seed, self.train_step.step, self.processes.rank))

    def _save_initial_state(self) -> None:
        """Also rewrites the weights on resume, in case the run was killed before it wrote them."""
        checkpoint, started = self.checkpoint, time.monotonic()
        if checkpoint.initial_score is None and (result := self._validate()):
            checkpoint.initial_score = checkpoint.best_score = result.score
            checkpoint.last_score = checkpoint.exported_score = result.score
        if not checkpoint.trainer:
            checkpoint.exported_weights = copy.deepcopy(self.train_step.ema.model.state_dict())
            self._write_checkpoint()
        self._write_weights()
        self.save_seconds = time.monotonic() - started

    def _validate_and_save(
        self, metrics_logger: MetricsLogger, metrics: dict[str, float], samples: Tensor
    ) -> None:
        checkpoint, train_step, started = self.checkpoint, self.train_step, time.monotonic()
        # The losses were computed before the last update, which may be the one that diverged.
        rainy = decode_batch(samples[:1]).rainy
        for model in (train_step.objective.generator, train_step.ema.model):
            if not predict_images(self._create_runner(model), rainy)[0].isfinite().all():
                raise DerainError(
                    f"training diverged: the weights of step {train_step.step} give non-finite "
                    "output; the last checkpoint is untouched"
                )
        result = self._validate()
        metrics_logger.log_metrics(train_step.step, metrics | (result.metrics if result else {}))
        if result is not None:
            metrics_logger.log_image(train_step.step, result.grid)
        if result is None or self._record_score(result.score):
            checkpoint.exported_weights = copy.deepcopy(train_step.ema.model.state_dict())
        self._write_checkpoint()
        self._write_weights()
        self.save_seconds = time.monotonic() - started

    def _record_score(self, score: float) -> bool:
        """Returns whether the weights that gave `score` may replace model.safetensors."""
        checkpoint = self.checkpoint
        assert checkpoint.best_score is not None and checkpoint.last_score is not None
        assert checkpoint.initial_score is not None
        threshold = checkpoint.best_score - _COLLAPSE_MARGIN
        if checkpoint.last_score >= threshold and not score >= threshold:
            with write_atomically(self.directory.last_good_checkpoint) as temporary_path:
                shutil.copyfile(self.directory.checkpoint, temporary_path)
            _logger.warning(
                "validation PSNR fell from %.2f to %.2f dB; the previous checkpoint is kept as %s",
                checkpoint.best_score,
                score,
                self.directory.last_good_checkpoint,
            )
        checkpoint.last_score, checkpoint.best_score = score, max(checkpoint.best_score, score)
        is_accepted = score >= max(threshold, checkpoint.initial_score)
        if is_accepted:
            checkpoint.exported_score = score
        return is_accepted

    def _validate(self) -> ValidationResult | None:
        return self.validation.evaluate(self._create_runner(self.train_step.ema.model))

    def _create_runner(self, model: nn.Module) -> ModelRunner:
        return ModelRunner(model, self.train_step.objective.spec, self.processes.device, "float32")

    def _write_checkpoint(self) -> None:
        self.checkpoint.trainer = self.train_step.state_dict()
        self.checkpoint.elapsed_seconds = time.monotonic() - self.start_time
        save_checkpoint(self.checkpoint, self.directory.checkpoint)

    def _write_weights(self) -> None:
        checkpoint, latest = self.checkpoint, self.train_step.ema.model
        exported = copy_module(latest)
        exported.load_state_dict(checkpoint.exported_weights)
        serialization.save(exported, self.directory.weights)
        if checkpoint.exported_score == checkpoint.last_score:
            self.directory.last_weights.unlink(missing_ok=True)
        else:
            serialization.save(latest, self.directory.last_weights)


def generate_batch_indices(
    batch_size: int, first_step: int, rank: int, world_size: int
) -> Iterator[range]:
    """The sample indices of one process at each step. The global batch is the same on any count."""
    for step in itertools.count(first_step):
        yield range(step * batch_size + rank, (step + 1) * batch_size, world_size)


@contextmanager
def _enable_cudnn_benchmark() -> Iterator[None]:
    """Only around steps: their shapes never change, while those of validation do."""
    previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous


@contextmanager
def _defer_stop_signals() -> Iterator[list[int]]:
    """Collect the signals in a list, so that the loop can save before it stops."""
    received: list[int] = []
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {x: signal.signal(x, lambda number, _: received.append(number)) for x in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
