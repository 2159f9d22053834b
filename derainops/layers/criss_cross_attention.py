from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.types import Device

from derainops import validation
from derainops.layers.aliases import accept_keyword_aliases
from derainops.layers.projections import QueryKeyValue
from derainops.ops.criss_cross_attention.op import criss_cross_attention

type DepthMode = Literal["paper", "distance"]


class CrissCrossAttention(QueryKeyValue):
    """CCNet's attention, `x + gamma * context`. Loads CCNet's and mmcv's state dicts."""

    @accept_keyword_aliases(in_dim="channels", in_channels="channels")
    def __init__(
        self, channels: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(channels, device, dtype)
        self.gamma = nn.Parameter(torch.zeros(1, device=device, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        validation.check_image("x", x, self.channels)
        return self.add_context(x, criss_cross_attention, self.get_gate())

    def get_gate(self) -> Tensor:
        return self.gamma

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        mmcv_gamma = f"{prefix}gamma.scale"
        if mmcv_gamma in state_dict:
            state_dict[f"{prefix}gamma"] = state_dict.pop(mmcv_gamma).reshape(1)
        super()._load_from_state_dict(state_dict, prefix, *args)


class DepthGuidedCrissCross(QueryKeyValue):
    """Semi-RainGAN's DGCM, `features + context`.

    Mode `"paper"` follows Eq. 7-9, whose weights are nearly uniform. In mode `"distance"` depth
    has a strong effect: the logits are `q.k - gamma * (depth difference)²`, with `gamma` learned.
    """

    def __init__(
        self,
        channels: int,
        mode: DepthMode = "paper",
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, device, dtype)
        if mode not in ("paper", "distance"):
            raise ValueError(f"mode must be 'paper' or 'distance', not {mode!r}")
        self.mode = mode
        if mode == "distance":
            # gamma = 7.4: a depth difference of 0.5 divides a pixel's weight by 6.
            self.log_gamma = nn.Parameter(torch.full((1,), 2.0, device=device, dtype=dtype))

    def forward(self, features: Tensor, depth: Tensor) -> Tensor:
        """`features` is (N, C, H, W) and `depth` (N, 1, H, W)."""
        validation.check_image("features", features, self.channels)
        validation.check_pixel_map("depth", depth, features)
        validation.check_same_device_and_dtype(features=features, depth=depth)
        return self.add_context(features, partial(self._attend, depth=depth), gate=None)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, depth: Tensor) -> Tensor:
        if self.mode == "paper":
            return criss_cross_attention(q, k, v, depth)
        # -g(a - b)² = 2ga·b - g·b², less a term that is constant within each softmax.
        # Centring the depth keeps both products small, which matters in half precision.
        depth = (depth - 0.5).to(q.dtype)
        gamma = self.log_gamma.exp().to(q.dtype)
        q = torch.cat([q, 2 * gamma * depth, -gamma.expand_as(depth)], 1)
        k = torch.cat([k, depth, depth.square()], 1)
        return criss_cross_attention(q, k, v)

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}"
