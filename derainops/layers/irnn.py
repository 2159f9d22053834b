import torch
from torch import Tensor, nn
from torch.types import Device

from derainops import validation
from derainops.layers.aliases import accept_keyword_aliases
from derainops.ops.irnn.op import irnn


class _Direction(nn.Module):
    """One scan's parameters, in the shapes that SPANet stores."""

    def __init__(
        self, channels: int, initial_weight: float, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        weight = torch.full((channels, 1, 1, 1), float(initial_weight), device=device, dtype=dtype)
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(weight.new_zeros(channels))


class IRNN(nn.Module):
    """The four-direction IRNN: (N, C, H, W) to (N, 4C, H, W). Loads SPANet's state dict.

    Args:
        channels: C. SPANet's name is `in_channels`.
        initial_weight: the recurrent weights' initial value; SPANet's name is `alpha`. Below 1,
            two rounds of scans stay within the range of float16 at any image size.
        clamp_weights: clamp the recurrent weights to [-1, 1] in the forward pass. A larger weight
            makes a scan grow exponentially with the image size.
    """

    @accept_keyword_aliases(in_channels="channels", alpha="initial_weight")
    def __init__(
        self,
        channels: int,
        initial_weight: float = 0.9,
        *,
        clamp_weights: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.channels, self.clamp_weights = channels, clamp_weights
        self.up_weight = _Direction(channels, initial_weight, device, dtype)
        self.right_weight = _Direction(channels, initial_weight, device, dtype)
        self.down_weight = _Direction(channels, initial_weight, device, dtype)
        self.left_weight = _Direction(channels, initial_weight, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        validation.check_image("x", x, self.channels)
        return irnn(x, *self.get_scan_parameters())

    def get_scan_parameters(self) -> tuple[Tensor, Tensor]:
        """The `weight` and `bias` that `forward` passes to `irnn`, each (4, C)."""
        directions = (self.up_weight, self.right_weight, self.down_weight, self.left_weight)
        weight = torch.stack([direction.weight for direction in directions]).flatten(1)
        bias = torch.stack([direction.bias for direction in directions])
        if self.clamp_weights:
            # A straight-through estimator, so that a weight outside the range can return to it.
            detached = weight.detach()
            weight = detached.clamp(-1, 1) + (weight - detached)
        return weight, bias

    def extra_repr(self) -> str:
        return f"{self.channels}, clamp_weights={self.clamp_weights}"
