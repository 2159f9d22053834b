"""Muon (Keller Jordan and others, 2024) for convolutions; torch's own takes only matrices."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def is_muon_parameter(parameter: Tensor) -> bool:
    """True for hidden convolutions. Biases, gates and narrow layers are left to AdamW."""
    return parameter.dim() == 4 and min(parameter.shape[:2]) >= 16 and parameter.shape[0] > 16


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with an orthogonalized update, scaled so that Adam's learning rates apply.

    `lr` is a tensor and `step` never reads a value on the host, so a CUDA graph can capture it.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: Tensor, weight_decay: float) -> None:
        super().__init__([{"params": list(parameters)}], {"lr": lr, "weight_decay": weight_decay})
        #: As in torch's fused optimizers: while this is 1, `step` changes nothing.
        self.found_inf = torch.zeros_like(lr)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        is_finite = self.found_inf == 0
        learning_rate = group["lr"] * is_finite
        # Layers of one shape share batched matrix products.
        parameters_by_shape = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameters_by_shape[parameter.shape].append(parameter)
        for parameters in parameters_by_shape.values():
            gradients = torch.stack([x.grad for x in parameters]).flatten(2)
            gradients.masked_fill_(~is_finite, 0)
            for parameter in parameters:
                if not self.state[parameter]:
                    self.state[parameter]["momentum"] = torch.zeros_like(gradients[0])
            momentum_buffers = [self.state[x]["momentum"] for x in parameters]
            momenta = torch.stack(momentum_buffers).lerp_(gradients, (1 - _MOMENTUM) * is_finite)
            torch._foreach_copy_(momentum_buffers, momenta.unbind())
            updates = orthogonalize_matrices(gradients.lerp(momenta, _MOMENTUM))
            weights = torch.stack(parameters)
            updates = updates.reshape(weights.shape) * (0.2 * max(gradients.shape[1:]) ** 0.5)
            weights -= learning_rate * updates.add(weights, alpha=group["weight_decay"])
            torch._foreach_copy_(parameters, weights.unbind())


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of (N, rows, columns) close to 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_min(1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
