from torch import Tensor, nn

from derainops.backends.dispatch import get_forced_backend
from derainops.ops.conv2d.cpu import is_small_on_cpu
from derainops.ops.conv2d.op import conv2d
from derainops.ops.conv2d.reference import apply_epilogue
from derainops.registration import trace_as_leaf
from derainops.torch_internals import get_conv_padding


@trace_as_leaf
def _apply_epilogue(output: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    return apply_epilogue(output, residual, relu)


class Conv2d(nn.Conv2d):
    """`torch.nn.Conv2d` that can also add a residual and apply a ReLU, in that order.

    On a CPU, 3×3 and 5×5 kernels at stride 1 run as one fused Winograd pass, and large 1×1 ones
    are fused too. A GPU fuses the epilogue where that is faster. All else runs in torch.
    """

    def forward(
        self, input: Tensor, *, residual: Tensor | None = None, relu: bool = False
    ) -> Tensor:
        if is_small_on_cpu(input, self.out_channels, self.kernel_size) and not get_forced_backend():
            return apply_epilogue(super().forward(input), residual, relu)
        left, right, top, bottom = get_conv_padding(self)
        supported = self.stride == (1, 1) and self.groups == 1 and self.padding_mode == "zeros"
        if not supported or left != right or top != bottom:
            return _apply_epilogue(super().forward(input), residual, relu)
        dilation = self.dilation[0], self.dilation[1]
        return conv2d(
            input,
            self.weight,
            self.bias,
            padding=(top, left),
            dilation=dilation,
            residual=residual,
            relu=relu,
        )
