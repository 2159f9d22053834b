"""Passes tensors to the native modules."""

from collections.abc import Sequence

from torch import Tensor
from torch.utils.dlpack import to_dlpack

type OptionalTensors = Sequence[Tensor | None]


def export_capsules(tensors: OptionalTensors) -> list[object]:
    """A DLPack capsule for each tensor. `Tensor.numpy()` would make its storage unresizable."""
    return [None if x is None else to_dlpack(x) for x in tensors]
