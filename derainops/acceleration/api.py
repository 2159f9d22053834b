import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from derainops import buffer_pool, torch_internals
from derainops.acceleration.attention import convert_attention, is_known_attention
from derainops.acceleration.lazy_tensor import LazyTensor, ToLazyTensor, is_lazy, to_plain_tensor
from derainops.backends.dispatch import runs_eagerly_on_cpu
from derainops.layers.conv2d import Conv2d
from derainops.ops.conv2d.reference import apply_epilogue
from derainops.tensors import get_memory_format

#: Below this many multiply-adds, a `LazyTensor`'s Python overhead outweighs its gain.
_MIN_LAZY_COST = 8_000_000


class _ThreadState(threading.local):
    def __init__(self) -> None:
        #: The id of the accelerated model whose forward pass is running.
        self.model_id: int | None = None


_state = _ThreadState()


def accelerate_model[M: nn.Module](module: M, *, report: Callable[[str], Any] | None = None) -> M:
    """Move a network's convolutions and attention layers onto the fused kernels, in place.

    Each `nn.Conv2d` becomes a `derainops.Conv2d`, and CCNet's, mmcv's, DANet's and SPANet's
    attention modules become the layers that replace them. While `module` runs on a CPU in float32,
    activations stay channels-last, and batch normalisation, residual sums and ReLUs are fused into
    the convolutions. Parameters, state-dict keys, hooks and the model's own code stay as they are.

    Args:
        module: any network, in training or evaluation mode. The mode may change later.
        report: called with one line for each submodule that is converted or skipped.

    Returns:
        `module`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    conv_type = AcceleratedConv2d if _is_mostly_convolutional(module) else Conv2d
    for name, child in module.named_modules():
        original_name, skip_reason = type(child).__name__, None
        if "forward" in vars(child):
            skip_reason = "its forward method has been replaced"
        if is_known_attention(child):
            skip_reason = skip_reason or convert_attention(child)
        elif isinstance(child, nn.Conv2d) and type(child) not in (conv_type, AcceleratedConv2d):
            if type(child) not in (nn.Conv2d, Conv2d):
                skip_reason = "it is a subclass of Conv2d"
            if skip_reason is None:
                child.__class__ = conv_type
        else:
            continue
        if report is not None:
            outcome = f"skipped: {skip_reason}" if skip_reason else f"-> {type(child).__name__}"
            report(f"{name or '(root)'}: {original_name} {outcome}")
    has_convolutions = any(type(child) is AcceleratedConv2d for child in module.modules())
    if has_convolutions and not torch_internals.has_forward_hook(module, _exit_model):
        module.register_forward_pre_hook(_enter_model)
        module.register_forward_hook(_exit_model, prepend=True, always_call=True)
    return module


def _is_mostly_convolutional(module: nn.Module) -> bool:
    """False for networks of pointwise and depthwise convolutions, which lazy tensors slow down."""
    convs = [child for child in module.modules() if isinstance(child, nn.Conv2d)]
    return 4 * sum(map(_is_dense_and_spatial, convs)) >= len(convs)


def _is_dense_and_spatial(conv: nn.Conv2d) -> bool:
    return conv.groups == 1 and min(conv.kernel_size) > 1


class AcceleratedConv2d(Conv2d):
    """A `Conv2d` that returns a `LazyTensor` during the forward pass of an accelerated model."""

    def forward(
        self, input: Tensor, *, residual: Tensor | None = None, relu: bool = False
    ) -> Tensor:
        if torch.compiler.is_compiling():
            return super().forward(input, residual=residual, relu=relu)
        if not is_lazy(input):
            # An activation checkpoint recomputes outside the model's forward pass, and must save
            # the same tensors as before. Inside one, the call is therefore always torch's own.
            is_checkpointed = torch_internals.has_saved_tensor_hooks()
            if (_state.model_id or is_checkpointed) and self._benefits_from_lazy_input(input):
                input = ToLazyTensor.apply(input, get_memory_format(input))
            elif not (is_checkpointed and input.is_cpu):
                return super().forward(input, residual=residual, relu=relu)
        return apply_epilogue(nn.Conv2d.forward(self, input), residual, relu)

    def _benefits_from_lazy_input(self, x: Tensor) -> bool:
        return (
            (torch_internals.is_plain_tensor(x) or type(x) is LazyTensor)
            and x.dtype == torch.float32
            and x.dim() == 4
            and _is_dense_and_spatial(self)
            and x.numel() // x.shape[1] * self.weight.numel() >= _MIN_LAZY_COST
            and runs_eagerly_on_cpu(x)
        )


def _enter_model(module: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling() and _state.model_id is None:
        _state.model_id = id(module)
        buffer_pool.open_pool()


def _exit_model(module: nn.Module, args: Any, output: Any) -> Any:
    if torch.compiler.is_compiling():
        return None
    if _state.model_id == id(module):
        _state.model_id = None
        buffer_pool.close_pool()
    return torch_internals.replace_leaves(output, LazyTensor, to_plain_tensor)
