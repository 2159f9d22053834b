from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.types import Device

from derainops import torch_internals
from derainops.backends.dispatch import runs_eagerly_on_cpu
from derainops.layers.conv2d import Conv2d
from derainops.ops.conv2d.op import conv2d
from derainops.ops.copy_image import to_memory_format
from derainops.tensors import get_memory_format


class QueryKeyValue(nn.Module):
    """The three 1×1 convolutions of an attention layer, named as in CCNet and DANet."""

    def __init__(self, channels: int, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.channels = channels
        self.query_conv = Conv2d(channels, max(channels // 8, 1), 1, device=device, dtype=dtype)
        self.key_conv = Conv2d(channels, max(channels // 8, 1), 1, device=device, dtype=dtype)
        self.value_conv = Conv2d(channels, channels, 1, device=device, dtype=dtype)

    def add_context(
        self, x: Tensor, attend: Callable[[Tensor, Tensor, Tensor], Tensor], gate: Tensor | None
    ) -> Tensor:
        """`x + gate * attend(q, k, v)`, where `attend` is linear in `v`."""
        convs = self.query_conv, self.key_conv, self.value_conv
        is_plain_input = runs_eagerly_on_cpu(x) and torch_internals.is_plain_tensor(x)
        if not (is_plain_input and all(map(_is_plain_projection, convs))):
            context = attend(*(conv(x) for conv in convs))
            return x + context if gate is None else torch.addcmul(x, context, gate)
        # One channels-last product gives q, k and v, and gating v's parameters gates the context.
        weights = [conv.weight for conv in convs]
        biases = [conv.bias for conv in convs if conv.bias is not None]
        if gate is not None:
            weights[2], biases[2] = gate * weights[2], gate * biases[2]
        features = to_memory_format(x, torch.channels_last)
        projections = conv2d(features, torch.cat(weights), torch.cat(biases))
        context = attend(*projections.split([len(bias) for bias in biases], 1))
        converted = to_memory_format(context, get_memory_format(x))
        # The backward pass reads `context`, so only a copy may be overwritten.
        return x + context if converted is context else converted.add_(x)


def _is_plain_projection(conv: nn.Module) -> bool:
    """False if the caller has replaced, wrapped or hooked the convolution."""
    return (
        isinstance(conv, Conv2d)
        and getattr(conv.forward, "__module__", "").startswith("derainops.")
        and not torch_internals.has_hooks(conv)
        and (conv.kernel_size, conv.groups) == ((1, 1), 1)
        and conv.bias is not None
    )
