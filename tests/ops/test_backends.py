"""Backend selection, fallbacks and argument validation."""

import io
import os
import re
import shutil
import subprocess
import sys
import warnings
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import derainops
from derainops import reference, registration
from derainops.backends import cpu, dispatch, triton

X, WEIGHT = torch.rand(1, 2, 3, 4), torch.rand(4, 2)
CUDA_0, CUDA_1 = torch.device("cuda:0"), torch.device("cuda:1")


@pytest.fixture(autouse=True)
def empty_backend_caches():
    def clear_caches():
        dispatch.warn_of_fallback.cache_clear()
        for op in registration.FUSED_OPS.values():
            op.backend_cache.clear()

    clear_caches()
    yield
    clear_caches()


@pytest.fixture
def mock_gpus(monkeypatch):
    """cuda:0 is too old for the kernels and cuda:1 is not."""
    pytest.importorskip("triton")
    monkeypatch.setattr(triton, "INTERPRETED", False)
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda d: [(7, 5), (9, 0)][d.index])


def compute_irnn_gradients(irnn):
    x, weight = X.clone().requires_grad_(), WEIGHT.clone().requires_grad_()
    result = irnn(x, weight)
    return result, *torch.autograd.grad(result.square().sum(), (x, weight))


def test_native_modules_are_built():
    assert derainops.backend_status()["cpu"] is None
    if shutil.which("nvcc") and not torch.cuda.is_available():
        assert derainops.backend_status()["cuda"] is None


@pytest.mark.parametrize(
    ("shape", "kernel_size", "options", "expected"),
    [
        ((1, 32, 48, 48), 3, {}, ["conv2d", "conv2d_backward"]),
        ((1, 32, 48, 48), 5, {"relu": True}, ["conv2d", "conv2d_backward"]),
        ((1, 32, 96, 96), 1, {"relu": True}, ["conv2d", "conv2d_backward"]),
        ((1, 32, 4, 4), 3, {}, []),
        ((1, 32, 48, 48), 7, {}, []),
    ],
)
def test_default_convolution_dispatch(launched_kernels, shape, kernel_size, options, expected):
    layer = derainops.Conv2d(32, 32, kernel_size, padding="same")
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
    layer(x, **options).sum().backward()
    assert launched_kernels == expected


@pytest.mark.parametrize(
    ("forward_backend", "backward_backend", "expected"),
    [("cpu", "reference", ["irnn", "irnn_backward"]), ("reference", "cpu", [])],
)
def test_forced_backend_applies_to_backward_pass(
    launched_kernels, forward_backend, backward_backend, expected
):
    with derainops.backend(forward_backend):
        result = derainops.irnn(X.clone().requires_grad_(), WEIGHT)
    with derainops.backend(backward_backend):
        result.sum().backward()
    assert launched_kernels == expected


def test_forced_backend_raises_only_for_ops_that_it_implements():
    with derainops.backend("cuda"):
        with pytest.raises(RuntimeError, match=r"'cuda' backend cannot run: \w"):
            derainops.irnn(X.double(), WEIGHT.double())
        assert derainops.criss_cross_attention(X, X, X).shape == X.shape
    with pytest.raises(ValueError, match="unknown backend 'fast'"), derainops.backend("fast"):
        pass


@pytest.mark.parametrize(
    ("forward_backend", "backward_backend"),
    [("reference", None), ("cpu", None), (None, "reference"), ("cpu", "reference")],
)
def test_checkpoint_recomputes_on_forward_backend(
    launched_kernels, forward_backend, backward_backend
):
    conv = derainops.Conv2d(8, 2, 3)  # So small that only a forced backend runs its kernel.

    def run_block(x):
        with derainops.backend("reference"):
            x = derainops.irnn(x, WEIGHT)[:, :2]
        return conv(derainops.irnn(x, WEIGHT)).sin()

    def compute_gradient(function):
        launched_kernels.clear()
        x = X.clone().requires_grad_()
        with derainops.backend(forward_backend) if forward_backend else nullcontext():
            loss = function(x).sum()
        with derainops.backend(backward_backend) if backward_backend else nullcontext():
            return torch.autograd.grad(loss, x)[0], set(launched_kernels)

    expected, expected_kernels = compute_gradient(run_block)
    actual, kernels = compute_gradient(lambda x: checkpoint(run_block, x, use_reentrant=False))
    assert torch.equal(actual, expected)
    assert kernels == expected_kernels


def test_missing_native_module_falls_back_with_one_warning(monkeypatch):
    monkeypatch.setattr(cpu, "_load_error", "no compiler")
    with pytest.warns(match="no compiler") as records:
        result = derainops.irnn(X, WEIGHT)
        derainops.criss_cross_attention(X, X, X)
    assert len(records) == 1
    assert torch.equal(result, reference.irnn(X, WEIGHT))


def test_old_gpu_does_not_disable_other_gpus(mock_gpus):
    assert triton.get_unavailable_reason() is None
    assert dispatch.select_default_backend(["triton"], CUDA_1, torch.float32) == "triton"
    with pytest.warns(match="capability 8.0 or newer, and cuda:0 has 7.5"):
        assert dispatch.select_default_backend(["triton"], CUDA_0, torch.float32) == "reference"


def test_gpu_without_c_compiler_falls_back(mock_gpus, monkeypatch, tmp_path):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.warns(match="requires a C compiler"):
        assert dispatch.select_default_backend(["triton"], CUDA_1, torch.float32) == "reference"


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("compiled", [False, True])
def test_kernel_compilation_failure_falls_back_with_one_warning(monkeypatch, direction, compiled):
    def run_forward(x, weight, bias, result, saved):
        result.copy_(reference.irnn(x, weight, bias))

    failing_kernel = mock.Mock(side_effect=RuntimeError("PassManager::run failed"))
    module = SimpleNamespace(**{"forward": run_forward, direction: failing_kernel})
    monkeypatch.setattr(registration, "_import_module", lambda name: module)
    monkeypatch.setattr(dispatch, "select_default_backend", lambda *arguments: "triton")
    monkeypatch.setattr(dispatch, "check_backend", lambda *arguments: None)
    torch.compiler.reset()
    irnn = torch.compile(derainops.irnn, backend="aot_eager", fullgraph=True, disable=not compiled)

    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always", UserWarning)
        for _ in range(2):
            assert_close(compute_irnn_gradients(irnn), compute_irnn_gradients(reference.irnn))
    assert sum("triton kernel of irnn failed" in str(x.message) for x in records) == 1
    assert failing_kernel.call_count == 1
    with derainops.backend("triton"), pytest.raises(RuntimeError, match="PassManager"):
        compute_irnn_gradients(irnn)


def test_out_of_memory_does_not_disable_kernel(monkeypatch):
    module = SimpleNamespace(forward=mock.Mock(side_effect=torch.OutOfMemoryError))
    monkeypatch.setattr(registration, "_import_module", lambda name: module)
    monkeypatch.setattr(dispatch, "select_default_backend", lambda *arguments: "triton")
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            derainops.irnn(X, WEIGHT)


def test_exported_program_selects_backend_at_run_time(launched_kernels, monkeypatch):
    layer, file = derainops.IRNN(2), io.BytesIO()
    torch.export.save(torch.export.export(layer, (X,)), file)
    module = torch.export.load(file).module()
    (node,) = module.graph.find_nodes(op="call_function", target=torch.ops.derainops.irnn.default)
    assert node.args[-1] == "auto"
    expected = compute_irnn_gradients(lambda x, weight: module(x * weight[0, 0]))
    assert launched_kernels == ["irnn", "irnn_backward"]

    registration.FUSED_OPS["irnn"].backend_cache.clear()
    monkeypatch.setattr(cpu, "_load_error", "no compiler")
    with pytest.warns(match="no compiler"):
        assert_close(compute_irnn_gradients(lambda x, weight: module(x * weight[0, 0])), expected)
    assert len(launched_kernels) == 2


def test_operator_schemas_keep_stored_argument_names():
    schema = torch.ops.derainops.conv2d_backward.default._schema
    assert " ".join(argument.name for argument in schema.arguments) == (
        "grad result kept wanted x weight bias residual pad_y pad_x step_y step_x relu backend"
    )


def test_torch_func_falls_back_to_reference(launched_kernels):
    def compute_derivatives(irnn):
        gradient = torch.vmap(torch.func.grad(lambda x: irnn(x, WEIGHT).sum()))(X[None])
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(irnn(forward_ad.make_dual(X, X), WEIGHT)).tangent
        return gradient, tangent

    assert_close(compute_derivatives(derainops.irnn), compute_derivatives(reference.irnn))
    assert not launched_kernels
    with derainops.backend("cpu"), pytest.raises(RuntimeError, match="require the reference"):
        compute_derivatives(derainops.irnn)


def test_import_defers_triton_compiler_and_flop_counter():
    code = """
import sys, torch, derainops
print(sorted({"triton", "derainmodels", "torch._dynamo"} & set(sys.modules)))
from torch.utils.flop_counter import flop_registry
print(torch.ops.derainops.conv2d in flop_registry)
"""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    output = subprocess.check_output([sys.executable, "-c", code], text=True, env=environment)
    assert output.split() == ["[]", "True"]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (derainops.irnn, (X[0], WEIGHT), "x must be (N, C, H, W)"),
        (derainops.irnn, (X.long(), WEIGHT), "x must be float32"),
        (derainops.irnn, (X.numpy(), WEIGHT), "x must be a tensor"),
        (derainops.irnn, (X, WEIGHT.T), "weight must have shape (4, 2)"),
        (derainops.irnn, (X, WEIGHT, WEIGHT.double()), "bias is torch.float64"),
        (derainops.irnn, (X, WEIGHT.to("meta")), "weight is on meta"),
        (derainops.criss_cross_attention, (X, X[:, :1], X), "k must have shape"),
        (derainops.criss_cross_attention, (X, X, X.mT), "v must have shape"),
        (derainops.criss_cross_attention, (X, X, X, X), "depth must have shape (1, 1, 3, 4)"),
        (derainops.channel_fusion, (X, X[..., :0], WEIGHT), "guide must have shape"),
        (derainops.channel_fusion, (X, X, WEIGHT), "beta must have one element"),
    ],
)
def test_errors_name_the_argument(function, arguments, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        function(*arguments)


def test_native_kernels_validate_buffers():
    with pytest.raises(
        ValueError, match=re.escape("irnn: weight has shape (4, 1), expected (4, 2)")
    ):
        torch.ops.derainops.irnn(X, WEIGHT[:, :1], None, "cpu")
