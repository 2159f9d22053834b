"""Every op and every backend, and the comparison that each pair has to pass."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch

import derainops
from derainops import reference
from derainops.backends import cpu
from derainops.ops.add_subpixels.op import fused_add_subpixels
from derainops.ops.channel_fusion.op import projected_fusion
from derainops.ops.position_attention.op import fused_position_attention

HAS_GPU = torch.cuda.is_available()
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
LAYOUTS = ["contiguous", "channels_last", "sliced", "mixed"]


@dataclass(frozen=True)
class OpCase:
    name: str
    function: Callable
    reference: Callable
    #: From (N, C, H, W) to the float64 arguments.
    make_inputs: Callable
    backends: tuple = ("cpu", "triton")
    options: dict = field(default_factory=dict)
    #: The argument whose layout the result follows.
    layout_index: int = 0

    def __call__(self, *tensors):
        return self.function(*tensors, **self.options)

    def run_reference(self, *tensors):
        return self.reference(*tensors, **self.options)


def randn64(*shape):
    return torch.randn(shape, dtype=torch.float64)


def _make_irnn_inputs(n, c, h, w):
    return [randn64(n, c, h, w), 2 * torch.rand(4, c).double() - 1, randn64(4, c) / 4]


def _make_attention_inputs(n, c, h, w):
    return [randn64(n, c // 3 + 1, h, w), randn64(n, c // 3 + 1, h, w), randn64(n, c, h, w)]


def _make_fusion_inputs(n, c, h, w, rank=None):
    guide = randn64(n, rank or c, h, w) / (h * w) ** 0.5
    return [randn64(n, c, h, w), guide, torch.tensor([0.7]).double()]


def _get_conv_input_factory(kernel_size, residual=False):
    def make_inputs(n, c, h, w):
        out_channels = (5 * c) % 37 + 1
        weight = randn64(out_channels, c, kernel_size, kernel_size) / (kernel_size * c**0.5)
        return [randn64(n, c, h, w), weight, randn64(out_channels), randn64(n, out_channels, h, w)][
            : 3 + residual
        ]

    return make_inputs


def _get_subpixel_input_factory(gain_channels):
    return lambda n, c, h, w: [
        randn64(n, c, h, w),
        randn64(n, 4 * (c + gain_channels), h // 2 + 1, (w + 1) // 2),
    ]


def _guide_with_features(fuse):
    return lambda x, beta: fuse(x, x, beta, scale=-0.01)


def _pass_residual(conv2d):
    return lambda x, weight, bias, residual, **options: conv2d(
        x, weight, bias, residual=residual, **options
    )


_ALL = ("cpu", "triton", "cuda")
_ATTENTION = derainops.criss_cross_attention, reference.criss_cross_attention
_SUBPIXELS = fused_add_subpixels, fused_add_subpixels.reference
_CONV = derainops.conv2d, reference.conv2d
OPS = [
    OpCase("irnn", derainops.irnn, reference.irnn, _make_irnn_inputs, _ALL),
    OpCase(
        "irnn-no-bias", derainops.irnn, reference.irnn, lambda *s: _make_irnn_inputs(*s)[:2], _ALL
    ),
    OpCase(
        "criss-cross", *_ATTENTION, _make_attention_inputs, options={"scale": 0.7}, layout_index=2
    ),
    OpCase(
        "criss-cross-depth",
        *_ATTENTION,
        lambda n, c, h, w: [*_make_attention_inputs(n, c, h, w), 1.5 * randn64(n, 1, h, w)],
        options={"scale": 1.3},
        layout_index=2,
    ),
    OpCase(
        "position",
        lambda *tensors: fused_position_attention(*tensors),
        fused_position_attention.reference,
        _make_attention_inputs,
        ("cpu",),
        layout_index=2,
    ),
    OpCase(
        "fusion",
        derainops.channel_fusion,
        reference.channel_fusion,
        _make_fusion_inputs,
        options={"scale": -0.8},
    ),
    OpCase(
        "fusion-with-itself",
        _guide_with_features(derainops.channel_fusion),
        _guide_with_features(reference.channel_fusion),
        lambda *shape: _make_fusion_inputs(*shape)[::2],
        ("cpu",),
    ),
    OpCase(
        "fusion-projected",
        lambda *tensors: projected_fusion(*tensors, 0.6),
        lambda *tensors: projected_fusion.reference(*tensors, 0.6),
        lambda n, c, h, w: [*_make_fusion_inputs(n, c, h, w, rank=10), randn64(c, 10) / 3],
    ),
    OpCase(
        "conv1",
        *map(_pass_residual, _CONV),
        _get_conv_input_factory(1, residual=True),
        ("cpu",),
        {"relu": True},
    ),
    OpCase("conv3", *_CONV, _get_conv_input_factory(3), ("cpu",), {"padding": (1, 2)}),
    OpCase("conv5", *_CONV, _get_conv_input_factory(5), ("cpu", "triton"), {"padding": (2, 5)}),
    OpCase(
        "conv3-fused",
        *map(_pass_residual, _CONV),
        _get_conv_input_factory(3, residual=True),
        ("cpu", "triton"),
        {"padding": (3, 2), "dilation": (3, 2), "relu": True},
    ),
    OpCase("subpixels", *_SUBPIXELS, _get_subpixel_input_factory(0), ("cpu",)),
    OpCase("subpixels-gain", *_SUBPIXELS, _get_subpixel_input_factory(1), ("cpu",)),
]
OPS_BY_NAME = {op.name: op for op in OPS}

#: A CPU backend is named with its instruction set.
BACKENDS = [f"cpu-{target}" for target in cpu.targets]
BACKENDS += [name for name in ("triton", "cuda") if not derainops.backend_status()[name]]


def get_backend_name(backend):
    return backend.split("-")[0]


def is_interpreted(backend):
    return get_backend_name(backend) == "triton" and not HAS_GPU


def get_device(backend):
    return "cuda" if HAS_GPU and get_backend_name(backend) in ("triton", "cuda") else "cpu"


def parametrize_ops(*names, backend_names=_ALL):
    """Run a test on the named ops, or all, with each of their backends."""
    ops = [OPS_BY_NAME[name] for name in names] or OPS
    cases = [
        (op, b)
        for op in ops
        for b in BACKENDS
        if get_backend_name(b) in op.backends and get_backend_name(b) in backend_names
    ]
    return pytest.mark.parametrize(
        ("op", "backend"), cases, ids=[f"{op.name}-{backend}" for op, backend in cases]
    )


@contextmanager
def force_backend(backend):
    """Also makes torch fill fresh buffers with NaN, so that a missed element shows."""
    target = backend.split("-")[1] if get_backend_name(backend) == "cpu" else cpu.target
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with mock.patch.object(cpu, "target", target), derainops.backend(get_backend_name(backend)):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def apply_layout(x, layout, index=0):
    if layout == "mixed":
        layout = ("sliced", "transposed", "channels_last", "contiguous")[index % 4]
    if layout == "sliced":
        buffer = x.new_full([2 * size + 1 for size in x.shape], torch.nan)
        return buffer[(slice(1, None, 2),) * x.dim()].copy_(x)
    if x.dim() != 4 or layout == "contiguous":
        return x
    if layout == "transposed":
        return x.mT.contiguous().mT
    return x.contiguous(memory_format=torch.channels_last)


def run_with_gradients(function, tensors, grad):
    tensors = [x.detach().requires_grad_() for x in tensors]
    result = function(*tensors)
    gradients = torch.autograd.grad(result, tensors, grad.to(result), materialize_grads=True)
    return [result.detach(), *gradients]


def compute_relative_error(actual, expected, floor=0.0):
    """The largest difference, relative to the largest expected value."""
    assert actual.shape == expected.shape
    difference = (actual.cpu().double() - expected.cpu()).abs().max()
    return (difference / expected.abs().max().clamp_min(floor or 1e-300)).item()


# Half precision: a few roundings of the result. Otherwise Winograd's error sets the bound.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 5e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}


def check_against_reference(op, backend, shape, dtype=torch.float32, layout="contiguous"):
    """The result and every gradient match the float64 reference on the same rounded inputs."""
    torch.manual_seed(sum(shape))
    tensors = [x.to(dtype) for x in op.make_inputs(*shape)]
    exact = [x.double() for x in tensors]
    grad = torch.randn_like(op.run_reference(*exact)).to(dtype)
    if op.options.get("relu"):
        # Where rounding decides the ReLU's branch, either gradient is right.
        grad *= op.reference(*exact, **op.options | {"relu": False}).abs() > 1e-3
    expected = run_with_gradients(op.run_reference, exact, grad)

    inputs = [
        apply_layout(x.to(get_device(backend)), layout, i) for i, x in enumerate([*tensors, grad])
    ]
    with force_backend(backend):
        actual = run_with_gradients(op, inputs[:-1], inputs[-1])
    for index, (actual_tensor, expected_tensor) in enumerate(zip(actual, expected, strict=True)):
        assert actual_tensor.dtype == dtype
        # A gradient that is 0 in exact arithmetic, as at 1×1, is left with its terms' rounding.
        floor = 1.0 if expected_tensor.abs().max() < 1e-9 else 0.0
        assert compute_relative_error(actual_tensor, expected_tensor, floor) < TOLERANCE[dtype], (
            f"tensor {index} at {shape}"
        )
    for before, after in zip(tensors, inputs, strict=False):
        assert torch.equal(before, after.cpu()), "an input was changed"
