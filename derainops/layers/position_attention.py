import torch
from torch import Tensor, nn
from torch.types import Device

from derainops import validation
from derainops.layers.aliases import accept_keyword_aliases
from derainops.layers.projections import QueryKeyValue
from derainops.ops.position_attention.op import position_attention


class PositionAttention(QueryKeyValue):
    """DANet's PAM, `x + gamma * context`, in memory linear in the pixels. Loads its state dict."""

    @accept_keyword_aliases(in_dim="channels", in_channels="channels")
    def __init__(
        self, channels: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(channels, device, dtype)
        self.gamma = nn.Parameter(torch.zeros(1, device=device, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        validation.check_image("x", x, self.channels)
        return self.add_context(x, position_attention, self.gamma)
