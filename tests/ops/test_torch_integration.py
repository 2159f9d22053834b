"""The ops behave like torch's own."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import derainops
from derainops.backends import dispatch
from tests.ops.harness import (
    HAS_GPU,
    OPS,
    OPS_BY_NAME,
    apply_layout,
    compute_relative_error,
    run_with_gradients,
)

every_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
DEVICE, BACKEND = ("cuda", "triton") if HAS_GPU else ("cpu", "cpu")


def make_arguments(op, shape=(2, 9, 5, 6)):
    return [x.float().to(DEVICE) for x in op.make_inputs(*shape)]


@pytest.fixture(autouse=True)
def native_backend():
    with derainops.backend(BACKEND):
        yield


@every_op
def test_result_preserves_memory_format(op):
    for layout in (torch.contiguous_format, torch.channels_last):
        tensors = make_arguments(op)
        tensors[op.layout_index] = tensors[op.layout_index].contiguous(memory_format=layout)
        assert op(*tensors).is_contiguous(memory_format=layout)


@every_op
def test_empty_batch(op):
    tensors = make_arguments(op, (0, 9, 5, 6))
    expected = op.run_reference(*tensors)
    result, *gradients = run_with_gradients(op, tensors, expected)
    assert result.shape == expected.shape
    assert not any(x.any() for x in gradients)


@every_op
def test_meta_tensors_and_inference_mode(op):
    with torch.inference_mode():
        tensors = make_arguments(op)
        expected = op.run_reference(*tensors)
        assert compute_relative_error(op(*tensors), expected) < 1e-4
    assert op(*(x.to("meta") for x in tensors)).shape == expected.shape


@every_op
def test_autocast(op):
    tensors = make_arguments(op)
    expected = run_with_gradients(
        op.run_reference, tensors, grad := torch.randn_like(op.run_reference(*tensors))
    )
    tensors[0] = tensors[0].bfloat16()
    with torch.autocast(DEVICE, torch.bfloat16):
        actual = run_with_gradients(op, tensors, grad)
    assert [x.dtype for x in actual[1:]] == [x.dtype for x in tensors]
    assert compute_relative_error(actual[0], expected[0]) < 0.05


@every_op
def test_compile_fullgraph_with_dynamic_shapes(op):
    torch.compiler.reset()
    compiled = torch.compile(lambda *x: op(*x), fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in ((2, 9, 5, 6), (3, 9, 7, 4)):
        tensors = make_arguments(op, shape)
        grad = torch.randn_like(op(*tensors))
        assert_close(
            run_with_gradients(compiled, tensors, grad), run_with_gradients(op, tensors, grad)
        )


def test_inductor_respects_kernel_strides():
    layers = torch.nn.Sequential(
        derainops.IRNN(4), derainops.Conv2d(16, 8, 3), derainops.CrissCrossAttention(8)
    )
    layers.to(DEVICE)[2].gamma.data.fill_(1)
    x = torch.randn(1, 4, 9, 8, device=DEVICE)
    with torch.no_grad():
        assert_close(torch.compile(layers, fullgraph=True)(x), layers(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    ("name", "case", "rest"),
    [
        ("irnn", "irnn", ()),
        ("criss_cross_attention", "criss-cross-depth", (0.5,)),
        ("channel_fusion", "fusion", (None, 0.5)),
        ("conv2d", "conv3-fused", (3, 2, 3, 2, True)),
    ],
)
def test_opcheck(name, case, rest, layout):
    if BACKEND not in OPS_BY_NAME[case].backends:
        pytest.skip("it has no GPU kernel")
    tensors = [apply_layout(x, layout).requires_grad_() for x in make_arguments(OPS_BY_NAME[case])]
    results = torch.library.opcheck(getattr(torch.ops.derainops, name), (*tensors, *rest, BACKEND))
    assert set(results.values()) == {"SUCCESS"}


@every_op
def test_torch_func_falls_back_to_the_reference(op):
    first, *rest = make_arguments(op)
    expected = torch.func.grad(lambda x: op.run_reference(x, *rest).square().sum())(first)
    with mock.patch.object(dispatch._state, "forced_backend", None):
        assert_close(torch.func.grad(lambda x: op(x, *rest).square().sum())(first), expected)


@every_op
def test_batched_gradients(op):
    first, *rest = make_arguments(op, (1, 2, 2, 3))
    actual, expected = (
        torch.autograd.functional.jacobian(lambda x, f=f: f(x, *rest), first, vectorize=True)
        for f in (op, op.run_reference)
    )
    assert compute_relative_error(actual, expected) < 1e-4


@every_op
def test_flop_count_matches_reference(op):
    def count_flops(function, tensors):
        with FlopCounterMode(display=False) as forward_counter:
            result = function(*tensors)
        with FlopCounterMode(display=False) as backward_counter:
            result.sum().backward()
        return forward_counter.get_total_flops(), backward_counter.get_total_flops()

    tensors = make_arguments(op)
    for indices in (range(len(tensors)), *([index] for index in range(len(tensors)))):
        inputs = [x.detach().requires_grad_(i in indices) for i, x in enumerate(tensors)]
        assert count_flops(op, inputs) == count_flops(op.run_reference, inputs), indices


def test_profiler_records_operator():
    with torch.profiler.profile() as profile:
        OPS_BY_NAME["irnn"](*make_arguments(OPS_BY_NAME["irnn"]))
    assert "derainops::irnn" in {event.name for event in profile.events()}


def test_gradient_penalty_with_shared_input():
    def compute_penalty_gradient(fuse, x):
        x = x.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(
            fuse(x, x, x.new_ones(1)).square().sum(), x, create_graph=True
        )
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    x = torch.randn(1, 3, 2, 2, device=DEVICE) / 2
    assert (
        compute_relative_error(
            compute_penalty_gradient(derainops.channel_fusion, x),
            compute_penalty_gradient(derainops.reference.channel_fusion, x),
        )
        < 1e-4
    )


def test_layers_copy_and_pickle():
    layer, x = derainops.IRNN(3).to(DEVICE), torch.randn(1, 3, 4, 4, device=DEVICE)
    for duplicate in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(duplicate(x), layer(x))
