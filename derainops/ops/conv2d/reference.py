import torch.nn.functional as F
from torch import Tensor

type Pair = tuple[int, int]


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding: int | Pair = 0,
    dilation: int | Pair = 1,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """`derainops.conv2d` through torch's own convolution."""
    return apply_epilogue(F.conv2d(x, weight, bias, 1, padding, dilation), residual, relu)


def apply_epilogue(output: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    if residual is not None:
        if residual.shape != output.shape:
            raise ValueError(
                f"residual must have shape {tuple(output.shape)}, not {tuple(residual.shape)}"
            )
        # In place, unless autocast has made `output` narrower than `residual`.
        same_dtype = residual.dtype == output.dtype
        output = output.add_(residual) if same_dtype else output + residual
    return output.relu_() if relu else output
