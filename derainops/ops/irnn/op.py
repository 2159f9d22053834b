from torch import Tensor

from derainops import validation
from derainops.backends.dispatch import is_exporting_onnx
from derainops.ops.irnn import reference
from derainops.registration import FusedOp, trace_as_leaf
from derainops.tensors import allocate_like


def _allocate_outputs(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    batch_size, channels, height, width = x.shape
    return allocate_like(x, (batch_size, 4 * channels, height, width)), x.new_empty(0)


_OP = FusedOp(
    "irnn",
    tensors=("x", "weight", "bias?"),
    reference=reference.irnn,
    allocate=_allocate_outputs,
    # On a CPU, recomputing the scans is faster than reading a result four times the size of x.
    needs_result=lambda backend: backend != "cpu",
    gpu_kernels={"triton": "derainops.ops.irnn.triton", "cuda": "derainops.ops.irnn.cuda"},
)


@trace_as_leaf
def irnn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Scan every column and row both ways with a one-tap recurrent ReLU.

    A line's first element is `relu(x)`; each later one is `relu(weight * previous + bias + x)`.

    Args:
        x: (N, C, H, W).
        weight: (4, C), for the up, right, down and left scans.
        bias: (4, C), in the same order.

    Returns:
        (N, 4C, H, W): the four scans in that order, in the dtype and layout of `x`.
    """
    validation.check_image("x", x)
    validation.check_shape("weight", weight, (4, x.shape[1]))
    if bias is not None:
        validation.check_shape("bias", bias, (4, x.shape[1]))
    validation.check_same_device_and_dtype(x=x, weight=weight, bias=bias)
    if is_exporting_onnx():
        return _OP.forward_op(x, weight, bias, "auto")[0]  # derainops.onnx translates this node.
    return _OP(x, weight, bias)
