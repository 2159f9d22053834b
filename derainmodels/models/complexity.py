"""A model's size and arithmetic cost."""

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from derainmodels.models.forward import run_model
from derainmodels.models.spec import ModelSpec

#: FLOPs are counted on one square image of this side, as restoration papers do.
FLOP_IMAGE_SIZE = 256


def count_parameters(model: nn.Module) -> int | None:
    """Return None for a model that exposes no parameters, such as an ONNX graph."""
    return sum(parameter.numel() for parameter in model.parameters()) or None


@torch.no_grad()
def count_flops(model: nn.Module, spec: ModelSpec) -> int | None:
    """Count a multiply-add as two. Return None for a model that exposes no parameters."""
    if (parameter := next(model.parameters(), None)) is None:
        return None
    with FlopCounterMode(display=False) as counter:
        run_model(model, spec, parameter.new_zeros(1, 3, FLOP_IMAGE_SIZE, FLOP_IMAGE_SIZE))
    return counter.get_total_flops()
