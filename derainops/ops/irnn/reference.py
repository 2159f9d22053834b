import torch
from torch import Tensor

from derainops.tensors import compute_in_full_precision

# The axis of each scan, and whether it runs in reverse: up, right, down, left.
_DIRECTIONS = ((2, True), (3, False), (2, False), (3, True))


@compute_in_full_precision
def irnn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`derainops.irnn`, one row or column at a time (Semi-RainGAN, Eq. 2)."""
    if bias is None:
        bias = torch.zeros_like(weight)
    scans = []
    for (axis, reverse), w, b in zip(_DIRECTIONS, weight[..., None], bias[..., None], strict=True):
        order = -1 if reverse else 1
        first, *rest = x.unbind(axis)[::order]
        states = [first.relu()]
        for line in rest:
            states.append((w * states[-1] + b + line).relu())
        scans.append(torch.stack(states[::order], axis))
    return torch.cat(scans, 1)
