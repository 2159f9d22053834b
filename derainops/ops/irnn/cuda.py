"""The IRNN on the kernels in csrc/cuda."""

from functools import partial

from torch import Tensor

from derainops.backends.cuda import launch
from derainops.ops.irnn import gpu


def _launch_scan(x: Tensor, weight: Tensor, bias: Tensor | None, result: Tensor) -> None:
    launch("irnn", (x, weight, bias), (result,), ())


def _launch_scan_backward(grad: Tensor, result: Tensor, weight: Tensor, *outputs: Tensor) -> None:
    launch("irnn_backward", (grad, result, weight), outputs, ())


forward = partial(gpu.forward, _launch_scan)
backward = partial(gpu.backward, _launch_scan_backward)
