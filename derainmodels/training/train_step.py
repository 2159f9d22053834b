"""One optimization step, and all the state that it changes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from derainmodels.data.training_dataset import decode_batch
from derainmodels.errors import DerainError, summarize_error
from derainmodels.training.distributed import all_reduce_tensors
from derainmodels.training.ema import ExponentialMovingAverage
from derainmodels.training.objective import Objective
from derainmodels.training.optimizers import Optimizers, compute_schedule_factor
from derainmodels.training.recipe import Recipe
from derainmodels.training.step_graph import StepGraph


class TrainStep:
    """A step never reads a value on the host: one that is not finite is skipped on the device."""

    def __init__(
        self, recipe: Recipe, objective: Objective, device: torch.device, world_size: int = 1
    ) -> None:
        self.recipe, self.device, self.world_size = recipe, device, world_size
        self.objective = objective.to(device)
        self.step = 0
        self.ema = ExponentialMovingAverage(objective.generator, recipe.optimizer.ema_decay, device)
        self.optimizers = Optimizers(
            recipe.optimizer,
            objective.get_generator_parameters(),
            objective.get_discriminator_parameters(),
            device,
        )
        self._micro_batch_size = max(
            1, recipe.micro_batch_pixels // math.prod(recipe.data.crop_size)
        )
        self._metric_names: list[str] = []
        self._unread_metrics: list[Tensor] = []
        self.run: Callable[[Tensor], Tensor] = self._run_eagerly
        if recipe.cuda_graph and device.type == "cuda" and world_size == 1:
            self.run = StepGraph(self._run_eagerly)

    def __call__(self, samples: Tensor, progress: float) -> None:
        """Train on this device's encoded `samples`, at `progress` from 0 to 1 in the schedule."""
        factor = compute_schedule_factor(self.recipe.optimizer, self.step, progress)
        self.optimizers.set_learning_rates(factor)
        self.step += 1
        self.ema.set_step(self.step)
        self._unread_metrics.append(self.run(samples).clone())

    def read_metrics(self) -> dict[str, float]:
        """The mean losses and gradient norm since the last call. This waits for the device."""
        rows = torch.stack(self._unread_metrics).cpu()
        self._unread_metrics.clear()
        finite_rows = rows[rows.isfinite().all(1)]
        skipped_count = len(rows) - len(finite_rows)
        if skipped_count > len(rows) / 2:
            raise DerainError(
                f"training diverged: {skipped_count} of the {len(rows)} steps up to step "
                f"{self.step} had a non-finite loss or gradient; the last checkpoint is untouched"
            )
        means = dict(zip(self._metric_names, finite_rows.mean(0).tolist(), strict=True))
        return means | ({"skipped": skipped_count} if skipped_count else {})

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "networks": self.objective.state_dict(),
            "average": self.ema.model.state_dict(),
            "optimizers": self.optimizers.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        try:
            self.objective.load_state_dict(state["networks"])
        except RuntimeError as error:
            raise DerainError(
                f"the checkpoint does not match the model: {summarize_error(error)}"
            ) from error
        self.ema.model.load_state_dict(state["average"])
        self.optimizers.load_state_dict(state["optimizers"])

    def _run_eagerly(self, samples: Tensor) -> Tensor:
        objective = self.objective
        buffers = objective.get_running_statistics()
        previous_buffers = [buffer.clone() for buffer in buffers]
        metrics = self._accumulate_gradients(samples)
        if self.world_size > 1:
            # One all-reduce a step. The networks are small, so overlapping would gain little.
            gradients = [x.grad for x in objective.parameters() if x.grad is not None]
            means = [x.div_(self.world_size) for x in buffers if x.is_floating_point()]
            all_reduce_tensors([*gradients, *means, *metrics.values()])
        for name, parameters, max_norm in (
            (
                "gradient",
                objective.get_generator_parameters(),
                self.recipe.optimizer.max_gradient_norm,
            ),
            ("discriminator_gradient", objective.get_discriminator_parameters(), 0),
        ):
            if parameters:
                metrics[name] = torch.nn.utils.clip_grad_norm_(parameters, max_norm or math.inf)
        self._metric_names = list(metrics)
        values = torch.stack(list(metrics.values()))
        is_finite = values.isfinite().all()
        self.optimizers.step(is_finite)
        for buffer, previous in zip(buffers, previous_buffers, strict=True):
            torch.where(is_finite, buffer, previous, out=buffer)
        self.ema.update(is_finite)
        return values

    def _accumulate_gradients(self, samples: Tensor) -> dict[str, Tensor]:
        """Returns this device's contribution to each loss of the whole batch."""
        sums: dict[str, Tensor] = {}
        is_mixed = self.recipe.precision == "bfloat16"
        self.objective.zero_grad()
        for micro_batch in samples.split(self._micro_batch_size):
            batch, fraction = decode_batch(micro_batch), len(micro_batch) / self.recipe.batch_size
            for compute_losses in self.objective.get_branches():
                with torch.autocast(
                    self.device.type, torch.bfloat16, is_mixed, cache_enabled=False
                ):
                    losses = compute_losses(batch)
                (fraction * self.objective.sum_losses(losses)).backward()
                for name, loss in losses.items():
                    sums[name] = sums.get(name, 0) + fraction * loss.detach()
        return sums
