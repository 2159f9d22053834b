"""The optimizers of a recipe, and their learning-rate schedule."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from derainmodels.training.muon import Muon, is_muon_parameter
from derainmodels.training.recipe import OptimizerSettings


def compute_schedule_factor(settings: OptimizerSettings, step: int, progress: float) -> float:
    """The multiplier of the learning rates at `step`, with `progress` from 0 to 1."""
    warmup = min(1, (step + 1) / (settings.warmup_steps + 1))
    if settings.schedule == "cosine":
        return warmup * (1 + math.cos(math.pi * progress)) / 2
    return warmup * (1 - progress) ** settings.decay_power


class Optimizers:
    """Fused AdamW, and Muon for the generators' hidden layers if the recipe selects it."""

    def __init__(
        self,
        settings: OptimizerSettings,
        generator_parameters: list[nn.Parameter],
        discriminator_parameters: list[nn.Parameter],
        device: torch.device,
    ) -> None:
        muon_parameters: list[nn.Parameter] = []
        adam_parameters: list[nn.Parameter] = []
        for parameter in generator_parameters:
            uses_muon = settings.method == "muon" and is_muon_parameter(parameter)
            (muon_parameters if uses_muon else adam_parameters).append(parameter)
        # The steps before a graph's capture are eager on purpose.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        adam = torch.optim.AdamW(
            [
                {"params": parameters, "lr": torch.zeros((), device=device)}
                for parameters in (adam_parameters, discriminator_parameters)
            ],
            betas=settings.betas,
            weight_decay=0 if muon_parameters else settings.weight_decay,
            fused=True,
            capturable=device.type == "cuda",
        )
        muon = Muon(muon_parameters, torch.zeros((), device=device), settings.weight_decay)
        self._settings, self._optimizers = settings, (adam, muon)

    def set_learning_rates(self, factor: float) -> None:
        settings = self._settings
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        peaks = settings.learning_rate, settings.discriminator_learning_rate, settings.learning_rate
        for group, peak in zip(groups, peaks, strict=True):
            group["lr"].fill_(peak * factor)

    def step(self, is_finite: Tensor) -> None:
        """Update the parameters, unless the boolean scalar `is_finite` is false."""
        for optimizer in self._optimizers:
            # GradScaler's protocol, which skips the step on the device.
            optimizer.found_inf = (~is_finite).float()  # type: ignore[union-attr]
            optimizer.step()

    def state_dict(self) -> list[dict[str, Any]]:
        return [{"state": optimizer.state_dict()["state"]} for optimizer in self._optimizers]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        """Restore the moments. The hyperparameters come from the recipe."""
        for optimizer, saved in zip(self._optimizers, states, strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["state"]})
