from torch import Tensor

from derainops.buffer_pool import allocate_image
from derainops.ops.add_subpixels import reference
from derainops.registration import FusedOp
from derainops.tensors import get_memory_format


def _allocate_outputs(base: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    return allocate_image(base, base.shape, get_memory_format(base)), base.new_empty(0)


#: `base` is (N, C, H, W), and `cells` (N, 4C or 4C + 4, h, w) with 2h ≥ H and 2w ≥ W.
fused_add_subpixels = FusedOp(
    "add_subpixels",
    tensors=("base", "cells"),
    reference=reference.add_subpixels,
    allocate=_allocate_outputs,
)
