"""What the GPU table measures. Each generator yields rows, and runs in a process of its own."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import derainmodels
import derainops
from derainops import reference
from tests.samples import set_nonzero_gates

type Call = Callable[[], Sequence[Tensor]]

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}


@dataclass
class Row:
    table: str
    label: str
    #: "derainops" first. The results of those not in `unchecked` must match `expected`.
    calls: dict[str, Call]
    expected: Sequence[Tensor]
    tolerance: float
    unchecked: tuple[str, ...] = ()


def _create_tensor(shape: Sequence[int], dtype: str, layout: str = "NCHW") -> Tensor:
    x = (0.5 * torch.randn(shape, device="cuda")).to(DTYPES[dtype])
    return x.contiguous(memory_format=LAYOUTS[layout]) if x.dim() == 4 else x


def _force_backend(name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(*tensors: Tensor) -> Tensor:
        with derainops.backend(name):
            return function(*tensors)

    return run


def _evaluate(
    function: Callable[..., Tensor], tensors: Sequence[Tensor], grad: Tensor | None
) -> list[Tensor]:
    with torch.set_grad_enabled(grad is not None):
        if grad is None:
            return [function(*tensors)]
        inputs = [x.detach().requires_grad_() for x in tensors]
        result = function(*inputs)
        return [result.detach(), *torch.autograd.grad(result, inputs, grad.to(result.dtype))]


def _compare_functions(
    table: str,
    label: str,
    functions: dict[str, Callable[..., Tensor]],
    tensors: list[Tensor],
    exact_function: Callable[..., Tensor],
) -> Iterator[Row]:
    """A row for the forward pass and one with the backward pass, checked against float64."""
    output_grad = torch.randn_like(_evaluate(functions["derainops"], tensors, None)[0])
    expected = _evaluate(exact_function, [x.double() for x in tensors], output_grad)
    tolerance = 2e-3 if tensors[0].dtype == torch.float32 else 6e-2
    for name, grad in (("forward", None), ("with backward", output_grad)):
        calls = {key: partial(_evaluate, f, tensors, grad) for key, f in functions.items()}
        yield Row(table, f"{label}, {name}", calls, expected, tolerance, ("eager", "compiled"))


def _format_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def compare_criss_cross(shape: tuple[int, ...], dtype: str, with_depth: bool) -> Iterator[Row]:
    # Without its decorator the reference computes in bfloat16, as a user's own einsum does.
    einsum = reference.criss_cross_attention.__wrapped__
    functions = {
        "derainops": _force_backend("triton", derainops.criss_cross_attention),
        "eager": einsum,
        "compiled": torch.compile(einsum, dynamic=False),
    }
    batch, channels, *size = shape
    for layout in LAYOUTS:
        widths = (channels // 8, channels // 8, channels) + (1,) * with_depth
        tensors = [_create_tensor((batch, width, *size), dtype, layout) for width in widths]
        label = f"{_format_shape(shape)}{' with depth' * with_depth}, {dtype}, {layout}"
        yield from _compare_functions("Criss-cross attention", label, functions, tensors, einsum)


def compare_irnn(dtype: str) -> Iterator[Row]:
    functions = {"derainops": derainops.irnn}
    for name in ("triton", "cuda"):
        if derainops.backend_status()[name] is None:
            functions[name] = _force_backend(name, derainops.irnn)
    for shape in ((4, 32, 256, 256), (1, 32, 512, 1024)):
        for layout in LAYOUTS:
            x = _create_tensor(shape, dtype, layout)
            weight, bias = (torch.rand(4, 32, device="cuda").to(x) * limit for limit in (0.9, 0.1))
            label = f"{_format_shape(shape)}, {dtype}, {layout}"
            rows = _compare_functions("IRNN", label, functions, [x, weight, bias], reference.irnn)
            # The fewest tensors of x's size that each pass reads and writes.
            for row, tensor_count in zip(rows, (5, 14), strict=True):
                source = _create_tensor((x.numel() * tensor_count // 2,), dtype)
                row.calls["copy"] = lambda source=source: [source.clone()]
                row.unchecked = ("copy",)
                yield row


def compare_channel_fusion(dtype: str) -> Iterator[Row]:
    def fuse(features: Tensor, attention: Tensor, weight: Tensor, bias: Tensor, beta: Tensor):
        guide, flat = F.conv2d(attention, weight, bias, padding=1).flatten(2), features.flatten(2)
        weights = (guide @ flat.mT / flat.shape[2]).softmax(-1)
        return features + beta * (weights @ flat).view_as(features)

    layer = derainops.ChannelFusion(128)

    def run_layer(features: Tensor, attention: Tensor, *parameters: Tensor) -> Tensor:
        state = dict(zip(("guide_conv.weight", "guide_conv.bias", "beta"), parameters, strict=True))
        return torch.func.functional_call(layer, state, (features, attention))

    functions = {
        "derainops": _force_backend("triton", run_layer),
        "eager": fuse,
        "compiled": torch.compile(fuse, dynamic=False),
    }
    shapes = (4, 128, 256, 512), (4, 1, 256, 512), (128, 1, 3, 3), (128,), (1,)
    for layout in LAYOUTS:
        tensors = [_create_tensor(shape, dtype, layout) for shape in shapes]
        label = f"{_format_shape(shapes[0])}, {dtype}, {layout}"
        yield from _compare_functions("ChannelFusion", label, functions, tensors, fuse)


@contextmanager
def _use_stock_ops() -> Iterator[None]:
    """PyTorch's own ops, but our IRNN: its reference is a Python loop that compiles for minutes."""
    with derainops.backend("reference"), mock.patch("derainops.layers.irnn.irnn", _run_irnn):
        yield


def _run_irnn(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.ops.derainops.irnn(x, weight, bias, "auto")[0]


class _Uint8Model(nn.Module):
    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self.dtype = copy.deepcopy(network).to(dtype), dtype

    def forward(self, pixels: Tensor) -> Tensor:
        return (self.network(pixels[None].to(self.dtype) / 255)[0] * 255).round().byte()


def compare_model(name: str, height: int, width: int, is_trained: bool = True) -> Iterator[Row]:
    """A uint8 image on the GPU in and out, with the network in float16."""
    model = derainmodels.load(name) if is_trained else set_nonzero_gates(derainmodels.create(name))
    model = model.eval().cuda()
    small = torch.rand(1, 3, height // 8, width // 8, device="cuda")
    pixels = (255 * F.interpolate(small, (height, width), mode="bilinear")).byte()
    pixels = pixels.contiguous(memory_format=torch.channels_last)[0]
    host_pixels = pixels.cpu()
    derainer = derainmodels.Derainer(model, device="cuda", precision="float16", scale=1)

    def call_stock(network: Callable[[Tensor], Tensor]) -> list[Tensor]:
        with torch.no_grad(), _use_stock_ops():
            return [network(pixels)]

    eager = _Uint8Model(model, torch.float16)
    calls: dict[str, Call] = {
        "derainops": lambda: [derainer.process_pixels(pixels).pixels],
        "eager": partial(call_stock, eager),
        "compiled": partial(call_stock, torch.compile(eager, dynamic=False)),
        "derainops, 16 frames from and to the host": lambda: [
            result.pixels for result in derainer.process_frames([host_pixels] * 16)
        ],
    }
    expected = call_stock(_Uint8Model(model, torch.float32))
    label = f"`{name}`{'' if is_trained else ', the paper’s form,'} at {width}×{height}"
    torch._inductor.config.freezing = True
    yield Row("Models", label, calls, expected, 4e-3, tuple(calls)[1:])


WORKLOADS: list[Callable[[], Iterator[Row]]] = [
    *(
        partial(compare_criss_cross, shape, dtype, with_depth)
        for shape in ((2, 512, 97, 97), (4, 128, 128, 256))
        for with_depth in (False, True)
        for dtype in DTYPES
    ),
    *(partial(compare_irnn, dtype) for dtype in DTYPES),
    *(partial(compare_channel_fusion, dtype) for dtype in DTYPES),
    partial(compare_model, "semi-raingan-lite", 1080, 1920),
    partial(compare_model, "semi-raingan", 512, 1024, is_trained=False),
    partial(compare_model, "dr-net", 480, 480),
]
