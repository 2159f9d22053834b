"""The exponential moving average of a model's weights."""

import torch
from torch import Tensor, nn

from derainmodels.models.forward import copy_module


class ExponentialMovingAverage:
    def __init__(self, source: nn.Module, max_decay: float, device: torch.device) -> None:
        self.model = copy_module(source).eval().requires_grad_(False)
        self._source, self._max_decay = source, max_decay
        self._decay = torch.zeros((), device=device)

    def set_step(self, step: int) -> None:
        """EMA warm-up: `decay = min(max_decay, step / (step + 9))`."""
        self._decay.fill_(min(self._max_decay, step / (step + 9)))

    @torch.no_grad()
    def update(self, is_finite: Tensor) -> None:
        """Move toward the source, unless the boolean scalar `is_finite` is false."""
        averages, targets = (
            [x for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()]
            for model in (self.model, self._source)
        )
        # _foreach_lerp_ would read a tensor weight on the host.
        differences = torch._foreach_sub(targets, averages)
        torch._foreach_mul_(differences, (1 - self._decay) * is_finite)
        torch._foreach_add_(averages, differences)
