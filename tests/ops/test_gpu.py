"""What only a GPU can show, and what its compilers can show without one."""

import json
import os
import re
import shutil
import subprocess
import sys
from itertools import product
from unittest import mock

import pytest
import torch

import derainops
from derainops.ops.conv2d import gpu as conv2d_gpu
from tests.ops.harness import (
    check_against_reference,
    compute_relative_error,
    force_backend,
    parametrize_ops,
)

parametrize_gpu_ops = parametrize_ops(
    "irnn", "criss-cross-depth", "fusion-projected", backend_names=["triton", "cuda"]
)

TARGETS, LAYOUTS = ["sm_80", "sm_90", "gfx942"], ["contiguous_format", "channels_last"]
# Each target compiles the block sizes for both element sizes, one in each layout.
BUILDS = [
    ("sm_80", "float32", "contiguous_format"),
    ("sm_80", "float16", "channels_last"),
    ("sm_90", "float32", "channels_last"),
    ("sm_90", "bfloat16", "contiguous_format"),
    ("gfx942", "tf32", "channels_last"),
    ("gfx942", "bfloat16", "contiguous_format"),
]
if os.environ.get("EVERY_BUILD"):
    BUILDS = list(product(TARGETS, ("float32", "tf32", "bfloat16", "float16"), LAYOUTS))
# They read unaligned planar rows, which the other kernels are spared.
LAYOUT_KERNELS = "_criss_cross_copy_kernel", "_criss_cross_delta_kernel"


@pytest.mark.parametrize("build", BUILDS, ids="-".join)
def test_triton_kernels_compile_within_their_limits(build):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.ops.compile_triton", *build]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert len({kernel["kernel"] for kernel in kernels}.difference(LAYOUT_KERNELS)) == 10
    for kernel in kernels:
        assert not kernel["spills"], kernel
        assert kernel["shared_bytes"] <= 1024 * (64 if build[0] == "gfx942" else 99), kernel
        assert kernel["uses_tensor_cores"] == kernel["has_dot"], kernel
        assert kernel["has_16_byte_loads"] or kernel["kernel"] in LAYOUT_KERNELS, kernel


@pytest.mark.skipif(not shutil.which("cuobjdump"), reason="needs the CUDA toolkit")
def test_cuda_kernels_do_not_spill():
    from derainops import _cuda

    usage = subprocess.check_output(
        ["cuobjdump", "--dump-resource-usage", _cuda.__file__], text=True
    )
    assert set(re.findall(r"STACK:(\d+)", usage)) == {"0"}


def create_inputs(op, device="cuda"):
    tensors = op.make_inputs(2, 16, 33, 47)
    return [x.to(device, torch.float32) for x in tensors], op.run_reference(*tensors)


@pytest.mark.gpu
@parametrize_gpu_ops
def test_a_side_stream_and_graph_capture(op, backend):
    tensors, expected = create_inputs(op)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with force_backend(backend):
        with torch.cuda.stream(stream):
            # A kernel on the wrong stream would run before its input is there.
            torch.cuda._sleep(10**8)
            result = op(*(x.clone() for x in tensors))
        stream.synchronize()
        assert compute_relative_error(result, expected) < 1e-4
        with torch.cuda.graph(graph):
            result = op(*tensors)
    result.zero_()
    graph.replay()
    assert compute_relative_error(result, expected) < 1e-4


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@parametrize_gpu_ops
def test_tensors_on_another_gpu_than_the_current_one(op, backend):
    tensors, expected = create_inputs(op, "cuda:1")
    with force_backend(backend), torch.cuda.device(0):
        assert compute_relative_error(op(*tensors), expected) < 1e-4


@pytest.mark.gpu
@parametrize_gpu_ops
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_512_channels(op, backend, dtype):
    check_against_reference(op, backend, (1, 512, 33, 40), dtype)


@parametrize_ops("criss-cross", backend_names=["triton"])
def test_products_follow_the_tf32_setting(op, backend):
    from derainops.ops.triton_utils import get_dot_precision

    assert get_dot_precision(torch.float32)[1] == "tf32x3"
    torch.set_float32_matmul_precision("high")
    try:
        assert get_dot_precision(torch.float32)[1] == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


@parametrize_ops("criss-cross", "criss-cross-depth", backend_names=["triton"])
@pytest.mark.parametrize("shape", [(1, 2, 1, 66), (1, 2, 1, 16)], ids=["many blocks", "aligned"])
def test_criss_cross_on_long_and_on_aligned_rows(op, backend, shape):
    """A program takes several blocks of queries; aligned planar rows are read in place."""
    from derainops.ops.criss_cross_attention.triton import backward_pass

    with mock.patch.object(backward_pass, "_MAX_SPLITS", 1):
        check_against_reference(op, backend, shape)


def create_convolution(device, dtype, has_residual):
    shapes = (2, 16, 9, 11), (24, 16, 3, 3), (2, 24, 9, 11)
    x, weight, residual = (
        (torch.randn(shape) / 4).to(device, dtype, memory_format=torch.channels_last)
        for shape in shapes
    )
    return x, weight, torch.randn(24).to(x), residual if has_residual else None


@pytest.mark.gpu
@pytest.mark.parametrize("benchmark_mode", [False, True])
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_default_gpu_convolution(dtype, has_residual, benchmark_mode):
    x, weight, bias, residual = create_convolution("cuda", dtype, has_residual)
    expected = torch.conv2d(x.double(), weight.double(), bias.double(), padding=1)
    expected = (expected + residual if has_residual else expected).relu()
    with mock.patch.object(conv2d_gpu, "_kernel_is_faster", {}) as timed:
        with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark_mode, allow_tf32=False):
            result = derainops.conv2d(x, weight, bias, padding=1, residual=residual, relu=True)
        assert bool(timed) == (benchmark_mode and dtype != torch.float32)
    assert compute_relative_error(result, expected) < (1e-4 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize("has_residual", [False, True])
def test_cudnn_fuses_only_where_no_gradient_is_needed(has_residual):
    x, weight, bias, residual = create_convolution("cpu", torch.float32, has_residual)
    arguments = x, weight, bias, residual, (1, 1), (1, 1)
    name = "cudnn_convolution_add_relu" if has_residual else "cudnn_convolution_relu"
    with mock.patch.object(torch, name) as fused:
        assert conv2d_gpu.convolve_with_cudnn(*arguments, relu=True) is fused.return_value
        assert conv2d_gpu.convolve_with_cudnn(*arguments, relu=False).min() < 0
        weight.requires_grad_()
        assert conv2d_gpu.convolve_with_cudnn(*arguments, relu=True).requires_grad
    # The call matches the operator's schema: it gets as far as the missing CPU kernel.
    with pytest.raises(NotImplementedError, match="CPU"):
        getattr(torch, name)(*fused.call_args.args)
